//! Keys, sealed blocks and signed batches. Every primitive comes from `ring`.

mod batch;
mod codec;
mod keys;
mod object;
mod seal;

pub use batch::{Batch, BatchError, BatchHeader, Extent, MAX_BATCH_BLOCKS, MAX_BATCH_EXTENTS};
pub use codec::Codec;
pub use keys::{Keys, MacKey, VolumeKey, sha256};
pub use object::ObjectKey;
pub use seal::{Cipher, LEAF_BYTES, Leaf};
