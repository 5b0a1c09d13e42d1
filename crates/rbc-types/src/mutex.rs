//! The standard library's locks, without poisoning: a panic ends the process anyway.
//!
//! They sleep on a futex when they are contended. A lock that yields instead, as `parking_lot`'s does,
//! gives a busy machine's core away for a whole time slice, in the middle of a flush.

use std::sync::{MutexGuard, PoisonError, RwLockReadGuard, RwLockWriteGuard};

#[derive(Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        #[cfg(feature = "yields")]
        yields::before::<T>(false);
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn into_inner(self) -> T {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A thread that has it must not take it again, even to read.
#[derive(Default)]
pub struct RwLock<T>(std::sync::RwLock<T>);

impl<T> RwLock<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::RwLock::new(value))
    }

    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        #[cfg(feature = "yields")]
        yields::before::<T>(true);
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        #[cfg(feature = "yields")]
        yields::before::<T>(false);
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(feature = "yields")]
pub(crate) mod yields {
    use std::cell::{Cell, RefCell};
    use std::future::poll_fn;
    use std::pin::pin;
    use std::time::Duration;

    thread_local! {
        static ODDS: Cell<u32> = const { Cell::new(0) };
        static TAKEN: RefCell<Option<Vec<Taken>>> = const { RefCell::new(None) };
    }

    /// The type that a lock guards, and whether it was taken to be shared.
    type Taken = (&'static str, bool);

    /// Runs `work`, and lists the locks that it took.
    pub async fn locks_of(work: impl Future) -> Vec<Taken> {
        let (mut work, mut taken) = (pin!(work), Some(Vec::new()));
        poll_fn(|context| {
            TAKEN.set(taken.take());
            let polled = work.as_mut().poll(context);
            taken = TAKEN.take();
            polled
        })
        .await;
        taken.unwrap_or_default()
    }

    /// From now on, this thread gives way before one lock in `odds`, which widens the gap between
    /// two critical sections.
    pub fn inject_yields(odds: u32) {
        ODDS.set(odds);
    }

    pub(super) fn before<T>(is_shared: bool) {
        let lock = (std::any::type_name::<T>(), is_shared);
        TAKEN.with_borrow_mut(|taken| taken.as_mut().map(|taken| taken.push(lock)));
        if ODDS.get() > 0 && fastrand::u32(..ODDS.get()) == 0 {
            std::thread::sleep(Duration::from_micros(fastrand::u64(..200)));
        }
    }
}
