//! Other nodes, as places to get pages and blocks from. Only the root needs trust (R6).

use async_trait::async_trait;
use bytes::Bytes;
use rbc_types::{Blocks, Digest, Position};

use crate::PageId;

/// The other end of [`crate::Store::serve_page`], [`crate::Store::serve_blocks`] and
/// [`crate::Store::verify_blocks`].
#[async_trait]
pub trait Source: Send + Sync {
    /// `None` means that the node does not have the page, and will not get it by waiting.
    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, Unreachable>;

    /// Whatever ciphertext the node has for `runs`, end to end.
    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, Unreachable>;

    /// Has the node read `runs` itself. False if it finds damage that has not been given up.
    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, Unreachable>;
}

#[derive(Clone, Copy, Debug)]
pub struct PageRequest {
    pub page: PageId,
    pub hash: Digest,
    /// The checkpoint that the page belongs to, when it is asked for as a repair.
    pub checkpoint: Option<Position>,
    /// Take the node's newest version if it no longer has this one.
    pub or_newer: bool,
}

/// A node gave no answer, so it may still have what was asked for.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);
