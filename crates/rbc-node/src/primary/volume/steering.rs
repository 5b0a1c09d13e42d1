//! What the primary's links, anchors, ballots and stop ask of its volume.

use std::sync::atomic::Ordering;

use rbc_recovery::Configuration;
use rbc_replication::{Ack, Flow, Review};
use rbc_store::Duty;
use rbc_types::{Ballot, DeviceError, Mutex, Position};

use super::{State, Volume, lead};
use crate::{Frame, WireBatch};

impl Volume {
    /// The next batch that `flow` has credit for or, after a tick without one, an empty frame.
    pub(crate) async fn next_frame(&self, ballot: Ballot, flow: &Mutex<Flow>) -> Frame {
        let next = self.outgoing.wait_for(|| flow.lock().send(ballot, &self.window.lock()));
        let batch = self.cx.limit(self.cx.timeouts.tick, next).await;
        let (released, is_stopping) =
            self.with(|it| (it.leader.released(ballot), it.is_stopping && !it.is_bequeathed));
        Frame {
            batch: batch.map(|batch| WireBatch::new(&batch)),
            released,
            spare: (is_stopping || !self.cx.settings.failover).then_some(self.cx.me.identity),
            checkpoint: self.cx.store.last_checkpoint().0.index,
            journaled: self.cx.journaled(ballot),
        }
    }

    pub(crate) fn acknowledge(&self, backup: (Ballot, usize), flow: &Mutex<Flow>, ack: Ack) {
        if flow.lock().credit(ack) {
            self.outgoing.notify();
        }
        let now = self.cx.now();
        if self.with(|it| it.leader.acknowledge(backup, ack.index, now, &mut self.window.lock())) {
            self.progress.notify();
        }
    }

    pub(crate) fn give_up(&self, backup: (Ballot, usize), reason: String) {
        self.state.lock().leader.give_up(backup, reason);
        self.progress.notify();
        self.cx.changed.notify();
    }

    pub(crate) fn drop_backups(&self, reason: &str) {
        let leader = &mut self.state.lock().leader;
        for backup in 0..leader.configuration().backups.len() {
            leader.give_up((leader.ballot(), backup), reason.to_owned());
        }
    }

    pub(crate) fn lag_bytes(&self, name: &str) -> Option<u64> {
        self.with(|state| state.leader.lag_bytes(name, &self.window.lock()))
    }

    /// Waits for a position that the ledger should have.
    pub(crate) async fn wanted_anchor(&self) -> Result<Position, DeviceError> {
        self.wait(&self.anchor_wanted, |state| state.leader.wanted_anchor()).await
    }

    pub(crate) fn note_anchor(&self, position: Position) {
        self.state.lock().leader.note_anchor(position);
        self.progress.notify();
    }

    /// Waits until it no longer serves in `ballot`.
    pub(crate) async fn leaves(&self, ballot: Ballot) {
        let has_left = |state: &mut State| (state.leader.ballot() != ballot).then_some(());
        self.wait(&self.cx.changed, has_left).await.ok();
    }

    /// Waits for a new ballot, after which the disks show up any earlier record as old.
    pub(crate) async fn renew_ballot(&self) {
        self.state.lock().wants_ballot = true;
        self.cx.changed.notify();
        self.leaves(self.ballot()).await;
    }

    /// Waits for the ballot that a record with this size calls for.
    pub(crate) async fn grows_to(&self, blocks: u64) -> Result<(), DeviceError> {
        self.cx.changed.notify();
        self.wait(&self.cx.changed, |_| (self.blocks() >= blocks).then_some(())).await
    }

    /// What becomes of the backups, if there is cause for a ballot. That it `has_newcomers` is one.
    pub(crate) fn review(&self, has_newcomers: bool) -> Option<Review> {
        let (record, mut state) = (self.cx.register.record(), self.state.lock());
        if state.is_stopping || state.failure.is_some() {
            return None;
        }
        let review = state.leader.review(&record, self.cx.now(), self.cx.timeouts.patience);
        let is_outdated = record.outdates(state.leader.configuration(), self.blocks());
        (is_outdated || state.wants_ballot || has_newcomers || !review.dropped.is_empty())
            .then_some(review)
    }

    /// Holds back writes until [`Volume::resume`], and returns the last position before that.
    pub(crate) fn pause(&self) -> Position {
        self.with(|state| {
            self.close_batch(state);
            if state.failure.is_none() {
                self.cx.store.set_duty(Duty::Paused);
            }
            state.leader.pause()
        })
    }

    pub(crate) fn resume(&self, configuration: Configuration, blocks: u64) {
        self.with(|state| {
            state.flushed = configuration.anchor;
            self.vouched_until.store(0, Ordering::SeqCst);
            state.leader = lead(&self.cx, &self.window, configuration, self.rule);
            state.wants_ballot = false;
            self.blocks.fetch_max(blocks, Ordering::Relaxed);
            if state.failure.is_none() {
                self.cx.store.set_duty(Duty::Serving);
            }
            if state.winding_down {
                state.leader.pause();
            }
            self.progress.notify();
        });
    }

    pub(crate) fn note_bequeathed(&self) {
        self.state.lock().is_bequeathed = true;
    }

    /// Takes no more writes, and gives the backups a while to receive the last of them.
    pub(crate) async fn wind_down(&self) {
        self.state.lock().is_stopping = true;
        if self.cx.settings.failover {
            // Whoever acknowledges this batch has heard that the silence to come is no death.
            self.cx.limit(self.cx.timeouts.wind_down, self.cut_checkpoint()).await;
        }
        self.checkpoint();
        self.state.lock().winding_down = true;
        let head = self.pause();
        let delivered = self.wait(&self.progress, |State { leader, .. }| {
            (leader.released(leader.ballot()) >= head.index).then_some(())
        });
        self.cx.limit(self.cx.timeouts.wind_down, delivered).await;
    }
}
