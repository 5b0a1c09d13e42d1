//! The state that a node shows, and the reason for it.

use rbc_recovery::Blocked;

use super::findings::Findings;
use crate::primary::lease::READS_HELD;
use crate::{Condition, Probed, State};

pub(super) fn judge(findings: &Findings) -> (State, Option<String>) {
    let Findings { record, nodes, probed, blocked, ledger_error, is_lost, .. } = findings;
    let (is_open, health) = (findings.is_open, findings.health.clone());
    let Probed { report: own, condition } = &findings.own;
    let problems: Vec<_> = nodes
        .iter()
        .filter_map(|node| Some(format!("node {:?}: {}", node.name, node.problem.as_ref()?)))
        .collect();
    let problems = problems.join("; ");
    let (verdict, reason) = if let Some(failure) = health.failure {
        (State::Failed, format!("the disk failed: {failure}; replace it and start this node again"))
    } else if let Some(loss) = ledger_error.clone().filter(|_| *is_lost) {
        (if is_open { State::Degraded } else { State::NeedsConsent }, loss)
    } else if let Some(behind @ Blocked::RecordBehind(_)) = blocked {
        (State::NeedsConsent, format!("{behind}; put back its true contents, or run `rbc recover`"))
    } else if !record.has_node(&own.node.name) {
        (State::Failed, "this node was removed from the volume; stop it".to_owned())
    } else if record.blocks.is_some_and(|blocks| blocks > own.capacity) {
        (
            State::Failed,
            "the disk is too small for the volume; enlarge or replace it and start this node again"
                .to_owned(),
        )
    } else if let Some(blocked) = blocked {
        let is_absent = |name: &&str| !probed.iter().any(|node| node.report.node.name == *name);
        let members = record.members().map(|member| member.name.as_str());
        match &members.filter(is_absent).collect::<Vec<_>>()[..] {
            [] => (
                State::NeedsConsent,
                format!("{blocked}; put back the true disks, or run `rbc recover`"),
            ),
            absent if let Some(removed) = absent.iter().find(|name| !record.has_node(name)) => (
                State::Waiting,
                format!(
                    "{blocked}; add the removed node {removed:?} again with `rbc reconfigure`, or run `rbc recover`"
                ),
            ),
            absent => {
                (State::Waiting, format!("{blocked}; start {absent:?}, or run `rbc recover`"))
            }
        }
    } else if let Some(stall) = &condition.disk_stall {
        let verdict = if is_open { State::Degraded } else { State::Waiting };
        (verdict, format!("{stall}; mend or replace it"))
    } else if !is_open && condition.proposing && findings.is_copying {
        (State::Syncing, "this node is copying what its disk lacks".to_owned())
    } else if !is_open {
        let waiting = || match condition.proposing {
            true => "this node is opening the volume".to_owned(),
            false if probed.iter().any(|it| it.condition.standby) => format!(
                "the primary {:?} is not serving; if that lasts, a standby takes over",
                record.primary_name()
            ),
            false => format!(
                "the primary {:?} is not serving; start it, or run `rbc attach --takeover`",
                record.primary_name()
            ),
        };
        (
            State::Waiting,
            ledger_error.clone().or_else(|| findings.obstacle.clone()).unwrap_or_else(waiting),
        )
    } else if health.awaits_page {
        let writes = if health.is_full { "writes wait" } else { "writes will soon wait" };
        let cause = health.read_error.unwrap_or("it is not on this disk".into());
        (
            State::Degraded,
            format!(
                "{writes}, because a checkpoint needs a tree page that cannot be read ({cause}); mend the disk, start any node that is down, or see `rbc recover`"
            ),
        )
    } else if let Some(flawed) =
        probed.iter().find(|node| node.condition.serving && node.report.is_flawed)
    {
        let blocked = Blocked::Flawed(flawed.report.node.name.clone());
        (
            State::Degraded,
            format!(
                "{blocked}, so no other copy is overwritten with it; start any node that is down, or see `rbc recover`"
            ),
        )
    } else if let Some(error) = health.read_error {
        (State::Degraded, format!("{error}; if `rbc scrub` fails too, replace the disk"))
    } else if let Some(error) = ledger_error {
        let effect =
            if findings.reads_wait { READS_HELD } else { "flushes stop if they come to need it" };
        let rest = if problems.is_empty() { problems } else { format!("; {problems}") };
        (State::Degraded, format!("{error}; {effect}{rest}"))
    } else if let Some((node, error)) =
        probed.iter().find_map(|it| Some((&it.report.node, trouble(&it.condition)?)))
    {
        (State::Degraded, format!("node {:?}: {error}", node.name))
    } else if problems.is_empty() && !record.is_in_force() {
        (State::Syncing, "a ballot is changing the configuration".to_owned())
    } else if problems.is_empty() {
        return (State::Protected, None);
    } else {
        let mends = |node: &Probed| {
            node.condition.damaged_blocks == 0
                && node.condition.read_error.is_none()
                && node.condition.disk_stall.is_none()
                && node.report.fits(record)
        };
        let all_mending = probed.len() == nodes.len() && probed.iter().all(mends);
        let is_stranger = nodes.iter().any(|node| node.name == own.node.name && !node.member);
        let is_syncing = (all_mending || is_stranger) && !findings.has_astray;
        (if is_syncing { State::Syncing } else { State::Degraded }, problems)
    };
    (verdict, Some(reason))
}

/// What is wrong on a node besides its copy.
fn trouble(condition: &Condition) -> Option<&String> {
    condition.device_error.as_ref().or(condition.ledger_error.as_ref())
}
