//! Ledger URLs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::bucket::place::BucketUrl;
use crate::names::{is_loopback, machine, parse_address, same_name};
use crate::units::parse_hex;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LedgerUrl {
    /// The identity of the Nimble instance over the back end, if there is one.
    pub(crate) nimble: Option<[u8; 32]>,
    pub(crate) backend: BackendUrl,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BackendUrl {
    File(PathBuf),
    Etcd(Vec<String>),
    Bucket(Box<BucketUrl>),
}

impl FromStr for LedgerUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("nimble")) {
            Some((_, rest)) => {
                let (identity, backend) = rest.split_once('/').ok_or_else(|| {
                    format!(
                        "{text:?} is not nimble://IDENTITY/STORE, as `rbc ledger init` prints it"
                    )
                })?;
                Ok(Self { nimble: Some(parse_hex(identity)?), backend: backend.parse()? })
            }
            None => Ok(Self { nimble: None, backend: text.parse()? }),
        }
    }
}

impl FromStr for BackendUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        match (scheme.to_ascii_lowercase().as_str(), rest.strip_prefix("//")) {
            ("file", Some(path)) if path.starts_with('/') => Ok(Self::File(path.into())),
            ("file", _) if rest.starts_with("~/") => {
                Err("the shell leaves ~ as it is here; write $HOME".into())
            }
            ("file", _) if !rest.is_empty() => Ok(Self::File(rest.into())),
            ("etcd", Some(list)) => list
                .trim_end_matches('/')
                .split(',')
                .map(parse_address)
                .collect::<Result<_, _>>()
                .map(Self::Etcd),
            ("s3" | "gs" | "az", _) => text.parse().map(|url| Self::Bucket(Box::new(url))),
            _ => Err(format!(
                "{text:?} is not a ledger or a store; write file:PATH, etcd://HOST:PORT[,HOST:PORT...] or s3://BUCKET/PREFIX"
            )),
        }
    }
}

impl fmt::Display for LedgerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(identity) = self.nimble {
            write!(f, "nimble://{}/", hex::encode(identity))?;
        }
        match &self.backend {
            BackendUrl::File(path) => write!(f, "file:{}", path.display()),
            BackendUrl::Etcd(endpoints) => write!(f, "etcd://{}", endpoints.join(",")),
            BackendUrl::Bucket(url) => url.fmt(f),
        }
    }
}

impl BackendUrl {
    pub(crate) fn endpoints(&self) -> Vec<String> {
        match self {
            Self::File(_) => Vec::new(),
            Self::Etcd(endpoints) => endpoints.clone(),
            Self::Bucket(url) => Vec::from_iter(url.address()),
        }
    }

    /// Whether one of its endpoints is on the machine with `address`.
    pub(crate) fn is_at(&self, address: &str) -> bool {
        self.endpoints().iter().any(|it| is_beside(it, address))
    }

    /// Whether all are.
    pub(crate) fn is_only_at(&self, address: &str) -> bool {
        self.is_at(address) && self.endpoints().iter().all(|it| is_beside(it, address))
    }
}

fn is_beside(endpoint: &str, address: &str) -> bool {
    is_loopback(endpoint) || same_name(machine(endpoint), machine(address))
}

impl LedgerUrl {
    /// The same, with a relative path taken from `folder`.
    pub(crate) fn resolved(&self, folder: &Path) -> Self {
        match &self.backend {
            BackendUrl::File(path) => Self {
                backend: BackendUrl::File(folder.join(path).components().collect()),
                ..*self
            },
            BackendUrl::Etcd(_) | BackendUrl::Bucket(_) => self.clone(),
        }
    }
}
