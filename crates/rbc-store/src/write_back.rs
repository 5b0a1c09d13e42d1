//! Moves committed batches to the disk: first the journal, then in place, then a sync.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rbc_types::{BLOCK, BLOCK_BYTES, Disk, Durability, timeout};

use crate::journal::{Record, addresses};
use crate::layout::{GROUP_DATA, split};
use crate::store::State;
use crate::{ConflictTree, Sequence, Store, StoreError};

/// Records that nobody waits for gather for this long, to share one synchronous write.
const JOURNAL_LINGER: Duration = Duration::from_millis(4);
/// The most blocks in one journal write (2 MiB).
const MAX_JOURNAL_WRITE: u64 = 512;
/// The most writes in place at once.
const MAX_IN_FLIGHT: usize = 64;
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
    pub async fn hold(&self, sequence: Sequence) -> Result<(), StoreError> {
        let last_bulk = {
            let state = self.state.lock();
            let earlier = state.bulk.partition_point(|bulk| *bulk <= sequence);
            earlier.checked_sub(1).map(|last| state.bulk[last])
        };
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
        if state.journal_wanted < sequence {
            state.journal_wanted = sequence;
            self.signals.journal.notify();
        }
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

    pub(crate) async fn write_journal(self: Arc<Self>) {
        while self.write_records().await.is_ok() {}
    }

    async fn write_records(&self) -> Result<(), StoreError> {
        let fits = |state: &State, record: &Record| {
            record.end.offset - state.tail <= self.layout.journal_blocks
        };
        let urgent = |state: &mut State| {
            state.journal_wanted > state.journaled || state.buffered_bytes >= self.buffer_limit / 4
        };
        let signal = &self.signals.journal;
        self.wait(signal, |state| {
            state.unjournaled.front().is_some_and(|first| fits(state, first))
        })
        .await?;
        if !urgent(&mut self.state.lock()) {
            timeout(&*self.runtime, JOURNAL_LINGER, self.wait(signal, urgent)).await.transpose()?;
        }

        let records: Vec<_> = {
            let mut state = self.state.lock();
            let limit = state.unjournaled[0].start + MAX_JOURNAL_WRITE;
            let count = state
                .unjournaled
                .partition_point(|record| fits(&state, record) && record.end.offset <= limit);
            state.unjournaled.drain(..count).collect()
        };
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
        state.journaled = end.sequence;
        state.unplaced.extend(records.iter().map(|Record { batch, end, .. }| {
            let sealed = batch.extents().iter().filter(|extent| !extent.data.is_empty());
            let writes = sealed.map(|extent| (extent.blocks.start, extent.data.clone())).collect();
            Placement { sequence: end.sequence, cost: batch.cost(), writes }
        }));
        self.signals.progress.notify();
        self.signals.place.notify();
        Ok(())
    }

    pub(crate) async fn write_in_place(self: Arc<Self>) {
        let mut conflicts = ConflictTree::default();
        let mut ready = VecDeque::new();
        let mut in_flight = FuturesUnordered::new();
        // Placements in order of arrival. The first is number `retired`.
        let mut pending: VecDeque<Pending> = VecDeque::new();
        let mut retired = 0;
        let mut unsynced_bytes = 0;
        loop {
            while in_flight.len() < MAX_IN_FLIGHT
                && let Some((ticket, (number, start, data))) = ready.pop_front()
            {
                let store = &self;
                in_flight.push(async move { (ticket, number, store.place(start, data).await) });
            }
            tokio::select! {
                biased;
                Some((ticket, number, placed)) = in_flight.next() => {
                    let (Ok(()), number): (_, usize) = (placed, number) else { return };
                    conflicts.finish(ticket, &mut ready);
                    pending[number - retired].unfinished -= 1;
                }
                arrived = self.wait(&self.signals.place, |state| !state.unplaced.is_empty()) => {
                    let Ok(()) = arrived else { return };
                    let placements = std::mem::take(&mut self.state.lock().unplaced);
                    for Placement { sequence, cost, writes } in placements {
                        let number = retired + pending.len();
                        pending.push_back(Pending { sequence, cost, unfinished: writes.len() });
                        for (start, data) in writes {
                            let blocks = start..start + data.len() as u64 / BLOCK_BYTES;
                            ready.extend(conflicts.admit(blocks, (number, start, data)));
                        }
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
