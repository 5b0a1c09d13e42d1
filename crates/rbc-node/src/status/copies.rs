//! What probes show of the nodes' copies.

use rbc_recovery::{Blocked, Laggards, Record, Report, designate};

use crate::{Condition, FIRST_VERSION, NodeStatus, PeerError, Probed};

/// Whether its disk is kept because it has writes that `record` does not know of.
pub(crate) fn is_astray(record: &Record, report: &Report) -> bool {
    report.is_ahead_of(record) && report.live.is_none()
}

/// Whether a member that answered serves the volume.
pub(crate) fn is_served(record: &Record, probed: &[Probed]) -> bool {
    probed
        .iter()
        .any(|node| node.condition.serving && node.report.is_live_member(record.active.as_ref()))
}

/// Why no node that answered could open the volume without the operator, if none could.
pub(crate) fn needs_consent(record: &Record, probed: &[Probed]) -> Option<Blocked> {
    let reports: Vec<_> = probed.iter().map(|node| node.report.clone()).collect();
    let blocked = designate(record, reports.first()?, &reports, &Laggards::new()).err()?;
    (!matches!(blocked, Blocked::NewerElsewhere(_) | Blocked::Unusable)).then_some(blocked)
}

pub(crate) fn describe(
    record: &Record,
    name: &str,
    probed: &Result<Probed, PeerError>,
) -> NodeStatus {
    let (member, problem) = match probed {
        Err(error) => (false, Some(error.to_string())),
        Ok(node) if let Some(why) = node.why_absent(record) => {
            let is_member = node.report.is_live_member(record.active.as_ref());
            (is_member && node.report.fits(record), Some(why))
        }
        Ok(node) if node.condition.read_error.is_some() => {
            (true, node.condition.read_error.clone())
        }
        Ok(node) if node.condition.damaged_blocks > 0 => {
            (true, Some(format!("it has {} damaged blocks", node.condition.damaged_blocks)))
        }
        Ok(node) if node.report.is_flawed => {
            (true, Some("it needs a block or a tree page that it cannot read".into()))
        }
        Ok(node) => (true, (!node.condition.scrubbed).then(|| "it is scrubbing".into())),
    };
    let condition = probed.as_ref().ok().map(|node| &node.condition);
    let version = |it: &Condition| {
        if it.version.is_empty() { FIRST_VERSION.into() } else { it.version.clone() }
    };
    NodeStatus {
        name: name.to_owned(),
        member,
        complete: problem.is_none(),
        problem,
        lag_bytes: None,
        leaving: record.leaving.contains(name),
        standby: condition.is_some_and(|it| it.standby),
        version: condition.map(version),
        exposed: condition.map(|it| it.exposed.clone()).unwrap_or_default(),
    }
}
