//! What either engine is asked to do.

use bytes::Bytes;
use rbc_types::{Buffer, Durability};

/// A request owns its memory until the kernel has finished with it.
pub(super) enum Operation {
    Read { offset: u64, into: Buffer },
    Write { offset: u64, data: Bytes, durability: Durability },
    Sync,
}
