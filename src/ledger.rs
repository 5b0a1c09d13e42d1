//! Ledger URLs, and opening what they name.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use rbc_ledger::{EtcdLedger, EtcdOptions, EtcdTls, FileLedger, Ledger};

use crate::config::Config;
use crate::exit::usage;
use crate::units::parse_address;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum LedgerUrl {
    File(PathBuf),
    Etcd(Vec<String>),
}

impl FromStr for LedgerUrl {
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
                "{text:?} is not a ledger; write file:PATH or etcd://HOST:PORT[,HOST:PORT...]"
            )),
        }
    }
}

impl fmt::Display for LedgerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Etcd(endpoints) => write!(f, "etcd://{}", endpoints.join(",")),
        }
    }
}

/// Call it inside a tokio runtime.
pub(crate) fn open(config: &Config) -> anyhow::Result<Arc<dyn Ledger>> {
    let read = |path: &Path| {
        let path = config.resolve(path);
        std::fs::read(&path)
            .map_err(|error| usage(format!("cannot read {}: {error}", path.display())))
    };
    Ok(match &config.ledger {
        LedgerUrl::File(path) => Arc::new(FileLedger::new(config.resolve(path))),
        LedgerUrl::Etcd(endpoints) => {
            let client = match (&config.etcd_cert, &config.etcd_key, &config.etcd_ca) {
                (Some(certificate), Some(key), Some(_)) => Some((read(certificate)?, read(key)?)),
                (None, None, _) => None,
                _ => {
                    return Err(usage(
                        "a client certificate for etcd needs etcd_ca, etcd_cert and etcd_key",
                    ));
                }
            };
            let tls = config
                .etcd_ca
                .as_deref()
                .map(read)
                .transpose()?
                .map(|authority| EtcdTls { authority, client });
            let options = EtcdOptions {
                endpoints: endpoints.clone(),
                tls,
                compact: config.etcd_compact.unwrap_or(true),
            };
            Arc::new(EtcdLedger::new(options).map_err(usage)?)
        }
    })
}
