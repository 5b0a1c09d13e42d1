//! Whether the key or the ledger lies within the host's reach, as far as a node can tell.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::statfs;

use super::{Finding, Verdict};
use crate::config::Config;
use crate::dm_crypt;
use crate::ledger::StoreUrl;

/// The numbers of tmpfs and ramfs.
const MEMORY_FILE_SYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58F6];

pub(super) fn key_permissions(file: &Path) -> Finding {
    let place = file.display();
    match file.metadata().map(|found| found.mode() & 0o777) {
        Ok(mode) if mode & 0o077 == 0 => {
            Verdict::Ok.on("key mode", format!("only its owner can read {place}"))
        }
        Ok(mode) => Verdict::Failed.on(
            "key mode",
            format!("{place} has mode {mode:o}, so others can get at it; run `chmod 600` on it"),
        ),
        Err(error) => Verdict::Failed.on("key mode", format!("cannot look at {place}: {error}")),
    }
}

pub(super) fn key_place(file: &Path, remedy: &str) -> Finding {
    let is_in_memory =
        statfs(file).is_ok_and(|at| MEMORY_FILE_SYSTEMS.contains(&(at.f_type as u32)));
    let danger = if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        "may come from a Secret, which whoever runs the cluster can read"
    } else if is_in_memory {
        return Verdict::Ok.on("key place", "it is in memory; keep swap off, or encrypted");
    } else if dm_crypt::holds(file) {
        return Verdict::Ok.on("key place", "it is on dm-crypt");
    } else {
        "is on a disk that the host can read, unless something that rbc cannot see encrypts it"
    };
    Verdict::Warning.on("key place", format!("{} {danger}; {remedy}", file.display()))
}

/// For a ledger that is nothing but its store.
pub(super) fn ledger_place(config: &Config) -> Finding {
    let is_on_a_node = config.nodes.values().any(|node| config.ledger.store.is_at(node));
    let danger = match &config.ledger.store {
        StoreUrl::File(_) => "the host can roll back a file, and the volume with it",
        StoreUrl::Etcd(_) if is_on_a_node => {
            "etcd runs on one of the volume's nodes, where the host can roll it back"
        }
        StoreUrl::Etcd(_) if config.etcd_ca.is_none() => {
            "without TLS, the host can answer in etcd's place and roll the volume back"
        }
        StoreUrl::Etcd(_) => {
            return Verdict::Ok.on(
                "ledger place",
                "etcd is elsewhere, behind TLS; that the host cannot reach it is yours to ensure",
            );
        }
    };
    let remedy = "use `rbc ledger init`, or an etcd out of the host's reach with etcd_ca";
    Verdict::Warning.on("ledger place", format!("{danger}; {remedy}"))
}
