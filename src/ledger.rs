//! Ledger URLs, and opening what they name.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use rbc_crypto::Keys;
use rbc_daemon::SystemRuntime;
use rbc_ledger::{EtcdLedger, EtcdOptions, EtcdTls, FileLedger, Ledger, Store};
use rbc_nimble::{Client, Coordinator, GrpcNetwork};
use rbc_node::Register;
use rbc_transport::ledger_identity;

use crate::cli::EtcdArgs;
use crate::config::Config;
use crate::exit::usage;
use crate::units::{host, parse_address, parse_hex, same_name};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LedgerUrl {
    /// The identity of the Nimble instance over the store, if there is one.
    pub(crate) nimble: Option<[u8; 32]>,
    pub(crate) store: StoreUrl,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StoreUrl {
    File(PathBuf),
    Etcd(Vec<String>),
}

impl FromStr for LedgerUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("nimble")) {
            Some((_, rest)) => {
                let (identity, store) = rest.split_once('/').ok_or_else(|| {
                    format!(
                        "{text:?} is not nimble://IDENTITY/STORE, as `rbc ledger init` prints it"
                    )
                })?;
                Ok(Self { nimble: Some(parse_hex(identity)?), store: store.parse()? })
            }
            None => Ok(Self { nimble: None, store: text.parse()? }),
        }
    }
}

impl FromStr for StoreUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        match (scheme.to_ascii_lowercase().as_str(), rest.strip_prefix("//")) {
            ("file", Some(path)) if path.starts_with('/') => Ok(Self::File(path.into())),
            ("file", _) if !rest.is_empty() => Ok(Self::File(rest.into())),
            ("etcd", Some(list)) => list
                .trim_end_matches('/')
                .split(',')
                .map(parse_address)
                .collect::<Result<_, _>>()
                .map(Self::Etcd),
            _ => Err(format!(
                "{text:?} is not a ledger or a store; write file:PATH or etcd://HOST:PORT[,HOST:PORT...]"
            )),
        }
    }
}

impl fmt::Display for LedgerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(identity) = self.nimble {
            write!(f, "nimble://{}/", hex::encode(identity))?;
        }
        match &self.store {
            StoreUrl::File(path) => write!(f, "file:{}", path.display()),
            StoreUrl::Etcd(endpoints) => write!(f, "etcd://{}", endpoints.join(",")),
        }
    }
}

impl StoreUrl {
    /// Whether one of etcd's endpoints has the same host as `address`.
    pub(crate) fn is_at(&self, address: &str) -> bool {
        let is_there = |endpoint: &String| same_name(host(endpoint), host(address));
        matches!(self, Self::Etcd(endpoints) if endpoints.iter().any(is_there))
    }
}

impl LedgerUrl {
    /// The same, with a relative path taken from `folder`.
    pub(crate) fn resolved(&self, folder: &Path) -> Self {
        match &self.store {
            StoreUrl::File(path) => {
                Self { store: StoreUrl::File(folder.join(path).components().collect()), ..*self }
            }
            StoreUrl::Etcd(_) => self.clone(),
        }
    }
}

/// The way to a ledger. Its files are read once, so that what a report states is what is trusted.
pub(crate) struct Access {
    pub(crate) url: LedgerUrl,
    /// The text of `etcd_ca`.
    pub(crate) etcd_authority: Option<String>,
    etcd_client: Option<(Vec<u8>, Vec<u8>)>,
    etcd_compact: bool,
    volume: String,
}

impl Access {
    pub(crate) fn read(config: &Config) -> anyhow::Result<Self> {
        let etcd = EtcdArgs {
            etcd_ca: config.etcd_ca.clone(),
            etcd_cert: config.etcd_cert.clone(),
            etcd_key: config.etcd_key.clone(),
        };
        Ok(Self {
            etcd_compact: config.etcd_compact.unwrap_or(true),
            volume: config.name.clone(),
            ..Self::new(&config.ledger, &etcd, &config.resolve(Path::new("")))?
        })
    }

    /// Without a volume. Paths are relative to `folder`.
    pub(crate) fn new(url: &LedgerUrl, etcd: &EtcdArgs, folder: &Path) -> anyhow::Result<Self> {
        let read = |path: &PathBuf| read(&folder.join(path));
        let etcd_client = match (&etcd.etcd_cert, &etcd.etcd_key, &etcd.etcd_ca) {
            (Some(certificate), Some(key), Some(_)) => {
                Some((read(certificate)?.into(), read(key)?.into()))
            }
            (None, None, _) => None,
            _ => {
                return Err(usage(
                    "a client certificate for etcd needs etcd_ca, etcd_cert and etcd_key",
                ));
            }
        };
        Ok(Self {
            url: url.resolved(folder),
            etcd_authority: etcd.etcd_ca.as_ref().map(read).transpose()?,
            etcd_client,
            etcd_compact: false,
            volume: String::new(),
        })
    }

    /// Call these inside a tokio runtime.
    pub(crate) fn store(&self, keys: Option<&Keys>) -> anyhow::Result<Arc<dyn Store>> {
        let endpoints = match &self.url.store {
            StoreUrl::File(path) => return Ok(Arc::new(FileLedger::new(path.clone()))),
            StoreUrl::Etcd(endpoints) => endpoints.clone(),
        };
        let tls = self.etcd_authority.as_ref().map(|authority| {
            // A node that keeps no secret on its disk has no other way to show who it is.
            let own = keys.map(|keys| ledger_identity(keys, &format!("rbc-{}", self.volume)));
            let client = self.etcd_client.clone().map(Ok).or(own).transpose()?;
            anyhow::Ok(EtcdTls { authority: authority.clone().into(), client })
        });
        let options = EtcdOptions { endpoints, tls: tls.transpose()?, compact: self.etcd_compact };
        Ok(Arc::new(EtcdLedger::new(options).map_err(usage)?))
    }

    pub(crate) fn open(&self, keys: &Keys) -> anyhow::Result<Arc<dyn Ledger>> {
        let store = self.store(Some(keys))?;
        let Some(identity) = self.url.nimble else { return Ok(store) };
        let coordinator = Coordinator::new(identity, store, Arc::new(GrpcNetwork::default()));
        Ok(Arc::new(Client::new(identity, &keys.owner_seed(), Arc::new(coordinator))))
    }

    /// Reads the volume's record.
    pub(crate) async fn register(&self, keys: Arc<Keys>) -> anyhow::Result<Register> {
        Ok(Register::open(self.open(&keys)?, &self.volume, keys, SystemRuntime::current()).await?)
    }
}

/// PEM text, without a BOM, blank lines, or space around its lines.
fn read(path: &Path) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(path)
        .map_err(|error| usage(format!("cannot read {}: {error}", path.display())))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    Ok(lines.filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect())
}
