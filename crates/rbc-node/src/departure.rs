//! The primary removes the nodes that are on their way out, once the others can do without them.

use std::collections::BTreeSet;
use std::sync::Arc;

use rbc_recovery::{Record, RecordError};

use crate::assess::describe;
use crate::{Node, Volume};

/// The primary's last scrub may be days old, so it first reads back this many blocks.
const SPOT_CHECKS: usize = 64;

impl Node {
    pub(crate) async fn see_off_leavers(self: Arc<Self>, volume: Arc<Volume>) {
        while volume.failure().is_none() {
            let seen = self.register.record();
            // One that has taken over meanwhile stays until another has.
            let (staying, going): (BTreeSet<_>, BTreeSet<_>) =
                seen.leaving.iter().cloned().partition(|name| *name == self.me.name);
            if !going.is_empty() && self.can_do_without_leavers(&seen).await {
                let remove = |record: &mut Record| {
                    let terms =
                        |it: &Record| (it.nodes.clone(), it.leaving.clone(), it.anchor().ballot);
                    if terms(record) != terms(&seen) {
                        return Err(RecordError::Changed);
                    }
                    let nodes = seen.nodes.iter().filter(|node| !going.contains(&node.name));
                    record.set_nodes(nodes.cloned().collect(), staying.clone());
                    Ok(())
                };
                if self.register.update(remove).await.is_ok() {
                    tracing::trace!(mark = "leavers-are-removed");
                    tracing::info!(
                        event = "nodes_removed",
                        "the other nodes have complete copies, so {going:?} leave the volume"
                    );
                }
            }
            self.runtime.sleep(self.tick() * 2).await;
        }
    }

    async fn can_do_without_leavers(self: &Arc<Self>, record: &Record) -> bool {
        let staying = Vec::from_iter(record.staying().cloned());
        let probed = self.probe_each(&staying, self.patience()).await;
        if !staying.iter().zip(&probed).all(|(node, it)| describe(record, &node.name, it).complete)
        {
            return false;
        }
        for _ in 0..SPOT_CHECKS {
            if self.store.spot_check(record.blocks.unwrap_or_default()).await != Ok(true) {
                // The scrub that this starts makes the copy incomplete for the next look.
                self.state.lock().scrubs.invalidate();
                return false;
            }
        }
        true
    }
}
