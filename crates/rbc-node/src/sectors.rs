//! Serves 512-byte sectors from a device of whole blocks.
//!
//! A write that covers part of a block reads that block, and writes all of it. Every write and
//! discard holds a lock on its blocks meanwhile: a merge that read before an aligned one would undo it.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use rbc_replication::{ConflictTree, Ticket};
use rbc_types::{
    BLOCK, BLOCK_BYTES, BlockDevice, DeviceError, MAX_REQUEST_BYTES, Mutex, Plaintext, SectorSize,
    Stretch,
};
use tokio::sync::oneshot;

type Locks = Arc<Mutex<ConflictTree<oneshot::Sender<Guard>>>>;

struct Sectors {
    blocks: Arc<dyn BlockDevice>,
    locks: Locks,
}

/// Holds a lock until it is dropped, even if that happens on its way to a request that was cancelled.
struct Guard(Locks, Option<Ticket>);

/// `blocks` as a device with sectors of that `size`.
pub fn with_sectors(blocks: Arc<dyn BlockDevice>, size: SectorSize) -> Arc<dyn BlockDevice> {
    if size.is_block() { blocks } else { Arc::new(Sectors { blocks, locks: Locks::default() }) }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut finished = Vec::from_iter(self.1.take());
        while let Some(ticket) = finished.pop() {
            let mut ready = Vec::new();
            self.0.lock().finish(ticket, &mut ready);
            for (ticket, waiter) in ready {
                if let Err(mut unwanted) = waiter.send(Self(self.0.clone(), Some(ticket))) {
                    finished.extend(unwanted.1.take());
                }
            }
        }
    }
}

/// The whole blocks that `bytes` touch.
fn covering(bytes: &Range<u64>) -> Range<u64> {
    bytes.start - bytes.start % BLOCK_BYTES..bytes.end.next_multiple_of(BLOCK_BYTES)
}

/// `whole`, in as few requests as it takes.
fn requests(whole: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let starts = whole.clone().step_by(MAX_REQUEST_BYTES);
    starts.map(move |start| start..whole.end.min(start + MAX_REQUEST_BYTES as u64))
}

/// Copies what two stretches of the device have in common. Each is its offset and its bytes.
fn copy_common((to, target): (u64, &mut [u8]), (from, source): (u64, &[u8])) {
    let (start, end) = (to.max(from), (to + target.len() as u64).min(from + source.len() as u64));
    if start < end {
        let source = &source[(start - from) as usize..(end - from) as usize];
        target[(start - to) as usize..][..source.len()].copy_from_slice(source);
    }
}

impl Sectors {
    fn range(&self, offset: u64, length: u64, most: u64) -> Result<Range<u64>, DeviceError> {
        let is_whole = |bytes: u64| bytes.is_multiple_of(SectorSize::Small.bytes() as u64);
        if !(1..=most).contains(&length) || !is_whole(offset) || !is_whole(length) {
            return Err(DeviceError::Malformed);
        }
        let end = offset.checked_add(length).filter(|end| *end <= self.size());
        Ok(offset..end.ok_or(DeviceError::OutOfRange)?)
    }

    async fn lock(&self, bytes: &Range<u64>) -> Guard {
        let blocks = bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES);
        let (waiter, turn) = oneshot::channel();
        let admitted = self.locks.lock().admit(blocks, waiter);
        match admitted {
            Some((ticket, _)) => Guard(self.locks.clone(), Some(ticket)),
            None => turn.await.expect("the tree keeps a waiter until its turn"),
        }
    }

    /// The blocks that `bytes` cover in part, each by its offset.
    async fn edges(&self, bytes: &Range<u64>) -> Result<Vec<(u64, Plaintext)>, DeviceError> {
        let inside = [bytes.start, bytes.end].into_iter().filter(|at| at % BLOCK_BYTES != 0);
        let mut offsets = Vec::from_iter(inside.map(|at| at - at % BLOCK_BYTES));
        offsets.dedup();
        let read = |offset| async move { Ok((offset, self.blocks.read(offset, BLOCK).await?)) };
        futures::future::try_join_all(offsets.into_iter().map(read)).await
    }

    /// A flush can take long, so it holds no lock.
    async fn finish(&self, guard: Guard, fua: bool) -> Result<(), DeviceError> {
        drop(guard);
        if fua { self.blocks.flush().await } else { Ok(()) }
    }
}

#[async_trait]
impl BlockDevice for Sectors {
    fn size(&self) -> u64 {
        self.blocks.size()
    }

    fn sector_size(&self) -> SectorSize {
        SectorSize::Small
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError> {
        let bytes = self.range(offset, length as u64, MAX_REQUEST_BYTES as u64)?;
        if covering(&bytes) == bytes {
            return self.blocks.read(offset, length).await;
        }
        let mut data = Plaintext::dirty(length);
        for part in requests(covering(&bytes)) {
            let read = self.blocks.read(part.start, (part.end - part.start) as usize).await?;
            copy_common((offset, data.expose_mut()), (part.start, read.expose()));
        }
        Ok(data)
    }

    async fn write(&self, offset: u64, data: Plaintext, fua: bool) -> Result<(), DeviceError> {
        let bytes = self.range(offset, data.expose().len() as u64, MAX_REQUEST_BYTES as u64)?;
        let guard = self.lock(&bytes).await;
        if covering(&bytes) == bytes {
            self.blocks.write(offset, data, false).await?;
            return self.finish(guard, fua).await;
        }
        let edges = self.edges(&bytes).await?;
        for part in requests(covering(&bytes)) {
            let mut merged = Plaintext::dirty((part.end - part.start) as usize);
            for (from, source) in edges.iter().map(|(at, it)| (*at, it)).chain([(offset, &data)]) {
                copy_common((part.start, merged.expose_mut()), (from, source.expose()));
            }
            self.blocks.write(part.start, merged, false).await?;
        }
        self.finish(guard, fua).await
    }

    async fn zero(&self, offset: u64, length: u64, fua: bool) -> Result<(), DeviceError> {
        let bytes = self.range(offset, length, u64::MAX)?;
        let guard = self.lock(&bytes).await;
        for (start, mut block) in self.edges(&bytes).await? {
            let [from, to] = [bytes.start, bytes.end]
                .map(|at| (at.clamp(start, start + BLOCK_BYTES) - start) as usize);
            block.expose_mut()[from..to].fill(0);
            self.blocks.write(start, block, false).await?;
        }
        let whole = offset.next_multiple_of(BLOCK_BYTES)..bytes.end - bytes.end % BLOCK_BYTES;
        if !whole.is_empty() {
            self.blocks.zero(whole.start, whole.end - whole.start, false).await?;
        }
        self.finish(guard, fua).await
    }

    async fn map(&self, offset: u64, length: u64) -> Result<Vec<Stretch>, DeviceError> {
        let bytes = self.range(offset, length, u64::MAX)?;
        let (whole, mut stretches) = (covering(&bytes), Vec::new());
        let mut end = whole.start;
        for stretch in self.blocks.map(whole.start, whole.end - whole.start).await? {
            let start = end.max(offset);
            end += stretch.length;
            stretches.push(Stretch { length: end.min(bytes.end).saturating_sub(start), ..stretch });
        }
        Ok(stretches)
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        self.blocks.flush().await
    }
}
