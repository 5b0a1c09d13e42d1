//! Writes committed batches to the journal, several at a time.

use std::sync::Arc;
use std::time::Duration;

use rbc_types::{BLOCK, Disk, Durability, timeout};

use crate::journal::{Record, addresses};
use crate::store::State;
use crate::{Store, StoreError};

use crate::placer::Placement;

/// Records that nobody waits for gather for this long, to share one synchronous write.
const JOURNAL_LINGER: Duration = Duration::from_millis(4);

impl Store {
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
        let limit = (first.start + self.layout.journal_write_blocks())
            .min(state.tail + self.layout.journal_blocks);
        state.unjournaled.partition_point(|record| record.end.offset <= limit)
    }

    /// The caller must see them through [`Store::write_records`].
    pub(crate) fn take_records(&self, state: &mut State) -> Option<Vec<Record>> {
        let count = Some(self.writable_records(state)).filter(|count| *count > 0)?;
        state.journaling = true;
        Some(state.unjournaled.drain(..count).collect())
    }

    pub(crate) async fn write_records(&self, records: Vec<Record>) -> Result<(), StoreError> {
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
}
