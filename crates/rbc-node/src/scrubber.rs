//! Decides when to scrub: after each start, after a tree comparison, on damage, on request,
//! and as a routine. Between scrubs it checks spots, whether or not anything else uses the disk.

use std::sync::Arc;
use std::time::Duration;

use rbc_store::StoreError;
use rbc_types::{BLOCK_BYTES, Ballot, Mutex, Throttle};

use crate::context::Context;
use crate::replica::Replica;

/// After a scrub has left damage, new damage starts another only this much later.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// A routine scrub goes just fast enough to pass over a full volume in this time, or at the least rate.
const ROUTINE_DURATION: Duration = Duration::from_secs(24 * 3600);
const MIN_ROUTINE_BYTES_PER_SECOND: u64 = 8 << 20;
const SPOT_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECKS_PER_WRITE: u64 = 10;

pub(crate) struct Scrubber {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    scrubs: Mutex<Scrubs>,
    pace: Throttle,
}

/// Scrubs are numbered by the reasons for them. One that begins after reason `n` answers it.
#[derive(Default)]
struct Scrubs {
    reasons: u64,
    /// The last reason that put the copy in doubt.
    doubt: u64,
    /// The last reason that an operator is waiting on.
    request: u64,
    /// The last reason that a removal is waiting on.
    removal: u64,
    answered: u64,
    /// When the last one ended.
    ended: Option<Duration>,
}

impl Scrubs {
    fn is_current(&self) -> bool {
        self.answered >= self.doubt
    }

    /// Adds a reason, of the kind that `last` picks.
    fn add(&mut self, last: impl FnOnce(&mut Self) -> &mut u64) -> u64 {
        self.reasons += 1;
        *last(self) = self.reasons;
        self.reasons
    }
}

impl Scrubber {
    pub(crate) fn new(cx: &Arc<Context>, replica: &Arc<Replica>) -> Arc<Self> {
        let scrubs = Mutex::new(Scrubs { reasons: 1, doubt: 1, ..Scrubs::default() });
        Arc::new(Self {
            cx: cx.clone(),
            replica: replica.clone(),
            scrubs,
            pace: Throttle::default(),
        })
    }

    /// Whether the copy has been scrubbed since it was last in doubt.
    pub(crate) fn is_current(&self) -> bool {
        self.scrubs.lock().is_current()
    }

    /// Puts the copy in doubt.
    pub(crate) fn invalidate(&self) {
        self.scrubs.lock().add(|it| &mut it.doubt);
    }

    /// How long ago the last scrub ended.
    pub(crate) fn age(&self) -> Option<Duration> {
        Some(self.cx.now().saturating_sub(self.scrubs.lock().ended?))
    }

    /// Scrubs without `scrub_rate`, and returns the number of blocks that remain damaged.
    pub(crate) async fn scrub_now(&self) -> Result<u64, StoreError> {
        let reason = self.scrubs.lock().add(|it| &mut it.request);
        self.pace.set(None);
        self.await_scrub(reason).await
    }

    /// Scrubs at the usual rate, and returns whether the copy is whole.
    pub(crate) async fn verify_anew(&self) -> bool {
        let reason = self.scrubs.lock().add(|it| &mut it.removal);
        self.await_scrub(reason).await == Ok(0)
    }

    pub(crate) async fn check_spots(self: Arc<Self>) {
        let store = &self.cx.store;
        for nth in (1..).take_while(|_| !self.replica.is_stopped()) {
            self.cx.runtime.sleep(SPOT_CHECK_INTERVAL).await;
            if !self.can_scrub() || !self.is_current() {
                store.try_disk().await;
            } else if store.spot_check(self.cx.register.record().size()).await == Ok(false) {
                tracing::trace!(mark = "spot-check-finds-damage");
            } else if nth % CHECKS_PER_WRITE == 0 {
                store.try_writing().await.ok();
            }
        }
    }

    async fn await_scrub(&self, reason: u64) -> Result<u64, StoreError> {
        self.cx.changed.notify();
        loop {
            let answered = self.cx.changed.wait_until(|| self.scrubs.lock().answered >= reason);
            if self.cx.limit(self.cx.timeouts.tick, answered).await.is_some() {
                let health = self.cx.store.health();
                return health
                    .read_error
                    .map_or(Ok(health.damaged_blocks), |reason| Err(StoreError::Disk(reason)));
            }
            if let Some(reason) = self.cx.store.health().failure {
                return Err(StoreError::Disk(reason));
            }
            if !self.can_scrub() {
                return Err(StoreError::Recovering);
            }
        }
    }

    /// Only a copy that is known to be current is worth scrubbing.
    fn can_scrub(&self) -> bool {
        let (acceptor, record) = (self.replica.acceptor(), self.cx.register.record());
        acceptor.is_current() || (acceptor.has_opened() && record.lists(self.cx.me.identity))
    }

    pub(crate) async fn run(self: Arc<Self>) {
        // When and in which ballot a scrub last left damage behind.
        let mut unrepaired: Option<(Duration, Ballot)> = None;
        while !self.replica.is_stopped() {
            let ballot = self.cx.store.standing().head.position.ballot;
            let health = self.cx.store.health();
            let is_damaged = health.damaged_blocks > 0 || health.read_error.is_some();
            let in_doubt = match unrepaired {
                Some((_, then)) if then != ballot => true,
                // Only while that damage keeps the copy from counting anyway.
                Some((at, _)) if self.cx.now() < at + RETRY_INTERVAL && is_damaged => false,
                _ => self.has_met_damage(),
            };
            if in_doubt {
                unrepaired = None;
                self.invalidate();
            }
            let due = self.cx.changed.wait_for(|| {
                let can_scrub = self.can_scrub();
                let scrubs = &mut *self.scrubs.lock();
                let is_old =
                    |at| self.cx.now().saturating_sub(at) >= self.cx.settings.scrub_interval;
                if scrubs.reasons == scrubs.answered && scrubs.ended.is_some_and(is_old) {
                    tracing::trace!(mark = "routine-scrub");
                    scrubs.reasons += 1;
                }
                (can_scrub && scrubs.reasons > scrubs.answered).then_some(scrubs.reasons)
            });
            let Some(reason) = self.cx.limit(self.cx.timeouts.tick, due).await else {
                continue;
            };
            let scrubbed = tokio::select! {
                biased;
                never = self.steer_scrub(reason) => never,
                scrubbed = self.scrub_once(reason) => scrubbed,
            };
            match scrubbed {
                Ok(is_sound) => {
                    unrepaired = (!is_sound).then(|| (self.cx.now(), ballot));
                    let scrubs = &mut *self.scrubs.lock();
                    (scrubs.answered, scrubs.ended) = (reason, Some(self.cx.now()));
                    self.cx.changed.notify();
                }
                Err(StoreError::Disk(_)) => return,
                Err(_) => self.cx.runtime.sleep(self.cx.timeouts.tick).await,
            }
        }
    }

    fn has_met_damage(&self) -> bool {
        self.cx.store.take_suspicion() || self.cx.store.health().read_error.is_some()
    }

    /// A copy stays complete while it is scrubbed for `reason`, but only until that meets damage.
    fn doubt_if_damaged(&self, reason: u64) {
        if self.is_current() && self.has_met_damage() {
            let scrubs = &mut *self.scrubs.lock();
            // What a routine scrub has passed may have been damaged in the hours since.
            if scrubs.request > scrubs.answered {
                scrubs.doubt = scrubs.doubt.max(reason);
            } else {
                scrubs.add(|it| &mut it.doubt);
            }
        }
    }

    /// Keeps the pace of a running scrub in line with its urgency. It never returns.
    async fn steer_scrub<T>(&self, reason: u64) -> T {
        let bytes = self.cx.register.record().size() * BLOCK_BYTES;
        let gentle = (bytes / ROUTINE_DURATION.as_secs()).max(MIN_ROUTINE_BYTES_PER_SECOND);
        let limit = self.cx.settings.scrub_bytes_per_second;
        loop {
            self.doubt_if_damaged(reason);
            self.pace.set(match &*self.scrubs.lock() {
                scrubs if scrubs.request > scrubs.answered => None,
                scrubs if !scrubs.is_current() || scrubs.removal > scrubs.answered => limit,
                _ => Some(limit.map_or(gentle, |limit| limit.min(gentle))),
            });
            self.cx.runtime.sleep(self.cx.timeouts.tick).await;
        }
    }

    async fn checkpoint_now(&self) -> Result<(), StoreError> {
        match self.replica.volume() {
            Some(volume) => volume.force_checkpoint()?,
            None => self.cx.store.begin_checkpoint(),
        }
        self.cx.store.checkpoints_done().await
    }

    /// Returns whether the copy is sound afterwards.
    async fn scrub_once(&self, reason: u64) -> Result<bool, StoreError> {
        let repaired_before = self.cx.store.health().repaired_blocks;
        let size = self.cx.register.record().size();
        self.cx.store.scrub(size, &self.pace).await?;
        if self.cx.store.health().read_error.is_some() {
            // Rewriting a bad sector usually mends it. Only reading it again can tell.
            self.cx.store.scrub(size, &self.pace).await?;
        }
        if !self.cx.store.journal_is_intact().await {
            tracing::trace!(mark = "scrub-mends-the-journal");
            self.checkpoint_now().await?;
        } else if self.cx.store.hides_a_lost_page() {
            // If it cannot do without, the copy is flawed from here on.
            self.checkpoint_now().await.ok();
        }
        self.doubt_if_damaged(reason);
        // Otherwise, what this scrub found is no reason for another.
        self.cx.store.take_suspicion();
        let health = self.cx.store.health();
        let (repaired, damaged) = (health.repaired_blocks - repaired_before, health.damaged_blocks);
        if let Some(error) = &health.read_error {
            tracing::error!(
                "the scrub met errors again after its repairs: {error}; replace the disk"
            );
        } else if damaged > 0 {
            tracing::error!(
                "the scrub repaired {repaired} blocks, and found {damaged} that no running node has; start any node that is down"
            );
        } else {
            tracing::info!(
                event = "scrubbed",
                repaired,
                "the scrub is complete, and repaired {repaired} blocks"
            );
        }
        Ok(damaged == 0 && health.read_error.is_none())
    }
}
