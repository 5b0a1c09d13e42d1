//! Remembers failed reads, and how long requests have waited. An operator should know of both.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rbc_types::{Buffer, Disk, Durability, Mutex, Runtime};
use thread_local::ThreadLocal;

/// Requests that begin within this time share an entry, so that there are few.
const GRAIN: Duration = Duration::from_millis(50);

pub(crate) struct WatchedDisk {
    disk: Arc<dyn Disk>,
    runtime: Arc<dyn Runtime>,
    /// It changes only under the lock of `error`.
    failed_reads: AtomicU64,
    /// Why the last read failed, unless that has been forgiven.
    error: Mutex<Option<Arc<str>>>,
    /// By the thread that began them.
    pending: ThreadLocal<Requests>,
}

/// How many requests are under way, by when they began.
type Requests = Mutex<BTreeMap<Duration, usize>>;

/// A request's share of an entry.
struct Pending<'a>(&'a Requests, Duration);

impl WatchedDisk {
    pub(crate) fn new(disk: Arc<dyn Disk>, runtime: Arc<dyn Runtime>) -> Self {
        let (error, pending) = Default::default();
        Self { disk, runtime, failed_reads: 0.into(), error, pending }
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

    /// How long the oldest request has waited.
    pub(crate) fn request_age(&self) -> Duration {
        let oldest = self.pending.iter().filter_map(|it| it.lock().keys().next().copied()).min();
        oldest.map_or(Duration::ZERO, |began| self.runtime.now().saturating_sub(began))
    }

    /// [`Disk::read`] for a caller that knows the time.
    pub(crate) async fn read_at(
        &self,
        now: Duration,
        start: u64,
        count: usize,
    ) -> io::Result<Buffer> {
        let _pending = self.begin(now);
        self.disk.read(start, count).await.inspect_err(|error| {
            let mut last = self.error.lock();
            *last = Some(error.to_string().into());
            self.failed_reads.fetch_add(1, Ordering::Relaxed);
        })
    }

    pub(crate) async fn write_at(
        &self,
        now: Duration,
        start: u64,
        data: Bytes,
        durability: Durability,
    ) -> io::Result<()> {
        let _pending = self.begin(now);
        self.disk.write(start, data, durability).await
    }

    fn begin(&self, now: Duration) -> Pending<'_> {
        let requests = self.pending.get_or_default();
        let mut pending = requests.lock();
        let newest = pending.last_key_value().map(|(began, _)| *began);
        let began = newest.filter(|began| now < *began + GRAIN).unwrap_or(now);
        *pending.entry(began).or_default() += 1;
        Pending(requests, began)
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let mut pending = self.0.lock();
        match pending.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(pending.remove(&self.1)),
        }
    }
}

#[async_trait]
impl Disk for WatchedDisk {
    fn blocks(&self) -> io::Result<u64> {
        self.disk.blocks()
    }

    async fn read(&self, start: u64, count: usize) -> io::Result<Buffer> {
        self.read_at(self.runtime.now(), start, count).await
    }

    async fn write(&self, start: u64, data: Bytes, durability: Durability) -> io::Result<()> {
        self.write_at(self.runtime.now(), start, data, durability).await
    }

    async fn discard(&self, start: u64, count: u64) -> io::Result<()> {
        let _pending = self.begin(self.runtime.now());
        self.disk.discard(start, count).await
    }

    async fn sync(&self) -> io::Result<()> {
        let _pending = self.begin(self.runtime.now());
        self.disk.sync().await
    }
}
