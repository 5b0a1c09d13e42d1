//! Moves committed batches to the disk: first the journal, then in place, then a sync.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, FuturesUnordered};
use rbc_types::{BLOCK, BLOCK_BYTES, Disk, Durability, run_here, timeout};

use crate::journal::{Record, addresses};
use crate::layout::{GROUP_DATA, split};
use crate::store::State;
use crate::{ConflictTree, Sequence, Store, StoreError};

/// Records that nobody waits for gather for this long, to share one synchronous write.
const JOURNAL_LINGER: Duration = Duration::from_millis(4);
/// The most blocks in one journal write (2 MiB).
const MAX_JOURNAL_WRITE: u64 = 512;
/// Data that is safe in the journal gathers for this long, and stays out of the next flushes' way.
const PLACE_LINGER: Duration = Duration::from_millis(20);
/// The most writes in place that are under way, or waiting for one that they overlap.
const MAX_PLACING: usize = 128;
/// The same while merges lag. They then get most of the disk, and writers slow down without a stop.
const MAX_PLACING_BEHIND_MERGES: usize = 8;
/// A sync follows this many bytes in place, which bounds what a replay has to verify.
const SYNC_INTERVAL_BYTES: u64 = 64 << 20;

/// Ciphertext that may now be written in place.
pub(crate) struct Placement {
    /// Every batch up to this one is placed when this and all earlier placements are.
    pub(crate) sequence: Sequence,
    /// What it counts for in the write-back buffer.
    pub(crate) cost: u64,
    /// By first block.
    pub(crate) writes: Vec<(u64, Bytes)>,
}

struct Pending {
    sequence: Sequence,
    cost: u64,
    unfinished: usize,
}

impl State {
    /// Queues blocks whose leaves are already durable: repairs, and copies found in the journal.
    pub(crate) fn rewrite(&mut self, writes: Vec<(u64, Bytes)>) {
        let mut cost = 0;
        for (start, data) in &writes {
            self.buffer.insert(*start..start + (data.len() / BLOCK) as u64, data.clone());
            cost += data.len() as u64;
        }
        self.buffered_bytes += cost;
        self.unplaced.push(Placement { sequence: self.journaled, cost, writes });
    }
}

impl Store {
    /// Waits until the disk holds every batch up to `sequence`: each has a durable record, and
    /// durable data in the journal or in place.
    pub async fn hold(self: &Arc<Self>, sequence: Sequence) -> Result<(), StoreError> {
        let (last_bulk, records) = {
            let mut state = self.state.lock();
            let earlier = state.bulk.partition_point(|bulk| *bulk <= sequence);
            let last_bulk = earlier.checked_sub(1).map(|last| state.bulk[last]);
            let lacks_only_record = last_bulk.is_none() && state.journaled < sequence;
            (last_bulk, lacks_only_record.then(|| self.take_records(&mut state)).flatten())
        };
        // When one write is all that is missing, this thread makes it.
        if let Some(records) = records {
            let store = self.clone();
            let write = async move { drop(store.write_records(records).await) };
            run_here(&*self.runtime, Box::pin(write)).await;
        }
        self.want_journaled(sequence);
        if let Some(bulk) = last_bulk {
            self.make_durable(bulk).await?;
        }
        self.wait(&self.signals.progress, |state| state.journaled >= sequence).await
    }

    /// Waits until every batch up to `sequence` is durable in place.
    pub(crate) async fn make_durable(&self, sequence: Sequence) -> Result<(), StoreError> {
        self.wait_until_placed(sequence).await?;
        self.want_synced(sequence);
        self.wait(&self.signals.progress, |state| state.durable >= sequence).await
    }

    pub(crate) async fn wait_until_placed(&self, sequence: Sequence) -> Result<(), StoreError> {
        self.want_journaled(sequence);
        self.want_placed(sequence);
        self.wait(&self.signals.progress, |state| state.placed >= sequence).await
    }

    /// Waits until all that is now in the write-back buffer has been placed.
    pub(crate) async fn drain(&self) -> Result<(), StoreError> {
        let entered = {
            let state = self.state.lock();
            state.retired_bytes + state.buffered_bytes
        };
        self.wait(&self.signals.progress, |state| state.retired_bytes >= entered).await
    }

    /// Makes every completed write durable.
    pub(crate) async fn sync(&self) -> Result<(), StoreError> {
        let _turn = self.syncer.lock().await;
        let placed = self.state.lock().placed;
        self.disk.sync().await.map_err(|error| self.fail(error))?;
        let mut state = self.state.lock();
        state.check()?;
        state.durable = placed;
        let synced = state.bulk.partition_point(|bulk| *bulk <= placed);
        state.bulk.drain(..synced);
        self.signals.progress.notify();
        Ok(())
    }

    fn want_journaled(&self, sequence: Sequence) {
        let mut state = self.state.lock();
        if state.journal_wanted.max(state.journaled) < sequence {
            state.journal_wanted = sequence;
            self.signals.journal.notify();
        }
    }

    fn want_placed(&self, sequence: Sequence) {
        let mut state = self.state.lock();
        state.place_wanted = state.place_wanted.max(sequence);
        self.signals.place.notify();
    }

    /// Whether the buffer is so full that nothing may linger in it.
    pub(crate) fn is_crowded(&self, state: &State) -> bool {
        state.buffered_bytes >= self.buffer_limit / 4
    }

    fn want_synced(&self, sequence: Sequence) {
        let mut state = self.state.lock();
        state.sync_wanted = state.sync_wanted.max(sequence);
        self.signals.sync.notify();
    }

    /// Syncs in a task of its own, so that a waiter that gives up cannot swallow an error.
    pub(crate) async fn sync_on_demand(self: Arc<Self>) {
        while self.wait(&self.signals.sync, |state| state.sync_wanted > state.durable).await.is_ok()
            && self.sync().await.is_ok()
        {}
    }

    pub(crate) async fn write_journal(self: Arc<Self>) -> Result<(), StoreError> {
        let urgent =
            |state: &mut State| state.journal_wanted > state.journaled || self.is_crowded(state);
        let signal = &self.signals.journal;
        loop {
            self.wait(signal, |state| self.writable_records(state) > 0).await?;
            timeout(&*self.runtime, JOURNAL_LINGER, self.wait(signal, urgent)).await.transpose()?;
            let records = self.take_records(&mut self.state.lock());
            if let Some(records) = records {
                self.write_records(records).await?;
            }
        }
    }

    /// How many records could go into the next write to the journal, if it were made now.
    fn writable_records(&self, state: &State) -> usize {
        let is_free = !state.journaling && state.failure.is_none();
        let Some(first) = state.unjournaled.front().filter(|_| is_free) else { return 0 };
        let limit = (first.start + MAX_JOURNAL_WRITE).min(state.tail + self.layout.journal_blocks);
        state.unjournaled.partition_point(|record| record.end.offset <= limit)
    }

    /// The caller must see them through [`Store::write_records`].
    fn take_records(&self, state: &mut State) -> Option<Vec<Record>> {
        let count = Some(self.writable_records(state)).filter(|count| *count > 0)?;
        state.journaling = true;
        Some(state.unjournaled.drain(..count).collect())
    }

    async fn write_records(&self, records: Vec<Record>) -> Result<(), StoreError> {
        let (start, end) = (records[0].start, records[records.len() - 1].end);
        let mut bytes = Record::encode(&records);
        for piece in addresses(self.layout, start..end.offset) {
            let data = bytes.split_to((piece.end - piece.start) as usize * BLOCK);
            self.disk
                .write(piece.start, data, Durability::Synchronous)
                .await
                .map_err(|error| self.fail(error))?;
        }

        let mut state = self.state.lock();
        (state.journaled, state.journaling) = (end.sequence, false);
        let is_first = state.unplaced.is_empty();
        state.unplaced.extend(records.iter().map(|Record { batch, end, .. }| {
            let sealed = batch.extents().iter().filter(|extent| !extent.data.is_empty());
            let writes = sealed.map(|extent| (extent.blocks.start, extent.data.clone())).collect();
            Placement { sequence: end.sequence, cost: batch.cost(), writes }
        }));
        if let Some(bare) = records.iter().rfind(|record| !record.inline) {
            state.place_wanted = state.place_wanted.max(bare.end.sequence);
        }
        // Waking another thread for nothing would hold up the flush that runs this.
        if is_first || self.placing_is_urgent(&state) {
            self.signals.place.notify();
        }
        if !state.unjournaled.is_empty() {
            self.signals.journal.notify();
        }
        self.signals.progress.notify();
        Ok(())
    }

    fn placing_is_urgent(&self, state: &State) -> bool {
        state.place_wanted > state.placed || self.is_crowded(state)
    }

    async fn next_placements(&self) -> Result<Vec<Placement>, StoreError> {
        let urgent = |state: &mut State| self.placing_is_urgent(state);
        let signal = &self.signals.place;
        self.wait(signal, |state| !state.unplaced.is_empty()).await?;
        timeout(&*self.runtime, PLACE_LINGER, self.wait(signal, urgent)).await.transpose()?;
        Ok(std::mem::take(&mut self.state.lock().unplaced))
    }

    pub(crate) async fn write_in_place(self: Arc<Self>) {
        let mut arrivals = pin!(stream::repeat(()).then(|()| self.next_placements()));
        // A write goes from `waiting` into `conflicts`, and from there through `ready` to the disk.
        let mut waiting: VecDeque<(usize, u64, Bytes)> = VecDeque::new();
        let (mut conflicts, mut ready) = (ConflictTree::default(), Vec::new());
        let mut in_flight = FuturesUnordered::new();
        // Placements in order of arrival. The first is number `retired`.
        let mut pending: VecDeque<Pending> = VecDeque::new();
        let mut retired = 0;
        let mut unsynced_bytes = 0;
        loop {
            let lag = !waiting.is_empty() && self.state.lock().merges_lag();
            let most = if lag { MAX_PLACING_BEHIND_MERGES } else { MAX_PLACING };
            while conflicts.unfinished() < most
                && let Some((number, start, data)) = waiting.pop_front()
            {
                let blocks = start..start + data.len() as u64 / BLOCK_BYTES;
                ready.extend(conflicts.admit(blocks, (number, start, data)));
            }
            for (ticket, (number, start, data)) in ready.drain(..) {
                let store = &self;
                in_flight.push(async move { (ticket, number, store.place(start, data).await) });
            }
            tokio::select! {
                biased;
                Some((ticket, number, placed)) = in_flight.next() => {
                    let Ok(()) = placed else { return };
                    conflicts.finish(ticket, &mut ready);
                    pending[number - retired].unfinished -= 1;
                }
                arrived = arrivals.next() => {
                    let Some(Ok(placements)) = arrived else { return };
                    for Placement { sequence, cost, writes } in placements {
                        let number = retired + pending.len();
                        pending.push_back(Pending { sequence, cost, unfinished: writes.len() });
                        waiting.extend(writes.into_iter().map(|(start, data)| (number, start, data)));
                    }
                }
            }
            while let Some(done) = pending.pop_front_if(|first| first.unfinished == 0) {
                retired += 1;
                self.retire(&done);
                unsynced_bytes += done.cost;
                if unsynced_bytes >= SYNC_INTERVAL_BYTES {
                    unsynced_bytes = 0;
                    self.want_synced(done.sequence);
                }
            }
        }
    }

    async fn place(&self, start: u64, data: Bytes) -> Result<(), StoreError> {
        self.write_blocks(start, data.clone()).await?;
        let blocks = start..start + data.len() as u64 / BLOCK_BYTES;
        // A later write to the same blocks has replaced this one in the buffer, and must stay.
        self.state.lock().buffer.remove_if(&blocks, |buffered| buffered.as_ptr() == data.as_ptr());
        Ok(())
    }

    fn retire(&self, done: &Pending) {
        let mut state = self.state.lock();
        state.placed = done.sequence;
        state.buffered_bytes -= done.cost;
        state.retired_bytes += done.cost;
        self.signals.progress.notify();
        self.signals.room.notify();
    }

    /// Writes ciphertext at its home.
    pub(crate) async fn write_blocks(&self, start: u64, mut data: Bytes) -> Result<(), StoreError> {
        for piece in split(start..start + data.len() as u64 / BLOCK_BYTES, GROUP_DATA) {
            let part = data.split_to((piece.end - piece.start) as usize * BLOCK);
            let written =
                self.disk.write(self.layout.data(piece.start), part, Durability::Cached).await;
            written.map_err(|error| self.fail(error))?;
        }
        Ok(())
    }
}
