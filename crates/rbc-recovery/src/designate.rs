//! Chooses the state that a new ballot opens from.
//!
//! First comes the *floor*: an index of the active ballot that no completed flush is beyond. Any
//! authentic state of that ballot which is whole up to the floor is one that an honest disk could
//! have after a crash, so any will do.

use std::collections::BTreeMap;

use rbc_types::{Identity, Position, Reach, WriteIndex};

use crate::{Configuration, Member, Record, Report, Rollback};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub source: Member,
    pub position: Position,
    /// The source must keep every write up to here, even as a damaged block.
    pub floor: WriteIndex,
    /// The other nodes that can reach `position` quickly. The rest catch up afterwards.
    pub backups: Vec<Member>,
    /// The nodes that sit out with another state of the same ballot. The source must be able to
    /// read all in which it differs from them (R16).
    pub passed_over: Vec<Member>,
    /// Some state that may be as good is left behind, here or on a member that did not answer.
    pub(crate) leaves_a_state: bool,
    /// Running members prove the floor, so the proposer's disk may be overwritten whatever marks
    /// it has (R10).
    pub(crate) ignores_own_mark: bool,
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
    #[error(
        "the ledger's record is older than the disk of node {0:?}, so the ledger has gone back"
    )]
    RecordBehind(String),
    #[error("the best copy, on node {0:?}, has damage that no running node can repair")]
    Flawed(String),
    #[error("this node's disk has failed or is too small; replace it")]
    Unusable,
}

/// How a node has kept a proposer waiting. That makes it a later choice as the source, and no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lag {
    /// It has taken long to settle.
    Slow,
    /// Its disk hangs, or it has fallen silent.
    Stalled,
}

pub type Laggards = BTreeMap<Identity, Lag>;

/// Plans a ballot for `proposer`. With probes this tells whether the ballot could finish. Only
/// with the record from MatchB and reports that came with promises is the plan safe to carry out.
pub fn designate(
    record: &Record,
    proposer: &Report,
    reports: &[Report],
    laggards: &Laggards,
) -> Result<Plan, Blocked> {
    let active = record.active.as_ref();
    let fits =
        |report: &Report| report.capacity >= record.blocks.unwrap_or(proposer.capacity).max(1);
    if let Some(ahead) = reports.iter().find(|report| report.is_ahead_of(record)) {
        return Err(Blocked::RecordBehind(ahead.node.name.clone()));
    }
    let proved = proved_sources(record, reports);
    let is_sound = |(_, sources): &Sources| sources.iter().any(|(report, ..)| !report.is_flawed);
    let consented =
        consented_sources(record, reports).filter(|_| !proved.as_ref().is_ok_and(is_sound));
    let (floor, mut sources) = consented.map_or(proved, Ok)?;

    // A running member is trusted memory and has scrubbed or is scrubbing. A disk is neither.
    sources.sort_by_key(|(report, _, held)| {
        let is_live = report.is_live_member(active);
        let lags = |lag| laggards.get(&report.node.identity) == Some(&lag);
        let is_prompt = (!lags(Lag::Stalled), is_live, !lags(Lag::Slow));
        (!report.is_flawed, *held >= floor, is_prompt, *held, *report == proposer)
    });
    let joins_cheaply = |report: &Report, source, position| {
        report.is_at(position) || report.can_replay(source, position, active)
    };
    let protected = proposer.is_protected(active);
    let (best, best_reach, _) = sources[sources.len() - 1];
    if best.is_flawed {
        return Err(Blocked::Flawed(best.node.name.clone()));
    }
    if !fits(proposer) {
        return Err(Blocked::Unusable);
    }
    let ignores_own_mark = protected
        && !proposer.is_live_member(active)
        && !proposer.is_at(best_reach.position)
        && best.is_live_member(active)
        && live_floor(record, reports).is_some_and(|floor| best_reach.whole >= floor);
    let protected = protected && !ignores_own_mark;
    let reachable = sources
        .iter()
        .filter(|(source, ..)| !source.is_flawed)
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
    let backups: Vec<_> = backups.map(|report| report.node.clone()).collect();
    let takes_part =
        |node: &Member| [&proposer.node, &source.node].contains(&node) || backups.contains(node);
    // One below the floor may have every flushed write too, although only a consent could use it,
    // and a flawed one may have lost less than the source.
    let would_do = |report: &&Report| report.supply(position.ballot).is_some();
    let passed_over = reports.iter().filter(would_do).map(|report| report.node.clone());
    let passed_over: Vec<_> = passed_over.filter(|node| !takes_part(node)).collect();
    Ok(Plan {
        source: source.node.clone(),
        position,
        floor,
        leaves_a_state: !passed_over.is_empty() || !are_all_here(record, reports),
        backups,
        passed_over,
        ignores_own_mark,
    })
}

fn are_all_here(record: &Record, reports: &[Report]) -> bool {
    let has_answered = |member: &Member| reports.iter().any(|it| it.node.name == member.name);
    record.members().all(has_answered)
}

fn proved_floor(record: &Record, reports: &[Report]) -> Option<WriteIndex> {
    match &record.active {
        Some(active) if !active.anchors_flushes(record.commit) => fenced_floor(active, reports),
        // MatchA has fenced it: the anchor cannot move again.
        _ => Some(record.anchor().index),
    }
}

/// The floor that holds without any final mark.
fn live_floor(record: &Record, reports: &[Report]) -> Option<WriteIndex> {
    let unmarked = reports.iter().map(|report| Report { marks: Vec::new(), ..report.clone() });
    proved_floor(record, &Vec::from_iter(unmarked))
}

/// A floor, and the nodes (at least one) that can supply it, with their reach and held index.
type Sources<'a> = (WriteIndex, Vec<(&'a Report, Reach, WriteIndex)>);

fn proved_sources<'a>(record: &Record, reports: &'a [Report]) -> Result<Sources<'a>, Blocked> {
    let floor = proved_floor(record, reports).ok_or(Blocked::Unproved)?;
    // A backup that crashed can have a flushed write's record without its data. A member that is
    // away may have that write, or a later one in its place, which the new ballot would destroy.
    // One whose disk has failed may also answer with a write that no disk took and no flush covers.
    let has_failed = |it: &Report| it.is_live_member(record.active.as_ref()) && it.capacity == 0;
    let are_all_here = are_all_here(record, reports) && !reports.iter().any(has_failed);
    let has_data = |report: &Report| {
        report.supply(record.anchor().ballot).is_some_and(|(_, held)| held >= floor)
    };
    sources(reports, record.anchor(), floor, |report, _| are_all_here || has_data(report))
        .ok_or(Blocked::Behind(floor))
}

fn consented_sources<'a>(record: &Record, reports: &'a [Report]) -> Option<Sources<'a>> {
    let is_carried = |consent: &&Rollback| reports.iter().any(|it| it.consent == Some(**consent));
    let consent = record.consent().filter(is_carried)?;
    sources(reports, consent.position, consent.held, |_, reach| reach.position == consent.position)
}

fn sources(
    reports: &[Report],
    within: Position,
    floor: WriteIndex,
    accept: impl Fn(&Report, &Reach) -> bool,
) -> Option<Sources<'_>> {
    let supplies = reports.iter().filter_map(|report| {
        report.supply(within.ballot).map(|(reach, held)| (report, reach, held))
    });
    let enough: Vec<_> = supplies
        .filter(|(report, reach, _)| reach.whole >= floor && accept(report, reach))
        .collect();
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
