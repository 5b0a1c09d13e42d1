//! Standard error of a node or an endorser, which must not wait for whoever reads it.
//!
//! A thread writes the lines. What does not fit is dropped, and counted in a later line.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// As much again may be on its way out.
const MAX_WAITING_BYTES: usize = 256 << 10;
/// While the reader keeps up, a line is out before what it announces, and so survives a crash. A
/// reader that stalls costs this once.
const GRACE: Duration = Duration::from_millis(20);
/// For the last lines of a process.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

struct Backlog {
    is_started: bool,
    is_writing: bool,
    waiting: String,
    dropped: usize,
}

static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog {
    is_started: false,
    is_writing: false,
    waiting: String::new(),
    dropped: 0,
});
static CHANGED: Condvar = Condvar::new();

impl Backlog {
    fn is_busy(&self) -> bool {
        self.is_writing || !self.waiting.is_empty()
    }
}

pub(crate) fn start() -> io::Result<()> {
    std::thread::Builder::new().name("rbc-log".into()).spawn(write_for_ever)?;
    lock().is_started = true;
    Ok(())
}

/// Before [`start`], it writes at once.
pub(crate) fn write(lines: &str) -> io::Result<()> {
    let mut backlog = lock();
    if !backlog.is_started {
        drop(backlog);
        return io::stderr().write_all(lines.as_bytes());
    }
    if backlog.waiting.len() + lines.len() > MAX_WAITING_BYTES {
        backlog.dropped += lines.lines().count();
        return Ok(());
    }
    let was_busy = backlog.is_busy();
    backlog.waiting.push_str(lines);
    CHANGED.notify_all();
    if !was_busy {
        drop(CHANGED.wait_timeout_while(backlog, GRACE, |backlog| backlog.is_busy()));
    }
    Ok(())
}

pub(crate) fn flush() {
    drop(CHANGED.wait_timeout_while(lock(), FLUSH_PATIENCE, |backlog| backlog.is_busy()));
}

fn write_for_ever() {
    // This thread starts before the node sets this for later ones. The node warns if it cannot be set.
    rustix::process::configure_io_flusher_behavior(true).ok();
    loop {
        let lines = {
            let filled = CHANGED.wait_while(lock(), |backlog| backlog.waiting.is_empty());
            let mut backlog = filled.unwrap_or_else(PoisonError::into_inner);
            backlog.is_writing = true;
            std::mem::take(&mut backlog.waiting)
        };
        // One at a time, so that a pipe does not mix them with another process's.
        let fails = |line: &&str| io::stderr().write_all(line.as_bytes()).is_err();
        let failed = lines.split_inclusive('\n').filter(fails).count();
        let dropped = {
            let mut backlog = lock();
            backlog.dropped += failed;
            let can_tell = failed == 0 && backlog.waiting.len() < MAX_WAITING_BYTES / 2;
            if can_tell { std::mem::take(&mut backlog.dropped) } else { 0 }
        };
        if dropped > 0 {
            tracing::error!(
                event = "log_dropped",
                lines = dropped,
                "lines of this log were dropped, because standard error did not take them; check its reader"
            );
        }
        lock().is_writing = false;
        CHANGED.notify_all();
    }
}

fn lock() -> MutexGuard<'static, Backlog> {
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}
