//! What rbc can tell is in the host's reach: the ledger or the key.
//!
//! Each check gives the danger and its remedy, or `None`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rbc_crypto::Keys;
use rbc_daemon::{Exposed, Exposure};
use rbc_endorser::{Voucher, Warrant};
use rbc_ledger::{Backend, LedgerError};
use rbc_nimble::{Coordinator, Roster};
use rustix::fs::statfs;

use crate::access::Access;
use crate::config::Config;
use crate::dm_crypt;
use crate::url::BackendUrl;

/// The numbers of tmpfs and ramfs.
const MEMORY_FILE_SYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58F6];
/// How often a server must turn a stranger away, because a broken connection looks like a refusal.
const REFUSALS: usize = 3;
const LEDGER_REMEDY: &str = "use a bucket at another provider, `rbc ledger init`, or an etcd out of the host's reach with TLS and client certificates";
pub(crate) const KEY_REMEDY: &str =
    "use attestation or --key-command, or keep it on dm-crypt or in memory";
pub(crate) const MACHINE_KEY_DANGER: &str = "the host can read an endorser's machine key, and so run an endorser of its own; make new keys on dm-crypt, and run `rbc ledger replace`";
pub(crate) const ETCD_KEY_REMEDY: &str = "use `rbc authority`, or keep it on dm-crypt";

/// What the configuration and the files that it names show.
pub(crate) fn of_files(config: &Config) -> Vec<Exposure> {
    let secrets = etcd_secrets(config).filter_map(|file| of_secret(&file, ETCD_KEY_REMEDY));
    let ledger = of_ledger(config).into_iter().chain(secrets).map(|it| (Exposed::Ledger, it));
    let keys = config.key_places().filter(|file| file.exists());
    let keys = keys.filter_map(|file| of_secret(&file, KEY_REMEDY));
    let has_test_root = config.attestation.as_ref().is_some_and(|it| it.test_root.is_some());
    let test_root = has_test_root.then(|| {
        "the policy trusts a test root, so whoever has its signer gets the key; remove test_root".into()
    });
    let has_signers =
        config.attestation.as_ref().is_some_and(|it| !it.pins.paravisor_signers.is_empty());
    let signers = has_signers.then(|| {
        "the policy admits any paravisor that its signers sign, and the host may be one of them; list `paravisors` instead".into()
    });
    let keys = keys.chain(test_root).chain(signers).map(|it| (Exposed::Key, it));
    ledger.chain(keys).map(|(what, detail)| Exposure { what, detail }).collect()
}

/// The key and the password with which an old record can be put into etcd, if that would do harm.
pub(crate) fn etcd_secrets(config: &Config) -> impl Iterator<Item = PathBuf> {
    let files = config.etcd_key.iter().chain(&config.etcd_password_file);
    files.filter(|_| config.ledger.nimble.is_none()).map(|file| config.resolve(file))
}

/// The `file` need not exist yet.
pub(crate) fn of_secret(file: &Path, remedy: &str) -> Option<String> {
    let there = file.ancestors().find(|path| path.exists()).unwrap_or(file);
    let is_in_memory =
        statfs(there).is_ok_and(|at| MEMORY_FILE_SYSTEMS.contains(&(at.f_type as u32)));
    let danger = if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        "may come from a Secret, which whoever runs the cluster can read"
    } else if is_in_memory || dm_crypt::holds(there) {
        return None;
    } else {
        "is on a disk that the host can read, unless something that rbc cannot see encrypts it"
    };
    Some(format!("{} {danger}; {remedy}", file.display()))
}

pub(crate) fn of_ledger(config: &Config) -> Option<String> {
    let is_on_a_node = config.nodes.values().any(|address| config.ledger.backend.is_at(address));
    let danger = match &config.ledger.backend {
        _ if config.ledger.nimble.is_some() => return None,
        BackendUrl::File(_) => "the host can roll back a file, and the volume with it",
        BackendUrl::Etcd(_) if is_on_a_node => {
            "etcd runs on one of the volume's nodes, where the host can roll it back"
        }
        BackendUrl::Etcd(_) if config.etcd_ca.is_none() => {
            "without TLS, the host can answer in etcd's place and roll the volume back"
        }
        BackendUrl::Bucket(url) if url.is_plain() => {
            "over plain HTTP, the host can answer in the bucket's place and roll the volume back"
        }
        BackendUrl::Bucket(_) if is_on_a_node => {
            "the bucket's server runs on one of the volume's nodes, where the host can roll it back"
        }
        BackendUrl::Etcd(_) | BackendUrl::Bucket(_) => return None,
    };
    Some(format!("{danger}; {LEDGER_REMEDY}"))
}

/// Both kinds of check. An error means that the ledger does not answer.
pub(crate) async fn of_new_ledger(config: &Config, keys: &Keys) -> anyhow::Result<Option<String>> {
    match of_ledger(config) {
        Some(danger) => Ok(Some(danger)),
        None => Ok(LedgerProbe::new(&Access::read(config)?, keys)?.run().await?),
    }
}

/// Finds what only the ledger itself can show. It holds none of the volume's keys.
pub(crate) enum LedgerProbe {
    Nimble(Coordinator),
    Server {
        /// What it means if strangers can write there.
        danger: &'static str,
        label: String,
        own: Arc<dyn Backend>,
        strangers: Arc<dyn Backend>,
    },
    /// The configuration has shown all.
    Needless,
}

impl LedgerProbe {
    pub(crate) fn new(access: &Access, keys: &Keys) -> anyhow::Result<Self> {
        let danger = match (access.url.nimble, &access.url.backend) {
            (Some(identity), _) => {
                return Ok(Self::Nimble(access.wiring(Some(keys))?.coordinator(identity)));
            }
            (None, BackendUrl::Etcd(_)) if access.authority.is_some() => {
                "etcd takes changes from anyone, so the host can put an old record into it; run it with --client-cert-auth, or turn its authentication on"
            }
            (None, BackendUrl::Bucket(url)) if !url.is_plain() => {
                "the bucket takes changes from anyone, so the host can put an old record into it; make it private"
            }
            _ => return Ok(Self::Needless),
        };
        let (own, strangers) = (access.backend(Some(keys))?, access.backend_for_strangers()?);
        Ok(Self::Server { danger, label: access.volume.clone(), own, strangers })
    }

    /// An error means that it cannot tell yet.
    pub(crate) async fn run(&self) -> Result<Option<String>, LedgerError> {
        Ok(match self {
            Self::Nimble(coordinator) => {
                let Roster { current, lineage, .. } = coordinator.roster().await?;
                match (current.mandate.view.voucher, lineage.map(|lineage| lineage.warrant)) {
                    (Voucher::TestRoot, _) => Some("the endorsers' policy trusts a test root, so they may be the host's; run them in confidential VMs, and use `rbc ledger refound --policy`".into()),
                    (_, Some(Warrant::Machines { is_exposed: true, .. })) => Some(MACHINE_KEY_DANGER.into()),
                    _ => None,
                }
            }
            Self::Server { danger, label, own, strangers } => {
                own.try_append(label).await?;
                for _ in 0..REFUSALS {
                    if strangers.try_append(label).await.is_ok() {
                        return Ok(Some((*danger).into()));
                    }
                    // A refusal counts only if the server was there to make it.
                    match own.read_latest(label, [0; 16]).await {
                        Ok(_) | Err(LedgerError::NotFound) => {}
                        Err(error) => return Err(error),
                    }
                }
                None
            }
            Self::Needless => None,
        })
    }
}
