//! Decides when each request goes to the disk, so that clients do not queue behind background work.
//!
//! Only background work waits long here, and only while clients use the disk. It then gets the
//! slots that they leave, which [`Latencies`] shows. It waits in order of arrival, and one request
//! of it may always be under way, so all of it ends.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rbc_types::{BLOCK, Buffer, Disk, Durability, Runtime, Signal, timeout};
use tokio::sync::Semaphore;

use crate::latencies::{Latencies, SMALL_BLOCKS};
use crate::watched::{Pending, WatchedDisk};

/// Clients count as gone once they have made no request for this long.
const QUIET: Duration = Duration::from_millis(100);
/// Background work may have one request under way, and another for this many of the clients'.
const CLIENTS_PER_BACKGROUND: usize = 5;
/// The least that it may have while it is pressed.
const PRESSED_DEPTH: usize = 8;
/// What other nodes may have beside clients.
const PEERS_DEPTH: usize = 32;
/// A request that waits looks again after this long, even if no other has ended.
const RECHECK: Duration = Duration::from_millis(10);
/// Once this many have waited, the disk is tried with a deeper queue.
const WAITS_PER_DOUBT: u64 = 256;
/// While clients keep the disk busy, a scrub rests this many times as long as it has read.
const SCRUB_REST: u32 = 24;
/// Rests never hold it below this many bytes a second, or what covers the volume in `LONGEST_SCRUB`.
const LEAST_SCRUB_RATE: u64 = 8 << 20;
const LONGEST_SCRUB: Duration = Duration::from_secs(12 * 3600);
/// A disk that ends clients' requests this many nanoseconds apart is not the limit. A call to another
/// node would take the processors longer.
const BRISK: u64 = 50_000;
/// That gap is a mean over about this many requests, and each counts for at most this many times `BRISK`.
const GAPS: u64 = 128;

/// Who a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// A client waits for it: a read, or the journal write of a flush.
    Client,
    /// Any other journal write. Background work waits for it.
    Prompt,
    /// A snapshot, or another node's copy, audit or repair. A node's call would time out behind background work.
    Peer,
    /// Writes in place, merges, and this node's own copy.
    Background,
    /// Like those, but a large read takes turns with the clients. A disk's limit on bytes shows only
    /// once it has stalled everyone.
    Scrub,
}

/// Whether clients wait for background work, or soon will.
type IsPressed = Box<dyn Fn() -> bool + Send + Sync>;

pub(crate) struct Scheduler {
    disk: WatchedDisk,
    runtime: Arc<dyn Runtime>,
    is_pressed: IsPressed,
    reads: Latencies,
    writes: Latencies,
    /// Requests under way.
    clients: AtomicUsize,
    background: AtomicUsize,
    others: AtomicUsize,
    peers: Semaphore,
    /// When a client's request last ended, in nanoseconds. Zero is never.
    last_client: AtomicU64,
    /// The mean time from one such end to the next.
    gap: AtomicU64,
    /// Whoever holds it is the next to go. It counts those.
    line: tokio::sync::Mutex<u64>,
    in_line: AtomicUsize,
    other_ended: Signal,
    scrub: tokio::sync::Mutex<Rest>,
    least_scrub_rate: AtomicU64,
}

/// What follows a scrub's large read.
#[derive(Default)]
struct Rest {
    until: Duration,
    /// It ends early if clients leave the disk alone for this long.
    gap: Duration,
}

/// The disk, for requests of one class.
pub(crate) struct Queue<'a>(&'a Scheduler, Class);

/// A request under way.
struct Slot<'a> {
    scheduler: &'a Scheduler,
    disk: &'a dyn Disk,
    _pending: Pending<'a>,
    class: Class,
    /// One, but for a burst.
    requests: usize,
    /// How many were under way with it when it began.
    depth: usize,
    began: Duration,
}

/// A request that waits for room, in the count of those.
struct InLine<'a>(&'a AtomicUsize);

impl Scheduler {
    pub(crate) fn new(disk: WatchedDisk, runtime: Arc<dyn Runtime>, is_pressed: IsPressed) -> Self {
        Self {
            disk,
            runtime,
            is_pressed,
            reads: Latencies::default(),
            writes: Latencies::default(),
            clients: 0.into(),
            background: 0.into(),
            others: 0.into(),
            peers: Semaphore::new(PEERS_DEPTH),
            last_client: 0.into(),
            gap: (2 * BRISK).into(),
            line: 0.into(),
            in_line: 0.into(),
            other_ended: Signal::default(),
            scrub: Rest::default().into(),
            least_scrub_rate: LEAST_SCRUB_RATE.into(),
        }
    }

    /// Notes that a scrub has up to this many `bytes` to read.
    pub(crate) fn expect_scrub(&self, bytes: u64) {
        let rate = (bytes / LONGEST_SCRUB.as_secs()).max(LEAST_SCRUB_RATE);
        self.least_scrub_rate.store(rate, Relaxed);
    }

    pub(crate) fn unscheduled(&self) -> &WatchedDisk {
        &self.disk
    }

    pub(crate) fn queue(&self, class: Class) -> Queue<'_> {
        Queue(self, class)
    }

    /// A client's read never waits here.
    pub(crate) async fn read_for_client(&self, start: u64, count: usize) -> io::Result<Buffer> {
        let slot = self.enter(Class::Client);
        let read = slot.disk.read(start, count).await;
        slot.end_read(count, &read);
        read
    }

    async fn read(&self, class: Class, start: u64, count: usize) -> io::Result<Buffer> {
        let is_small = count as u64 <= SMALL_BLOCKS;
        let mut turn = None;
        if class == Class::Scrub && !is_small && self.has_clients() {
            turn = Some(Box::pin(self.await_scrubs_turn()).await);
        }
        let mut _permit = None;
        if class == Class::Peer && self.has_clients() {
            _permit = Box::pin(self.peers.acquire()).await.ok();
        }
        let slot = match self.try_begin(class, &self.reads) {
            Some(slot) => slot,
            None => Box::pin(self.begin_in_turn(class, &self.reads)).await,
        };
        let read = slot.disk.read(start, count).await;
        let took = slot.end_read(count, &read);
        if let Some(mut turn) = turn {
            let due = (count * BLOCK) as f64 / self.least_scrub_rate.load(Relaxed) as f64;
            let rest = (took * SCRUB_REST).min(Duration::from_secs_f64(due).saturating_sub(took));
            *turn = Rest { until: self.runtime.now() + rest, gap: (2 * took).min(QUIET) };
        }
        read
    }

    pub(crate) async fn write(
        &self,
        class: Class,
        start: u64,
        data: Bytes,
        durability: Durability,
    ) -> io::Result<()> {
        let is_typical =
            (data.len() / BLOCK) as u64 <= SMALL_BLOCKS && durability == Durability::Cached;
        let slot = match self.try_begin(class, &self.writes) {
            Some(slot) => slot,
            None => Box::pin(self.begin_in_turn(class, &self.writes)).await,
        };
        slot.disk.write(start, data, durability).await?;
        slot.end(Some(&self.writes).filter(|_| is_typical));
        Ok(())
    }

    /// Whether background writes would all begin at once, however many.
    pub(crate) fn is_unopposed(&self) -> bool {
        self.in_line.load(Relaxed) == 0 && !self.has_clients()
    }

    /// Makes background writes that [are unopposed](Self::is_unopposed) with one call, which spares
    /// the processor. They are small and cached, and count as under way until the last has ended.
    pub(crate) async fn write_burst(&self, writes: Vec<(u64, Bytes)>) -> io::Result<()> {
        let slot = self.enter_as(Class::Background, writes.len());
        slot.disk.write_all(writes).await?;
        slot.end(Some(&self.writes));
        Ok(())
    }

    /// What a small read would take now, if it would queue at the disk.
    pub(crate) fn queued_read(&self) -> Option<Duration> {
        let ahead = self.depth();
        (ahead > 0 && self.gap.load(Relaxed) > BRISK).then(|| self.reads.queued(ahead + 1))?
    }

    fn depth(&self) -> usize {
        [&self.clients, &self.background, &self.others].map(|it| it.load(Relaxed)).iter().sum()
    }

    /// For how long clients have left the disk alone.
    fn idle(&self) -> Duration {
        match self.last_client.load(Relaxed) {
            _ if self.clients.load(Relaxed) > 0 => Duration::ZERO,
            0 => Duration::MAX,
            last => self.runtime.now().saturating_sub(Duration::from_nanos(last)),
        }
    }

    fn has_clients(&self) -> bool {
        self.idle() < QUIET
    }

    /// Whether one more background request may begin, of the kind that has these `latencies`.
    fn has_room(&self, latencies: &Latencies) -> bool {
        let (clients, background) = (self.clients.load(Relaxed), self.background.load(Relaxed));
        if background <= clients / CLIENTS_PER_BACKGROUND || !self.has_clients() {
            return true;
        }
        let slots = latencies.slots();
        // One slot stays free for the client that comes next.
        background + self.others.load(Relaxed) + clients.max(1) < slots
            || (background < (2 * slots).max(clients).max(PRESSED_DEPTH) && (self.is_pressed)())
    }

    fn enter(&self, class: Class) -> Slot<'_> {
        self.enter_as(class, 1)
    }

    fn enter_as(&self, class: Class, requests: usize) -> Slot<'_> {
        self.count(class).fetch_add(requests, Relaxed);
        let (depth, began) = (self.depth(), self.runtime.now());
        let (disk, _pending) = self.disk.at(began);
        Slot { scheduler: self, disk, class, requests, depth, began, _pending }
    }

    /// `None` if it has to wait.
    fn try_begin(&self, class: Class, latencies: &Latencies) -> Option<Slot<'_>> {
        let must_wait = matches!(class, Class::Background | Class::Scrub)
            && (self.in_line.load(Relaxed) > 0 || !self.has_room(latencies));
        (!must_wait).then(|| self.enter(class))
    }

    async fn begin_in_turn(&self, class: Class, latencies: &Latencies) -> Slot<'_> {
        let _in_line = InLine::join(&self.in_line);
        let mut turn = self.line.lock().await;
        *turn += 1;
        if turn.is_multiple_of(WAITS_PER_DOUBT) {
            latencies.doubt();
        }
        while !self.has_room(latencies) {
            tracing::trace!(mark = "background-work-waits");
            let room = self.other_ended.wait_until(|| self.has_room(latencies));
            timeout(&*self.runtime, RECHECK, room).await;
        }
        self.enter(class)
    }

    /// It comes after a rest, or when the clients leave a gap that a read would fit in.
    async fn await_scrubs_turn(&self) -> tokio::sync::MutexGuard<'_, Rest> {
        let turn = self.scrub.lock().await;
        let Rest { until: rested, gap } = *turn;
        while self.idle() <= gap
            && let Some(rest) = rested.checked_sub(self.runtime.now()).filter(|it| !it.is_zero())
        {
            self.runtime.sleep(rest.min(gap)).await;
        }
        turn
    }

    fn count(&self, class: Class) -> &AtomicUsize {
        match class {
            Class::Client => &self.clients,
            Class::Background | Class::Scrub => &self.background,
            Class::Prompt | Class::Peer => &self.others,
        }
    }
}

#[async_trait]
impl Disk for Queue<'_> {
    fn blocks(&self) -> io::Result<u64> {
        self.0.disk.blocks()
    }

    async fn read(&self, start: u64, count: usize) -> io::Result<Buffer> {
        self.0.read(self.1, start, count).await
    }

    async fn write(&self, start: u64, data: Bytes, durability: Durability) -> io::Result<()> {
        self.0.write(self.1, start, data, durability).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.0.disk.sync().await
    }
}

impl<'a> InLine<'a> {
    fn join(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Slot<'_> {
    fn end_read(self, count: usize, read: &io::Result<Buffer>) -> Duration {
        let Scheduler { disk, reads, .. } = self.scheduler;
        if let Err(error) = read {
            disk.note_failed_read(error);
        }
        self.end(Some(reads).filter(|_| count as u64 <= SMALL_BLOCKS && read.is_ok()))
    }

    /// Returns how long it took, and adds that to `latencies`.
    fn end(self, latencies: Option<&Latencies>) -> Duration {
        let now = self.scheduler.runtime.now();
        if self.class == Class::Client {
            let (Scheduler { last_client, gap, .. }, now) = (self.scheduler, now.as_nanos() as u64);
            let last = now.saturating_sub(last_client.swap(now.max(1), Relaxed)).min(GAPS * BRISK);
            let mean = gap.load(Relaxed);
            gap.store(mean - mean / GAPS + last / GAPS, Relaxed);
        }
        let took = now.saturating_sub(self.began);
        latencies.inspect(|latencies| latencies.note_gently(self.depth, took));
        took
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.scheduler.count(self.class).fetch_sub(self.requests, SeqCst);
        if self.class != Class::Client && self.scheduler.in_line.load(SeqCst) > 0 {
            self.scheduler.other_ended.notify();
        }
    }
}
