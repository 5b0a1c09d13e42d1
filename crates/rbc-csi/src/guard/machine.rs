//! Readies this machine for the end of its nodes and endorsers.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rbc_config::Machine;
use rbc_daemon::RunDir;
use rbc_daemon::request::{PrimaryUser, Request, Status, Switchover};
use rbc_node::Role;

use super::options::GuardOptions;

const PATIENCE: Duration = Duration::from_secs(60);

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
        for volume in options.volumes.iter().filter(|it| volumes.contains(it)) {
            move_primary(&run_dir(volume), volume, &leave).context(format!("volume {volume:?}"))?;
        }
        can_reboot()
    };
    tokio::task::spawn_blocking(work).await?
}

fn move_primary(node: &RunDir, volume: &String, leave: &Leave) -> anyhow::Result<()> {
    let status = ask(node, Status)?;
    let may_stay = match leave {
        _ if status.node.role != Role::Primary => true,
        Leave::NoPrimary => false,
        // rbc 0.1.0, which gives no id, has no switchover.
        Leave::PrimariesInUse(ending) => {
            !ending.contains(volume) || status.id.is_none() || ask(node, PrimaryUser)?.is_some()
        }
    };
    if may_stay {
        return Ok(());
    }
    let status = status.node;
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

fn ask<R: Request>(node: &RunDir, request: R) -> anyhow::Result<R::Reply> {
    let reply = rbc_daemon::call(node, request, Some(PATIENCE));
    reply.context("its node here does not answer")?.map_err(|why| anyhow!(why))
}
