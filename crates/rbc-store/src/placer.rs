//! Writes data in place, once its records are durable.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, FuturesUnordered};
use rbc_replication::ConflictTree;
use rbc_types::{BLOCK, BLOCK_BYTES, Disk, Durability, timeout};

use crate::layout::{GROUP_DATA, split};
use crate::store::State;
use crate::{Sequence, Store, StoreError};

/// Data that is safe in the journal gathers for this long, and stays out of the next flushes' way.
const PLACE_LINGER: Duration = Duration::from_millis(20);
/// The most writes in place that are under way, or waiting for one that they overlap.
const MAX_PLACING: usize = 128;
/// The same while merges lag. They then get most of the disk, and writers slow down without a stop.
const MAX_PLACING_BEHIND_MERGES: usize = 8;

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
            self.buffer.insert(span(*start, data), data.clone());
            cost += data.len() as u64;
        }
        self.buffered_bytes += cost;
        self.unplaced.push(Placement { sequence: self.journaled, cost, writes });
    }
}

impl Store {
    pub(crate) fn placing_is_urgent(&self, state: &State) -> bool {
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
            let lag = !waiting.is_empty() && self.state.lock().merges_lag(self.layout);
            let most = if lag { MAX_PLACING_BEHIND_MERGES } else { MAX_PLACING };
            while conflicts.unfinished() < most
                && let Some((number, start, data)) = waiting.pop_front()
            {
                let blocks = span(start, &data);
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
                if unsynced_bytes >= self.layout.bytes_per_sync() {
                    unsynced_bytes = 0;
                    self.want_synced(done.sequence);
                }
            }
        }
    }

    async fn place(&self, start: u64, data: Bytes) -> Result<(), StoreError> {
        self.write_blocks(start, data.clone()).await?;
        let blocks = span(start, &data);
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
        for piece in split(span(start, &data), GROUP_DATA) {
            let part = data.split_to((piece.end - piece.start) as usize * BLOCK);
            let written =
                self.disk.write(self.layout.data(piece.start), part, Durability::Cached).await;
            written.map_err(|error| self.fail(error))?;
        }
        Ok(())
    }
}

fn span(start: u64, data: &[u8]) -> rbc_types::Blocks {
    start..start + data.len() as u64 / BLOCK_BYTES
}
