//! What a primary does when its disk holds it up: it hangs, or has lost a page that a checkpoint needs.

use std::sync::Arc;

use rbc_recovery::{Record, Report};

use crate::Volume;
use crate::context::Context;

/// Its frames would otherwise keep the standby from ever taking over.
pub(super) async fn give_way_if_hung(cx: Arc<Context>, volume: Arc<Volume>) {
    let hangs = || cx.store.health().request_age > cx.timeouts.hang;
    while volume.failure().is_none() {
        if hangs() {
            let probed = cx.probe(&cx.register.record().nodes, cx.timeouts.probe).await;
            if probed.iter().flatten().any(|node| node.condition.standby) && hangs() {
                volume.fail("its disk hangs, so a standby takes over");
            }
        }
        cx.runtime.sleep(cx.timeouts.probe).await;
    }
}

pub(super) async fn end_stalls(cx: Arc<Context>, volume: Arc<Volume>) {
    let mut since = cx.now();
    while volume.failure().is_none() {
        let health = cx.store.health();
        if !health.awaits_page {
            since = cx.now();
        } else if cx.now() > since + cx.timeouts.fetch {
            end_stall(&cx, &volume).await;
        }
        cx.runtime.sleep(cx.timeouts.probe).await;
    }
}

/// It waits for a node that is down as long as writes go on. Then it reopens from a backup if
/// one has the volume. Otherwise writes wait for the page, or for the operator to give it up.
async fn end_stall(cx: &Context, volume: &Volume) {
    let record = cx.register.record();
    let probed = cx.probe(&record.nodes, cx.timeouts.patience).await;
    let health = cx.store.health();
    let can_wait = !health.is_full && probed.iter().any(Result::is_err);
    if !health.awaits_page {
        return;
    }
    if !probed.iter().flatten().any(|node| is_whole_backup(&record, &node.report)) {
        // They wait for the page too, and would come to differ once it is given up here.
        if cx.store.awaits_waived_page() {
            volume.drop_backups("it waits for a tree page that the operator has given up");
        }
    } else if !can_wait {
        volume.fail("its disk has lost a tree page, so it reopens from a backup");
    }
}

fn is_whole_backup(record: &Record, report: &Report) -> bool {
    report.offer.is_some()
        && !report.is_flawed
        && report.is_live_member(record.active.as_ref())
        && report.node.name != record.primary_name()
}
