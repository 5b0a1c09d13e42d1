//! Rebuilds the overlay from the journal after a restart. It decides everything and writes nothing.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures::{StreamExt, stream};
use rbc_crypto::{Cipher, Extent, Keys, LEAF_BYTES, Leaf};
use rbc_types::{BLOCK, Blocks, Buffer, Disk, MAX_BLOCKS, RangeMap, Standing, WriteIndex};

use crate::Layout;
use crate::journal_record::{Cursor, Found, Reader};
use crate::layout::runs;
use crate::overlay::Overlay;
use crate::salvage::read_in_place;
use crate::superblock::Superblock;

/// Extents verified in place at once.
const PARALLEL_READS: usize = 32;

/// What the journal holds beyond the checkpoint.
pub(crate) struct Replay {
    standing: Standing,
    end: Cursor,
    /// Blocks that may not be in place yet, each with its leaf.
    copies: Vec<(u64, Leaf, Bytes)>,
    /// A read failed, so the disk may hold more than this says.
    is_partial: bool,
    /// Oldest first.
    writes: Vec<Write>,
}

struct Write {
    extent: Extent,
    /// The indexes before and at the end of its batch.
    batch: (WriteIndex, WriteIndex),
    /// Whether its data was known to be durable in place.
    settled: bool,
    journaled: Option<Bytes>,
    /// Blocks for which neither this write's data nor a later one's is on the disk.
    missing: Vec<u64>,
}

impl Replay {
    pub(crate) async fn read(
        disk: &dyn Disk,
        keys: &Keys,
        cipher: &Cipher,
        superblock: &Superblock,
    ) -> Self {
        let layout = superblock.layout();
        let mut replay = Self {
            standing: superblock.standing,
            end: superblock.cursor,
            copies: Vec::new(),
            is_partial: false,
            writes: Vec::new(),
        };
        let mut reader = Reader::new(disk, keys, layout, superblock.cursor);
        let mut records = Vec::new();
        while let Some(found) = reader.next().await
            && let Some(standing) = found.batch.after(&replay.standing)
        {
            (replay.standing, replay.end) = (standing, found.end);
            records.push(found);
        }
        replay.is_partial = reader.has_gap();
        let durable = records.last().map(|found| found.durable);
        for Found { batch, mut data, end, .. } in records {
            replay.writes.extend(batch.extents().iter().map(|extent| Write {
                extent: extent.clone(),
                batch: (batch.header().previous.index, batch.header().last),
                settled: Some(end.sequence) <= durable,
                journaled: data.as_mut().map(|data| data.split_to(extent.leaves().len() * BLOCK)),
                missing: Vec::new(),
            }));
        }
        replay.locate_data(disk, layout, cipher).await;
        replay
    }

    /// For each block, goes from its newest leaf to older ones until one has its data.
    async fn locate_data(&mut self, disk: &dyn Disk, layout: Layout, cipher: &Cipher) {
        let first_doubtful = self.writes.partition_point(|write| write.settled);
        let doubtful = &mut self.writes[first_doubtful..];
        let extents: Vec<_> = doubtful.iter().map(|write| write.extent.clone()).collect();
        let absent: Vec<(Vec<u64>, Vec<u64>)> = stream::iter(extents)
            .map(|extent| async move {
                if extent.leaves.is_empty() {
                    return Default::default();
                }
                let (data, unread) = read_in_place(disk, layout, extent.blocks.clone()).await;
                (cipher.open(extent.blocks.start, extent.leaves(), data).1, unread)
            })
            .buffered(PARALLEL_READS)
            .collect()
            .await;

        let mut decided = RangeMap::default();
        for (write, (absent, unread)) in doubtful.iter_mut().zip(absent).rev() {
            for &block in absent.iter().filter(|&&block| !decided.touches(block..block + 1)) {
                let nth = (block - write.extent.blocks.start) as usize;
                let copy = write.journaled.as_ref().map(|data| &data[nth * BLOCK..][..BLOCK]);
                let leaf = write.extent.leaves()[nth];
                match copy.filter(|copy| cipher.verifies(block, leaf, copy)) {
                    Some(copy) => self.copies.push((block, leaf, Buffer::copy_of(copy).freeze())),
                    None => {
                        self.is_partial |= unread.binary_search(&block).is_ok();
                        write.missing.push(block);
                    }
                }
            }
            for present in write.present() {
                decided.insert(present, ());
            }
        }
        self.copy_settled(cipher, first_doubtful, decided);
        self.writes.iter_mut().for_each(|write| write.journaled = None);
    }

    /// A write that is missing may have torn the version before it, which the first `settled`
    /// writes may have in the journal. Putting that in place does no harm if it is there.
    fn copy_settled(&mut self, cipher: &Cipher, settled: usize, decided: RangeMap<()>) {
        let mut open = RangeMap::default();
        self.missing().into_iter().for_each(|run| open.insert(run, ()));
        decided.within(0..MAX_BLOCKS).for_each(|piece| open.remove(&piece.blocks));
        for Write { extent, journaled, .. } in self.writes[..settled].iter().rev() {
            for block in open.within(extent.blocks.clone()).flat_map(|piece| piece.blocks) {
                let nth = (block - extent.blocks.start) as usize;
                let Some(copy) = journaled.as_ref().and_then(|data| data.chunks(BLOCK).nth(nth))
                else {
                    break;
                };
                let leaf = extent.leaves()[nth];
                if cipher.verifies(block, leaf, copy) {
                    self.copies.push((block, leaf, Buffer::copy_of(copy).freeze()));
                }
            }
            open.remove(&extent.blocks);
        }
    }

    /// The blocks whose newest write has no data here.
    pub(crate) fn missing(&self) -> Vec<Blocks> {
        runs(BTreeSet::from_iter(
            self.writes.iter().flat_map(|write| write.missing.iter().copied()),
        ))
    }

    /// Takes `sealed` as the data of a write that lacks `block`, if it is that.
    pub(crate) fn adopt(&mut self, cipher: &Cipher, block: u64, sealed: &[u8]) -> bool {
        let leaf = |it: &Write| it.extent.leaves()[(block - it.extent.blocks.start) as usize];
        let is_its_data = |it: &Write| {
            it.missing.binary_search(&block).is_ok() && cipher.verifies(block, leaf(it), sealed)
        };
        let Some(found) = self.writes.iter().rposition(is_its_data) else { return false };
        tracing::trace!(mark = "torn-block-is-rescued");
        self.writes[..=found].iter_mut().for_each(|write| write.missing.retain(|it| *it != block));
        self.copies.push((block, leaf(&self.writes[found]), Buffer::copy_of(sealed).freeze()));
        true
    }

    pub(crate) fn standing(&self) -> Standing {
        self.standing
    }

    pub(crate) fn is_partial(&self) -> bool {
        self.is_partial
    }

    /// Gives up whatever could not be read.
    pub(crate) fn waive(&mut self) {
        self.is_partial = false;
    }

    pub(crate) fn is_better_than(&self, other: &Self) -> bool {
        self.held() > other.held() || (other.is_partial && !self.is_partial)
    }

    /// Where the journal ends, and the data that is still to be put in place for the `resolved`
    /// state. Any other version would overwrite a block that may only have been misread.
    pub(crate) fn into_rest(self, resolved: &Overlay) -> (Cursor, Vec<(u64, Bytes)>) {
        let current = self.copies.into_iter().filter_map(|(block, leaf, data)| {
            let mut is_current = false;
            resolved.each_leaf(&(block..block + 1), |_, it| is_current = it == leaf);
            is_current.then_some((block, data))
        });
        (self.end, current.collect())
    }

    /// The last index up to which no data is missing.
    pub(crate) fn held(&self) -> WriteIndex {
        let first_gap = self.writes.iter().find(|write| !write.missing.is_empty());
        first_gap.map_or(self.standing.head.position.index, |write| write.batch.0)
    }

    /// The state to go on from. A block whose data is missing falls back to an older leaf, but
    /// never past the one that was current at `floor`: there it stays, and is damaged.
    pub(crate) fn resolve(&self, floor: WriteIndex) -> (Overlay, Standing) {
        let mut overlay = Overlay::default();
        let mut standing = self.standing;
        for write in &self.writes {
            let (before, last) = write.batch;
            if write.missing.is_empty() || last <= floor {
                overlay.add(&write.extent);
                continue;
            }
            for reach in std::iter::once(&mut standing.head).chain(&mut standing.parent) {
                reach.whole = reach.whole.min(before);
            }
            for blocks in write.present() {
                let [from, to] = [blocks.start, blocks.end]
                    .map(|block| (block - write.extent.blocks.start) as usize * LEAF_BYTES);
                overlay.add(&Extent {
                    blocks,
                    leaves: write.extent.leaves.slice(from..to),
                    data: Bytes::new(),
                });
            }
        }
        (overlay, standing)
    }
}

impl Write {
    fn present(&self) -> Vec<Blocks> {
        if self.missing.is_empty() {
            return vec![self.extent.blocks.clone()];
        }
        runs(self.extent.blocks.clone().filter(|block| self.missing.binary_search(block).is_err()))
    }
}
