//! Opening the ledger that a URL names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rbc_crypto::Keys;
use rbc_daemon::SystemRuntime;
use rbc_endorser::Hash;
use rbc_ledger::{
    Backend, Compaction, EtcdLedger, EtcdLogin, EtcdOptions, EtcdTls, FileLedger, Ledger,
};
use rbc_nimble::{Client, Coordinator, GrpcNetwork, Network};
use rbc_node::Register;
use rbc_transport::ledger_identity;

use crate::config::Config;
use crate::error::usage;
use crate::text::read_plain;
use crate::url::{BackendUrl, LedgerUrl};
use crate::{key, redact};

/// PEM files for TLS to etcd, and a user there.
pub struct EtcdFiles {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
}

/// The ways to a Nimble ledger's back end and to its endorsers.
pub(crate) struct Wiring {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) network: Arc<dyn Network>,
}

/// The way to a ledger. Its files are read once, so that what a report states is what is trusted.
pub(crate) struct Access {
    pub(crate) url: LedgerUrl,
    /// The text of `etcd_ca`.
    pub(crate) etcd_authority: Option<String>,
    etcd_client: Option<(Vec<u8>, Vec<u8>)>,
    etcd_login: Option<EtcdLogin>,
    compaction: Compaction,
    pub(crate) volume: String,
}

impl Access {
    pub(crate) fn read(config: &Config) -> anyhow::Result<Self> {
        let etcd = EtcdFiles {
            ca: config.etcd_ca.clone(),
            cert: config.etcd_cert.clone(),
            key: config.etcd_key.clone(),
            user: config.etcd_user.clone(),
            password_file: config.etcd_password_file.clone(),
        };
        Ok(Self {
            compaction: match config.etcd_compact {
                None => Compaction::IfAlone,
                Some(true) => Compaction::Always,
                Some(false) => Compaction::Never,
            },
            volume: config.name.clone(),
            ..Self::new(&config.ledger, &etcd, &config.resolve(Path::new("")))?
        })
    }

    /// Without a volume. Paths are relative to `folder`.
    pub(crate) fn new(url: &LedgerUrl, etcd: &EtcdFiles, folder: &Path) -> anyhow::Result<Self> {
        let read = |path: &PathBuf| read_pem(&folder.join(path));
        let etcd_client = match (&etcd.cert, &etcd.key, &etcd.ca) {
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
        let etcd_login = match (&etcd.user, &etcd.password_file, &etcd.ca) {
            (Some(user), Some(file), Some(_)) => {
                Some(EtcdLogin { user: user.clone(), password: read_password(&folder.join(file))? })
            }
            (None, None, _) => None,
            _ => {
                return Err(usage(
                    "a user for etcd needs etcd_user, etcd_password_file and etcd_ca, because a password is sent only over TLS",
                ));
            }
        };
        Ok(Self {
            url: url.resolved(folder),
            etcd_authority: etcd.ca.as_ref().map(read).transpose()?,
            etcd_client,
            etcd_login,
            compaction: Compaction::Never,
            volume: String::new(),
        })
    }

    /// The certificate and key, in PEM, of a node that keeps no secret on its disk.
    fn own_identity(&self, keys: &Keys) -> anyhow::Result<(String, String)> {
        Ok(ledger_identity(keys, &format!("rbc-{}", self.volume))?)
    }

    /// Call these inside a tokio runtime.
    pub(crate) fn backend(&self, keys: Option<&Keys>) -> anyhow::Result<Arc<dyn Backend>> {
        let needs_own = self.etcd_authority.is_some() && self.etcd_client.is_none();
        let own = keys.filter(|_| needs_own).map(|keys| self.own_identity(keys)).transpose()?;
        let own = own.map(|(certificate, key)| (certificate.into(), key.into()));
        self.backend_as(self.etcd_client.clone().or(own), self.etcd_login.clone())
    }

    /// With that `client` certificate and key and that `login`, or as anyone could.
    pub(crate) fn backend_as(
        &self,
        client: Option<(Vec<u8>, Vec<u8>)>,
        login: Option<EtcdLogin>,
    ) -> anyhow::Result<Arc<dyn Backend>> {
        let endpoints = match &self.url.backend {
            BackendUrl::File(path) => return Ok(Arc::new(FileLedger::new(path.clone()))),
            BackendUrl::Etcd(endpoints) => endpoints.clone(),
        };
        let tls =
            self.etcd_authority.clone().map(|it| EtcdTls { authority: it.into(), client, login });
        let options = EtcdOptions { endpoints, tls, compaction: self.compaction };
        Ok(Arc::new(EtcdLedger::new(options).map_err(usage)?))
    }

    pub(crate) fn wiring(&self, keys: Option<&Keys>) -> anyhow::Result<Wiring> {
        Ok(Wiring { backend: self.backend(keys)?, network: Arc::new(GrpcNetwork::default()) })
    }

    pub(crate) fn open(&self, keys: &Keys) -> anyhow::Result<Arc<dyn Ledger>> {
        let Some(identity) = self.url.nimble else { return Ok(self.backend(Some(keys))?) };
        let coordinator = self.wiring(Some(keys))?.coordinator(identity);
        Ok(Arc::new(Client::new(identity, &keys.owner_seed(), Arc::new(coordinator))))
    }

    /// Reads the volume's record.
    pub(crate) async fn register(&self, keys: Arc<Keys>) -> anyhow::Result<Register> {
        Ok(Register::open(self.open(&keys)?, &self.volume, keys, SystemRuntime::current()).await?)
    }
}

impl Wiring {
    pub(crate) fn coordinator(&self, identity: Hash) -> Coordinator {
        Coordinator::new(identity, self.backend.clone(), self.network.clone())
    }
}

/// Reads the volume's record, with the key that this machine has.
pub(crate) async fn register(config: &Config) -> anyhow::Result<Register> {
    Access::read(config)?.register(key::require(config)?.keys).await
}

/// The volume's client certificate, in PEM, for etcd to trust.
pub fn client_certificate(config: &Config) -> anyhow::Result<String> {
    let keys = key::require(config)?.keys;
    Ok(Access::read(config)?.own_identity(&keys)?.0)
}

/// PEM text, without a BOM, blank lines, or space around its lines.
fn read_pem(path: &Path) -> anyhow::Result<String> {
    let text = read_plain(path)
        .map_err(|error| usage(format!("cannot read {}: {error}", path.display())))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    Ok(lines.filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect())
}

/// Without a BOM or the end of its line.
fn read_password(path: &Path) -> anyhow::Result<String> {
    // The password itself may have been given, so no error shows a path.
    let text = read_plain(path)
        .map_err(|error| usage(format!("cannot read etcd_password_file: {error}")))?;
    redact::note(text.as_bytes());
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        "" => Err(usage("etcd_password_file is empty; put the password into it")),
        password => Ok(password.to_owned()),
    }
}
