//! Real time, real randomness and real threads.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use futures::future::BoxFuture;
use nix::time::ClockId;
use rbc_types::{Mutex, Runtime, share_of_descriptors};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// Deeper than a node's calls go, and well within a thread's 2 MiB.
const STACK_BYTES: usize = 512 << 10;
/// A worker's runtime and ring, and those of a ublk queue beside it.
const WORKER_DESCRIPTORS: usize = 11;

/// Runs a node's own tasks and timers on the tokio runtime that made it.
pub struct SystemRuntime {
    handle: Handle,
    started: Duration,
}

impl SystemRuntime {
    pub fn current() -> Arc<Self> {
        Arc::new(Self { handle: Handle::current(), started: monotonic() })
    }

    /// One with the same clock and a thread of its own.
    pub(crate) fn on_new_thread(&self, threads: &Threads, name: &str) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { handle: threads.start(name.to_owned())?, started: self.started }))
    }
}

/// A read asks for the time three times, and `Instant` would double the cost of each.
fn monotonic() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock").into()
}

impl Runtime for SystemRuntime {
    fn now(&self) -> Duration {
        monotonic().saturating_sub(self.started)
    }

    fn date(&self) -> u64 {
        std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(duration))
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.handle.spawn(task);
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("the kernel supplies random bytes");
    }
}

/// Threads with a runtime each. Unless they are halted, they last as long as the process.
#[derive(Default)]
pub(crate) struct Threads(Mutex<Vec<Thread>>);

struct Thread {
    halt: oneshot::Sender<()>,
    halted: JoinHandle<tokio::runtime::Runtime>,
}

impl Threads {
    /// Starts a thread for each core, on which front ends run requests, or fewer if descriptors are short.
    pub(crate) fn start_workers(&self) -> io::Result<Vec<Handle>> {
        let cores = std::thread::available_parallelism()?.get();
        let affordable =
            share_of_descriptors(cores * WORKER_DESCRIPTORS).div_ceil(WORKER_DESCRIPTORS);
        (0..affordable).map(|number| self.start(format!("rbc-io-{number}"))).collect()
    }

    pub(crate) fn start(&self, name: String) -> io::Result<Handle> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, (halt, asked)) = (runtime.handle().clone(), oneshot::channel());
        let halted = std::thread::Builder::new().name(name).spawn(move || {
            if runtime.block_on(asked).is_err() {
                runtime.block_on(std::future::pending::<()>());
            }
            wipe_stack();
            runtime
        })?;
        self.0.lock().push(Thread { halt, halted });
        Ok(handle)
    }

    /// Ends the threads, and returns their runtimes, which still own their tasks. It blocks.
    pub(crate) fn halt(&self) -> Vec<tokio::runtime::Runtime> {
        let threads = std::mem::take(&mut *self.0.lock());
        let asked = Vec::from_iter(threads.into_iter().map(|Thread { halt, halted }| {
            halt.send(()).ok();
            halted
        }));
        asked.into_iter().filter_map(|thread| thread.join().ok()).collect()
    }
}

/// Overwrites what calls that have returned left on this thread's stack.
#[inline(never)]
pub(crate) fn wipe_stack() {
    std::hint::black_box(&mut [0_u8; STACK_BYTES]);
}
