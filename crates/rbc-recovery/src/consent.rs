//! The states that an operator could consent to, when none can be proved fresh.

use rbc_types::{Ballot, Position, WriteIndex};

use crate::{Record, Report, Rollback};

/// What one node's disk has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub node: String,
    pub position: Position,
    pub held: WriteIndex,
}

/// The disks that have any state of the volume, best first.
///
/// They rank by the data that they hold and not by their last record: a backup's journal can run
/// ahead of the primary's while it still lacks the data of a flushed write.
pub fn candidates(record: &Record, reports: &[Report]) -> Vec<Candidate> {
    let candidate = |report: &Report| {
        let ballots = report.offer?.standing.reaches().map(|reach| reach.position.ballot);
        let ballot =
            ballots.filter(|ballot| (Ballot(1)..=record.anchor().ballot).contains(ballot)).max()?;
        let (reach, held) = report.supply(ballot)?;
        Some(Candidate { node: report.node.name.clone(), position: reach.position, held })
    };
    let mut candidates: Vec<_> = reports.iter().filter_map(candidate).collect();
    candidates.sort_by_key(|candidate| {
        std::cmp::Reverse((candidate.position.ballot, candidate.held, candidate.position.index))
    });
    candidates
}

impl Candidate {
    /// The entry that consent to this candidate would add to `record`.
    pub fn rollback(&self, record: &Record) -> Rollback {
        Rollback { anchor: record.anchor(), position: self.position, held: self.held }
    }
}
