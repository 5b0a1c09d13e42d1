//! Decides when to scrub: after each start, after a tree comparison, on damage, on request,
//! and as a routine.

use std::sync::Arc;
use std::time::Duration;

use rbc_store::StoreError;
use rbc_types::{BLOCK_BYTES, Ballot, timeout};

use crate::Node;

/// After a scrub has left damage, new damage starts another only this much later.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// A routine scrub goes just fast enough to pass over a full volume in this time, or at the least rate.
const ROUTINE_DURATION: Duration = Duration::from_secs(24 * 3600);
const MIN_ROUTINE_BYTES_PER_SECOND: u64 = 8 << 20;

/// Scrubs are numbered by the reasons for them. One that begins after reason `n` answers it.
pub(crate) struct Scrubs {
    reasons: u64,
    /// The last reason that put the copy in doubt.
    doubt: u64,
    /// The last reason that an operator is waiting on.
    request: u64,
    /// The last reason that a removal is waiting on.
    removal: u64,
    answered: u64,
    /// When the last one ended.
    pub(crate) ended: Option<Duration>,
}

impl Default for Scrubs {
    fn default() -> Self {
        Self { reasons: 1, doubt: 1, request: 0, removal: 0, answered: 0, ended: None }
    }
}

impl Scrubs {
    /// Whether the copy has been scrubbed since it was last in doubt.
    pub(crate) fn is_current(&self) -> bool {
        self.answered >= self.doubt
    }

    pub(crate) fn invalidate(&mut self) {
        self.reasons += 1;
        self.doubt = self.reasons;
    }
}

impl Node {
    /// Scrubs now, at full speed, and returns the number of blocks that remain damaged.
    pub async fn scrub(&self) -> Result<u64, StoreError> {
        let reason = {
            let scrubs = &mut self.state.lock().scrubs;
            scrubs.reasons += 1;
            scrubs.request = scrubs.reasons;
            scrubs.request
        };
        self.scrub_pace.set(None);
        self.await_scrub(reason).await
    }

    /// Scrubs at the usual rate, and returns whether the copy is whole.
    pub(crate) async fn verify_anew(&self) -> bool {
        let reason = {
            let scrubs = &mut self.state.lock().scrubs;
            scrubs.reasons += 1;
            scrubs.removal = scrubs.reasons;
            scrubs.removal
        };
        self.await_scrub(reason).await == Ok(0)
    }

    async fn await_scrub(&self, reason: u64) -> Result<u64, StoreError> {
        self.changed.notify();
        loop {
            let answered = self.changed.wait_until(|| self.state.lock().scrubs.answered >= reason);
            if timeout(&*self.runtime, self.tick(), answered).await.is_some() {
                let health = self.store.health();
                return health
                    .read_error
                    .map_or(Ok(health.damaged_blocks), |reason| Err(StoreError::Disk(reason)));
            }
            if let Some(reason) = self.store.health().failure {
                return Err(StoreError::Disk(reason));
            }
            if !self.can_scrub() {
                return Err(StoreError::Recovering);
            }
        }
    }

    /// Only a copy that is known to be current is worth scrubbing.
    pub(crate) fn can_scrub(&self) -> bool {
        let state = self.state.lock();
        state.acceptor.follows(state.acceptor.promised()).is_ok()
            || (state.acceptor.has_opened()
                && self
                    .register
                    .record()
                    .active
                    .as_ref()
                    .is_some_and(|active| active.lists(self.me.identity)))
    }

    pub(crate) async fn run_scrubs(self: Arc<Self>) {
        // When and in which ballot a scrub last left damage behind.
        let mut unrepaired: Option<(Duration, Ballot)> = None;
        while !self.is_stopped() {
            let ballot = self.store.standing().head.position.ballot;
            let health = self.store.health();
            let is_damaged = health.damaged_blocks > 0 || health.read_error.is_some();
            let in_doubt = match unrepaired {
                Some((_, then)) if then != ballot => true,
                // Only while that damage keeps the copy from counting anyway.
                Some((at, _)) if self.runtime.now() < at + RETRY_INTERVAL && is_damaged => false,
                _ => self.has_met_damage(),
            };
            if in_doubt {
                unrepaired = None;
                self.state.lock().scrubs.invalidate();
            }
            let due = self.changed.wait_for(|| {
                let can_scrub = self.can_scrub();
                let scrubs = &mut self.state.lock().scrubs;
                let is_old =
                    |at| self.runtime.now().saturating_sub(at) >= self.settings.scrub_interval;
                if scrubs.reasons == scrubs.answered && scrubs.ended.is_some_and(is_old) {
                    tracing::trace!(mark = "routine-scrub");
                    scrubs.reasons += 1;
                }
                (can_scrub && scrubs.reasons > scrubs.answered).then_some(scrubs.reasons)
            });
            let Some(reason) = timeout(&*self.runtime, self.tick(), due).await else {
                continue;
            };
            let scrubbed = tokio::select! {
                biased;
                never = self.steer_scrub(reason) => never,
                scrubbed = self.scrub_once(reason) => scrubbed,
            };
            match scrubbed {
                Ok(is_sound) => {
                    unrepaired = (!is_sound).then(|| (self.runtime.now(), ballot));
                    let scrubs = &mut self.state.lock().scrubs;
                    (scrubs.answered, scrubs.ended) = (reason, Some(self.runtime.now()));
                    self.changed.notify();
                }
                Err(StoreError::Disk(_)) => return,
                Err(_) => self.runtime.sleep(self.tick()).await,
            }
        }
    }

    fn has_met_damage(&self) -> bool {
        self.store.take_suspicion() || self.store.health().read_error.is_some()
    }

    /// A copy stays complete while it is scrubbed for `reason`, but only until that meets damage.
    fn doubt_if_damaged(&self, reason: u64) {
        if self.state.lock().scrubs.is_current() && self.has_met_damage() {
            let scrubs = &mut self.state.lock().scrubs;
            // What a routine scrub has passed may have been damaged in the hours since.
            if scrubs.request > scrubs.answered {
                scrubs.doubt = scrubs.doubt.max(reason)
            } else {
                scrubs.invalidate()
            }
        }
    }

    /// Keeps the pace of a running scrub in line with its urgency. It never returns.
    async fn steer_scrub<T>(&self, reason: u64) -> T {
        let bytes = self.register.record().blocks.unwrap_or_default() * BLOCK_BYTES;
        let gentle = (bytes / ROUTINE_DURATION.as_secs()).max(MIN_ROUTINE_BYTES_PER_SECOND);
        let limit = self.settings.scrub_bytes_per_second;
        loop {
            self.doubt_if_damaged(reason);
            self.scrub_pace.set(match &self.state.lock().scrubs {
                scrubs if scrubs.request > scrubs.answered => None,
                scrubs if !scrubs.is_current() || scrubs.removal > scrubs.answered => limit,
                _ => Some(limit.map_or(gentle, |limit| limit.min(gentle))),
            });
            self.runtime.sleep(self.tick()).await;
        }
    }

    async fn checkpoint_now(&self) -> Result<(), StoreError> {
        match self.volume() {
            Some(volume) => volume.force_checkpoint()?,
            None => self.store.begin_checkpoint(),
        }
        self.store.checkpoints_done().await
    }

    /// Returns whether the copy is sound afterwards.
    async fn scrub_once(&self, reason: u64) -> Result<bool, StoreError> {
        let repaired_before = self.store.health().repaired_blocks;
        let size = self.register.record().blocks.unwrap_or_default();
        self.store.scrub(size, &self.scrub_pace).await?;
        if self.store.health().read_error.is_some() {
            // Rewriting a bad sector usually mends it. Only reading it again can tell.
            self.store.scrub(size, &self.scrub_pace).await?;
        }
        if !self.store.journal_is_intact().await {
            tracing::trace!(mark = "scrub-mends-the-journal");
            self.checkpoint_now().await?;
        } else if self.store.hides_a_lost_page() {
            // If it cannot do without, the copy is flawed from here on.
            self.checkpoint_now().await.ok();
        }
        self.doubt_if_damaged(reason);
        // Otherwise, what this scrub found is no reason for another.
        self.store.take_suspicion();
        let health = self.store.health();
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
