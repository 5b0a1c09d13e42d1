//! The states that an operator could consent to, when none can be proved fresh.

use rbc_types::{Ballot, Offer, Position, WriteIndex};

use crate::{Member, Record, Report, Rollback};

/// What one node's disk has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub node: Member,
    pub position: Position,
    pub held: WriteIndex,
    pub is_flawed: bool,
}

/// The disks that have any state of the volume, best first. If the record `is_lost`, a ballot after
/// the `active` one may have been the last.
///
/// They rank by the data that they hold and not by their last record: a backup's journal can run
/// ahead of the primary's while it still lacks the data of a flushed write.
pub fn candidates(active: Ballot, is_lost: bool, reports: &[Report]) -> Vec<Candidate> {
    // A founding may have left behind a ballot with the active one's number.
    let rank = |ballot: Ballot| (ballot.number(), ballot == active, ballot);
    let is_past = |ballot: &Ballot| *ballot > Ballot(0) && (is_lost || *ballot <= active);
    let candidate = |report: &Report| {
        let Offer { standing, held } = report.offer?;
        // A disk that does not hold its opening batch was never a member of that ballot.
        let is_idle = standing.parent.is_some() && held < standing.head.position.index && is_lost;
        let ballots = standing.reaches().skip(usize::from(is_idle)).map(|it| it.position.ballot);
        let (reach, held) = report.supply(ballots.filter(is_past).max_by_key(|it| rank(*it))?)?;
        let (node, is_flawed) = (report.node.clone(), report.is_flawed);
        Some(Candidate { node, position: reach.position, held, is_flawed })
    };
    let mut candidates: Vec<_> = reports.iter().filter_map(candidate).collect();
    // The newest ballot began with its parent's data, so any disk that has been in the parent can
    // have more of it than one that took the opening batch and lacks data from before.
    let ballots = candidates.iter().map(|it| it.position.ballot);
    let newest = ballots.max_by_key(|it| rank(*it)).unwrap_or_default();
    let standings = reports.iter().filter_map(|report| Some(report.offer?.standing));
    let parent = standings.filter(|it| it.head.position.ballot == newest).find_map(|it| it.parent);
    // Not up to `whole`, which says only what one disk has dropped.
    let inherited = |node: &Member| {
        let (parent, report) = (parent?.position, reports.iter().find(|it| it.node == *node)?);
        Some((rank(newest), report.supply(parent.ballot)?.1.min(parent.index)))
    };
    candidates.sort_by_key(|Candidate { node, position, held, is_flawed }| {
        let own = (rank(position.ballot), *held);
        std::cmp::Reverse((inherited(node).max(Some(own)), own, !is_flawed, position.index))
    });
    candidates
}

impl Candidate {
    /// The entry that consent to this candidate would add to `record`.
    pub fn rollback(&self, record: &Record) -> Rollback {
        Rollback { anchor: record.anchor(), position: self.position, held: self.held }
    }
}
