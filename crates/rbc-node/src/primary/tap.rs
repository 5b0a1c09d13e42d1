//! Keeps the writes that a snapshot must add to the checkpoint that it has copied.

use rbc_crypto::{Batch, Extent};
use rbc_types::WriteIndex;

pub(crate) struct Tap {
    writes: Vec<(WriteIndex, Extent)>,
    room: u64,
    /// The first batch that did not fit. It has none from there on.
    overflow: Option<WriteIndex>,
}

impl Tap {
    pub(super) fn new(bytes: u64) -> Self {
        Self { writes: Vec::new(), room: bytes, overflow: None }
    }

    pub(super) fn take(&mut self, batch: &Batch) {
        if batch.extents().is_empty() || self.overflow.is_some() {
            return;
        }
        let index = batch.position().index;
        let size = |it: &Extent| it.data.len() + it.leaves.len() + 2 * size_of::<Extent>();
        match self.room.checked_sub(batch.extents().iter().map(size).sum::<usize>() as u64) {
            Some(room) => {
                self.room = room;
                self.writes.extend(batch.extents().iter().map(|extent| (index, extent.clone())));
            }
            None => self.overflow = Some(index),
        }
    }

    pub(super) fn has_overflowed(&self) -> bool {
        self.overflow.is_some()
    }

    /// Those of the batches up to `index`, if it has them all.
    pub(super) fn writes_until(self, index: WriteIndex) -> Option<Vec<Extent>> {
        let writes = self.writes.into_iter().take_while(|(batch, _)| *batch <= index);
        self.overflow.is_none_or(|first| first > index).then(|| writes.map(|it| it.1).collect())
    }
}
