//! A device that takes ranges which begin or end inside a block.
//!
//! Where the loop device's sectors are whole blocks, the kernel can still cut a request anywhere between
//! 512 bytes: FUSE does after 256 pages of memory, and Linux 6.1 after 4 GiB of zeros. The two parts
//! of that block come in any order. The first waits here, so that the block is written at once. No
//! caller can tell, because its request ends only when both have been answered.

use std::ops::Range;
use std::sync::Arc;

use rbc_types::{BLOCK, BLOCK_BYTES, BlockDevice, Buffer, DeviceError, Mutex, Plaintext};

/// Far more than the cuts in the 128 requests of a loop device's queue. Further parts are refused.
const MAX_WAITING: usize = 2048;

pub(crate) struct ByteDevice {
    device: Arc<dyn BlockDevice>,
    /// Blocks that have one of their parts, each with the range that it lacks.
    waiting: Mutex<Vec<(Range<u64>, Plaintext)>>,
}

impl ByteDevice {
    pub(crate) fn new(device: Arc<dyn BlockDevice>) -> Self {
        Self { device, waiting: Mutex::default() }
    }

    pub(crate) fn size(&self) -> u64 {
        self.device.size()
    }

    /// Whether a block waits for its second part.
    pub(crate) fn has_parts(&self) -> bool {
        !self.waiting.lock().is_empty()
    }

    /// Returns whole blocks, and where the range is in them.
    pub(crate) async fn read(
        &self,
        offset: u64,
        length: usize,
    ) -> Result<(Plaintext, Range<usize>), DeviceError> {
        let skipped = (offset % BLOCK_BYTES) as usize;
        let covering = (skipped + length).next_multiple_of(BLOCK);
        let blocks = self.device.read(offset - skipped as u64, covering).await?;
        Ok((blocks, skipped..skipped + length))
    }

    /// The future has its own copy of `data`.
    pub(crate) fn write(
        self: &Arc<Self>,
        offset: u64,
        data: &[u8],
    ) -> impl Future<Output = Result<(), DeviceError>> + use<> {
        let copy = |part: Range<u64>| {
            let bytes = &data[(part.start - offset) as usize..(part.end - offset) as usize];
            (part, Plaintext::copy_of(bytes))
        };
        let parts = self.split(offset, data.len() as u64);
        let (this, parts) = (self.clone(), parts.map(|parts| Vec::from_iter(parts.map(copy))));
        async move {
            for (part, data) in parts? {
                if this.is_whole(&part) {
                    // The loop driver turns FUA into a write and a flush.
                    this.device.write(part.start, data, false).await?;
                } else {
                    this.patch(part, |bytes| bytes.copy_from_slice(data.expose())).await?;
                }
            }
            Ok(())
        }
    }

    pub(crate) async fn zero(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        for part in self.split(offset, length)? {
            if self.is_whole(&part) {
                self.device.zero(part.start, part.end - part.start, false).await?;
            } else {
                self.patch(part, |bytes| bytes.fill(0)).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn flush(&self) -> Result<(), DeviceError> {
        self.device.flush().await
    }

    /// Fills in a `part` of one block, and writes that if it is the second.
    async fn patch(
        &self,
        part: Range<u64>,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), DeviceError> {
        let start = part.start - part.start % BLOCK_BYTES;
        let rest = match (part.start - start, part.end - start) {
            _ if !self.device.sector_size().is_block() => return Err(DeviceError::Malformed),
            (0, _) => part.end..start + BLOCK_BYTES,
            (_, BLOCK_BYTES) => start..part.start,
            _ => return Err(DeviceError::Malformed),
        };
        let whole = {
            let mut waiting = self.waiting.lock();
            let first = waiting.iter().position(|(lacking, _)| *lacking == part);
            let mut block =
                first.map_or_else(|| Buffer::zeroed(1).into(), |it| waiting.remove(it).1);
            fill(
                &mut block.expose_mut()[(part.start - start) as usize..(part.end - start) as usize],
            );
            match first {
                Some(_) => block,
                None if waiting.len() >= MAX_WAITING => return Err(DeviceError::Malformed),
                None => {
                    waiting.push((rest, block));
                    return Ok(());
                }
            }
        };
        self.device.write(start, whole, false).await
    }

    /// The part before the range's whole sectors, those sectors and the part after, where there are any.
    fn split(
        &self,
        offset: u64,
        length: u64,
    ) -> Result<impl Iterator<Item = Range<u64>> + use<>, DeviceError> {
        let end = offset.checked_add(length).filter(|end| *end <= self.size());
        let (end, sector) = (end.ok_or(DeviceError::OutOfRange)?, self.sector_bytes());
        let first = offset.next_multiple_of(sector).min(end);
        let last = (end - end % sector).max(first);
        Ok([offset..first, first..last, last..end].into_iter().filter(|part| !part.is_empty()))
    }

    fn sector_bytes(&self) -> u64 {
        self.device.sector_size().bytes() as u64
    }

    fn is_whole(&self, part: &Range<u64>) -> bool {
        part.end - part.start >= self.sector_bytes()
    }
}
