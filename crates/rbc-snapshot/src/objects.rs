//! The store beneath a repository.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use crate::error::Result;

/// The most objects in one listing. The packs of a full 128 TiB volume are half as many.
pub const MAX_LISTED: usize = 1 << 25;

/// Named byte strings. A name is a path with slashes. Every call ends in bounded time.
#[async_trait]
pub trait Objects: Send + Sync {
    /// Stores all of it durably, or nothing.
    async fn put(&self, name: &str, bytes: Bytes) -> Result<()>;

    /// As much of `range` as the object has, or `None` if there is no such object.
    async fn get(&self, name: &str, range: Range<u64>) -> Result<Option<Bytes>>;

    async fn size(&self, name: &str) -> Result<Option<u64>>;

    /// The names and sizes of all objects beneath `folder`, in any order.
    async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>>;

    /// It is no error if the object has gone already.
    async fn delete(&self, name: &str) -> Result<()>;

    /// Deletes all that is beneath `folder`, with what unfinished puts have left.
    async fn clear(&self, folder: &str) -> Result<()>;
}
