//! What a primary does when a checkpoint keeps waiting for a tree page that its disk has lost.

use std::sync::Arc;

use rbc_recovery::{Record, Report};

use crate::{Node, Volume};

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
    /// one has the volume. Otherwise writes wait for the page, or for the operator to give it up.
    async fn end_stall(self: &Arc<Self>, volume: &Volume) {
        let record = self.register.record();
        let probed = self.probe_all(&record, self.patience()).await;
        let health = self.store.health();
        let can_wait = !health.is_full && probed.iter().any(Result::is_err);
        if !health.awaits_page {
            return;
        }
        if !probed.iter().flatten().any(|node| is_whole_backup(&record, &node.report)) {
            // They wait for the page too, and would come to differ once it is given up here.
            if self.store.awaits_waived_page() {
                volume.drop_backups("it waits for a tree page that the operator has given up");
            }
        } else if !can_wait {
            volume.fail("its disk has lost a tree page, so it reopens from a backup");
        }
    }
}

fn is_whole_backup(record: &Record, report: &Report) -> bool {
    report.offer.is_some()
        && !report.is_flawed
        && report.is_live_member(record.active.as_ref())
        && report.node.name != record.primary_name()
}
