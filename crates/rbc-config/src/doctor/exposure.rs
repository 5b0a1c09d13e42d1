//! Whether the key or the ledger lies within the host's reach, as far as a node can tell.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::finding::{Finding, Verdict};
use crate::config::Config;
use crate::exposure::{self, LedgerProbe};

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
    match exposure::of_secret(file, remedy) {
        Some(danger) => Verdict::Warning.on("key place", danger),
        None => Verdict::Ok.on("key place", "it is in memory, or on dm-crypt"),
    }
}

/// For a ledger that is nothing but its back end.
pub(super) async fn ledger_place(config: &Config, probe: Option<LedgerProbe>) -> Finding {
    let probed = match (exposure::of_ledger(config), probe) {
        (Some(danger), _) => Ok(Some(danger)),
        (None, Some(probe)) => probe.run().await,
        (None, None) => {
            let why = "it is elsewhere, behind TLS; to see whether it takes changes from anyone, this needs the key";
            return Verdict::Skipped.on("ledger place", why);
        }
    };
    match probed {
        Ok(Some(danger)) => Verdict::Warning.on("ledger place", danger),
        Ok(None) => Verdict::Ok.on(
            "ledger place",
            "it is elsewhere, behind TLS; that the host cannot reach it is yours to ensure",
        ),
        Err(error) => Verdict::Skipped.on("ledger place", format!("it must answer first: {error}")),
    }
}
