//! Remembers failed reads. The store repairs around them, but an operator should know.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use rbc_types::{Buffer, Disk, Durability, Mutex};

pub(crate) struct WatchedDisk {
    disk: Arc<dyn Disk>,
    /// How many reads have failed, and why the last did unless it has been forgiven.
    failures: Mutex<(u64, Option<Arc<str>>)>,
}

impl WatchedDisk {
    pub(crate) fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, failures: Mutex::default() }
    }

    pub(crate) fn failed_reads(&self) -> u64 {
        self.failures.lock().0
    }

    pub(crate) fn read_error(&self) -> Option<Arc<str>> {
        self.failures.lock().1.clone()
    }

    /// Forgets the error, if no read has failed since there were `failed_reads`.
    pub(crate) fn forgive(&self, failed_reads: u64) {
        let (count, error) = &mut *self.failures.lock();
        error.take_if(|_| *count == failed_reads);
    }
}

#[async_trait]
impl Disk for WatchedDisk {
    fn blocks(&self) -> io::Result<u64> {
        self.disk.blocks()
    }

    async fn read(&self, start: u64, count: usize) -> io::Result<Buffer> {
        self.disk.read(start, count).await.inspect_err(|error| {
            let mut failures = self.failures.lock();
            *failures = (failures.0 + 1, Some(error.to_string().into()));
        })
    }

    async fn write(&self, start: u64, data: Bytes, durability: Durability) -> io::Result<()> {
        self.disk.write(start, data, durability).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.disk.sync().await
    }
}
