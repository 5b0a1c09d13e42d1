//! Opening the ledger that a URL names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use rbc_crypto::Keys;
use rbc_daemon::SystemRuntime;
use rbc_endorser::Hash;
use rbc_ledger::{
    Backend, Compaction, EtcdLedger, EtcdLogin, EtcdOptions, EtcdTls, FileLedger, Ledger,
};
use rbc_nimble::{Client, Coordinator, GrpcNetwork, Network};
use rbc_node::{Register, Slot};
use rbc_transport::ledger_identity;

use crate::blocking::block_on;
use crate::bucket::credentials::Credentials;
use crate::config::Config;
use crate::error::usage;
use crate::ledger_files::LedgerFiles;
use crate::patient::Patient;
use crate::text::read_plain;
use crate::url::{BackendUrl, LedgerUrl};
use crate::{bucket, key, redact};

/// The ways to a Nimble ledger's back end and to its endorsers.
pub(crate) struct Wiring {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) network: Arc<dyn Network>,
}

/// The way to a ledger. Its files are read once, so that what a report states is what is trusted.
pub(crate) struct Access {
    pub(crate) url: LedgerUrl,
    /// The text of `bucket_ca` for a bucket, and otherwise of `etcd_ca`.
    pub(crate) authority: Option<String>,
    sealed_credentials: Option<String>,
    is_attested: bool,
    etcd_client: Option<(Vec<u8>, Vec<u8>)>,
    etcd_login: Option<EtcdLogin>,
    compaction: Compaction,
    pub(crate) volume: String,
    /// A node is not: it tries again by itself, and must see at once that the ledger is silent.
    pub(crate) is_patient: bool,
}

impl Access {
    pub(crate) fn read(config: &Config) -> anyhow::Result<Self> {
        let files = config.ledger_files();
        Ok(Self {
            compaction: match config.etcd_compact {
                None => Compaction::IfAlone,
                Some(true) => Compaction::Always,
                Some(false) => Compaction::Never,
            },
            volume: config.name.clone(),
            sealed_credentials: config.bucket_credentials.clone(),
            is_attested: config.is_attested(),
            ..Self::new(&config.ledger, &files, &config.resolve(Path::new("")))?
        })
    }

    /// Without a volume. Paths are relative to `folder`.
    pub(crate) fn new(url: &LedgerUrl, files: &LedgerFiles, folder: &Path) -> anyhow::Result<Self> {
        let read = |path: &PathBuf| read_pem(&folder.join(path));
        let etcd_client = match (&files.cert, &files.key, &files.ca) {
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
        let etcd_login = match (&files.user, &files.password_file, &files.ca) {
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
        let is_bucket = matches!(url.backend, BackendUrl::Bucket(_));
        Ok(Self {
            url: url.resolved(folder),
            authority: if is_bucket { &files.bucket_ca } else { &files.ca }
                .as_ref()
                .map(read)
                .transpose()?,
            sealed_credentials: None,
            is_attested: false,
            etcd_client,
            etcd_login,
            compaction: Compaction::Never,
            volume: String::new(),
            is_patient: true,
        })
    }

    /// The certificate and key, in PEM, of a node that keeps no secret on its disk.
    fn own_identity(&self, keys: &Keys) -> anyhow::Result<(String, String)> {
        Ok(ledger_identity(keys, &format!("rbc-{}", self.volume))?)
    }

    /// Call these inside a tokio runtime.
    pub(crate) fn backend(&self, keys: Option<&Keys>) -> anyhow::Result<Arc<dyn Backend>> {
        if let BackendUrl::Bucket(url) = &self.url.backend {
            // The variables may well be for a repository of snapshots.
            let credentials = match (&self.sealed_credentials, keys) {
                (Some(sealed), Some(keys)) => Credentials::open(sealed, url, keys)?,
                (Some(_), None) => Credentials::from_variables(url)
                    .context("bucket_credentials opens only with the volume's key")?,
                // At some servers they decide whose bucket of that name it is.
                (None, _) if self.is_attested && self.url.nimble.is_none() => {
                    return Err(usage(
                        "under an attestation policy, the configuration needs bucket_credentials; add what `rbc ledger credentials` prints",
                    ));
                }
                (None, _) => Credentials::from_variables(url)?,
            };
            return Ok(self.share(bucket::open(
                url,
                self.authority.as_deref(),
                Some(credentials),
            )?));
        }
        let needs_own = self.authority.is_some() && self.etcd_client.is_none();
        let own = keys.filter(|_| needs_own).map(|keys| self.own_identity(keys)).transpose()?;
        let own = own.map(|(certificate, key)| (certificate.into(), key.into()));
        self.backend_as(self.etcd_client.clone().or(own), self.etcd_login.clone())
    }

    /// As anyone could reach it.
    pub(crate) fn backend_for_strangers(&self) -> anyhow::Result<Arc<dyn Backend>> {
        self.backend_as(None, None)
    }

    /// With that `client` certificate and key, and that `login`, for etcd.
    fn backend_as(
        &self,
        client: Option<(Vec<u8>, Vec<u8>)>,
        login: Option<EtcdLogin>,
    ) -> anyhow::Result<Arc<dyn Backend>> {
        let endpoints = match &self.url.backend {
            BackendUrl::File(path) => return Ok(Arc::new(FileLedger::new(path.clone()))),
            BackendUrl::Bucket(url) => {
                return Ok(self.share(bucket::open(url, self.authority.as_deref(), None)?));
            }
            BackendUrl::Etcd(endpoints) => endpoints.clone(),
        };
        let tls = self.authority.clone().map(|it| EtcdTls { authority: it.into(), client, login });
        let options = EtcdOptions { endpoints, tls, compaction: self.compaction };
        Ok(self.share(EtcdLedger::new(options).map_err(usage)?))
    }

    fn share(&self, remote: impl Backend) -> Arc<dyn Backend> {
        let remote = Arc::new(remote);
        if self.is_patient { Arc::new(Patient(remote)) } else { remote }
    }

    pub(crate) fn wiring(&self, keys: Option<&Keys>) -> anyhow::Result<Wiring> {
        Ok(Wiring { backend: self.backend(keys)?, network: Arc::new(GrpcNetwork::default()) })
    }

    pub(crate) fn open(&self, keys: &Keys) -> anyhow::Result<Arc<dyn Ledger>> {
        let Some(identity) = self.url.nimble else { return Ok(self.backend(Some(keys))?) };
        let coordinator = self.wiring(Some(keys))?.coordinator(identity);
        Ok(Arc::new(Client::new(identity, &keys.owner_seed(), Arc::new(coordinator))))
    }

    pub(crate) fn slot(&self, keys: Arc<Keys>) -> anyhow::Result<Slot> {
        let (ledger, label) = (self.open(&keys)?, self.volume.clone());
        Ok(Slot { ledger, label, keys, runtime: SystemRuntime::current() })
    }

    /// Reads the volume's record.
    pub(crate) async fn register(&self, keys: Arc<Keys>) -> anyhow::Result<Register> {
        Ok(Register::open(self.slot(keys)?).await?)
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

/// The line of a configuration that has the bucket's credentials from this process's variables.
pub fn sealed_credentials(config: &Config) -> anyhow::Result<String> {
    let BackendUrl::Bucket(url) = &config.ledger.backend else {
        return Err(usage(format!("the ledger {} is not in a bucket", config.ledger)));
    };
    let (credentials, keys) = (Credentials::from_variables(url)?, key::require(config)?.keys);
    let line = Credentials::setting(&credentials.seal(url, &keys)?);
    let access = Access::read(config)?;
    block_on(async {
        let ledger =
            access.share(bucket::open(url, access.authority.as_deref(), Some(credentials))?);
        ledger.try_append(&config.name).await.context("these credentials do not work")
    })?;
    Ok(line)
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
