//! The batches that some member may still lack.

use std::collections::VecDeque;
use std::sync::Arc;

use rbc_crypto::Batch;
use rbc_types::WriteIndex;

/// Consecutive batches, oldest first. The primary bounds it, on backups too, by releasing them.
#[derive(Default)]
pub struct Window {
    /// Each with the cost of all batches that were ever pushed before it.
    batches: VecDeque<(u64, Arc<Batch>)>,
    pushed_bytes: u64,
}

impl Window {
    pub fn push(&mut self, batch: Arc<Batch>) {
        let before = self.pushed_bytes;
        self.pushed_bytes += batch.cost();
        self.batches.push_back((before, batch));
    }

    /// Forgets the batches up to `index`.
    pub fn release(&mut self, index: WriteIndex) {
        self.batches.drain(..self.count_up_to(index));
    }

    pub fn clear(&mut self) {
        self.batches.clear();
    }

    /// The batches after `index`. The first may not be the one that follows it.
    pub fn after(&self, index: WriteIndex) -> impl Iterator<Item = &Arc<Batch>> {
        self.batches.range(self.count_up_to(index)..).map(|(_, batch)| batch)
    }

    /// The cost of the batches after `index`.
    pub(crate) fn bytes_after(&self, index: WriteIndex) -> u64 {
        self.batches
            .get(self.count_up_to(index))
            .map_or(0, |(before, _)| self.pushed_bytes - before)
    }

    fn count_up_to(&self, index: WriteIndex) -> usize {
        self.batches.partition_point(|(_, batch)| batch.header().last <= index)
    }
}
