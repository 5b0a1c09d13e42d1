//! Founding a new record, when the ledger has lost the volume's or has only an older one.
//!
//! The disks only suggest its terms. The operator confirms or states them (R13).

use futures::future::join_all;
use rbc_recovery::{
    BALLOT_MARGIN, Candidate, NodeEntry, RECORD_VERSION, Record, Report, Rollback, candidates,
};
use rbc_types::{BLOCK_BYTES, Ballot};

use super::survey::{Remedy, Survey, log_rollback};
use crate::context::Context;
use crate::slot::Entry;
use crate::{Founding, Outage, PeerError, RegisterError, Terms};

/// How often a fence is raised past the promise of an earlier founding that came to nothing.
const FENCE_ATTEMPTS: usize = 4;

/// What an operator does about a record that is lost under a volume in service.
pub(crate) const REMEDY_IN_SERVICE: &str = "put back the ledger's true contents. If they are gone, stop the application, run `rbc detach` on the primary, start that node again and run `rbc recover` there";

pub(super) async fn offer(
    cx: &Context,
    survey: &Survey,
    outage: &mut Outage,
    terms: &Terms,
    loss: String,
    lost: Entry,
) -> Result<Option<Remedy>, String> {
    for node in &survey.probed {
        let name = &node.report.node.name;
        if node.condition.serving {
            return Err(format!(
                "{loss}, but node {name:?} still serves the volume; {REMEDY_IN_SERVICE}"
            ));
        } else if node.condition.record_version < RECORD_VERSION {
            return Err(format!(
                "{loss}, and node {name:?} could not read a new one; upgrade it first"
            ));
        }
    }
    let candidates = candidates(survey.record.anchor().ballot, true, &survey.reports());
    outage.disks = survey.disks(&candidates);
    let Some(chosen) = outage.choose(candidates, terms, loss)? else { return Ok(None) };
    let known = survey.record.clone();
    let nodes = nodes_to_found(cx, survey, terms, &chosen)?;
    let mut leaving = known.leaving.clone();
    leaving.retain(|name| terms.nodes.is_none() && *name != cx.me.name);
    let staying = nodes.iter().filter(|node| !leaving.contains(&node.name)).count();
    let is_valid = |f: &usize| Record::choices_of_f(staying).contains(f);
    let mut record = Record {
        version: RECORD_VERSION,
        blocks: Some(size_to_found(cx, survey, terms, &chosen, &nodes).await?),
        f: terms.f.or(Some(known.f).filter(is_valid)).unwrap_or(staying - 1),
        commit: terms.commit.unwrap_or(known.commit),
        policies: cx.settings.policy.into_iter().collect(),
        ledger: cx.register.ledger_identity(),
        active: None,
        ..Record::clone(&known)
    };
    record.set_nodes(nodes, leaving);
    let last = if known.blocks.is_some() { known.sector_size } else { cx.settings.sector_size };
    record.set_sector_size(terms.sector_size.unwrap_or(last));
    record.validate().map_err(|error| error.to_string())?;
    let silent = outage.disks.iter().filter(|disk| !disk.answered);
    outage.founding = Some(Founding {
        size: record.size() * BLOCK_BYTES,
        sector_size: record.sector_size,
        f: record.f,
        commit: record.commit,
        nodes: record.nodes.iter().map(|node| node.name.clone()).collect(),
        primary: cx.me.name.clone(),
        silent: silent.map(|disk| disk.node.clone()).collect(),
        policy: cx.settings.policy,
    });
    if (chosen.position.ballot, chosen.held) < (known.anchor().ballot, known.anchor().index) {
        outage.warn_of_losses(&known, &chosen, cx.settings.block_on_backup_loss);
    }
    // The lost record may have had a consent in any ballot.
    outage.warn_of_longer_disks(&chosen, u64::MAX);
    if known.filling.is_some() {
        outage.warnings.push("the last record that is known shows a restore or an import under way. The volume will open as it is, so use it only if that has finished".into());
    }
    let is_chosen_astray =
        survey.report(&chosen.node.name).is_some_and(|it| it.is_ahead_of(&known));
    let is_recorded = |report: &&Report| report.supply(known.anchor().ballot).is_some();
    if is_chosen_astray && known.active.is_some() {
        let other = survey.reports().iter().find(is_recorded).map(|it| it.node.name.clone());
        let remedy =
            other.map_or("put back the true disks".into(), |other| format!("use `--from {other}`"));
        outage.warnings.push(format!(
                "if the ledger has not gone back, the chosen disk is from before it was founded anew, and would undo what was written since; {remedy} then"
            ));
    }
    let is_astray = |report: &&Report| report.is_ahead_of(&known) && report.node != chosen.node;
    if let Some(other) = survey.reports().iter().find(is_astray).filter(|_| !is_chosen_astray) {
        outage.warnings.push(format!(
                "the disk of node {other:?} has writes that the record does not know of, and would be overwritten; to keep those instead, use `--from {other}`",
                other = other.node.name
            ));
    }
    Ok(Some(Remedy::Found(chosen, record.into(), lost)))
}

/// By default those of the last record that is known, and any that has joined since.
fn nodes_to_found(
    cx: &Context,
    survey: &Survey,
    terms: &Terms,
    chosen: &Candidate,
) -> Result<Vec<NodeEntry>, String> {
    let needed = [&cx.me.name, &chosen.node.name];
    let belongs = |name: &String| match &terms.nodes {
        Some(stated) => stated.iter().any(|node| node.name == *name),
        None => {
            survey.record.has_node(name)
                || needed.contains(&name)
                || survey.report(name).is_some_and(|report| report.is_ahead_of(&survey.record))
        }
    };
    let nodes: Vec<_> = survey.asked.iter().filter(|node| belongs(&node.name)).cloned().collect();
    let has_no_address =
        |node: &&NodeEntry| node.address.is_none() && !cx.settings.nodes.contains(&node.name);
    if let Some(name) = needed.into_iter().find(|name| !belongs(name)) {
        Err(format!("node {name:?} is needed to reopen the volume, so --nodes must name it"))
    } else if let Some(NodeEntry { name, .. }) = nodes.iter().find(has_no_address) {
        Err(format!("node {name:?} has no address; give it with --nodes {name}=HOST:PORT"))
    } else {
        Ok(nodes)
    }
}

/// By default the last size that is known, or else what the smallest disk holds.
async fn size_to_found(
    cx: &Context,
    survey: &Survey,
    terms: &Terms,
    chosen: &Candidate,
    nodes: &[NodeEntry],
) -> Result<u64, String> {
    let name = &chosen.node.name;
    let source = cx.peers.get(&survey.entry(name));
    let written = cx.call(cx.timeouts.search, source.written()).await;
    let least =
        written.map_err(|error| format!("cannot tell what node {name:?} holds: {error}"))?.max(1);
    let capacity = |name: &str| survey.report(name).map(|report| report.capacity);
    let most = capacity(name).min(capacity(&cx.me.name)).unwrap_or_default();
    let smallest =
        nodes.iter().filter_map(|node| capacity(&node.name)).filter(|it| *it >= least).min();
    let known = survey.record.blocks.filter(|blocks| (least..=most).contains(blocks));
    match terms.blocks.or(known).or(smallest).unwrap_or(least) {
        blocks if blocks < least => Err(format!(
            "blocks are written up to byte {}, so the size cannot be less",
            least * BLOCK_BYTES
        )),
        blocks if blocks > most => Err(format!(
            "the size would be {} bytes, and this node's disk or the chosen one holds only {}; enlarge it, or run this on another node",
            blocks * BLOCK_BYTES,
            most * BLOCK_BYTES
        )),
        blocks => Ok(blocks),
    }
}

/// Fences the nodes that answered, and writes the record. This node is to `intend` to open the volume.
pub(super) async fn found(
    cx: &Context,
    survey: &Survey,
    chosen: &Candidate,
    mut record: Record,
    lost: &Entry,
    intend: impl FnOnce(Rollback),
) -> Result<(), String> {
    let ballot = fence(cx, survey).await?;
    record.found(ballot, &cx.me.name, chosen.position, chosen.held);
    let rollback = record.consent().copied();
    survey.tell(cx, &chosen.node, rollback).await?;
    rollback.map(intend);
    cx.register.found(lost, &record).await.map_err(|error| match error {
        RegisterError::Exists => {
            "the ledger's record has changed meanwhile; run `rbc recover` again".into()
        }
        error => format!("{error}; see `rbc status`"),
    })?;
    log_rollback(chosen);
    tracing::warn!(
        event = "record_founded",
        "the operator founded a new record, from ballot {ballot} on"
    );
    Ok(())
}

/// Returns a ballot that they have all promised.
async fn fence(cx: &Context, survey: &Survey) -> Result<Ballot, String> {
    let reports = survey.reports();
    let newest =
        reports.iter().map(Report::newest_ballot).fold(survey.record.highest_ballot(), Ballot::max);
    let mut ballot = newest.after(BALLOT_MARGIN, cx.ballot_tag());
    'attempts: for _ in 0..FENCE_ATTEMPTS {
        let promises = reports.iter().map(|report| async move {
            let peer = cx.peers.get(&survey.entry(&report.node.name));
            (report, cx.call(cx.timeouts.call, peer.promise(ballot)).await)
        });
        for (before, promised) in join_all(promises).await {
            let why = match promised {
                Ok(now) if (&now.node, now.offer) == (&before.node, before.offer) => continue,
                Ok(_) => "it has changed meanwhile".to_owned(),
                Err(PeerError::Superseded(higher)) => {
                    ballot = higher.after(1, cx.ballot_tag());
                    continue 'attempts;
                }
                Err(error) => error.to_string(),
            };
            return Err(format!(
                "cannot fence node {:?} ({why}); run `rbc recover` again",
                before.node.name
            ));
        }
        return Ok(ballot);
    }
    Err("another founding is under way; run `rbc recover` again".into())
}
