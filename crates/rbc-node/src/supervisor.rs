//! Decides when to run a ballot.

use std::sync::Arc;
use std::time::Duration;

use rbc_recovery::{Member, NodeEntry, Record, designate};
use rbc_replication::Loss;
use rbc_store::StoreError;
use rbc_types::{Backoff, timeout};

use crate::ballot::BallotError;
use crate::{Node, Probed, Volume};

/// What a primary wants its next configuration to be.
struct Change {
    kept: Vec<Member>,
    lost: Vec<(Member, Loss)>,
    caught_up: Vec<Member>,
}

impl Node {
    pub(crate) async fn supervise(self: Arc<Self>) {
        let started = self.runtime.now();
        let mut failures = Backoff::new(self.tick() / 2, self.settings.timeout);
        let mut probes = Backoff::new(self.tick() / 4, self.tick() * 2);
        while !self.is_stopped() {
            let outcome = match self.volume() {
                Some(volume) => self.lead(&volume).await,
                None => self.try_to_open(started).await,
            };
            self.observe(&self.register.record());
            let obstacle = outcome.as_ref().err().map(ToString::to_string);
            let previous = std::mem::replace(&mut self.state.lock().obstacle, obstacle.clone());
            if let Some(obstacle) = obstacle
                .filter(|obstacle| Some(obstacle) != previous.as_ref() && !self.is_stopped())
            {
                tracing::warn!(event = "waiting", "waiting: {obstacle}");
            }
            match outcome {
                Ok(()) if self.volume().is_some() => failures.reset(),
                Ok(()) | Err(BallotError::Blocked(_)) => probes.wait(&*self.runtime).await,
                Err(_) => failures.wait(&*self.runtime).await,
            }
        }
    }

    /// Step 0. A ballot is proposed only if it can finish, so that waiting disturbs nobody.
    async fn try_to_open(self: &Arc<Self>, started: Duration) -> Result<(), BallotError> {
        let may_propose = self.may_propose(&self.register.record());
        self.state.lock().proposing = may_propose;
        if !may_propose {
            return Ok(());
        }
        let Ok(record) = self.register.refresh().await else { return Ok(()) };
        self.observe(&record);
        let probed: Vec<_> = self
            .probe_all(&record, self.settings.timeout / 4)
            .await
            .into_iter()
            .flatten()
            .collect();
        if !self.may_propose(&record) || self.must_yield(&record, &probed) {
            return Ok(());
        }
        let reports: Vec<_> = probed.into_iter().map(|probed| probed.report).collect();
        let Some(own) = reports.iter().find(|report| report.node == self.me) else { return Ok(()) };
        designate(&record, own, &reports)?;
        // Nodes that were started together should open together.
        let is_early = self.runtime.now() < started + self.settings.timeout / 2;
        let is_replacing = self.state.lock().takeover;
        let is_awaited = |node: &NodeEntry| {
            !(is_replacing && node.name == record.primary_name())
                && reports.iter().all(|report| report.node.name != node.name)
        };
        if is_early && record.nodes.iter().any(is_awaited) {
            return Ok(());
        }
        tracing::debug!(step = "probed");
        self.open_volume(&record, &reports).await?;
        self.state.lock().proposing = false;
        Ok(())
    }

    /// Whether the volume is this node's to open. A replaced primary stays out, even if its
    /// replacement has the same name.
    pub(crate) fn may_propose(&self, record: &Record) -> bool {
        let (has_consent, state) = (self.has_consent(record), self.state.lock());
        let still_recorded = record.active.as_ref().is_some_and(|active| active.primary == self.me)
            || record.is_newly_founded();
        let is_recorded =
            record.primary_name() == self.me.name && (state.volume.is_none() || still_recorded);
        record.has_node(&self.me.name) && (state.takeover || is_recorded || has_consent)
    }

    pub(crate) fn has_consent(&self, record: &Record) -> bool {
        self.state.lock().opens_for.is_some_and(|given| record.consent() == Some(&given))
    }

    /// Whether a rival's unfinished ballot deserves more time. If the rival has died, the primary
    /// that it fenced opens the volume again, as a new device.
    fn must_yield(&self, record: &Record, probed: &[Probed]) -> bool {
        let state = self.state.lock();
        let unfinished =
            record.rival_of(self.me.identity).filter(|rival| rival.ballot > record.anchor().ballot);
        let Some(rival) = unfinished.filter(|_| !state.takeover) else { return false };
        match probed.iter().find(|probed| probed.report.node.name == rival.by.name) {
            Some(node) if node.report.node == rival.by => node.condition.proposing,
            Some(_) if state.volume.is_none() => false,
            _ => self.runtime.now() < state.rival_seen + self.settings.timeout,
        }
    }

    /// One tick as the primary.
    async fn lead(self: &Arc<Self>, volume: &Arc<Volume>) -> Result<(), BallotError> {
        if let Err(error @ StoreError::Disk(_)) = self.store.can_follow() {
            volume.fail(&error.to_string());
            return Ok(());
        }
        volume.tend();
        self.register.record().blocks.into_iter().for_each(|blocks| volume.set_blocks(blocks));
        self.watch_stragglers(volume);
        let wanted = self.changed.wait_for(|| self.wanted_change(volume));
        let Some(Change { kept, lost, caught_up }) =
            timeout(&*self.runtime, self.tick(), wanted).await
        else {
            return Ok(());
        };
        for (backup, loss) in lost {
            let why = match loss {
                Loss::Left(reason) => reason,
                Loss::FellBehind => "it has fallen too far behind".into(),
                Loss::Silent => "it has stopped acknowledging".into(),
            };
            tracing::warn!(
                event = "backup_lost",
                backup = backup.name,
                "backup {:?} leaves the configuration: {why}",
                backup.name
            );
        }
        let reconfigured = self.reconfigure(volume, kept, caught_up.clone()).await;
        self.conclude_catch_ups(&caught_up);
        reconfigured
    }

    fn wanted_change(&self, volume: &Volume) -> Option<Change> {
        let record = self.register.record();
        let caught_up = self.caught_up();
        let (now, patience) = (self.runtime.now(), self.patience());
        let mut state = volume.state.lock();
        if state.is_closing() {
            return None;
        }
        state.quorum.watch(now, patience);
        let (mut kept, mut lost) = (Vec::new(), Vec::new());
        for (number, backup) in state.configuration.backups.iter().cloned().enumerate() {
            let removed = (!record.has_node(&backup.name))
                .then(|| Loss::Left("the operator removed it".into()));
            match removed.or_else(|| state.quorum.loss(number, now, patience)) {
                Some(loss) => lost.push((backup, loss)),
                None => kept.push(backup),
            }
        }
        // A ballot that failed has left the volume paused, or at least the backups fenced.
        let unfinished = record.highest_ballot() > state.configuration.ballot();
        // A consent that was given where this primary was thought dead must not wait for its death.
        let has_consent =
            record.consent().is_some_and(|it| it.anchor.ballot == state.configuration.ballot());
        let wanted = unfinished
            || has_consent
            // The disks then show up any record from before the growth as old.
            || record.blocks > Some(state.recorded_blocks)
            || !lost.is_empty()
            || !caught_up.is_empty()
            || record.next_f() != state.configuration.f;
        wanted.then_some(Change { kept, lost, caught_up })
    }
}
