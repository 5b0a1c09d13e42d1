//! The vocabulary that rbc's crates share, and the traits at their edges.

mod buffer;
mod device;
mod disk;
mod history;
mod identity;
mod listener;
mod mutex;
mod pause;
mod range_map;
mod runtime;

pub use buffer::{Buffer, Plaintext, Stock};
pub use device::{BlockDevice, DeviceError, MAX_REQUEST_BYTES, SectorSize, Stretch};
pub use disk::{Disk, Durability};
pub use history::{Ballot, FinalMark, Offer, Position, Reach, Standing, WriteIndex};
pub use identity::{Digest, Identity, SnapshotId, VolumeId};
pub use listener::{serve_connections, share_of_descriptors};
#[cfg(feature = "yields")]
pub use mutex::yields::{inject_yields, locks_of};
pub use mutex::{Mutex, RwLock};
pub use pause::{Pause, Worker};
pub use range_map::{Piece, RangeMap};
pub use runtime::{Backoff, Runtime, Signal, Throttle, random, run_here, run_there, timeout};

/// The size in bytes of every block, tree page and disk transfer unit.
pub const BLOCK: usize = 4096;

/// [`BLOCK`], for arithmetic on offsets.
pub const BLOCK_BYTES: u64 = BLOCK as u64;

/// The most blocks that a volume can have: 128 TiB, the span of a five-level tree.
pub const MAX_BLOCKS: u64 = 1 << 35;

/// A run of block numbers.
pub type Blocks = std::ops::Range<u64>;

/// The blocks that both runs contain; empty if there are none.
pub fn overlap(a: &Blocks, b: &Blocks) -> Blocks {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// The innermost message of `error`, which is the one that names the cause.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
