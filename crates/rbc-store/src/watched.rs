//! Remembers failed reads. The store repairs around them, but an operator should know.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use rbc_types::{Buffer, Disk, Durability, Mutex};

pub(crate) struct WatchedDisk {
    disk: Arc<dyn Disk>,
    /// It changes only under the lock of `error`.
    failed_reads: AtomicU64,
    /// Why the last read failed, unless that has been forgiven.
    error: Mutex<Option<Arc<str>>>,
}

impl WatchedDisk {
    pub(crate) fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, failed_reads: 0.into(), error: Mutex::default() }
    }

    pub(crate) fn failed_reads(&self) -> u64 {
        self.failed_reads.load(Ordering::Relaxed)
    }

    pub(crate) fn read_error(&self) -> Option<Arc<str>> {
        self.error.lock().clone()
    }

    /// Forgets the error, if no read has failed since there were `failed_reads`.
    pub(crate) fn forgive(&self, failed_reads: u64) {
        self.error.lock().take_if(|_| self.failed_reads() == failed_reads);
    }
}

#[async_trait]
impl Disk for WatchedDisk {
    fn blocks(&self) -> io::Result<u64> {
        self.disk.blocks()
    }

    async fn read(&self, start: u64, count: usize) -> io::Result<Buffer> {
        self.disk.read(start, count).await.inspect_err(|error| {
            let mut last = self.error.lock();
            *last = Some(error.to_string().into());
            self.failed_reads.fetch_add(1, Ordering::Relaxed);
        })
    }

    async fn write(&self, start: u64, data: Bytes, durability: Durability) -> io::Result<()> {
        self.disk.write(start, data, durability).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.disk.sync().await
    }
}
