//! Counts the blocks and pages that fail verification, and logs them without flooding.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use rbc_types::{Mutex, Runtime};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Integrity {
    runtime: Arc<dyn Runtime>,
    /// The failures so far, and when the last line was logged.
    tally: Mutex<(u64, Option<Duration>)>,
}

impl Integrity {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self { runtime, tally: Mutex::default() }
    }

    pub(crate) fn failures(&self) -> u64 {
        self.tally.lock().0
    }

    /// Notes `count` failures, of which `first` is the first.
    pub(crate) fn note(&self, count: usize, first: impl Display, repaired: bool) {
        let now = self.runtime.now();
        let total = {
            let (total, logged) = &mut *self.tally.lock();
            *total += count as u64;
            if logged.is_some_and(|logged| now < logged + LOG_INTERVAL) {
                return;
            }
            *logged = Some(now);
            *total
        };
        let outcome = if repaired {
            "a good copy has replaced it"
        } else {
            "no running node has a good copy, so start any that is down"
        };
        tracing::error!(
            event = "integrity_failure",
            repaired,
            total,
            "integrity failure: {first} is corrupt or rolled back on this node's disk; {outcome}"
        );
    }
}
