//! Keeps a primary that may have been replaced from serving old data, if the clocks are honest (R17).
//!
//! It serves reads for `timeout` after it has *sent* a request whose answer showed no higher
//! ballot. A successor's fence falls after that moment, and the successor waits `timeout` more.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rbc_recovery::{Record, Report};
use rbc_types::timeout;

use crate::{Node, Volume};

impl Node {
    pub(crate) async fn renew_lease(self: Arc<Self>, volume: Arc<Volume>) {
        let (term, mut was_held) = (self.settings.timeout, false);
        while volume.failure().is_none() {
            self.renew_from_ledger(&volume);
            if !volume.may_read_at(self.runtime.now() + term * 2 / 3) {
                let ledger = self.register.refresh().map(|read| read.is_ok());
                let both = [ledger.left_future(), self.renew_from_backups(&volume).right_future()];
                timeout(&*self.runtime, term, FuturesUnordered::from_iter(both).any(async |is| is))
                    .await;
                self.observe(&self.register.record());
                self.renew_from_ledger(&volume);
            }
            let is_held = !volume.may_read_at(self.runtime.now()) && volume.failure().is_none();
            match (std::mem::replace(&mut was_held, is_held), is_held) {
                (false, true) => tracing::warn!(event = "reads_held", "{READS_HELD}"),
                (true, false) if volume.failure().is_none() => tracing::info!("reads go on"),
                _ => {}
            }
            self.runtime.sleep(self.tick()).await;
        }
    }

    pub(crate) fn renew_from_ledger(&self, volume: &Volume) {
        let (record, asked) = self.register.confirmed();
        if record.rival_of(self.me.identity).is_none() {
            volume.set_alone(record.nodes.len() == 1);
            volume.extend_lease(asked + self.settings.timeout);
        }
    }

    /// Asks as many backups as any successor must fence one of.
    async fn renew_from_backups(self: &Arc<Self>, volume: &Volume) -> bool {
        let (active, asked) = (volume.configuration(), self.runtime.now());
        // A later ballot of its own may be active already, with other members.
        if self.state.lock().proposed != active.ballot() || active.backups.is_empty() {
            return false;
        }
        // Where the ledger fences, a successor needs no backup but its source.
        let is_anchored = active.anchors_flushes(self.register.record().commit);
        let needed = if is_anchored { active.backups.len() } else { active.f };
        let ballot = active.ballot();
        let answers = active.backups.iter().map(|backup| async move {
            let report = self.peer_named(&backup.name).promise(ballot).await;
            report.is_ok_and(|report| report.node == *backup)
        });
        let (mut answers, mut heard) = (FuturesUnordered::from_iter(answers), 0);
        while heard < needed
            && let Some(has_answered) = answers.next().await
        {
            heard += usize::from(has_answered);
        }
        let is_renewed = heard == needed && self.state.lock().proposed == ballot;
        if is_renewed {
            tracing::trace!(mark = "backups-renew-the-lease");
            volume.extend_lease(asked + self.settings.timeout);
        }
        is_renewed
    }

    /// When the last primary's lease is sure to have ended. `reports` came with the fence just now.
    pub(crate) fn end_of_old_lease(&self, record: &Record, reports: &[Report]) -> Duration {
        let Some(active) = record.active.as_ref().filter(|_| !record.is_newly_founded()) else {
            return Duration::ZERO;
        };
        let old = &active.primary;
        // It has promised or has stopped in order, or another process has its disk.
        let shows_its_end = |report: &Report| {
            report.node == *old
                || report.marks.iter().any(|mark| mark.identity == old.identity)
                || (report.node.name == old.name && report.supply(active.ballot()).is_some())
        };
        if self.settings.predecessor == Some(old.identity) || reports.iter().any(shows_its_end) {
            return Duration::ZERO;
        }
        self.runtime.now() + record.lease.map_or(self.settings.timeout, Duration::from_millis)
    }

    /// For a successor, whose `timeout` may be another.
    pub(crate) fn note_lease(&self, record: &mut Record) {
        let milliseconds = self.settings.timeout.as_micros().div_ceil(1000) as u64;
        record.lease = (record.version >= 2).then_some(milliseconds);
    }
}

pub(crate) const READS_HELD: &str = "reads wait, because neither the ledger nor enough backups confirm that this node is still the primary";
