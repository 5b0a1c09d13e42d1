//! Real time, real randomness and real threads.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use rbc_types::Runtime;
use tokio::runtime::{Builder, Handle};

/// Runs a node's own tasks and timers on the tokio runtime that made it.
pub struct SystemRuntime {
    handle: Handle,
    started: Instant,
}

impl SystemRuntime {
    pub fn current() -> Arc<Self> {
        Arc::new(Self { handle: Handle::current(), started: Instant::now() })
    }

    /// One with the same clock and a thread of its own.
    pub(crate) fn on_new_thread(&self, name: &str) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { handle: start_thread(name.to_owned())?, started: self.started }))
    }
}

impl Runtime for SystemRuntime {
    fn now(&self) -> Duration {
        self.started.elapsed()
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

/// Starts a thread for each core, on which front ends run requests.
pub(crate) fn start_workers() -> io::Result<Vec<Handle>> {
    let cores = std::thread::available_parallelism()?.get();
    (0..cores).map(|number| start_thread(format!("rbc-io-{number}"))).collect()
}

fn start_thread(name: String) -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name(name);
    thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
