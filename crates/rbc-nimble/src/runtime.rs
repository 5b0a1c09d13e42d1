//! The runtime that everything here has unless it is given another.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use rbc_types::Runtime;

/// The system's clock and randomness, and the caller's tokio runtime.
pub(crate) struct Tokio;

impl Runtime for Tokio {
    fn now(&self) -> Duration {
        static FIRST_USE: LazyLock<Instant> = LazyLock::new(Instant::now);
        FIRST_USE.elapsed()
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(duration))
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        tokio::spawn(task);
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("the kernel supplies random bytes");
    }
}
