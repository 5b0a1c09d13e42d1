//! Sends a client's read to another node while it would queue at this node's disk.
//!
//! What comes back is verified like any read (R6). A node that lags has something else, which is
//! no damage: the read goes to this disk after all, as it does if the node is late.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use rbc_crypto::Leaf;
use rbc_types::{Blocks, Buffer, Plaintext, timeout};

use crate::Source;
use crate::core::Core;
use crate::joint_reads::JointReads;
use crate::latencies::{Latencies, SMALL_BLOCKS, is_clearly_slower};

/// The most reads that one node is asked for at once.
const MAX_DEPTH: usize = 64;
/// A node that seems no faster than this disk is tried again soon, because one answer says little.
/// That wait then doubles, up to the second.
const RETRY: [Duration; 2] = [Duration::from_millis(16), Duration::from_secs(1)];
/// One read in this many stays here in any case, or this disk could not show that it has recovered.
const ONE_STAYS_IN: u64 = 16;
/// A node gets this many times as long as this disk would have taken.
const PATIENCE: u32 = 2;
/// An answer that was of no use counts as having taken this many times as long as that.
const PENALTY: u32 = 4;

/// Another node, and how it has answered.
pub(crate) struct Other {
    pub(crate) source: Arc<dyn Source>,
    reads: JointReads,
    latencies: Latencies,
    depth: AtomicUsize,
    chosen: AtomicU64,
    /// In nanoseconds.
    retry_at: AtomicU64,
    /// Since it was last found to be faster.
    retries: AtomicU32,
}

/// One read that goes to another node.
pub(crate) struct Spill {
    other: Arc<Other>,
    depth: usize,
    /// What this disk would have taken.
    here: Duration,
    is_retry: bool,
}

impl Other {
    pub(crate) fn new(source: Arc<dyn Source>) -> Arc<Self> {
        let (reads, latencies, depth, chosen, retry_at, retries) = Default::default();
        Arc::new(Self { source, reads, latencies, depth, chosen, retry_at, retries })
    }

    fn expected(&self) -> Option<Duration> {
        let depth = self.depth.load(Relaxed) + 1;
        self.latencies.expected(depth).filter(|_| depth <= MAX_DEPTH)
    }

    fn take_retry(&self, now: Duration) -> bool {
        let retries = self.retries.load(Relaxed);
        let wait = RETRY[0].saturating_mul(2u32.saturating_pow(retries)).min(RETRY[1]);
        let next = |at| (at <= now.as_nanos() as u64).then(|| (now + wait).as_nanos() as u64);
        let is_due = self.depth.load(Relaxed) < MAX_DEPTH
            && self.retry_at.fetch_update(Relaxed, Relaxed, next).is_ok();
        if is_due {
            self.retries.store(retries.saturating_add(1), Relaxed);
        }
        is_due
    }
}

impl Spill {
    /// `None` if this disk should serve `blocks`.
    pub(crate) fn of(core: &Core, blocks: &Blocks) -> Option<Self> {
        if blocks.end - blocks.start > SMALL_BLOCKS {
            return None;
        }
        let here = core.scheduler().queued_read()?;
        let others = core.tree().sources().others();
        let known = others.iter().filter_map(|other| Some((other.expected()?, other)));
        let (other, is_retry) = match known.min_by_key(|(there, _)| *there) {
            Some((there, other)) if is_clearly_slower(here, there) => {
                other.retries.store(0, Relaxed);
                let stays = (other.chosen.fetch_add(1, Relaxed) + 1).is_multiple_of(ONE_STAYS_IN);
                (Some(other).filter(|_| !stays)?, false)
            }
            _ => (others.iter().find(|other| other.take_retry(core.runtime().now()))?, true),
        };
        let depth = other.depth.fetch_add(1, Relaxed) + 1;
        Some(Self { other: other.clone(), depth, here, is_retry })
    }

    /// The node's ciphertext, if it comes in time, and how long that took.
    pub(crate) async fn fetch(&self, core: &Core, blocks: &Blocks) -> Option<(Buffer, Duration)> {
        let began = core.runtime().now();
        let asked = self.other.reads.read(&*self.other.source, blocks.clone());
        let answer = timeout(core.runtime(), PATIENCE * self.here, asked).await??;
        Some((Buffer::copy_of(&answer), core.runtime().now().saturating_sub(began)))
    }

    /// The plaintext, if what was `fetched` is what `leaves` name.
    pub(crate) fn open(
        self,
        core: &Core,
        start: u64,
        leaves: &[Leaf],
        fetched: Option<(Buffer, Duration)>,
    ) -> Option<Plaintext> {
        let opened = fetched.and_then(|(sealed, took)| {
            let (data, forged) = core.cipher().open(start, leaves, sealed);
            forged.is_empty().then_some((data, took))
        });
        let took = opened.as_ref().map_or(PENALTY * self.here, |(_, took)| *took);
        if self.is_retry {
            self.other.latencies.replace(self.depth, took);
        } else {
            self.other.latencies.note(self.depth, took);
        }
        tracing::trace!(mark = if opened.is_some() { "read-spills" } else { "spill-comes-back" });
        opened.map(|(data, _)| data)
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        self.other.depth.fetch_sub(1, Relaxed);
    }
}
