//! Waiting for committed batches to reach the disk: first the journal, then in place, then a sync.

use std::sync::Arc;

use rbc_types::{Disk, run_here};

use crate::store::State;
use crate::{Sequence, Store, StoreError};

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

    pub(crate) fn want_journaled(&self, sequence: Sequence) {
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

    pub(crate) fn want_synced(&self, sequence: Sequence) {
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
}
