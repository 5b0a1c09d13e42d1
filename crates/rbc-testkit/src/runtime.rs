//! One simulated process: its tasks, its randomness, and its pause or death.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, RwLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures::future::BoxFuture;
use rbc_types::{Mutex, Runtime};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use crate::clock::Clock;

#[derive(Clone)]
pub struct SimRuntime {
    process: Arc<Mutex<Process>>,
    clock: Arc<Clock>,
    /// On real threads, the one that runs its tasks.
    thread: Option<Handle>,
    /// Shared by the tasks that are in the middle of a step.
    running: Arc<RwLock<()>>,
}

struct Process {
    rng: Rng,
    tasks: Vec<AbortHandle>,
    /// `Some` while it is paused, with the tasks that would have run.
    paused: Option<Vec<Waker>>,
    died: Option<Instant>,
    /// It dies after this many more steps.
    fuse: Option<u32>,
    span: tracing::Span,
}

thread_local! {
    /// tokio would let a task's panic pass.
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a simulated process has panicked on this thread.
pub fn has_panicked() -> bool {
    HAS_PANICKED.get()
}

/// Runs `world` in virtual time.
pub fn simulate<T>(world: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let outcome =
        runtime.expect("a runtime without I/O needs nothing from the system").block_on(world);
    assert!(!HAS_PANICKED.take(), "a simulated process has panicked");
    outcome
}

impl SimRuntime {
    pub fn new(seed: u64) -> Arc<Self> {
        let process = Process {
            rng: Rng::with_seed(seed),
            tasks: Vec::new(),
            paused: None,
            died: None,
            fuse: None,
            span: tracing::Span::none(),
        };
        let process = Arc::new(Mutex::new(process));
        Arc::new(Self { process, clock: Arc::default(), thread: None, running: Arc::default() })
    }

    /// The same process, on another thread if there is one.
    pub fn on(&self, thread: Option<&Handle>) -> Arc<Self> {
        Arc::new(Self { thread: thread.cloned(), ..self.clone() })
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Runs `work` in this process. `None` if the process dies first.
    pub fn run<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let (done, result) = oneshot::channel();
        self.spawn(Box::pin(async move { drop(done.send(work.await)) }));
        async move { result.await.ok() }
    }

    /// Like kill -9: none of its code runs again.
    pub fn kill(&self) {
        let mut process = self.process.lock();
        process.died.get_or_insert_with(Instant::now);
        process.tasks.drain(..).for_each(|task| task.abort());
    }

    /// Kills it at its `steps`-th next contact with the disk, the network or the ledger.
    pub fn kill_after(&self, steps: u32) {
        self.process.lock().fuse = Some(steps);
    }

    pub fn is_dead(&self) -> bool {
        self.died().is_some()
    }

    pub fn died(&self) -> Option<Instant> {
        self.process.lock().died
    }

    /// On real threads, a task may still be finishing its step after a kill.
    pub fn await_quiet(&self) {
        drop(self.running.write());
    }

    /// Names it in the log.
    pub fn set_span(&self, span: tracing::Span) {
        self.process.lock().span = span;
    }

    pub fn defuse(&self) {
        self.process.lock().fuse = None;
    }

    pub fn is_paused(&self) -> bool {
        self.process.lock().paused.is_some()
    }

    /// Like SIGSTOP and SIGCONT.
    pub fn set_paused(&self, paused: bool) {
        let mut process = self.process.lock();
        if paused {
            process.paused.get_or_insert_default();
        } else {
            process.paused.take().into_iter().flatten().for_each(Waker::wake);
        }
    }

    /// A contact with the outside. It takes a moment, and never returns if the process dies.
    pub async fn step(&self) {
        let (burnt_down, delay) = {
            let mut process = self.process.lock();
            let burnt_down = process.fuse == Some(0);
            process.fuse = process.fuse.map(|steps| steps.saturating_sub(1));
            (burnt_down, [0, 0, 0, 1, 1, 2, 7][process.rng.usize(..7)])
        };
        if burnt_down {
            tracing::info!("crashes");
            self.kill();
        }
        match delay {
            0 => tokio::task::yield_now().await,
            _ => tokio::time::sleep(Duration::from_millis(delay)).await,
        }
        if self.is_dead() {
            std::future::pending::<()>().await;
        }
    }

    /// True once in `times`, or never if that is zero.
    pub fn one_in(&self, times: u32) -> bool {
        times > 0 && self.process.lock().rng.u32(..times) == 0
    }
}

impl Runtime for SimRuntime {
    fn now(&self) -> Duration {
        self.clock.now()
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        Box::pin(self.clock.clone().sleep_until(self.now() + duration))
    }

    fn spawn(&self, mut task: BoxFuture<'static, ()>) {
        if self.is_dead() {
            return;
        }
        let (process, running) = (self.process.clone(), self.running.clone());
        let thread = self.thread.clone().unwrap_or_else(Handle::current);
        let handle = thread.spawn(std::future::poll_fn(move |context| {
            let _running = running.read();
            let _span = match &mut *process.lock() {
                Process { died: Some(_), .. } => return Poll::Ready(()),
                Process { paused: Some(waiting), .. } => {
                    waiting.push(context.waker().clone());
                    return Poll::Pending;
                }
                Process { span, .. } => span.clone().entered(),
            };
            catch_unwind(AssertUnwindSafe(|| task.as_mut().poll(context))).unwrap_or_else(|_| {
                HAS_PANICKED.set(true);
                Poll::Ready(())
            })
        }));
        let tasks = &mut self.process.lock().tasks;
        tasks.retain(|task| !task.is_finished());
        tasks.push(handle.abort_handle());
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        self.process.lock().rng.fill(bytes);
    }
}
