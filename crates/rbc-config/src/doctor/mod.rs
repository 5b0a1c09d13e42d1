//! Checks of this machine and of a volume. They change no disk, key or record.

mod atomic_writes;
mod exposure;
pub(crate) mod finding;
mod machine;
mod volume;

use std::io;
use std::path::Path;

use self::finding::Finding;
use crate::target::Target;

/// `locked` is how locking this process's memory went.
pub async fn examine(
    target: Option<&Target>,
    disk: Option<&Path>,
    locked: &io::Result<()>,
) -> Vec<Finding> {
    let mut findings = machine::examine(locked).await;
    findings.extend(match target {
        Some(target) => volume::examine(target, disk).await,
        None => volume::examine_without(disk).await,
    });
    findings
}
