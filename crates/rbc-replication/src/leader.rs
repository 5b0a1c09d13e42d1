//! The primary's state in one ballot.
//!
//! Invariants:
//! - While it is paused, nothing takes an index (R9).
//! - The window has every batch that a remaining backup lacks.
//! - News of another ballot changes nothing.

use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::{Batch, Extent, Keys};
use rbc_recovery::{Configuration, Member, Record};
use rbc_types::{Ballot, Position, WriteIndex};

use crate::{Barrier, Dropout, Flush, FlushRule, Quorum, Sequencer, Window};

/// A backup that no flush needs is dropped when it lacks this many times the backlog.
const SHED_BACKLOGS: u64 = 4;

pub struct Leader {
    configuration: Configuration,
    rule: FlushRule,
    backlog_bytes: u64,
    sequencer: Sequencer,
    quorum: Quorum,
    is_paused: bool,
    /// What the ledger has, and what it should come to have.
    anchored: WriteIndex,
    to_anchor: Position,
}

/// The backups that the next ballot would keep, and the others.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Review {
    pub kept: Vec<Member>,
    pub dropped: Vec<(Member, Dropout)>,
}

impl Leader {
    /// For a `configuration` that has just been activated. Writers wait while `backlog_bytes` lack
    /// the acknowledgements that a flush needs.
    pub fn new(
        configuration: Configuration,
        rule: FlushRule,
        backlog_bytes: u64,
        now: Duration,
    ) -> Self {
        let opening = configuration.anchor;
        Self {
            sequencer: Sequencer::new(opening),
            quorum: Quorum::new(&configuration, now),
            is_paused: false,
            anchored: opening.index,
            to_anchor: opening,
            configuration,
            rule,
            backlog_bytes,
        }
    }

    pub fn configuration(&self) -> &Configuration {
        &self.configuration
    }

    pub fn ballot(&self) -> Ballot {
        self.configuration.ballot()
    }

    pub fn sequencer(&self) -> &Sequencer {
        &self.sequencer
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Whether a write or a flush may take an index now.
    pub fn admits(&self, window: &Window) -> bool {
        !self.is_paused && window.bytes_after(self.quorum.replicated()) < self.backlog_bytes
    }

    pub fn push(&mut self, extent: Extent) {
        assert!(!self.is_paused, "a write would take an index during a ballot");
        self.sequencer.push(extent);
    }

    /// Signs the open batch, and keeps it in `window` for the backups.
    pub fn cut(&mut self, keys: &Keys, checkpoint: bool, window: &mut Window) -> Arc<Batch> {
        assert!(!self.is_paused, "a batch would take an index during a ballot");
        let batch = Arc::new(self.sequencer.cut(keys, checkpoint));
        window.push(batch.clone());
        self.quorum.advance(batch.position().index);
        self.release(window);
        batch
    }

    /// Ends this ballot's writes, and returns the position of the last.
    pub fn pause(&mut self) -> Position {
        assert!(self.sequencer.is_empty(), "the next ballot would lack the open batch");
        self.is_paused = true;
        self.sequencer.head()
    }

    pub fn barrier(&self, flush: Flush) -> Barrier {
        Barrier::of(flush, self.rule, &self.configuration, &self.quorum, self.anchored)
    }

    /// Takes an acknowledgement from the backup with that number in `ballot`. Returns whether it counts.
    pub fn acknowledge(
        &mut self,
        (ballot, backup): (Ballot, usize),
        index: WriteIndex,
        now: Duration,
        window: &mut Window,
    ) -> bool {
        if ballot == self.ballot() {
            self.quorum.acknowledge(backup, index, now);
            self.release(window);
        }
        ballot == self.ballot()
    }

    /// Notes that the backup with that number in `ballot` will take no more batches.
    pub fn give_up(&mut self, (ballot, backup): (Ballot, usize), reason: String) {
        if ballot == self.ballot() {
            self.quorum.give_up(backup, Dropout::Left(reason));
        }
    }

    /// No remaining backup of `ballot` needs the batches up to here.
    pub fn released(&self, ballot: Ballot) -> WriteIndex {
        if ballot == self.ballot() { self.quorum.released() } else { WriteIndex(0) }
    }

    /// The bytes that the backup called `name` has yet to acknowledge, if it is a member.
    pub fn lag_bytes(&self, name: &str, window: &Window) -> Option<u64> {
        let number = self.configuration.backups.iter().position(|backup| backup.name == name)?;
        Some(window.bytes_after(self.quorum.acknowledged(number)))
    }

    /// Asks for an anchor at `position`. Returns whether that is more than was wanted before.
    pub fn want_anchor(&mut self, position: Position) -> bool {
        let is_new = position.ballot == self.ballot() && position.index > self.to_anchor.index;
        if is_new {
            self.to_anchor = position;
        }
        is_new
    }

    /// What to append to the ledger next. All flushes that wait share it.
    pub fn wanted_anchor(&self) -> Option<Position> {
        Some(self.to_anchor).filter(|wanted| wanted.index > self.anchored)
    }

    pub fn note_anchor(&mut self, position: Position) {
        if position.ballot == self.ballot() {
            self.anchored = self.anchored.max(position.index);
        }
    }

    /// Call it often. A backup may be silent for `patience`.
    pub fn review(&mut self, record: &Record, now: Duration, patience: Duration) -> Review {
        self.quorum.watch(now, patience);
        let mut review = Review::default();
        for (number, backup) in self.configuration.backups.iter().cloned().enumerate() {
            let removed = (!record.has_node(&backup.name)).then_some(Dropout::Removed);
            match removed.or_else(|| self.quorum.dropout(number, now, patience)) {
                Some(why) => review.dropped.push((backup, why)),
                None => review.kept.push(backup),
            }
        }
        review
    }

    /// Forgets the batches that no member needs, and the members that need too many.
    fn release(&mut self, window: &mut Window) {
        self.quorum.shed(|index| window.bytes_after(index) > SHED_BACKLOGS * self.backlog_bytes);
        window.release(self.quorum.released());
    }
}
