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
}

codec!(Superblock { generation, journal_blocks, cursor, standing, root, syncing, marks });

/// The ballot of the disk's checkpoint, if it has an authentic one of this volume.
pub async fn checkpointed_ballot(disk: &dyn Disk, keys: &Keys) -> io::Result<Option<Ballot>> {
    Ok(Superblock::read(disk, keys).await?.map(|found| found.standing.head.position.ballot))
}

/// Both copies, or one that is authentic. Any less could pass for a disk that holds nothing.
pub(crate) async fn read_copies(disk: &dyn Disk, keys: &Keys) -> io::Result<Vec<Buffer>> {
    match (disk.read(0, 1).await, disk.read(disk.blocks()?.saturating_sub(1), 1).await) {
        (Ok(first), Ok(last)) => Ok(vec![first, last]),
        (Ok(only), _) | (_, Ok(only)) if keys.superblock.open(&only).is_some() => Ok(vec![only]),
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

    /// The newest authentic copy.
    pub(crate) async fn read(disk: &dyn Disk, keys: &Keys) -> io::Result<Option<Self>> {
        let copies = read_copies(disk, keys).await?;
        Ok(copies
            .iter()
            .filter_map(|copy| Self::decode(keys, copy))
            .max_by_key(|copy| copy.generation))
    }

    /// Writes both copies durably, one after the other, so that a torn write leaves the other.
    pub(crate) async fn write(
        &self,
        disk: &dyn Disk,
        keys: &Keys,
        disk_blocks: u64,
    ) -> io::Result<()> {
        let block = self.encode(keys);
        disk.write(0, block.clone(), Durability::Synchronous).await?;
        disk.write(disk_blocks - 1, block, Durability::Synchronous).await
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
