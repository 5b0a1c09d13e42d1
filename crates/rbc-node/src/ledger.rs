//! A node's standing business with the ledger: watching it, upgrading it and anchoring flushes.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join;
use rbc_recovery::{RECORD_VERSION, Record, RecordError};
use rbc_types::timeout;

use crate::{Node, Probed, RegisterError, Volume};

/// How often every node reads the ledger, which is how a primary that is cut off from its backups
/// learns that it has been replaced.
const LEDGER_INTERVAL: Duration = Duration::from_secs(1);
/// How often it tries whether the ledger would take an append, unless a status does.
const TRIAL_INTERVAL: Duration = Duration::from_secs(10);

impl Node {
    pub(crate) async fn try_ledger(self: Arc<Self>) {
        while !self.is_stopped() {
            self.runtime.sleep(LEDGER_INTERVAL).await;
            self.register.try_append(TRIAL_INTERVAL).await.ok();
        }
    }

    /// What is wrong with the ledger, as far as calls that end within `patience` show.
    pub(crate) async fn check_ledger(&self, patience: Duration) -> Option<RegisterError> {
        let calls = join(self.register.refresh(), self.register.try_append(LEDGER_INTERVAL / 2));
        timeout(&*self.runtime, patience, calls).await;
        self.ledger_trouble()
    }

    pub(crate) fn ledger_trouble(&self) -> Option<RegisterError> {
        let silence = self.runtime.now().saturating_sub(self.register.confirmed().1);
        let reason = || format!("it has not answered for {} s", silence.as_secs());
        let is_silent = silence > self.stall_limit() + LEDGER_INTERVAL;
        self.register.trouble().or_else(|| is_silent.then(|| RegisterError::Unavailable(reason())))
    }

    pub(crate) async fn watch_ledger(self: Arc<Self>) {
        while !self.is_stopped() {
            self.runtime.sleep(LEDGER_INTERVAL).await;
            match self.register.refresh().await {
                Ok(record) => self.observe(&record),
                // This process could no longer tell that it has been replaced.
                Err(error @ (RegisterError::Newer(_) | RegisterError::UnknownFeature(_))) => {
                    self.dismiss(&mut self.state.lock(), error.to_string());
                }
                Err(_) => {}
            }
        }
    }

    /// Moves the record to the newest format, once every node has said that it reads that.
    pub(crate) async fn upgrade_record(self: Arc<Self>, volume: Arc<Volume>) {
        while let seen = self.register.record()
            && seen.version < RECORD_VERSION
            && volume.failure().is_none()
        {
            let probed = self.probe_all(&seen, self.patience()).await;
            let reads_it = |node: &Probed| node.condition.record_version >= RECORD_VERSION;
            if probed.iter().all(|node| node.as_ref().is_ok_and(reads_it)) {
                let upgrade = |record: &mut Record| {
                    if record.nodes != seen.nodes {
                        return Err(RecordError::Changed);
                    }
                    (record.version, record.ledger) =
                        (RECORD_VERSION, self.register.ledger_identity());
                    if record.rival_of(self.me.identity).is_none() {
                        self.note_lease(record);
                    }
                    Ok(())
                };
                if self.register.update(upgrade).await.is_ok() {
                    tracing::info!(
                        "every node is upgraded, so the record now has version {RECORD_VERSION}"
                    );
                }
            }
            self.runtime.sleep(LEDGER_INTERVAL).await;
        }
    }

    /// Appends the positions that flushes wait for. Flushes that come meanwhile share the next.
    pub(crate) async fn write_anchors(self: Arc<Self>, volume: Arc<Volume>) {
        while volume
            .wait(&volume.anchor_wanted, |state| state.to_anchor.index > state.anchored)
            .await
            .is_ok()
        {
            let position = volume.state.lock().to_anchor;
            match self
                .register
                .update(|record| record.raise_anchor(self.me.identity, position))
                .await
            {
                Ok(_) => {
                    let mut state = volume.state.lock();
                    state.anchored = state.anchored.max(position.index);
                    volume.progress.notify();
                }
                Err(error) => volume.fail(&error.to_string()),
            }
        }
    }
}
