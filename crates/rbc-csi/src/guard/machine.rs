//! Readies this machine for the end of its nodes and endorsers.

use anyhow::{Context, anyhow, ensure};
use rbc_config::Machine;
use rbc_daemon::request::{PrimaryUser, Status, Switchover};
use rbc_daemon::{DaemonStatus, RunDir};
use rbc_node::Role;

use super::options::GuardOptions;
use crate::control::ask;

/// What may stay.
pub(super) enum Leave {
    NoPrimary,
    /// Only these volumes' nodes will end, and their applications are not asked to.
    PrimariesInUse(Vec<String>),
}

/// Fails with what is in the way. `expected` is the volumes that should run here, and how many endorsers.
pub(super) async fn make_way(
    options: &GuardOptions,
    (volumes, endorsers): (Vec<String>, usize),
    leave: Leave,
) -> anyhow::Result<()> {
    let options = options.clone();
    let work = move || {
        let run_dir = |volume: &str| RunDir::new(&options.run_root, volume, &options.node);
        let can_reboot = || {
            let machine = Machine::look(Some(&options.run_root), Some(&options.node))?;
            ensure!(
                machine.count().1 >= endorsers && volumes.iter().all(|it| run_dir(it).is_locked()),
                "a pod here cannot be asked yet. If it is an endorser from rbc 0.1.0, replace it by hand"
            );
            let obstacles = machine.reboot_obstacles(None)?;
            ensure!(obstacles.is_empty(), obstacles.join("; "));
            Ok(())
        };
        can_reboot()?;
        let ending = match &leave {
            Leave::NoPrimary => &options.volumes,
            Leave::PrimariesInUse(ending) => ending,
        };
        for volume in ending.iter().filter(|it| run_dir(it).is_locked()) {
            let cleared = clear(&run_dir(volume), options.volumes.contains(volume), &leave);
            cleared.context(format!("volume {volume:?}"))?;
        }
        can_reboot()
    };
    tokio::task::spawn_blocking(work).await?
}

/// Moves the primary away, if it is here and should not be.
fn clear(node: &RunDir, may_move: bool, leave: &Leave) -> anyhow::Result<()> {
    let DaemonStatus { id, volume, node: status, .. } = ask(node, Status)?;
    if status.role != Role::Primary {
        return Ok(());
    }
    // rbc 0.1.0, which gives no id, can neither switch over nor say who has its device.
    ensure!(
        id.is_some(),
        "its primary runs rbc 0.1.0; stop the application, and delete that pod yourself"
    );
    if matches!(leave, Leave::PrimariesInUse(_)) && ask(node, PrimaryUser)?.is_some() {
        ensure!(
            may_move,
            "it is pinned and in use, so its application would not come back; stop that"
        );
        return Ok(());
    } else if !may_move {
        return Ok(());
    }
    let others = status.nodes.iter().filter(|it| it.name != status.node && it.complete);
    let mut refusal = anyhow!("no other node can be the primary");
    for to in others.map(|it| it.name.clone()) {
        match ask(node, Switchover { to: to.clone() }) {
            Ok(()) => {
                tracing::info!(event = "switchover", "node {to:?} is the primary of {volume:?}");
                return Ok(());
            }
            Err(error) => refusal = error,
        }
    }
    Err(refusal)
}
