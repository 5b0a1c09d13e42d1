//! The bytes of the journal: a ring with one journal record for each batch since the checkpoint.
//!
//! Each one's MAC covers the one before, back to a link in the superblock. So it counts only on
//! the disk, and after the checkpoint, that it was written for.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use rbc_crypto::{Batch, Codec, Keys, codec};
use rbc_types::{BLOCK, Blocks, Buffer, Digest, Disk, Runtime, random};

use crate::Layout;
use crate::layout::split;
use crate::salvage::salvage;

/// A journal's size in blocks. The largest journal record without data fits in a quarter of it.
pub(crate) const JOURNAL_LIMITS: RangeInclusive<u64> = 32..=1 << 16;
/// A batch is journaled with its data up to this many blocks (256 KiB).
const MAX_INLINE_BLOCKS: u64 = 64;
/// Replay reads ahead by this many blocks (1 MiB).
const READ_AHEAD: u64 = 256;
/// An encoded [`Header`] and its MAC.
const HEADER_BYTES: usize = 136;

/// A batch's number on this disk. Unlike a write index, it never goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(u64);

/// A place between two journal records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    /// Blocks written since the disk was formatted. The ring address is this modulo its size.
    pub(crate) offset: u64,
    /// The number of the batch before.
    pub(crate) sequence: Sequence,
    /// Its journal record's MAC, or random bytes where a new chain begins.
    pub(crate) link: Digest,
}

codec!(Cursor { offset, sequence, link });
codec!(Sequence { 0 });

struct Header {
    at: Cursor,
    durable: Sequence,
    signed_bytes: u64,
    data_blocks: u64,
    batch: Digest,
}

codec!(Header { at, durable, signed_bytes, data_blocks, batch });

/// A journal record on its way to the disk.
pub(crate) struct JournalRecord {
    pub(crate) batch: Arc<Batch>,
    pub(crate) inline: bool,
    pub(crate) start: Cursor,
    pub(crate) end: Cursor,
    header: Vec<u8>,
}

/// A journal record that replay found.
pub(crate) struct Found {
    pub(crate) batch: Batch,
    /// The batch's ciphertext, not yet verified, if it was journaled.
    pub(crate) data: Option<Bytes>,
    /// The data of every batch up to this one was already durable in place.
    pub(crate) durable: Sequence,
    pub(crate) end: Cursor,
}

impl Cursor {
    /// Whether counting on from here is free of overflow.
    pub(crate) fn is_plausible(&self) -> bool {
        self.offset.max(self.sequence.0) < 1 << 62
    }

    /// The same place, as the start of a new chain.
    pub(crate) fn relink(self, runtime: &dyn Runtime) -> Self {
        Self { link: Digest(random(runtime)), ..self }
    }

    fn past(&self, blocks: u64, link: Digest) -> Self {
        Self { offset: self.offset + blocks, sequence: Sequence(self.sequence.0 + 1), link }
    }
}

fn header_blocks(signed_bytes: usize) -> u64 {
    (HEADER_BYTES + signed_bytes).div_ceil(BLOCK) as u64
}

/// Whether `block` has the header of a journal record of this volume, in whichever chain.
pub(crate) fn begins_a_record(keys: &Keys, block: &[u8]) -> bool {
    keys.journal.open(&block[..HEADER_BYTES]).is_some()
}

/// The disk addresses of the ring's `offsets`: two runs if they wrap.
pub(crate) fn addresses(layout: Layout, offsets: Blocks) -> impl Iterator<Item = Blocks> {
    split(offsets, layout.journal_blocks).map(move |piece| {
        let start = Layout::JOURNAL_START + piece.start % layout.journal_blocks;
        start..start + (piece.end - piece.start)
    })
}

impl JournalRecord {
    /// With `urgent`, a small batch carries its data, so that one write makes it durable.
    pub(crate) fn new(
        keys: &Keys,
        layout: Layout,
        at: Cursor,
        durable: Sequence,
        batch: Arc<Batch>,
        urgent: bool,
    ) -> Self {
        let bare = header_blocks(batch.signed().len());
        let data = batch.data_blocks();
        let inline =
            urgent && data <= MAX_INLINE_BLOCKS && bare + data <= layout.journal_blocks / 4;
        let data_blocks = if inline { data } else { 0 };
        let signed_bytes = batch.signed().len() as u64;
        let mut header = Vec::with_capacity(HEADER_BYTES);
        Header { at, durable, signed_bytes, data_blocks, batch: batch.position().hmac }
            .put(&mut header);
        let link = keys.journal.sign(&header);
        link.put(&mut header);
        assert_eq!(header.len(), HEADER_BYTES);
        Self { batch, inline, start: at, end: at.past(bare + data_blocks, link), header }
    }

    /// Lays consecutive journal records end to end.
    pub(crate) fn encode(records: &[Self]) -> Bytes {
        let blocks: u64 =
            records.iter().map(|record| record.end.offset - record.start.offset).sum();
        let mut buffer = Buffer::dirty(blocks as usize);
        let mut at = 0;
        for record in records {
            let data = record.batch.data().filter(|_| record.inline).map(|piece| &piece[..]);
            let signed = record.batch.signed();
            let padding =
                header_blocks(signed.len()) as usize * BLOCK - HEADER_BYTES - signed.len();
            for part in [&record.header[..], signed, &[0; BLOCK][..padding]].into_iter().chain(data)
            {
                buffer[at..at + part.len()].copy_from_slice(part);
                at += part.len();
            }
        }
        assert_eq!(at, buffer.len(), "a journal record fills its blocks");
        buffer.freeze()
    }
}

/// Follows the chain from a checkpoint, for at most one lap of the ring.
pub(crate) struct Reader<'a> {
    disk: &'a dyn Disk,
    keys: &'a Keys,
    layout: Layout,
    cursor: Cursor,
    lap_end: u64,
    /// The blocks from `cursor` on that have been read so far.
    ahead: bytes::BytesMut,
    /// The first offset that could not be read, and the end of the last journal record that was
    /// tried.
    first_gap: Option<u64>,
    tried: u64,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(disk: &'a dyn Disk, keys: &'a Keys, layout: Layout, cursor: Cursor) -> Self {
        let lap_end = cursor.offset + layout.journal_blocks;
        Self {
            disk,
            keys,
            layout,
            cursor,
            lap_end,
            ahead: bytes::BytesMut::new(),
            first_gap: None,
            tried: 0,
        }
    }

    /// Whether a read error may have hidden a journal record, or part of one.
    pub(crate) fn has_gap(&self) -> bool {
        self.first_gap.is_some_and(|gap| gap < self.tried)
    }

    /// `None` where the chain ends, whether by a crash, damage or an attack.
    pub(crate) async fn next(&mut self) -> Option<Found> {
        self.fill(1).await?;
        let signed_header = &self.ahead[..HEADER_BYTES];
        let link = Digest(*signed_header.last_chunk()?);
        let header = Header::take(&mut self.keys.journal.open(signed_header)?)?;
        if header.at != self.cursor
            || header.signed_bytes > (self.layout.journal_blocks * BLOCK as u64)
        {
            return None;
        }
        let signed = HEADER_BYTES..HEADER_BYTES + header.signed_bytes as usize;
        let bare = header_blocks(signed.len());
        let blocks = bare.checked_add(header.data_blocks)?;
        self.fill(blocks).await?;

        let record = self.ahead.split_to(blocks as usize * BLOCK).freeze();
        let batch = Batch::verify(self.keys, &record[signed]).ok()?;
        if batch.position().hmac != header.batch
            || ![0, batch.data_blocks()].contains(&header.data_blocks)
        {
            return None;
        }
        self.cursor = self.cursor.past(blocks, link);
        let data = (header.data_blocks > 0).then(|| record.slice(bare as usize * BLOCK..));
        Some(Found { batch, data, durable: header.durable, end: self.cursor })
    }

    /// Reads until `blocks` lie ahead, unless that would pass the end of the lap.
    async fn fill(&mut self, blocks: u64) -> Option<()> {
        let needed = self.cursor.offset.checked_add(blocks).filter(|end| *end <= self.lap_end)?;
        let from = self.cursor.offset + (self.ahead.len() / BLOCK) as u64;
        self.tried = needed;
        if from < needed {
            let to = needed.max(from + READ_AHEAD).min(self.lap_end);
            for piece in addresses(self.layout, from..to) {
                let offset = self.cursor.offset + (self.ahead.len() / BLOCK) as u64;
                let (read, gaps) = salvage(self.disk, piece).await;
                self.first_gap = self.first_gap.or(gaps.first().map(|nth| offset + nth));
                self.ahead.extend_from_slice(&read);
            }
        }
        Some(())
    }
}
