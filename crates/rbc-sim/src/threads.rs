//! Real threads for a simulated world, laid out as the daemon lays them out.

use std::thread::JoinHandle;

use rbc_types::inject_yields;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// One for the nodes' own tasks, one for the stores', and the rest for clients.
const THREADS: usize = 5;
const YIELD_ODDS: u32 = 32;

/// Without any, all runs on the caller's thread.
#[derive(Clone, Default)]
pub(crate) struct Threads(Vec<Handle>);

impl Threads {
    pub(crate) fn node(&self) -> Option<&Handle> {
        self.0.first()
    }

    pub(crate) fn store(&self) -> Option<&Handle> {
        self.0.get(1)
    }

    pub(crate) fn client(&self, nth: usize) -> Option<&Handle> {
        self.0.get(2 + nth % (THREADS - 2))
    }
}

/// Runs `world` in real time.
pub(crate) fn on_threads<T>(world: impl AsyncFnOnce(Threads) -> T) -> T {
    let runtime = || Builder::new_current_thread().enable_time().build().expect("it has no I/O");
    let start = |_| {
        let (runtime, (stop, stopped)) = (runtime(), oneshot::channel::<()>());
        let handle = runtime.handle().clone();
        let thread: JoinHandle<bool> = std::thread::spawn(move || {
            inject_yields(YIELD_ODDS);
            runtime.block_on(stopped).ok();
            rbc_testkit::has_panicked()
        });
        (handle, (stop, thread))
    };
    let (handles, threads): (Vec<_>, Vec<_>) = (0..THREADS).map(start).unzip();
    let outcome = runtime().block_on(world(Threads(handles)));
    for (stop, thread) in threads {
        drop(stop);
        assert!(thread.join().is_ok_and(|panicked| !panicked), "a simulated process has panicked");
    }
    outcome
}
