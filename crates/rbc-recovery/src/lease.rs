//! Keeps a primary that may have been replaced from serving old data, if the clocks are honest (R17).
//!
//! It serves reads for `timeout` after it has *sent* a request whose answer showed no higher
//! ballot. A successor's fence falls after that moment, and the successor waits as long again.

use std::time::Duration;

use rbc_types::Identity;

use crate::{Commit, Configuration, Record, Report};

/// Until when a primary may complete reads.
#[derive(Default)]
pub struct Lease {
    until: Duration,
    /// The record has no other node, so there can be no successor.
    is_alone: bool,
}

impl Lease {
    pub fn lasts(&self, until: Duration, active: &Configuration) -> bool {
        until < self.until || (self.is_alone && active.backups.is_empty())
    }

    /// Returns whether it now lasts longer.
    pub fn extend(&mut self, until: Duration) -> bool {
        let is_longer = until > self.until;
        self.until = self.until.max(until);
        is_longer
    }

    /// The same on the word of the ledger, which has answered with `record`.
    pub fn confirm(&mut self, record: &Record, primary: Identity, until: Duration) -> bool {
        if record.rival_of(primary).is_some() {
            return false;
        }
        self.is_alone = record.nodes.len() == 1;
        self.extend(until)
    }

    /// How many backups can extend it in the ledger's place: as many as any successor must fence one of.
    pub fn witnesses(active: &Configuration, commit: Commit) -> Option<usize> {
        // Where the ledger fences, a successor needs no backup but its source.
        let needed = if active.anchors_flushes(commit) { active.backups.len() } else { active.f };
        (needed > 0).then_some(needed)
    }
}

/// Whether the last primary may still serve reads, for all that the answers to a fence show.
/// `predecessor` is a process that the proposer knows to have ended.
pub(crate) fn may_linger(
    record: &Record,
    reports: &[Report],
    predecessor: Option<Identity>,
) -> bool {
    let Some(active) = record.active.as_ref().filter(|_| !record.is_newly_founded()) else {
        return false;
    };
    let old = &active.primary;
    // It has promised or has stopped in order, or another process has its disk.
    let shows_its_end = |report: &Report| {
        report.node == *old
            || report.marks.iter().any(|mark| mark.identity == old.identity)
            || (report.node.name == old.name && report.supply(active.ballot()).is_some())
    };
    predecessor != Some(old.identity) && !reports.iter().any(shows_its_end)
}
