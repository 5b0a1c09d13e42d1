//! What a running node is asked to do: detach, restart, switch over, grow and recover.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::bail;
use rbc_daemon::request::{Detach, Grow, Grown, Recover, Restart, Switchover};
use rbc_node::{Outage, Terms};
use rbc_recovery::MAX_NODES;

use crate::error::{CommandError, usage};
use crate::names::same_name;
use crate::target::Target;

const POLL: Duration = Duration::from_millis(20);
/// The longest that a node takes over a request that needs its disk, its peers or the ledger.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

/// Returns once the node's process has gone. It can `warn` before it stops that.
pub fn detach(target: &Target, force: bool, warn: impl FnOnce(&str)) -> anyhow::Result<()> {
    let status = target.status()?.node;
    let is_needed = status.own().is_some_and(|own| own.member);
    let has_other = status.nodes.iter().any(|node| node.complete && node.name != status.node);
    if status.stop_needs_consent && !force {
        bail!(
            "this node keeps running: {}. To stop it all the same, use --force",
            status.stop_reason.unwrap_or_default()
        );
    } else if is_needed && !has_other {
        warn(
            "this node has the last live, complete copy. Keep its disk: the volume may not reopen without it",
        );
    } else if let Some(reason) = status.stop_reason.filter(|_| is_needed) {
        warn(&format!("the volume needs this node: {reason}"));
    }
    target.ask(Detach, Some(PATIENCE))?;
    // The disk and the port are free once the process has gone.
    let deadline = Instant::now() + PATIENCE;
    while target.run_dir.is_locked() {
        if Instant::now() > deadline {
            bail!(
                "the node has stopped, but its process has not ended; its disk may not be answering"
            );
        }
        sleep(POLL);
    }
    Ok(())
}

/// Returns once the next process runs, and has the device if there was one.
pub fn restart(target: &Target) -> anyhow::Result<()> {
    let had_device = target.status()?.device.is_some();
    match rbc_daemon::call(&target.run_dir, Restart, None) {
        Ok(outcome) => outcome.map_err(anyhow::Error::msg),
        Err(_) if had_device => bail!(
            "the node has ended in the restart, and its device has failed; see its log, unmount the device, and start the node"
        ),
        Err(_) => bail!("the node has ended in the restart; see its log, and start it"),
    }
}

/// Returns the new primary's name. It does not call the switchover off when `wait` has passed.
pub fn switch_over(target: &Target, to: &str, wait: Option<Duration>) -> anyhow::Result<String> {
    let (began, status) = (Instant::now(), target.status()?.node);
    let names = Vec::from_iter(status.nodes.iter().map(|node| &node.name));
    let to = match names.iter().find(|name| same_name(name, to)) {
        Some(name) => (*name).clone(),
        None if names.is_empty() => to.to_owned(),
        None => return Err(usage(format!("the volume has no node {to:?}; it has {names:?}"))),
    };
    match target.ask(Switchover { to: to.clone() }, wait) {
        Err(CommandError::Unanswered(_)) if wait.is_some_and(|wait| began.elapsed() >= wait) => {
            bail!("the switchover has not ended in time, and may yet; see `rbc status`")
        }
        outcome => Ok(outcome.map(|()| to)?),
    }
}

pub fn grow(target: &Target, blocks: Option<u64>) -> anyhow::Result<Grown> {
    Ok(target.ask(Grow { blocks }, Some(PATIENCE))?)
}

/// Returns what is offered and, with a `token`, consents to it.
pub fn recover(target: &Target, terms: Terms, token: Option<String>) -> anyhow::Result<Outage> {
    if terms.nodes.as_ref().is_some_and(|nodes| nodes.len() > MAX_NODES) {
        return Err(usage(format!("a volume has at most {MAX_NODES} nodes")));
    }
    // A node of the first release would ignore any terms, and offer something else.
    let is_old = |node: rbc_node::Status| node.record_version.is_none() && node.primary.is_some();
    if terms != Terms::default() && is_old(target.status()?.node) {
        bail!(
            "the running node is too old for these options; upgrade it by starting it again with this rbc"
        );
    }
    Ok(target.ask(Recover { token, terms }, Some(PATIENCE))?)
}
