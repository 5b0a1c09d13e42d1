//! Where flushes have spent their time, those that still wait included.

use std::time::Duration;

use rbc_replication::Barrier;
use rbc_types::{Mutex, Runtime};
use serde::{Deserialize, Serialize};

/// In the order of [`FlushWaitSeconds`].
#[derive(Default)]
pub(crate) struct FlushWaits(Mutex<[Tally; 3]>);

#[derive(Default)]
struct Tally {
    waiting: u32,
    /// What all had waited at the time `as_of`.
    waited: Duration,
    as_of: Duration,
}

/// Summed over all flushes. The backups work while the disk does, and count only for what they add.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FlushWaitSeconds {
    pub disk: f64,
    pub backup: f64,
    pub ledger: f64,
}

/// One flush, with the tally that it counts in now.
pub(crate) struct Waiting<'a> {
    waits: &'a FlushWaits,
    runtime: &'a dyn Runtime,
    tally: Option<usize>,
}

impl FlushWaits {
    pub(crate) fn begin<'a>(&'a self, runtime: &'a dyn Runtime) -> Waiting<'a> {
        Waiting { waits: self, runtime, tally: None }
    }

    pub(crate) fn seconds(&self, now: Duration) -> FlushWaitSeconds {
        let seconds = |tally: &mut Tally| tally.at(now).waited.as_secs_f64();
        let [disk, backup, ledger] = self.0.lock().each_mut().map(seconds);
        FlushWaitSeconds { disk, backup, ledger }
    }
}

impl Tally {
    fn at(&mut self, now: Duration) -> &mut Self {
        let more = now.saturating_sub(self.as_of).saturating_mul(self.waiting);
        (self.waited, self.as_of) = (self.waited.saturating_add(more), self.as_of.max(now));
        self
    }
}

impl Waiting<'_> {
    pub(crate) fn turn_to(&mut self, barrier: Barrier) {
        let next = match barrier {
            Barrier::Disk => Some(0),
            Barrier::Blocked | Barrier::Backups => Some(1),
            Barrier::Anchor => Some(2),
            Barrier::Passed => None,
        };
        let last = std::mem::replace(&mut self.tally, next);
        if last != next {
            let (now, mut tallies) = (self.runtime.now(), self.waits.0.lock());
            last.into_iter().for_each(|nth| tallies[nth].at(now).waiting -= 1);
            next.into_iter().for_each(|nth| tallies[nth].at(now).waiting += 1);
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.turn_to(Barrier::Passed);
    }
}
