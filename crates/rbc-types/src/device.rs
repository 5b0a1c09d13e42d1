//! What a front end sees of a volume.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{BLOCK, Plaintext};

/// The largest read or write that a device takes at once.
pub const MAX_REQUEST_BYTES: usize = 32 << 20;

/// A disk with a volatile write cache. Offsets and lengths are bytes, in whole sectors.
///
/// The work of a call, encryption included, runs on the thread that polls it. Without room, a
/// call waits; it never fails for that.
#[async_trait]
pub trait BlockDevice: Send + Sync + 'static {
    /// The size in bytes. It can grow.
    fn size(&self) -> u64;

    fn sector_size(&self) -> SectorSize {
        SectorSize::Block
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError>;

    /// With `fua`, the write is durable when this returns.
    async fn write(&self, offset: u64, data: Plaintext, fua: bool) -> Result<(), DeviceError>;

    /// Discards a range, which then reads as zeros.
    async fn zero(&self, offset: u64, length: u64, fua: bool) -> Result<(), DeviceError>;

    /// Describes the range from its start on, in at least one stretch. It may stop early, and may
    /// call data what reads as zeros.
    async fn map(&self, _offset: u64, length: u64) -> Result<Vec<Stretch>, DeviceError> {
        Ok(vec![Stretch { length, is_hole: false }])
    }

    /// Makes every write that has already completed durable.
    async fn flush(&self) -> Result<(), DeviceError>;
}

/// The least that a device reads or writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub enum SectorSize {
    Small,
    #[default]
    Block,
}

impl SectorSize {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Small => 512,
            Self::Block => BLOCK,
        }
    }

    pub fn is_block(&self) -> bool {
        *self == Self::Block
    }
}

impl TryFrom<u32> for SectorSize {
    type Error = &'static str;

    fn try_from(bytes: u32) -> Result<Self, Self::Error> {
        let size = [Self::Small, Self::Block].into_iter().find(|it| u32::from(*it) == bytes);
        size.ok_or("a sector has 512 or 4096 bytes")
    }
}

impl From<SectorSize> for u32 {
    fn from(size: SectorSize) -> Self {
        size.bytes() as Self
    }
}

impl std::fmt::Display for SectorSize {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.bytes().fmt(f)
    }
}

/// Consecutive bytes of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub length: u64,
    /// They were never written, or were discarded, and read as zeros.
    pub is_hole: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    #[error("the request is too large, or not in whole sectors")]
    Malformed,
    #[error("the request goes past the end of the device")]
    OutOfRange,
    #[error("no node has an authentic copy of the data")]
    Damaged,
    #[error("the device has failed or stopped")]
    Failed,
}

impl DeviceError {
    /// The Linux error number, which the NBD protocol shares.
    pub fn errno(self) -> i32 {
        const EIO: i32 = 5;
        const EINVAL: i32 = 22;
        match self {
            Self::Malformed | Self::OutOfRange => EINVAL,
            Self::Damaged | Self::Failed => EIO,
        }
    }
}
