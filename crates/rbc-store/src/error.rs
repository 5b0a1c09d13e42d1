//! Why the store could not do what it was asked.

use std::sync::Arc;

use crate::Unreachable;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the disk failed: {0}")]
    Disk(Arc<str>),
    /// The first block that could not be had, and why.
    #[error("block {0} cannot be read: {1}")]
    Damaged(u64, String),
    #[error("this disk's journal cannot be read just now")]
    Unread,
    #[error(
        "this copy is kept, because the one that would replace it is damaged where they differ; see `rbc recover` on the primary"
    )]
    SourceDamaged,
    #[error(
        "a checkpoint needs a tree page that this disk has lost and no other node has supplied"
    )]
    PageMissing,
    #[error("the batch does not continue this copy")]
    OutOfOrder,
    #[error("the request goes past the end of the disk, or is too large")]
    OutOfRange,
    #[error("this copy is being recovered")]
    Recovering,
    #[error("the copy from another node stopped: {0}")]
    Source(String),
}

impl From<Unreachable> for StoreError {
    fn from(Unreachable(why): Unreachable) -> Self {
        Self::Source(why)
    }
}
