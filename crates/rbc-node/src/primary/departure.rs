//! The primary removes the nodes that are on their way out, once the others can do without them.

use std::collections::BTreeSet;
use std::sync::Arc;

use rbc_recovery::{Record, RecordError};

use crate::Volume;
use crate::context::Context;
use crate::scrubber::Scrubber;
use crate::status::copies::describe;

pub(super) async fn see_off_leavers(
    cx: Arc<Context>,
    scrubber: Arc<Scrubber>,
    volume: Arc<Volume>,
) {
    while volume.failure().is_none() {
        cx.runtime.sleep(cx.timeouts.slow_tick).await;
        let seen = cx.register.record();
        // One that has taken over meanwhile stays until another has.
        let (kept, going): (BTreeSet<_>, BTreeSet<_>) =
            seen.leaving.iter().cloned().partition(|name| *name == cx.me.name);
        if going.is_empty() {
            continue;
        }
        let are_complete = are_the_others_complete(&cx, &seen, &going).await;
        let noted = amend(&cx, &volume, &seen, |record| record.is_verifying = are_complete).await;
        // The last scrub may be days old, and this is the last chance to repair from the leavers.
        if !(noted
            && are_complete
            && scrubber.verify_anew().await
            && are_the_others_complete(&cx, &seen, &going).await)
        {
            continue;
        }
        let nodes =
            Vec::from_iter(seen.nodes.iter().filter(|it| !going.contains(&it.name)).cloned());
        if amend(&cx, &volume, &seen, |record| record.set_nodes(nodes.clone(), kept.clone())).await
        {
            tracing::trace!(mark = "leavers-are-removed");
            tracing::info!(
                event = "nodes_removed",
                "the other nodes have complete copies, so {going:?} leave the volume"
            );
        }
    }
}

async fn are_the_others_complete(cx: &Context, record: &Record, going: &BTreeSet<String>) -> bool {
    let others =
        Vec::from_iter(record.nodes.iter().filter(|it| !going.contains(&it.name)).cloned());
    let probed = cx.probe(&others, cx.timeouts.patience).await;
    let record = cx.register.record();
    others.iter().zip(&probed).all(|(node, it)| describe(&record, &node.name, it).complete)
}

/// Makes `change`, unless the nodes are no longer as `seen` or another node has taken over.
async fn amend(
    cx: &Context,
    volume: &Volume,
    seen: &Record,
    change: impl Fn(&mut Record) + Send + Sync,
) -> bool {
    let amend = |record: &mut Record| {
        let is_same = (&record.nodes, &record.leaving) == (&seen.nodes, &seen.leaving);
        if !is_same || record.rival_of(cx.me.identity).is_some() {
            return Err(RecordError::Changed);
        }
        change(record);
        Ok(())
    };
    volume.failure().is_none() && cx.register.update(amend).await.is_ok()
}
