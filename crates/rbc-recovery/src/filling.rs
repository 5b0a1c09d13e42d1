//! How far a restore or an import has got. The volume has no device while its record has this.

use rbc_types::{Digest, SnapshotId, VolumeId, WriteIndex};
use serde::{Deserialize, Serialize};

/// The default says nothing of any block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filling {
    /// The volume that `base` and `goal` are of.
    pub source: Option<VolumeId>,
    /// Each block from `done` on is that of this snapshot, or else already the goal's.
    pub base: Option<SnapshotId>,
    /// The snapshot that is being written.
    pub goal: Option<SnapshotId>,
    /// The blocks before this one are the goal's, or the image's.
    pub done: u64,
    /// For an image, a MAC of those blocks' hash.
    pub hash: Option<Digest>,
    /// The flush that has made all this true.
    pub flushed: WriteIndex,
}
