//! What either engine is asked to do.

use bytes::Bytes;
use rbc_types::{Buffer, Durability};

/// A request owns its memory until the kernel has finished with it.
pub(super) enum Operation {
    Read { offset: u64, into: Buffer },
    Write { offset: u64, data: Bytes, durability: Durability },
    Sync,
}

impl Operation {
    /// Of a read.
    pub(super) fn into_buffer(self) -> Buffer {
        match self {
            Self::Read { into, .. } => into,
            _ => unreachable!("an operation comes back as it went"),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Read { into, .. } => into.len(),
            Self::Write { data, .. } => data.len(),
            Self::Sync => 0,
        }
    }
}
