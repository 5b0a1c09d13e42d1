//! What it would cost to stop this node now.

use rbc_types::FinalMark;

use super::copies::needs_consent;
use super::findings::Findings;
use crate::Probed;

/// Why it should not be stopped, if it should not.
pub(super) fn reason(
    findings: &Findings,
    needs_consent: bool,
    blocks_flushes: bool,
) -> Option<String> {
    let Findings { record, nodes, ledger_error, own, .. } = findings;
    let others = nodes.iter().filter(|node| node.name != own.report.node.name);
    let is_backup = !own.condition.serving
        && nodes.iter().any(|node| node.name == own.report.node.name && node.member);
    // Without this backup, the members are the primary and one backup less than these.
    let leaves_too_few =
        is_backup && others.clone().filter(|node| node.member).count() <= record.next_f();
    Some(if needs_consent {
        "what this process remembers would be lost, and the volume may then need your consent to reopen; reopen it first, as the reason says".into()
    } else if nodes.len() == 1 && record.has_node(&own.report.node.name) {
        "it has the only copy, so the volume is away until it is back".into()
    } else if !others.clone().any(|node| node.complete) {
        "no other node has a live, complete copy".into()
    } else if ledger_error.is_some() || findings.ledger_warning.is_some() {
        "mend the ledger first, because the volume would need it to go on".into()
    } else if let Some(stall) = &own.condition.disk_stall {
        format!(
            "{stall}, so a stop would count as a crash. Another node has a complete copy, so go on only to mend the disk"
        )
    } else if findings.is_open && leaves_too_few && blocks_flushes {
        "flushes would wait until it is back, because on_backup_loss is \"block\"".into()
    } else {
        return None;
    })
}

/// A consent that was given ends with the process, and so does an answer that no final mark keeps.
pub(super) fn would_need_consent(Findings { record, probed, own, health, .. }: &Findings) -> bool {
    let has_disk = health.failure.is_none() && own.condition.disk_stall.is_none();
    let restart = |mut node: Probed| {
        let report = &mut node.report;
        if report.node == own.report.node {
            let mark = report
                .live
                .take()
                .map(|standing| FinalMark { identity: own.report.node.identity, standing });
            report.marks.extend(mark.filter(|_| has_disk));
            report.consent = None;
        }
        node
    };
    let afterwards = Vec::from_iter(probed.iter().cloned().map(restart));
    // Its answer may be what the disk of a node that is down will need.
    let is_primarys = |mark: &FinalMark| {
        record.active.as_ref().is_some_and(|it| it.primary.identity == mark.identity)
    };
    let loses_its_answer = !has_disk
        && !probed.iter().flat_map(|node| &node.report.marks).any(is_primarys)
        && own.report.is_live_member(record.active.as_ref())
        && record.active.as_ref().is_some_and(|it| !it.anchors_flushes(record.commit));
    needs_consent(record, &afterwards).is_some()
        && (loses_its_answer || needs_consent(record, probed).is_none())
}
