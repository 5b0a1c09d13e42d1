//! Becomes the next program in a restart, without losing a signal to stop.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SigSet, Signal, raise};

const STOPS: [Signal; 2] = [Signal::SIGTERM, Signal::SIGINT];
/// These would end a program that has no handlers yet.
pub(crate) const IGNORED: [Signal; 3] = [Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2];

/// The command that this process must become.
pub struct Successor {
    pub(crate) command: Command,
    pub(crate) is_to_stop: Arc<AtomicBool>,
}

fn held() -> SigSet {
    STOPS.into_iter().chain(IGNORED).collect()
}

/// Lets in the signals that the last program has held back, which must have handlers by now. The
/// flag says whether one has asked for a stop, even when no runtime is left.
pub(crate) fn watch_signals() -> io::Result<Arc<AtomicBool>> {
    let is_to_stop = Arc::<AtomicBool>::default();
    for signal in STOPS {
        signal_hook::flag::register(signal as i32, is_to_stop.clone())?;
    }
    held().thread_unblock()?;
    Ok(is_to_stop)
}

impl Successor {
    /// It returns only if that fails.
    pub fn exec(mut self) -> io::Error {
        // A blocked signal stays pending through `exec`.
        if held().thread_block().is_ok() && self.is_to_stop.load(Ordering::SeqCst) {
            raise(Signal::SIGTERM).ok();
        }
        self.command.exec()
    }
}
