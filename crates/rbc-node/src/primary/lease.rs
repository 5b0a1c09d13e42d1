//! Renews the primary's [`Lease`] (R17), from the ledger or from the backups.

use std::sync::Arc;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rbc_recovery::Lease;

use crate::Volume;
use crate::context::Context;
use crate::replica::Replica;

pub(crate) const READS_HELD: &str = "reads wait, because neither the ledger nor enough backups confirm that this node is still the primary";

pub(super) async fn keep(cx: Arc<Context>, replica: Arc<Replica>, volume: Arc<Volume>) {
    let mut was_held = false;
    while volume.failure().is_none() {
        volume.confirm_lease();
        if !volume.may_read_at(cx.now() + cx.timeouts.renewal) {
            let ledger = cx.register.refresh().map(|read| read.is_ok());
            let both = [ledger.left_future(), ask_backups(&cx, &replica, &volume).right_future()];
            cx.limit(cx.timeouts.lease, FuturesUnordered::from_iter(both).any(async |is| is)).await;
            replica.observe();
            volume.confirm_lease();
        }
        let is_held = !volume.may_read_at(cx.now()) && volume.failure().is_none();
        match (std::mem::replace(&mut was_held, is_held), is_held) {
            (false, true) => tracing::warn!(event = "reads_held", "{READS_HELD}"),
            (true, false) if volume.failure().is_none() => tracing::info!("reads go on"),
            _ => {}
        }
        cx.runtime.sleep(cx.timeouts.tick).await;
    }
}

/// Returns whether they have renewed it.
async fn ask_backups(cx: &Context, replica: &Replica, volume: &Volume) -> bool {
    let (active, ballot, asked) = (volume.configuration(), volume.ballot(), cx.now());
    // A later ballot of its own may be active already, with other members.
    let is_latest = || replica.proposed() == ballot;
    let needed = Lease::witnesses(&active, cx.register.record().commit);
    let Some(needed) = needed.filter(|_| is_latest()) else { return false };
    let answers = active.backups.iter().map(|backup| async move {
        let report = cx.peers.named(&backup.name).promise(ballot).await;
        report.is_ok_and(|report| report.node == *backup)
    });
    let (mut answers, mut heard) = (FuturesUnordered::from_iter(answers), 0);
    while heard < needed
        && let Some(has_answered) = answers.next().await
    {
        heard += usize::from(has_answered);
    }
    let is_renewed = heard == needed && is_latest();
    if is_renewed {
        tracing::trace!(mark = "backups-renew-the-lease");
        volume.extend_lease(asked + cx.timeouts.lease);
    }
    is_renewed
}
