//! What a primary does when a checkpoint keeps waiting for a tree page that its disk has lost.

use std::sync::Arc;

use rbc_store::Losses;

use crate::{Node, Probed, Volume};

impl Node {
    pub(crate) async fn end_stalls(self: Arc<Self>, volume: Arc<Volume>) {
        let mut since = self.runtime.now();
        while volume.failure().is_none() {
            let health = self.store.health();
            if !health.awaits_page {
                since = self.runtime.now();
            } else if self.runtime.now() > since + self.settings.timeout * 2 {
                self.end_stall(&volume).await;
            }
            self.runtime.sleep(self.settings.timeout / 4).await;
        }
    }

    /// It waits for a node that is down as long as writes go on. Then it reopens from a backup if
    /// one has the volume. Otherwise the page's blocks go, so that the rest works.
    async fn end_stall(self: &Arc<Self>, volume: &Volume) {
        let record = self.register.record();
        let probed = self.probe_all(&record, self.patience()).await;
        let health = self.store.health();
        let can_wait = !health.is_full && probed.iter().any(Result::is_err);
        if can_wait || !health.awaits_page || volume.failure().is_some() {
            return;
        }
        let is_whole_backup = |Probed { report, .. }: &Probed| {
            report.offer.is_some()
                && !report.lacks_page
                && report.is_live_member(record.active.as_ref())
        };
        if probed.iter().flatten().any(is_whole_backup) {
            return volume.fail("its disk has lost a tree page, so it reopens from a backup");
        }
        tracing::error!("the blocks under a lost tree page are given up: no running node has it");
        self.store.set_losses(Losses::AcceptIfUnanswered);
        self.store.checkpoints_done().await.ok();
        self.accept_final_losses(self.volume().is_some());
    }

    /// A serving primary gives up a page that no node will ever have. Any other node waits.
    pub(crate) fn accept_final_losses(&self, accepts: bool) {
        self.store.set_losses(if accepts { Losses::AcceptIfFinal } else { Losses::Refuse });
    }
}
