//! One deadline for a whole test, which covers every wait that has none of its own.

use std::panic::resume_unwind;
use std::process::Command;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::{PATIENCE, Suite};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; a_test_that_hangs_fails_by_name);
}

/// Runs `test` on a thread with its `name`, and fails if it has not ended within `limit`.
pub(super) fn watch(
    name: &str,
    limit: Duration,
    test: impl FnOnce() + Send + 'static,
) -> Result<(), String> {
    // The thread sends its id, and the channel closes when it ends.
    let (alive, ended) = channel();
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || {
        alive.send(rustix::thread::gettid()).unwrap();
        test();
    });
    let (thread, id) = (thread.unwrap(), ended.recv().unwrap());
    if ended.recv_timeout(limit) == Err(RecvTimeoutError::Disconnected) {
        return thread.join().map_err(|panic| resume_unwind(panic));
    }
    // It mostly waits for a process of its own. Without those it fails, prints its logs and cleans up.
    let children = format!("/proc/self/task/{}/children", id.as_raw_nonzero());
    for child in std::fs::read_to_string(children).unwrap_or_default().split_whitespace() {
        child.parse().ok().and_then(Pid::from_raw).map(|child| kill_process(child, Signal::KILL));
    }
    ended.recv_timeout(PATIENCE).ok();
    Err(format!("{name} has not ended within {limit:?}"))
}

fn a_test_that_hangs_fails_by_name() {
    let hang = || drop(Command::new("sleep").arg("60").status());
    let outcome = watch("stuck", Duration::from_secs(1), hang);
    assert_eq!(outcome, Err("stuck has not ended within 1s".into()));
    assert_eq!(watch("quick", PATIENCE, || {}), Ok(()));
}
