//! How far the journal's ring is filled, and the journal records that wait for a write.
//!
//! Invariants:
//! - Journal records form one chain, and reach the disk in its order, one write at a time.
//! - No write goes round the ring past the last completed checkpoint.

use std::collections::VecDeque;
use std::sync::Arc;

use rbc_crypto::{Batch, Keys};
use rbc_types::Position;

use crate::journal_record::{Cursor, JournalRecord};
use crate::signals::{Signals, Wake};
use crate::{Layout, Sequence};

pub(crate) struct Journal {
    signals: Arc<Signals>,
    layout: Layout,
    head: Cursor,
    /// The offsets of the newest frozen overlay and of the last completed checkpoint.
    frozen_at: u64,
    tail: u64,
    queue: VecDeque<JournalRecord>,
    /// Journal records are on their way to the disk. The next ones wait for them.
    is_writing: bool,
    /// The store has finished, before a stop.
    is_closed: bool,
    journaled: Sequence,
    /// That of the last batch which this process has journaled.
    position: Position,
    wanted: Sequence,
}

impl Journal {
    pub(crate) fn new(layout: Layout, head: Cursor, signals: Arc<Signals>) -> Self {
        Self {
            signals,
            layout,
            head,
            frozen_at: head.offset,
            tail: head.offset,
            queue: VecDeque::new(),
            is_writing: false,
            is_closed: false,
            journaled: head.sequence,
            position: Position::default(),
            wanted: head.sequence,
        }
    }

    pub(crate) fn head(&self) -> Cursor {
        self.head
    }

    pub(crate) fn journaled(&self) -> Sequence {
        self.journaled
    }

    pub(crate) fn position(&self) -> Position {
        self.position
    }

    /// Queues the next batch. The data of those up to `durable` is durable in place.
    pub(crate) fn push(
        &mut self,
        keys: &Keys,
        durable: Sequence,
        batch: Arc<Batch>,
        urgent: bool,
    ) -> &JournalRecord {
        assert!(!self.is_closed, "a store that has finished takes no batch");
        let record = JournalRecord::new(keys, self.layout, self.head, durable, batch, urgent);
        self.head = record.end;
        self.queue.push_back(record);
        &self.queue[self.queue.len() - 1]
    }

    pub(crate) fn has_lone_record(&self) -> bool {
        self.queue.len() == 1
    }

    /// Goes on from `head`, before which everything is on the disk.
    pub(crate) fn begin_chain(&mut self, head: Cursor) {
        assert!(self.queue.is_empty() && !self.is_writing, "the old chain has been written");
        (self.head, self.journaled) = (head, head.sequence);
    }

    /// The blocks that it has taken since an overlay was last frozen.
    pub(crate) fn unfrozen_blocks(&self) -> u64 {
        self.head.offset - self.frozen_at
    }

    pub(crate) fn freeze(&mut self) -> Cursor {
        self.frozen_at = self.head.offset;
        self.head
    }

    /// Frees the ring up to a completed checkpoint.
    pub(crate) fn release(&mut self, checkpoint: Cursor) {
        self.tail = checkpoint.offset;
        self.signals.notify(Wake::Journal);
    }

    /// Whether some journal records have to wait for the space that a checkpoint will free.
    pub(crate) fn overflows(&self) -> bool {
        self.head.offset > self.lap_end()
    }

    /// Whether a checkpoint has only a third of the ring left to end in.
    pub(crate) fn is_short_of_space(&self) -> bool {
        self.head.offset + self.layout.journal_blocks / 3 > self.lap_end()
    }

    fn lap_end(&self) -> u64 {
        self.tail + self.layout.journal_blocks
    }

    /// Takes no more batches. Returns the last that fits, and its position if others do not.
    pub(crate) fn close(&mut self) -> (Sequence, Option<Position>) {
        self.is_closed = true;
        match self.queue.iter().find(|record| record.end.offset > self.lap_end()) {
            Some(left) => (left.start.sequence, Some(left.batch.header().previous)),
            None => (self.head.sequence, None),
        }
    }

    pub(crate) fn want(&mut self, sequence: Sequence) {
        if self.wanted.max(self.journaled) < sequence {
            self.wanted = sequence;
            self.signals.notify(Wake::Journal);
        }
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.wanted > self.journaled
    }

    /// How many journal records could go into the next write, if it were made now.
    pub(crate) fn writable(&self) -> usize {
        let Some(first) = self.queue.front().filter(|_| !self.is_writing) else { return 0 };
        let limit = (first.start.offset + self.layout.journal_write_blocks()).min(self.lap_end());
        self.queue.partition_point(|record| record.end.offset <= limit)
    }

    pub(crate) fn begin_write(&mut self) -> Option<Vec<JournalRecord>> {
        let count = Some(self.writable()).filter(|count| *count > 0)?;
        self.is_writing = true;
        Some(self.queue.drain(..count).collect())
    }

    pub(crate) fn end_write(&mut self, records: &[JournalRecord]) {
        let is_next = self.is_writing && records[0].start.sequence == self.journaled;
        assert!(is_next, "journal records are written once, and in order");
        let last = &records[records.len() - 1];
        (self.journaled, self.position) = (last.end.sequence, last.batch.position());
        self.is_writing = false;
        if !self.queue.is_empty() {
            self.signals.notify(Wake::Journal);
        }
        self.signals.notify(Wake::Progress);
    }
}

#[cfg(test)]
mod tests {
    use rbc_crypto::VolumeKey;
    use rbc_replication::Sequencer;
    use rbc_types::{VolumeId, WriteIndex};

    use super::*;

    /// Adds batches of one block each.
    fn fill(journal: &mut Journal, batches: u64) {
        let keys = VolumeKey::new([7; 32].into()).derive(VolumeId([1; 16]));
        let mut sequencer = Sequencer::new(Position::default());
        for _ in 0..batches {
            journal.push(&keys, Sequence::default(), Arc::new(sequencer.cut(&keys, false)), false);
        }
    }

    fn journal(batches: u64) -> Journal {
        let mut journal =
            Journal::new(Layout { journal_blocks: 32 }, Cursor::default(), Arc::default());
        fill(&mut journal, batches);
        journal
    }

    fn write_all(journal: &mut Journal) -> Vec<usize> {
        let write = || {
            let records = journal.begin_write()?;
            assert_eq!(journal.writable(), 0, "writes take turns");
            journal.end_write(&records);
            Some(records.len())
        };
        std::iter::from_fn(write).collect()
    }

    #[test]
    fn writes_take_a_quarter_each_and_stop_after_a_lap() {
        // The batches, the size of each write, and where the disk ends if that is short of them.
        let table: [(_, &[_], _); 4] = [
            (0, &[], None),
            (9, &[8, 1], None),
            (32, &[8; 4], None),
            (35, &[8; 4], Some(WriteIndex(32))),
        ];
        for (batches, writes, short) in table {
            let mut journal = journal(batches);
            assert_eq!(write_all(&mut journal), writes);
            assert_eq!(journal.overflows(), short.is_some());
            let (last, end) = journal.close();
            assert_eq!((last, end.map(|end| end.index)), (journal.journaled(), short));
        }
    }

    #[test]
    fn a_checkpoint_frees_the_ring_only_up_to_where_it_was_frozen() {
        let mut journal = journal(2);
        let checkpoint = journal.freeze();
        fill(&mut journal, 33);
        write_all(&mut journal);
        journal.release(checkpoint);
        assert_eq!(write_all(&mut journal), [2]);
    }

    #[test]
    #[should_panic(expected = "has finished")]
    fn a_closed_journal_takes_no_batch() {
        let mut journal = journal(0);
        journal.close();
        fill(&mut journal, 1);
    }
}
