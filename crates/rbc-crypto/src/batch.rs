//! The unit of both the journal and the wire.
//!
//! A batch's HMAC covers its header, its extents' leaves and the previous batch's HMAC. The
//! leaves' tags bind the data, so the HMAC skips it.

use bytes::Bytes;
use rbc_types::{BLOCK, Ballot, Blocks, Buffer, MAX_BLOCKS, Position, Reach, Standing, WriteIndex};

use crate::{Codec, Keys, LEAF_BYTES, Leaf, codec};

/// The most blocks of data in one batch (2 MiB).
pub const MAX_BATCH_BLOCKS: u64 = 512;
/// The most extents in one batch.
pub const MAX_BATCH_EXTENTS: usize = 512;

/// An authenticated batch: only signing or verifying makes one.
#[derive(Clone, Debug)]
pub struct Batch {
    header: BatchHeader,
    extents: Vec<Extent>,
    signed: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub ballot: Ballot,
    /// The batch that this one continues. Its first write index is the next one.
    pub previous: Position,
    pub last: WriteIndex,
    /// Every node checkpoints after this batch, so that all have the same pages on disk.
    pub checkpoint: bool,
    /// Makes this a ballot's opening batch, and says how far the state at `previous` is whole.
    pub opens_from: Option<WriteIndex>,
}

codec!(BatchHeader { ballot, previous, last, checkpoint, opens_from });

/// One write: sealed blocks, or a range of zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub blocks: Blocks,
    /// One leaf for each block, or none if the blocks become zeros.
    pub leaves: Bytes,
    /// The aligned ciphertext. It is empty for zeros, and until [`Batch::with_data`] has run.
    pub data: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the batch was not signed with this volume's key")]
    Forged,
    #[error("the batch is malformed or over its limits")]
    Malformed,
}

impl Extent {
    pub fn zeros(blocks: Blocks) -> Self {
        Self { blocks, leaves: Bytes::new(), data: Bytes::new() }
    }

    /// Empty for a range of zeros.
    pub fn leaves(&self) -> &[Leaf] {
        bytemuck::cast_slice(&self.leaves)
    }
}

impl Batch {
    pub fn sign(keys: &Keys, header: BatchHeader, extents: Vec<Extent>) -> Self {
        let mut signed = Vec::with_capacity(256);
        header.put(&mut signed);
        for extent in &extents {
            extent.blocks.start.put(&mut signed);
            extent.blocks.end.put(&mut signed);
            extent.leaves.is_empty().put(&mut signed);
            signed.extend_from_slice(&extent.leaves);
        }
        keys.batch.sign(&signed).put(&mut signed);
        Self { header, extents, signed: signed.into() }
    }

    /// The first batch of `ballot`, which changes nothing and names the state it starts from.
    pub fn opening(keys: &Keys, ballot: Ballot, parent: Reach) -> Self {
        let header = BatchHeader {
            ballot,
            previous: parent.position,
            last: WriteIndex(parent.position.index.0.saturating_add(1)),
            checkpoint: true,
            opens_from: Some(parent.whole),
        };
        Self::sign(keys, header, Vec::new())
    }

    /// Authenticates and parses a batch, without its data.
    pub fn verify(keys: &Keys, signed: &[u8]) -> Result<Self, BatchError> {
        // A copy, so that long-lived leaves do not pin the large buffer they arrived in.
        let signed = Bytes::copy_from_slice(signed);
        let mut input = keys.batch.open(&signed).ok_or(BatchError::Forged)?;
        let header = BatchHeader::take(&mut input).ok_or(BatchError::Malformed)?;
        let mut extents = Vec::new();
        while !input.is_empty() {
            extents.push(take_extent(&signed, &mut input).ok_or(BatchError::Malformed)?);
        }
        let batch = Self { header, extents, signed };
        let ordered = match header.opens_from {
            Some(whole) => {
                header.ballot > header.previous.ballot
                    && whole <= header.previous.index
                    && batch.extents.is_empty()
            }
            None => header.ballot == header.previous.ballot,
        };
        let bounded =
            batch.extents.len() <= MAX_BATCH_EXTENTS && batch.data_blocks() <= MAX_BATCH_BLOCKS;
        if ordered && bounded && header.last > header.previous.index {
            Ok(batch)
        } else {
            Err(BatchError::Malformed)
        }
    }

    /// Copies in the ciphertext: one piece for each extent that has leaves.
    pub fn with_data(mut self, pieces: &[Bytes]) -> Result<Self, BatchError> {
        let mut pieces = pieces.iter();
        for extent in self.extents.iter_mut().filter(|extent| !extent.leaves.is_empty()) {
            let piece = pieces.next().filter(|piece| piece.len() == extent.leaves().len() * BLOCK);
            extent.data = Buffer::copy_of(piece.ok_or(BatchError::Malformed)?).freeze();
        }
        if pieces.next().is_some() { Err(BatchError::Malformed) } else { Ok(self) }
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// The header, the extents and their HMAC.
    pub fn signed(&self) -> &Bytes {
        &self.signed
    }

    /// The pieces that [`Batch::with_data`] takes.
    pub fn data(&self) -> impl Iterator<Item = &Bytes> {
        self.extents.iter().map(|extent| &extent.data).filter(|data| !data.is_empty())
    }

    pub fn data_blocks(&self) -> u64 {
        self.extents.iter().map(|extent| extent.leaves().len() as u64).sum()
    }

    /// The bytes that this batch counts for in buffers, windows and credits. Never zero, so that
    /// limits in bytes also bound the number of batches.
    pub fn cost(&self) -> u64 {
        (self.data_blocks() * BLOCK as u64) + self.signed.len().next_multiple_of(BLOCK) as u64
    }

    pub fn position(&self) -> Position {
        let hmac = self.signed.last_chunk().expect("a signed batch ends in its HMAC");
        Position {
            ballot: self.header.ballot,
            index: self.header.last,
            hmac: rbc_types::Digest(*hmac),
        }
    }

    /// Where a copy stands after taking this batch, or `None` if the batch does not continue it.
    /// Continuing the parent abandons an opening batch, whose ballot was never activated.
    pub fn after(&self, standing: &Standing) -> Option<Standing> {
        let base = standing.reaches().find(|reach| reach.position == self.header.previous)?;
        let mut head = Reach::exactly(self.position());
        let parent = self.header.opens_from.map(|whole| Reach { whole, ..base });
        if parent.is_none() && !base.is_exact() {
            head.whole = base.whole;
        }
        Some(Standing { head, parent })
    }
}

fn take_extent(signed: &Bytes, input: &mut &[u8]) -> Option<Extent> {
    let blocks = u64::take(input)?..u64::take(input)?;
    if blocks.is_empty() || blocks.end > MAX_BLOCKS {
        return None;
    }
    let count =
        if bool::take(input)? { 0 } else { usize::try_from(blocks.end - blocks.start).ok()? };
    let leaves = input.split_off(..count.checked_mul(LEAF_BYTES)?)?;
    Some(Extent { blocks, leaves: signed.slice_ref(leaves), data: Bytes::new() })
}

#[cfg(test)]
mod tests {
    use rbc_types::VolumeId;

    use super::*;
    use crate::VolumeKey;

    fn keys(volume: u8) -> Keys {
        VolumeKey::new([7; 32].into()).derive(VolumeId([volume; 16]))
    }

    fn batch_after(previous: Position, extents: Vec<Extent>) -> Batch {
        let last = WriteIndex(previous.index.0 + 2);
        let header = BatchHeader {
            ballot: previous.ballot,
            previous,
            last,
            checkpoint: false,
            opens_from: None,
        };
        Batch::sign(&keys(1), header, extents)
    }

    fn sample() -> Batch {
        let previous = Position { index: WriteIndex(u64::from(u32::MAX)), ..Position::default() };
        let sealed =
            Extent { blocks: 5..6, leaves: vec![1; 32].into(), data: vec![2; BLOCK].into() };
        batch_after(previous, vec![sealed, Extent::zeros(0..MAX_BLOCKS)])
    }

    #[test]
    fn a_batch_whose_indexes_pass_32_bits_survives_the_wire() {
        let sent = sample();
        let data: Vec<_> = sent.data().cloned().collect();
        let received = Batch::verify(&keys(1), sent.signed()).unwrap().with_data(&data).unwrap();
        assert_eq!(received.position().index, WriteIndex((1 << 32) + 1));
        assert_eq!(received.extents(), sent.extents());
    }

    #[test]
    fn any_changed_byte_cut_or_other_volume_is_refused() {
        let signed = sample().signed().to_vec();
        assert_eq!(Batch::verify(&keys(2), &signed).unwrap_err(), BatchError::Forged);
        for at in 0..signed.len() {
            let mut changed = signed.clone();
            changed[at] ^= 1;
            assert_eq!(Batch::verify(&keys(1), &changed).unwrap_err(), BatchError::Forged);
            assert_eq!(Batch::verify(&keys(1), &signed[..at]).unwrap_err(), BatchError::Forged);
        }
    }

    #[test]
    fn missing_extra_or_short_data_is_refused() {
        let block = Bytes::from(vec![0; BLOCK]);
        for pieces in [vec![], vec![block.clone(), block.clone()], vec![block.slice(1..)]] {
            assert_eq!(sample().with_data(&pieces).unwrap_err(), BatchError::Malformed);
        }
    }

    #[test]
    fn an_opening_batch_ranks_as_its_parent_and_can_be_abandoned() {
        let origin = Standing::default();
        let opened = Batch::opening(&keys(1), Ballot(3), origin.head).after(&origin).unwrap();
        assert_eq!(opened.within(Ballot(0)), Some(origin.head));
        assert_eq!(opened.within(Ballot(3)), Some(opened.head));

        let next = batch_after(origin.head.position, Vec::new());
        assert_eq!(next.after(&opened), Some(Standing::at(Reach::exactly(next.position()))));
        assert_eq!(sample().after(&opened), None);
    }
}
