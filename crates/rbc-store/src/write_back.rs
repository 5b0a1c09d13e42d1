//! The write-back buffer: ciphertext from the time it is staged until it is durable in place.
//!
//! Invariants:
//! - The placer gets a block only after a durable journal record names its leaf (R3).
//! - The same goes for a discard, and it is ordered among the writes like one of them.
//! - Batches are placed and become durable in their order.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use rbc_types::{BLOCK_BYTES, Blocks, MAX_BLOCKS, RangeMap};

use crate::Sequence;
use crate::journal_record::JournalRecord;
use crate::layout::{GROUP_DATA, span, split};
use crate::placement::Placement;
use crate::signals::{Signals, Wake};

/// At most this many runs wait to be discarded. Further ones keep their space.
const MAX_FREED_RUNS: usize = 1 << 18;
/// One placement discards at most this many runs, and ends with the one that makes it a group's worth.
const DISCARDS_AT_ONCE: usize = 64;
/// Less than this (4 MiB) may not keep the disk busy.
const MIN_BACKLOG: u64 = 4 << 20;

#[derive(Default)]
pub(crate) struct WriteBack {
    signals: Arc<Signals>,
    limit: u64,
    /// The newest ciphertext of each block that is not yet in place.
    buffer: RangeMap<Bytes>,
    /// The bytes that have ever entered the buffer, been handed to the placer, and left the buffer.
    entered: u64,
    handed: u64,
    retired: u64,
    unplaced: Vec<Placement>,
    /// Blocks whose leaves are zero but that the disk has not been told of, each with the batch before the one that made them so.
    freed: RangeMap<Option<Sequence>>,
    /// Batches that are not durable and whose data is not in the journal.
    bulk: VecDeque<Sequence>,
    placed: Sequence,
    durable: Sequence,
    /// Batches that should not linger, and those of them that somebody waits for.
    place_wanted: Sequence,
    place_awaited: Sequence,
    sync_wanted: Sequence,
}

impl WriteBack {
    pub(crate) fn new(limit: u64, durable: Sequence, signals: Arc<Signals>) -> Self {
        Self { signals, limit, placed: durable, durable, ..Self::default() }
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    pub(crate) fn placed(&self) -> Sequence {
        self.placed
    }

    pub(crate) fn durable(&self) -> Sequence {
        self.durable
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        self.limit.saturating_sub(self.entered - self.retired)
    }

    /// Whether `bytes` are free, or half the buffer if that is less.
    pub(crate) fn has_room(&self, bytes: u64) -> bool {
        self.entered - self.retired + bytes.min(self.limit / 2) <= self.limit
    }

    /// Whether the buffer is so full that nothing may linger in it.
    pub(crate) fn is_crowded(&self) -> bool {
        self.entered - self.retired >= self.limit / 4
    }

    /// Whether the placer has so much to do that more would only wait.
    pub(crate) fn has_backlog(&self) -> bool {
        self.handed - self.retired >= (self.limit / 4).max(MIN_BACKLOG)
    }

    /// A test of whether all that is in the buffer now has left it.
    pub(crate) fn drained(&self) -> impl Fn(&Self) -> bool + use<> {
        let entered = self.entered;
        move |later| later.retired >= entered
    }

    /// What it has of `blocks`, by offset from their start.
    pub(crate) fn buffered(&self, blocks: &Blocks) -> Vec<(usize, Bytes)> {
        if self.buffer.runs() == 0 {
            return Vec::new();
        }
        let pieces = self.buffer.within(blocks.clone()).map(|piece| {
            ((piece.blocks.start - blocks.start) as usize, piece.value.slice(piece.bytes()))
        });
        pieces.collect()
    }

    /// The last batch up to `sequence` that only a sync can make durable.
    pub(crate) fn last_bulk(&self, sequence: Sequence) -> Option<Sequence> {
        let earlier = self.bulk.partition_point(|bulk| *bulk <= sequence);
        earlier.checked_sub(1).map(|last| self.bulk[last])
    }

    pub(crate) fn stage(&mut self, start: u64, data: &Bytes) {
        if !data.is_empty() {
            self.buffer.insert(span(start, data), data.clone());
            self.keep(&span(start, data));
        }
    }

    /// Notes that `blocks` need no space once the batch `after` that one is journaled or, with `None`,
    /// once a tree comparison has ended.
    pub(crate) fn free(&mut self, blocks: Blocks, after: Option<Sequence>) {
        if self.freed.runs() < MAX_FREED_RUNS && !blocks.is_empty() {
            self.freed.insert(blocks, after);
        }
    }

    /// Notes that `blocks` have data again.
    pub(crate) fn keep(&mut self, blocks: &Blocks) {
        self.freed.remove(blocks);
    }

    /// Hands the placer a few discards. False if none is due.
    pub(crate) fn queue_discards(&mut self, journaled: Sequence) -> bool {
        let due = self.freed.within(0..MAX_BLOCKS).filter(|piece| *piece.value < Some(journaled));
        let mut blocks = 0;
        let runs = due.flat_map(|piece| split(piece.blocks, GROUP_DATA)).take_while(|run| {
            blocks += run.end - run.start;
            blocks - (run.end - run.start) < GROUP_DATA
        });
        let writes = Vec::from_iter(runs.take(DISCARDS_AT_ONCE).map(|run| (run, Bytes::new())));
        if writes.is_empty() {
            return false;
        }
        writes.iter().for_each(|(run, _)| self.keep(run));
        self.queue(Placement { sequence: journaled, cost: BLOCK_BYTES, writes });
        true
    }

    /// Counts a batch that has been taken.
    pub(crate) fn admit(&mut self, record: &JournalRecord) {
        self.entered += record.batch.cost();
        if !record.inline && record.batch.data_blocks() > 0 {
            self.bulk.push_back(record.end.sequence);
        }
    }

    /// Hands the placer the data of `records`, which are now durable.
    pub(crate) fn release(&mut self, records: &[JournalRecord]) {
        let is_first = self.unplaced.is_empty();
        self.unplaced.extend(records.iter().map(|JournalRecord { batch, end, .. }| {
            let sealed = batch.extents().iter().filter(|extent| !extent.data.is_empty());
            let writes =
                sealed.map(|extent| (extent.blocks.clone(), extent.data.clone())).collect();
            Placement { sequence: end.sequence, cost: batch.cost(), writes }
        }));
        self.handed += records.iter().map(|record| record.batch.cost()).sum::<u64>();
        if let Some(bare) = records.iter().rfind(|record| !record.inline) {
            self.place_wanted = self.place_wanted.max(bare.end.sequence);
        }
        // Waking another thread for nothing would hold up the flush that runs this.
        if is_first || self.placing_is_urgent() {
            self.signals.notify(Wake::Place);
        }
    }

    /// Queues blocks whose leaves are already durable: repairs, and copies found in the journal.
    pub(crate) fn rewrite(&mut self, journaled: Sequence, writes: Vec<(u64, Bytes)>) {
        writes.iter().for_each(|(start, data)| self.stage(*start, data));
        let cost = writes.iter().map(|(_, data)| data.len() as u64).sum();
        let writes = writes.into_iter().map(|(start, data)| (span(start, &data), data)).collect();
        self.queue(Placement { sequence: journaled, cost, writes });
    }

    fn queue(&mut self, placement: Placement) {
        self.entered += placement.cost;
        self.handed += placement.cost;
        self.unplaced.push(placement);
        self.signals.notify(Wake::Place);
    }

    pub(crate) fn want_placed(&mut self, sequence: Sequence) {
        self.place_wanted = self.place_wanted.max(sequence);
        self.place_awaited = self.place_awaited.max(sequence);
        self.signals.notify(Wake::Place);
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.place_awaited > self.placed
    }

    pub(crate) fn has_unplaced(&self) -> bool {
        !self.unplaced.is_empty()
    }

    pub(crate) fn placing_is_urgent(&self) -> bool {
        self.place_wanted > self.placed || self.is_crowded()
    }

    pub(crate) fn take_unplaced(&mut self) -> Vec<Placement> {
        std::mem::take(&mut self.unplaced)
    }

    /// Ends the oldest placement, and forgets its data. A later write that has replaced that stays.
    pub(crate) fn retire(&mut self, Placement { sequence, cost, writes }: &Placement) {
        assert!(self.placed <= *sequence, "placements end in their order");
        for (blocks, data) in writes.iter().filter(|(_, data)| !data.is_empty()) {
            self.buffer.remove_if(blocks, |buffered| buffered.as_ptr() == data.as_ptr());
        }
        let had_backlog = self.has_backlog();
        (self.placed, self.retired) = (*sequence, self.retired + cost);
        if had_backlog && !self.has_backlog() {
            self.signals.notify(Wake::Journal);
        }
        self.signals.notify(Wake::Progress);
        self.signals.notify(Wake::Room);
    }

    pub(crate) fn want_synced(&mut self, sequence: Sequence) {
        self.sync_wanted = self.sync_wanted.max(sequence);
        self.signals.notify(Wake::Sync);
    }

    pub(crate) fn awaits_sync(&self) -> bool {
        self.sync_wanted > self.durable
    }

    /// Ends a sync that began when the batches up to `placed` were in place.
    pub(crate) fn end_sync(&mut self, placed: Sequence) {
        self.durable = placed;
        self.bulk.drain(..self.bulk.partition_point(|bulk| *bulk <= placed));
        self.signals.notify(Wake::Progress);
    }
}

#[cfg(test)]
mod tests {
    use rbc_types::BLOCK;

    use super::*;

    const BYTES: u64 = BLOCK as u64;

    fn blocks(count: usize) -> Bytes {
        vec![1; count * BLOCK].into()
    }

    fn eight_blocks() -> WriteBack {
        WriteBack::new(8 * BYTES, Sequence::default(), Arc::default())
    }

    #[test]
    fn a_quarter_is_crowded_and_half_is_room_for_anything() {
        // Blocks in the buffer, whether that is crowded, and room for one block and for a hundred.
        for (used, expected) in [
            (1, [false, true, true]),
            (2, [true, true, true]),
            (4, [true, true, true]),
            (5, [true, true, false]),
            (8, [true, false, false]),
        ] {
            let mut it = eight_blocks();
            it.rewrite(Sequence::default(), vec![(0, blocks(used))]);
            assert_eq!([it.is_crowded(), it.has_room(BYTES), it.has_room(100 * BYTES)], expected);
        }
    }

    #[test]
    fn placing_a_write_leaves_a_later_one_in_the_buffer() {
        let (mut write_back, first, second) = (eight_blocks(), blocks(3), blocks(1));
        write_back.rewrite(Sequence::default(), vec![(0, first)]);
        write_back.stage(1, &second);
        let placements = write_back.take_unplaced();
        write_back.retire(&placements[0]);
        assert_eq!(write_back.buffered(&(0..3)), [(1, second)]);
    }

    #[test]
    fn a_drain_does_not_wait_for_what_enters_later() {
        let (mut write_back, sequence) = (eight_blocks(), Sequence::default());
        write_back.rewrite(sequence, vec![(0, blocks(1))]);
        let is_drained = write_back.drained();
        write_back.rewrite(sequence, vec![(1, blocks(1))]);
        assert!(!is_drained(&write_back));
        let placements = write_back.take_unplaced();
        write_back.retire(&placements[0]);
        assert!(is_drained(&write_back));
    }
}
