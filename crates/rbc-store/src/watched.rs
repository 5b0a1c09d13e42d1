//! Remembers failed reads, and how long requests have waited. An operator should know of both.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rbc_types::{Buffer, Disk, Durability, Mutex, Runtime};
use thread_local::ThreadLocal;

/// Requests that begin within this time share an entry, so that there are few.
const GRAIN: u64 = Duration::from_millis(50).as_nanos() as u64;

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

/// How many requests are under way, by the nanosecond when they began, oldest first.
type Requests = Mutex<VecDeque<(u64, usize)>>;

/// A request's share of an entry.
pub(crate) struct Pending<'a>(&'a Requests, u64);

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
        let oldest = self.pending.iter().filter_map(|it| it.lock().front().map(|it| it.0)).min();
        oldest.map_or(Duration::ZERO, |began| {
            self.runtime.now().saturating_sub(Duration::from_nanos(began))
        })
    }

    /// The disk, for a request that begins `now`. It counts as under way until the guard is dropped.
    pub(crate) fn at(&self, now: Duration) -> (&dyn Disk, Pending<'_>) {
        (&*self.disk, self.begin(now))
    }

    pub(crate) fn note_failed_read(&self, error: &io::Error) {
        let mut last = self.error.lock();
        *last = Some(error.to_string().into());
        self.failed_reads.fetch_add(1, Ordering::Relaxed);
    }

    /// Reads a block, which shows a disk that takes no reads.
    pub(crate) async fn try_reading(&self) {
        self.read(0, 1).await.ok();
    }

    fn begin(&self, now: Duration) -> Pending<'_> {
        let (requests, now) = (self.pending.get_or_default(), now.as_nanos() as u64);
        let mut pending = requests.lock();
        if let Some((began, count)) = pending.back_mut().filter(|it| now < it.0 + GRAIN) {
            *count += 1;
            return Pending(requests, *began);
        }
        pending.push_back((now, 1));
        Pending(requests, now)
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let mut pending = self.0.lock();
        match pending.iter_mut().rfind(|(began, _)| *began == self.1) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => pending.retain(|(began, _)| *began != self.1),
        }
    }
}

#[async_trait]
impl Disk for WatchedDisk {
    fn blocks(&self) -> io::Result<u64> {
        self.disk.blocks()
    }

    async fn read(&self, start: u64, count: usize) -> io::Result<Buffer> {
        let _pending = self.begin(self.runtime.now());
        self.disk.read(start, count).await.inspect_err(|error| self.note_failed_read(error))
    }

    async fn write(&self, start: u64, data: Bytes, durability: Durability) -> io::Result<()> {
        let _pending = self.begin(self.runtime.now());
        self.disk.write(start, data, durability).await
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
