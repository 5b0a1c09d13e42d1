//! What the store needs of the host's disk.

use std::io;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::join_all;

use crate::Buffer;

/// An untrusted disk, addressed in blocks. An honest one writes each block atomically.
#[async_trait]
pub trait Disk: Send + Sync {
    /// The present size in blocks.
    fn blocks(&self) -> io::Result<u64>;

    /// Reads `count` blocks into a buffer of its own. A short read is an error.
    async fn read(&self, start: u64, count: usize) -> io::Result<Buffer>;

    /// Writes whole blocks from memory that began as a [`Buffer`].
    async fn write(&self, start: u64, data: Bytes, durability: Durability) -> io::Result<()>;

    /// Makes cached writes that do not overlap, in any order. An error may leave some under way.
    async fn write_all(&self, writes: Vec<(u64, Bytes)>) -> io::Result<()> {
        let write = |(start, data)| self.write(start, data, Durability::Cached);
        join_all(writes.into_iter().map(write)).await.into_iter().collect()
    }

    /// Lets the disk free these blocks, which may then hold anything. One that cannot does nothing.
    async fn discard(&self, _start: u64, _count: u64) -> io::Result<()> {
        Ok(())
    }

    /// Makes every completed write durable.
    async fn sync(&self) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The write may stay in the disk's cache until the next sync.
    Cached,
    /// This write, and no other, is durable when it completes.
    Synchronous,
}
