//! Chooses the state that a new ballot opens from.
//!
//! First comes the *floor*: an index of the active ballot that no completed flush is beyond. Any
//! authentic state of that ballot which is whole up to the floor is one that an honest disk could
//! have after a crash, so any will do.

use std::collections::BTreeMap;

use rbc_types::{Position, Reach, WriteIndex};

use crate::{Configuration, Member, Record, Report};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub source: Member,
    pub position: Position,
    /// The source must keep every write up to here, even as a damaged block.
    pub floor: WriteIndex,
    /// Every node has answered, and each one that has the state lacks a page of it.
    pub last_resort: bool,
    /// The other nodes that can reach `position` quickly. The rest catch up afterwards.
    pub backups: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Blocked {
    #[error(
        "freshness cannot be proved: too few members of the last configuration are running or were stopped in order"
    )]
    Unproved,
    #[error(
        "freshness cannot be proved: no disk that answered reaches write {0}, so they are behind, blank or damaged"
    )]
    Behind(WriteIndex),
    #[error(
        "node {0:?} has a newer state than this one, which may not be overwritten yet; take over there instead"
    )]
    NewerElsewhere(String),
    #[error("this node's disk has failed or is too small; replace it")]
    Unusable,
}

/// Plans a ballot for `proposer`. With probes this tells whether the ballot could finish. Only
/// with the record from MatchB and reports that came with promises is the plan safe to carry out.
pub fn designate(record: &Record, proposer: &Report, reports: &[Report]) -> Result<Plan, Blocked> {
    let active = record.active.as_ref();
    let fits =
        |report: &Report| report.capacity >= record.blocks.unwrap_or(proposer.capacity).max(1);
    let (floor, mut sources) = proved_sources(record, reports)
        .or_else(|blocked| consented_sources(record, reports).ok_or(blocked))?;
    if !fits(proposer) {
        return Err(Blocked::Unusable);
    }

    // A running member is trusted memory and has scrubbed or is scrubbing. A disk is neither.
    sources.sort_by_key(|(report, _, held)| {
        let is_live = report.is_live_member(active);
        (!report.lacks_page, *held >= floor, is_live, *held, *report == proposer)
    });
    let joins_cheaply = |report: &Report, source, position| {
        report.is_at(position) || report.can_replay(source, position, active)
    };
    let protected = proposer.is_protected(active);
    let (best, ..) = sources[sources.len() - 1];
    let reachable = sources
        .iter()
        .filter(|(source, ..)| source.lacks_page == best.lacks_page)
        .rfind(|(source, reach, _)| !protected || joins_cheaply(proposer, source, reach.position));
    let Some(&(source, Reach { position, .. }, _)) = reachable else {
        return Err(Blocked::NewerElsewhere(best.node.name.clone()));
    };
    // A proposer that cannot be overwritten needs the root to be its own.
    let stays = protected
        && proposer.is_at(position)
        && sources.iter().any(|(report, ..)| *report == proposer);
    let source = if stays { proposer } else { source };

    let others = reports.iter().filter(|report| {
        report.node.name != proposer.node.name && record.has_node(&report.node.name)
    });
    let backups = others.filter(|report| fits(report) && joins_cheaply(report, source, position));
    let whole = source.supply(position.ballot).map_or(floor, |(reach, _)| reach.whole);
    Ok(Plan {
        source: source.node.clone(),
        position,
        floor: if source.is_protected(active) { whole } else { floor },
        last_resort: best.lacks_page && reports.len() >= record.nodes.len(),
        backups: backups.map(|report| report.node.clone()).collect(),
    })
}

/// A floor, and the nodes (at least one) that can supply it, with their reach and held index.
type Sources<'a> = (WriteIndex, Vec<(&'a Report, Reach, WriteIndex)>);

fn proved_sources<'a>(record: &Record, reports: &'a [Report]) -> Result<Sources<'a>, Blocked> {
    let floor = match &record.active {
        Some(active) if !active.anchors_flushes(record.commit) => {
            fenced_floor(active, reports).ok_or(Blocked::Unproved)?
        }
        // MatchA has fenced it: the anchor cannot move again.
        _ => record.anchor().index,
    };
    // A backup that crashed can have a flushed write's record without its data. A member that is
    // away may have that write, or a later one in its place, which the new ballot would destroy.
    let has_answered = |member: &Member| reports.iter().any(|it| it.node.name == member.name);
    let are_all_here = record.active.iter().flat_map(Configuration::members).all(has_answered);
    sources(reports, record.anchor(), floor, |_| true)
        .filter(|(_, sources)| are_all_here || sources.iter().any(|(.., held)| *held >= floor))
        .ok_or(Blocked::Behind(floor))
}

fn consented_sources<'a>(record: &Record, reports: &'a [Report]) -> Option<Sources<'a>> {
    let consent = record.consent()?;
    sources(reports, consent.position, consent.held, |reach| reach.position == consent.position)
}

fn sources(
    reports: &[Report],
    within: Position,
    floor: WriteIndex,
    accept: impl Fn(&Reach) -> bool,
) -> Option<Sources<'_>> {
    let supplies = reports.iter().filter_map(|report| {
        report.supply(within.ballot).map(|(reach, held)| (report, reach, held))
    });
    let enough: Vec<_> =
        supplies.filter(|(_, reach, _)| reach.whole >= floor && accept(reach)).collect();
    (!enough.is_empty()).then_some((floor, enough))
}

/// The lowest floor that any sufficient set of answers proves. A flush has reached the primary and
/// `f` backups, so the primary's answer bounds it, and so does the highest of any `N - f`.
fn fenced_floor(active: &Configuration, reports: &[Report]) -> Option<WriteIndex> {
    // By identity, because a cloned disk repeats a mark.
    let answers: BTreeMap<_, _> = reports
        .iter()
        .flat_map(|report| report.answers(active))
        .filter_map(|answer| {
            Some((answer.identity, answer.standing.within(active.ballot())?.position.index))
        })
        .collect();
    let mut indexes: Vec<_> = answers.values().copied().collect();
    indexes.sort_unstable();
    let quorum = active.members().count() - active.f;
    indexes.get(quorum - 1).into_iter().chain(answers.get(&active.primary.identity)).min().copied()
}
