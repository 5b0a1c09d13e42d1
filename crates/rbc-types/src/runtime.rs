//! Time, tasks and randomness, passed in so that a simulator can supply them.

use std::pin::pin;
use std::time::Duration;

use futures::future::{BoxFuture, Either, select};
use tokio::sync::{Notify, oneshot};

use crate::Mutex;

/// Everything that a node, its store and its ledger's client would otherwise take from the system.
pub trait Runtime: Send + Sync + 'static {
    /// Time since some fixed moment. The host controls it, so only progress may depend on it.
    fn now(&self) -> Duration;

    /// Seconds since 1970, only to show to people. Zero where there is no calendar.
    fn date(&self) -> u64 {
        0
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()>;

    /// Runs `task` until it ends or the process does.
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// Fills `bytes` from a source that the host can neither see nor replay.
    fn fill_random(&self, bytes: &mut [u8]);
}

pub fn random<const N: usize>(runtime: &dyn Runtime) -> [u8; N] {
    let mut bytes = [0; N];
    runtime.fill_random(&mut bytes);
    bytes
}

/// The output of `future`, or `None` if it takes longer than `limit`.
pub async fn timeout<F: Future>(
    runtime: &dyn Runtime,
    limit: Duration,
    future: F,
) -> Option<F::Output> {
    match select(pin!(future), runtime.sleep(limit)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

/// Runs `task` on the caller's thread, which saves two wake-ups. If the caller gives up, the
/// runtime finishes it.
pub async fn run_here(runtime: &dyn Runtime, task: BoxFuture<'static, ()>) {
    struct Unfinished<'a>(&'a dyn Runtime, Option<BoxFuture<'static, ()>>);

    impl Drop for Unfinished<'_> {
        fn drop(&mut self) {
            if let Some(task) = self.1.take() {
                self.0.spawn(task);
            }
        }
    }

    let mut unfinished = Unfinished(runtime, None);
    unfinished.1.insert(task).await;
    unfinished.1 = None;
}

/// Runs `work` on the runtime's thread, beside the caller's.
pub async fn run_there<T: Send + 'static>(
    runtime: &dyn Runtime,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (done, output) = oneshot::channel();
    runtime.spawn(Box::pin(async move { drop(done.send(work())) }));
    match output.await {
        Ok(output) => output,
        // A runtime drops a task only as its process ends.
        Err(_) => std::future::pending().await,
    }
}

/// A condition variable for futures on any thread and any executor.
#[derive(Default)]
pub struct Signal(Notify);

impl Signal {
    /// Wakes every waiter. Call it after changing what they check.
    pub fn notify(&self) {
        self.0.notify_waiters();
    }

    /// Runs `check` now and after each notification, until it returns a value.
    pub async fn wait_for<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            // Made before the check, so that a notification between the two is not lost.
            let notified = self.0.notified();
            if let Some(value) = check() {
                return value;
            }
            notified.await;
        }
    }

    pub async fn wait_until(&self, mut check: impl FnMut() -> bool) {
        self.wait_for(|| check().then_some(())).await;
    }
}

/// Delays that double up to a limit, with jitter so that rivals drift apart.
pub struct Backoff {
    first: Duration,
    limit: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, limit: Duration) -> Self {
        Self { first, limit, next: first }
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    pub fn wait(&mut self, runtime: &dyn Runtime) -> BoxFuture<'static, ()> {
        let [jitter] = random(runtime);
        let delay = self.next / 2 + self.next * u32::from(jitter) / 512;
        self.next = (self.next * 2).min(self.limit);
        runtime.sleep(delay)
    }
}

/// Holds a flow of bytes to a rate.
#[derive(Default)]
pub struct Throttle {
    pace: Mutex<Pace>,
    lifted: Signal,
}

#[derive(Default)]
struct Pace {
    bytes_per_second: Option<u64>,
    paid_until: Duration,
}

impl Throttle {
    /// `None` lifts the limit, also for those who are waiting.
    pub fn set(&self, bytes_per_second: Option<u64>) {
        let mut pace = self.pace.lock();
        if std::mem::replace(&mut pace.bytes_per_second, bytes_per_second).is_some()
            && bytes_per_second.is_none()
        {
            pace.paid_until = Duration::ZERO;
            self.lifted.notify();
        }
    }

    /// Waits until the flow may grow by `bytes`.
    pub async fn admit(&self, runtime: &dyn Runtime, bytes: u64) {
        // Timers are coarse, so short debts are carried forward instead of slept off.
        const SLACK: Duration = Duration::from_millis(5);
        let debt = {
            let mut pace = self.pace.lock();
            let Some(rate) = pace.bytes_per_second else { return };
            let now = runtime.now();
            let start = pace.paid_until.max(now);
            pace.paid_until = start + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
            start - now
        };
        if debt > SLACK {
            let lifted = self.lifted.wait_until(|| self.pace.lock().bytes_per_second.is_none());
            timeout(runtime, debt, lifted).await;
        }
    }
}
