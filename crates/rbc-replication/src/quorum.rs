//! The primary's record of what its backups have acknowledged.

use std::time::Duration;

use rbc_recovery::Configuration;
use rbc_types::WriteIndex;

/// The backups of one configuration, by their number in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Quorum {
    backups: Vec<Backup>,
    needed: usize,
    head: WriteIndex,
    last_watched: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Backup {
    acknowledged: WriteIndex,
    last_progress: Duration,
    dropout: Option<Dropout>,
}

/// Why a backup has to leave the configuration.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Dropout {
    /// It said so, or it is a new process.
    #[error("{0}")]
    Left(String),
    #[error("the operator removed it")]
    Removed,
    /// It needs batches that the primary could no longer keep.
    #[error("it has fallen too far behind")]
    FellBehind,
    #[error("it has stopped acknowledging")]
    Silent,
}

impl Quorum {
    /// All backups start with the opening batch. A flush needs `f` of them, or all if fewer.
    pub fn new(configuration: &Configuration, now: Duration) -> Self {
        let (backups, opening) = (configuration.backups.len(), configuration.anchor.index);
        let backup = |_| Backup { acknowledged: opening, last_progress: now, dropout: None };
        Self {
            backups: (0..backups).map(backup).collect(),
            needed: configuration.f.min(backups),
            head: opening,
            last_watched: now,
        }
    }

    /// Notes that the primary has cut a batch that ends at `head`.
    pub fn advance(&mut self, head: WriteIndex) {
        self.head = head;
    }

    /// Takes a cumulative acknowledgement. One for an index that was never sent is ignored.
    pub fn acknowledge(&mut self, backup: usize, index: WriteIndex, now: Duration) {
        let backup = &mut self.backups[backup];
        // Merely answering is no progress while there are batches to take.
        if index == self.head || (backup.acknowledged < index && index < self.head) {
            (backup.acknowledged, backup.last_progress) = (index, now);
        }
    }

    pub(crate) fn acknowledged(&self, backup: usize) -> WriteIndex {
        self.backups[backup].acknowledged
    }

    pub(crate) fn give_up(&mut self, backup: usize, dropout: Dropout) {
        self.backups[backup].dropout.get_or_insert(dropout);
    }

    /// Gives up on the backups that no flush waits for and whose backlog `is_too_large`.
    pub(crate) fn shed(&mut self, is_too_large: impl Fn(WriteIndex) -> bool) {
        if self.remaining().count() <= self.needed {
            return;
        }
        let replicated = self.replicated();
        for backup in &mut self.backups {
            if backup.acknowledged < replicated && is_too_large(backup.acknowledged) {
                backup.dropout.get_or_insert(Dropout::FellBehind);
            }
        }
    }

    /// Call it often. After a gap, as when the primary was paused or its clock jumped, the backups
    /// have had no chance to be heard, and get half of `patience` more.
    pub(crate) fn watch(&mut self, now: Duration, patience: Duration) {
        if now.saturating_sub(std::mem::replace(&mut self.last_watched, now)) >= patience / 2 {
            let reprieve = now - patience / 2;
            self.backups
                .iter_mut()
                .for_each(|it| it.last_progress = it.last_progress.max(reprieve));
        }
    }

    /// Why `backup` must go, if it must. Silence ends when it speaks again.
    pub(crate) fn dropout(
        &self,
        backup: usize,
        now: Duration,
        patience: Duration,
    ) -> Option<Dropout> {
        let backup = &self.backups[backup];
        let silent = now.saturating_sub(backup.last_progress) >= patience;
        backup.dropout.clone().or(silent.then_some(Dropout::Silent))
    }

    /// The highest index that enough backups have for a flush (R5).
    pub(crate) fn replicated(&self) -> WriteIndex {
        // One that is on its way out must not make those that stay look spare.
        let are_enough = self.remaining().count() >= self.needed;
        let counted = self.backups.iter().filter(|backup| backup.dropout.is_none() || !are_enough);
        let have = |index| counted.clone().filter(|backup| backup.acknowledged >= index).count();
        let candidates = self.backups.iter().map(|backup| backup.acknowledged).chain([self.head]);
        candidates.filter(|index| have(*index) >= self.needed).max().unwrap_or_default()
    }

    /// The highest index that no remaining backup still needs.
    pub(crate) fn released(&self) -> WriteIndex {
        self.remaining().map(|backup| backup.acknowledged).fold(self.replicated(), WriteIndex::min)
    }

    fn remaining(&self) -> impl Iterator<Item = &Backup> {
        self.backups.iter().filter(|backup| backup.dropout.is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn quorum(backups: usize, f: usize, acknowledged: &[u64]) -> Quorum {
        let mut quorum = Quorum::new(&crate::tests::configuration(backups, f), Duration::ZERO);
        quorum.advance(WriteIndex(10));
        for (backup, index) in acknowledged.iter().enumerate() {
            quorum.acknowledge(backup, WriteIndex(*index), SECOND);
        }
        quorum
    }

    #[test]
    fn a_flush_needs_f_backups_and_the_window_needs_all() {
        assert_eq!(quorum(0, 0, &[]).replicated(), WriteIndex(10));
        assert_eq!(quorum(1, 1, &[]).replicated(), WriteIndex(1));
        assert_eq!(quorum(2, 1, &[4, 7]).replicated(), WriteIndex(7));
        assert_eq!(quorum(2, 2, &[4, 7]).replicated(), WriteIndex(4));
        assert_eq!(quorum(2, 1, &[4, 7]).released(), WriteIndex(4));
    }

    #[test]
    fn an_acknowledgement_cannot_go_back_or_pass_the_head() {
        let mut quorum = quorum(1, 1, &[6]);
        quorum.acknowledge(0, WriteIndex(3), SECOND);
        quorum.acknowledge(0, WriteIndex(11), SECOND);
        assert_eq!(quorum.replicated(), WriteIndex(6));
    }

    #[test]
    fn only_a_backup_that_no_flush_needs_is_shed() {
        let mut quorum = quorum(2, 1, &[2, 7]);
        quorum.shed(|_| true);
        assert_eq!(quorum.dropout(0, SECOND, SECOND), Some(Dropout::FellBehind));
        assert_eq!(quorum.dropout(1, SECOND, SECOND), None);
        assert_eq!(quorum.released(), WriteIndex(7));
        // The one that was shed overtakes the other before a ballot has dropped it.
        quorum.acknowledge(0, WriteIndex(9), SECOND);
        quorum.shed(|_| true);
        assert_eq!((quorum.dropout(1, SECOND, SECOND), quorum.replicated()), (None, WriteIndex(7)));
    }

    #[test]
    fn a_pause_of_the_primary_is_no_silence_of_a_backup() {
        let mut quorum = quorum(1, 1, &[6]);
        let silent_at = |second| {
            quorum.watch(second * SECOND, 4 * SECOND);
            quorum.dropout(0, second * SECOND, 4 * SECOND).is_some()
        };
        assert_eq!([60, 61, 62].map(silent_at), [false, false, true]);
    }

    #[test]
    fn a_backup_that_answers_but_takes_nothing_is_silent() {
        let mut quorum = quorum(1, 1, &[6]);
        quorum.acknowledge(0, WriteIndex(6), 5 * SECOND);
        assert_eq!(quorum.dropout(0, 5 * SECOND, 4 * SECOND), Some(Dropout::Silent));
        quorum.acknowledge(0, WriteIndex(7), 5 * SECOND);
        assert_eq!(quorum.dropout(0, 5 * SECOND, 4 * SECOND), None);
    }
}
