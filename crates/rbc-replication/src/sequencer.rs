//! Gives each write its index, and gathers writes into the open batch.

use rbc_crypto::{Batch, BatchHeader, Extent, Keys, MAX_BATCH_BLOCKS, MAX_BATCH_EXTENTS};
use rbc_types::{Position, WriteIndex};

/// The most blocks of data in one extent (1 MiB). A batch that is not full has room for one more.
pub const MAX_EXTENT_BLOCKS: u64 = MAX_BATCH_BLOCKS / 2;

/// The primary's end of one ballot's chain of batches.
pub struct Sequencer {
    previous: Position,
    last: WriteIndex,
    extents: Vec<Extent>,
    blocks: u64,
}

impl Sequencer {
    /// Continues from a ballot's opening batch.
    pub fn new(opening: Position) -> Self {
        Self { previous: opening, last: opening.index, extents: Vec::new(), blocks: 0 }
    }

    /// The end of the last batch that was cut.
    pub fn head(&self) -> Position {
        self.previous
    }

    /// The index most recently given out.
    pub fn last(&self) -> WriteIndex {
        self.last
    }

    pub fn is_empty(&self) -> bool {
        self.extents.is_empty()
    }

    /// Whether the open batch must be cut before the next write.
    pub fn is_full(&self) -> bool {
        self.blocks >= MAX_EXTENT_BLOCKS || self.extents.len() >= MAX_BATCH_EXTENTS
    }

    pub fn push(&mut self, extent: Extent) {
        let blocks = extent.leaves().len() as u64;
        assert!(!self.is_full() && blocks <= MAX_EXTENT_BLOCKS, "the batch would pass its limits");
        self.last.0 += 1;
        self.blocks += blocks;
        self.extents.push(extent);
    }

    /// Signs the open batch. An empty one takes an index too, so that it makes the round trip.
    pub fn cut(&mut self, keys: &Keys, checkpoint: bool) -> Batch {
        self.last.0 += u64::from(self.is_empty());
        let Self { previous, last, .. } = *self;
        let header =
            BatchHeader { ballot: previous.ballot, previous, last, checkpoint, opens_from: None };
        let batch = Batch::sign(keys, header, std::mem::take(&mut self.extents));
        (self.previous, self.blocks) = (batch.position(), 0);
        batch
    }
}

#[cfg(test)]
mod tests {
    use rbc_crypto::VolumeKey;
    use rbc_types::VolumeId;

    use super::*;

    #[test]
    fn every_write_and_every_empty_flush_takes_an_index_beyond_32_bits() {
        let keys = VolumeKey::new([7; 32].into()).derive(VolumeId([1; 16]));
        let start = u64::from(u32::MAX) - 1;
        let mut sequencer =
            Sequencer::new(Position { index: WriteIndex(start), ..Position::default() });
        sequencer.push(Extent::zeros(0..1));
        sequencer.push(Extent::zeros(1..2));
        let writes = sequencer.cut(&keys, false);
        let flush = sequencer.cut(&keys, false);
        assert_eq!(writes.position().index, WriteIndex(1 << 32));
        assert_eq!(flush.position().index, WriteIndex((1 << 32) + 1));
        assert_eq!(flush.header().previous, writes.position());
    }
}
