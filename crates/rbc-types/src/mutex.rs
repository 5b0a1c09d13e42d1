//! The standard library's mutex, without poisoning: a panic ends the process anyway.
//!
//! It sleeps on a futex when it is contended. A lock that yields instead, as `parking_lot`'s does,
//! gives a busy machine's core away for a whole time slice, in the middle of a flush.

use std::sync::{MutexGuard, PoisonError};

#[derive(Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        #[cfg(feature = "yields")]
        yields::give_way();
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn into_inner(self) -> T {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(feature = "yields")]
pub(crate) mod yields {
    use std::cell::Cell;
    use std::time::Duration;

    thread_local! {
        static ODDS: Cell<u32> = const { Cell::new(0) };
    }

    /// From now on, this thread gives way before one lock in `odds`, which widens the gap between
    /// two critical sections.
    pub fn inject_yields(odds: u32) {
        ODDS.set(odds);
    }

    pub(super) fn give_way() {
        if ODDS.get() > 0 && fastrand::u32(..ODDS.get()) == 0 {
            std::thread::sleep(Duration::from_micros(fastrand::u64(..200)));
        }
    }
}
