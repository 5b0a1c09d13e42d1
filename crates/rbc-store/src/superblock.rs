//! The MACed block that completes a checkpoint. A disk's first and last blocks are copies of it.

use std::io;

use bytes::Bytes;
use rbc_crypto::{Codec, Keys, codec};
use rbc_types::{BLOCK, Ballot, Buffer, Digest, Disk, Durability, FinalMark, Standing, VolumeId};

use crate::Layout;
use crate::journal_record::{Cursor, JOURNAL_LIMITS};

/// The most final marks that a disk carries.
pub const MAX_MARKS: usize = 16;

const MAGIC: [u8; 8] = *b"rbc disk";
pub(crate) const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Superblock {
    /// Counts writes of the superblock, to tell which copy is newer.
    pub(crate) generation: u64,
    pub(crate) journal_blocks: u64,
    /// Where replay begins.
    pub(crate) cursor: Cursor,
    pub(crate) standing: Standing,
    pub(crate) root: Digest,
    /// A tree comparison has begun to overwrite this disk, so `standing` means nothing (R11).
    pub(crate) syncing: bool,
    pub(crate) marks: Vec<FinalMark>,
    /// The ballot for which a tree comparison last gave this disk a position. No promise rests on
    /// it, so it lies in what rbc 0.1 writes as zeros and does not read.
    pub(crate) copied_for: Ballot,
}

codec!(Superblock {
    generation,
    journal_blocks,
    cursor,
    standing,
    root,
    syncing,
    marks,
    copied_for
});

/// The ballot of the disk's checkpoint, if it has an authentic one of this volume.
pub async fn checkpointed_ballot(disk: &dyn Disk, keys: &Keys) -> io::Result<Option<Ballot>> {
    Ok(Superblock::read(disk, keys).await?.map(|(found, _)| found.standing.head.position.ballot))
}

/// Both copies, or one that is authentic. Any less could pass for a disk that holds nothing.
pub(crate) async fn read_copies(disk: &dyn Disk, keys: &Keys) -> io::Result<Vec<(u64, Buffer)>> {
    let read = async |address| disk.read(address, 1).await.map(|copy| (address, copy));
    match (read(0).await, read(disk.blocks()?.saturating_sub(1)).await) {
        (Ok(first), Ok(last)) => Ok(vec![first, last]),
        (Ok(only), _) | (_, Ok(only)) if keys.superblock.open(&only.1).is_some() => Ok(vec![only]),
        (Err(error), _) | (_, Err(error)) => Err(error),
    }
}

/// The format version and volume id, which every version keeps in the same place.
pub(crate) fn label(input: &mut &[u8]) -> Option<(u64, VolumeId)> {
    Codec::take(input).filter(|magic: &[u8; 8]| *magic == MAGIC)?;
    Some((u64::take(input)?, VolumeId::take(input)?))
}

impl Superblock {
    pub(crate) fn layout(&self) -> Layout {
        Layout { journal_blocks: self.journal_blocks }
    }

    /// The newest authentic copy, and its address.
    pub(crate) async fn read(disk: &dyn Disk, keys: &Keys) -> io::Result<Option<(Self, u64)>> {
        let copies = read_copies(disk, keys).await?;
        let decode = |(address, copy): &(u64, Buffer)| Some((Self::decode(keys, copy)?, *address));
        Ok(copies.iter().filter_map(decode).max_by_key(|(copy, _)| copy.generation))
    }

    /// Writes both copies durably, one after the other. The one at `newest` comes last, so that a
    /// torn write leaves a copy whose tree and journal are still there.
    pub(crate) async fn write(
        &self,
        disk: &dyn Disk,
        keys: &Keys,
        disk_blocks: u64,
        newest: &mut u64,
    ) -> io::Result<()> {
        let (block, last) = (self.encode(keys), disk_blocks - 1);
        for address in if *newest == last { [0, last] } else { [last, 0] } {
            disk.write(address, block.clone(), Durability::Synchronous).await?;
            *newest = address;
        }
        Ok(())
    }

    fn encode(&self, keys: &Keys) -> Bytes {
        assert!(self.marks.len() <= MAX_MARKS, "more marks than a superblock holds");
        let mut bytes = MAGIC.to_vec();
        VERSION.put(&mut bytes);
        keys.volume.put(&mut bytes);
        self.put(&mut bytes);
        bytes.resize(BLOCK - size_of::<Digest>(), 0);
        keys.superblock.sign(&bytes).put(&mut bytes);
        Buffer::copy_of(&bytes).freeze()
    }

    pub(crate) fn decode(keys: &Keys, block: &[u8]) -> Option<Self> {
        let mut input = keys.superblock.open(block)?;
        label(&mut input).filter(|label| *label == (VERSION, keys.volume))?;
        Self::take(&mut input).filter(|superblock| {
            JOURNAL_LIMITS.contains(&superblock.journal_blocks)
                && superblock.cursor.is_plausible()
                && superblock.marks.len() <= MAX_MARKS
        })
    }
}
