//! Lets go of the key before the process ends, because the kernel takes memory back as it is.
//!
//! The allocator wipes what is freed, so it is enough to end every task that holds the key.

use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rbc_crypto::Keys;
use rbc_types::Mutex;
use tokio::runtime::Runtime;

use crate::runtime::{Threads, wipe_stack};

/// Only a thread that is stuck on a disk or a device takes this long.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(2);

/// The key's holders, and the means to tell that none is left.
#[derive(Default)]
pub(crate) struct Custody {
    pub(crate) threads: Threads,
    /// Whatever holds the key, or anything derived from it, holds these too.
    keys: Mutex<Option<Weak<Keys>>>,
}

impl Custody {
    pub(crate) fn watch(&self, keys: &Arc<Keys>) {
        *self.keys.lock() = Some(Arc::downgrade(keys));
    }

    /// Ends the tasks of `main` and of all other threads, and logs whether the key went with them.
    pub(crate) fn wipe(self: Arc<Self>, main: Runtime) {
        let Some(keys) = self.keys.lock().take() else { return main.shutdown_background() };
        let ((done, wiped), deadline) = (mpsc::channel(), Instant::now() + PATIENCE);
        // Any step may hang, so none is taken on the thread that has to exit. If there is no new
        // thread, dropping `main` here would wait for its blocking calls.
        let main = std::mem::ManuallyDrop::new(main);
        let wipe = move || {
            // A task may await a timer of another thread's, so all halt before any is shut down.
            let mut runtimes = self.threads.halt();
            runtimes.push(std::mem::ManuallyDrop::into_inner(main));
            runtimes.into_iter().for_each(Runtime::shutdown_background);
            // A kernel device's own threads may be in the middle of a request.
            while keys.strong_count() > 0 && Instant::now() < deadline {
                thread::sleep(POLL);
            }
            let is_gone = keys.strong_count() == 0;
            // Their memory is freed only with the last weak reference.
            drop(keys);
            wipe_stack();
            done.send(is_gone).ok();
        };
        thread::Builder::new().name("rbc-wipe".into()).spawn(wipe).ok();
        wipe_stack();
        if wiped.recv_timeout(PATIENCE) == Ok(true) {
            tracing::info!(event = "key_wiped", "the volume key is wiped from memory");
            tracing::debug!(step = "wiped");
        } else {
            tracing::warn!(
                "the volume key could not be wiped, because a request to a disk or a device is stuck; restart this machine to clear its memory"
            );
        }
    }
}
