//! Commands that a running node carries out: `detach`, `scrub` and `grow`.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::bail;
use rbc_config::Target;
use rbc_daemon::request::{Detach, Grow, Grown, Scrub, Scrubbed};

use crate::output::show_size;
use crate::progress::Progress;

const POLL: Duration = Duration::from_millis(20);
/// The longest that a node takes over a request that needs its disk, its peers or the ledger.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

pub(crate) fn detach(target: &Target, force: bool) -> anyhow::Result<()> {
    let status = target.status()?.node;
    let is_needed = status.own().is_some_and(|own| own.member);
    let has_other = status.nodes.iter().any(|node| node.complete && node.name != status.node);
    if status.stop_needs_consent && !force {
        bail!(
            "this node keeps running: {}. To stop it all the same, use --force",
            status.stop_reason.unwrap_or_default()
        );
    } else if is_needed && !has_other {
        warn!(
            "this node has the last live, complete copy. Keep its disk: the volume may not reopen without it"
        );
    } else if let Some(reason) = status.stop_reason.filter(|_| is_needed) {
        warn!("the volume needs this node: {reason}");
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

pub(crate) fn scrub(target: &Target) -> anyhow::Result<()> {
    let before = target.status()?.node.repaired_blocks;
    let Scrubbed(damaged) = scope(|scope| {
        let (scrub, mut bar) = (scope.spawn(|| target.ask(Scrub, None)), Progress::start());
        while !scrub.is_finished() {
            sleep(10 * POLL);
            if let Some(Ok(status)) = (!bar.is_hidden()).then(|| target.status()) {
                bar.advance("scrubbing", status.node.progress);
            }
        }
        scrub.join().expect("asking does not panic")
    })?;
    let repaired = target.status()?.node.repaired_blocks.saturating_sub(before);
    if damaged > 0 {
        bail!(
            "{damaged} blocks are damaged and could not be repaired ({repaired} were); start any node that is down and scrub again, or overwrite them"
        );
    }
    say!("The disk is intact. {repaired} blocks were repaired.");
    Ok(())
}

pub(crate) fn grow(target: &Target, blocks: Option<u64>) -> anyhow::Result<()> {
    let before = target.status()?.node.size;
    let Grown(blocks, online) = target.ask(Grow { blocks }, Some(PATIENCE))?;
    let next = match (before == Some(blocks * rbc_types::BLOCK_BYTES), online) {
        (true, _) => "That is what it had; enlarge every node's disk first.",
        (false, true) => {
            "Now grow the file system. An NBD client sees the size when it reconnects."
        }
        (false, false) => "The device shows it after the next `rbc detach` and `rbc attach`.",
    };
    say!("The volume has {}. {next}", show_size(blocks));
    Ok(())
}
