//! Commands that a running node carries out: `detach`, `restart`, `switchover`, `scrub` and `grow`.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::scope;
use std::time::Duration;

use anyhow::bail;
use rbc_config::Target;
use rbc_daemon::request::{Grown, Scrub, Scrubbed};

use crate::output::show_size;
use crate::progress::Progress;

const POLL: Duration = Duration::from_millis(200);

pub(crate) fn detach(target: &Target, force: bool) -> anyhow::Result<()> {
    rbc_config::detach(target, force, |warning| warn!("{warning}"))
}

pub(crate) fn restart(target: &Target) -> anyhow::Result<()> {
    rbc_config::restart(target)?;
    let status = target.status()?;
    let kept = status.device.map(|it| format!(", and serves {}", it.display())).unwrap_or_default();
    say!("Node {} has restarted with rbc {}{kept}.", target.node, status.version);
    Ok(())
}

pub(crate) fn switch_over(target: &Target, to: &str, wait: Option<Duration>) -> anyhow::Result<()> {
    rbc_config::switch_over(target, to, wait).map(|to| say!("Node {to} is the primary."))
}

pub(crate) fn scrub(target: &Target) -> anyhow::Result<()> {
    let before = target.status()?.node.repaired_blocks;
    let Scrubbed(damaged) = scope(|scope| {
        let ((done, outcome), mut bar) = (mpsc::channel(), Progress::start());
        scope.spawn(move || done.send(target.ask(Scrub, None)).ok());
        loop {
            match outcome.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                ended => break ended.expect("asking does not panic"),
            }
            if let Some(Ok(status)) = (!bar.is_hidden()).then(|| target.status()) {
                bar.advance("scrubbing", status.node.progress);
            }
        }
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
    let status = target.status()?;
    let restart = format!(
        "The device shows it after the next start of this node. Under systemd, run `systemctl restart rbc@{}`, which also restarts what uses the device. Otherwise unmount it, and run `rbc detach` and `rbc attach`. Then grow the file system.",
        status.volume
    );
    let Grown(blocks, online) = rbc_config::grow(target, blocks)?;
    let next = match (status.node.size == Some(blocks * rbc_types::BLOCK_BYTES), online) {
        (true, _) => "That is what it had; enlarge every node's disk first.",
        (false, _) if status.node.filling => "Now go on with the restore or the import.",
        (false, true) => {
            "Now grow the file system. An NBD client sees the size when it reconnects."
        }
        (false, false) => &restart,
    };
    say!("The volume has {}. {next}", show_size(blocks));
    Ok(())
}
