//! Ledger URLs, and opening what they name.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use rbc_crypto::Keys;
use rbc_ledger::{EtcdLedger, EtcdOptions, EtcdTls, FileLedger, Ledger};
use rbc_transport::ledger_identity;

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
pub(crate) fn open(config: &Config, keys: &Keys) -> anyhow::Result<Arc<dyn Ledger>> {
    let endpoints = match &config.ledger {
        LedgerUrl::File(path) => return Ok(Arc::new(FileLedger::new(config.resolve(path)))),
        LedgerUrl::Etcd(endpoints) => endpoints.clone(),
    };
    let authority = authority(config)?.map(|text| text.as_bytes().to_vec());
    let client = match (&config.etcd_cert, &config.etcd_key, &authority) {
        (Some(certificate), Some(key), Some(_)) => {
            Some((read(config, certificate)?.into(), read(config, key)?.into()))
        }
        // A node that keeps no secret on its disk has no other way to show who it is.
        (None, None, Some(_)) => Some(ledger_identity(keys, &format!("rbc-{}", config.name))?),
        (None, None, None) => None,
        _ => {
            return Err(usage(
                "a client certificate for etcd needs etcd_ca, etcd_cert and etcd_key",
            ));
        }
    };
    let tls = authority.map(|authority| EtcdTls { authority, client });
    let options = EtcdOptions { endpoints, tls, compact: config.etcd_compact.unwrap_or(true) };
    Ok(Arc::new(EtcdLedger::new(options).map_err(usage)?))
}

/// The text of `etcd_ca`. It is read only once, so that what a report states is what is trusted.
pub(crate) fn authority(config: &Config) -> anyhow::Result<Option<&str>> {
    let Some(path) = &config.etcd_ca else { return Ok(None) };
    if config.etcd_ca_text.get().is_none() {
        config.etcd_ca_text.set(read(config, path)?).ok();
    }
    Ok(config.etcd_ca_text.get().map(String::as_str))
}

/// PEM text, without a BOM, blank lines, or space around its lines.
fn read(config: &Config, path: &Path) -> anyhow::Result<String> {
    let path = config.resolve(path);
    let text = std::fs::read_to_string(&path)
        .map_err(|error| usage(format!("cannot read {}: {error}", path.display())))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    Ok(lines.filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect())
}
