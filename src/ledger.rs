//! Ledger URLs, and opening what they name.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use rbc_crypto::Keys;
use rbc_daemon::SystemRuntime;
use rbc_ledger::{EtcdLedger, EtcdOptions, EtcdTls, FileLedger, Ledger};
use rbc_node::Register;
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

/// The way to a volume's ledger. Its files are read once, so that what a report states is what is
/// trusted.
pub(crate) struct Access {
    url: LedgerUrl,
    /// The text of `etcd_ca`.
    pub(crate) etcd_authority: Option<String>,
    etcd_client: Option<(Vec<u8>, Vec<u8>)>,
    etcd_compact: bool,
    volume: String,
}

impl Access {
    pub(crate) fn read(config: &Config) -> anyhow::Result<Self> {
        let etcd_client = match (&config.etcd_cert, &config.etcd_key, &config.etcd_ca) {
            (Some(certificate), Some(key), Some(_)) => {
                Some((read(config, certificate)?.into(), read(config, key)?.into()))
            }
            (None, None, _) => None,
            _ => {
                return Err(usage(
                    "a client certificate for etcd needs etcd_ca, etcd_cert and etcd_key",
                ));
            }
        };
        Ok(Self {
            url: match &config.ledger {
                LedgerUrl::File(path) => LedgerUrl::File(config.resolve(path)),
                url => url.clone(),
            },
            etcd_authority: config.etcd_ca.as_ref().map(|path| read(config, path)).transpose()?,
            etcd_client,
            etcd_compact: config.etcd_compact.unwrap_or(true),
            volume: config.name.clone(),
        })
    }

    /// Call it inside a tokio runtime.
    pub(crate) fn open(&self, keys: &Keys) -> anyhow::Result<Arc<dyn Ledger>> {
        let endpoints = match &self.url {
            LedgerUrl::File(path) => return Ok(Arc::new(FileLedger::new(path.clone()))),
            LedgerUrl::Etcd(endpoints) => endpoints.clone(),
        };
        let tls = self.etcd_authority.as_ref().map(|authority| {
            // A node that keeps no secret on its disk has no other way to show who it is.
            let own = || ledger_identity(keys, &format!("rbc-{}", self.volume));
            let client = Some(self.etcd_client.clone().map_or_else(own, Ok)?);
            anyhow::Ok(EtcdTls { authority: authority.clone().into(), client })
        });
        let options = EtcdOptions { endpoints, tls: tls.transpose()?, compact: self.etcd_compact };
        Ok(Arc::new(EtcdLedger::new(options).map_err(usage)?))
    }

    /// Reads the volume's record.
    pub(crate) async fn register(&self, keys: Arc<Keys>) -> anyhow::Result<Register> {
        Ok(Register::open(self.open(&keys)?, &self.volume, keys, SystemRuntime::current()).await?)
    }
}

/// PEM text, without a BOM, blank lines, or space around its lines.
fn read(config: &Config, path: &Path) -> anyhow::Result<String> {
    let path = config.resolve(path);
    let text = std::fs::read_to_string(&path)
        .map_err(|error| usage(format!("cannot read {}: {error}", path.display())))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    Ok(lines.filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect())
}
