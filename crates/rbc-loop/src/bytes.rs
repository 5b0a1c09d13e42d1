//! A device that takes ranges which begin or end inside a block.
//!
//! The loop device's sectors are whole blocks, but the kernel can cut a request anywhere between
//! 512 bytes: FUSE does after 256 pages of memory, and Linux 6.1 after 4 GiB of zeros. The two parts
//! of that block may then arrive together.

use std::ops::Range;
use std::sync::Arc;

use rbc_types::{BLOCK, BLOCK_BYTES, BlockDevice, DeviceError, Plaintext};
use tokio::sync::RwLock;

pub(crate) struct ByteDevice {
    device: Arc<dyn BlockDevice>,
    /// Exclusive from the read of a block that changes in part until its write, so that no other
    /// change is undone. Changes of whole blocks share it.
    changes: RwLock<()>,
}

impl ByteDevice {
    pub(crate) fn new(device: Arc<dyn BlockDevice>) -> Self {
        Self { device, changes: RwLock::new(()) }
    }

    pub(crate) fn size(&self) -> u64 {
        self.device.size()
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
                if is_whole(&part) {
                    let _shared = this.changes.read().await;
                    // The loop driver turns FUA into a write and a flush.
                    this.device.write(part.start, data, false).await?;
                } else {
                    let copy =
                        |bytes: &mut [u8]| bytes.copy_from_slice(&data.expose()[..bytes.len()]);
                    this.patch(part, copy).await?;
                }
            }
            Ok(())
        }
    }

    pub(crate) async fn zero(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        for part in self.split(offset, length)? {
            if is_whole(&part) {
                let _shared = self.changes.read().await;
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

    /// Changes a `part` of one block.
    async fn patch(
        &self,
        part: Range<u64>,
        change: impl FnOnce(&mut [u8]),
    ) -> Result<(), DeviceError> {
        let _alone = self.changes.write().await;
        let (mut block, inside) = self.read(part.start, (part.end - part.start) as usize).await?;
        change(&mut block.expose_mut()[inside.clone()]);
        self.device.write(part.start - inside.start as u64, block, false).await
    }

    /// The part before the range's whole blocks, those blocks and the part after, where there are any.
    fn split(
        &self,
        offset: u64,
        length: u64,
    ) -> Result<impl Iterator<Item = Range<u64>> + use<>, DeviceError> {
        let end = offset.checked_add(length).filter(|end| *end <= self.size());
        let end = end.ok_or(DeviceError::OutOfRange)?;
        let first = offset.next_multiple_of(BLOCK_BYTES).min(end);
        let last = (end - end % BLOCK_BYTES).max(first);
        Ok([offset..first, first..last, last..end].into_iter().filter(|part| !part.is_empty()))
    }
}

fn is_whole(part: &Range<u64>) -> bool {
    part.end - part.start >= BLOCK_BYTES
}
