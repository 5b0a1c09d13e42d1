//! The primary removes the nodes that are on their way out, once the others can do without them.

use std::collections::BTreeSet;
use std::sync::Arc;

use rbc_recovery::{Record, RecordError};

use crate::assess::describe;
use crate::{Node, Volume};

impl Node {
    pub(crate) async fn see_off_leavers(self: Arc<Self>, volume: Arc<Volume>) {
        while volume.failure().is_none() {
            self.runtime.sleep(self.tick() * 2).await;
            let seen = self.register.record();
            // One that has taken over meanwhile stays until another has.
            let (kept, going): (BTreeSet<_>, BTreeSet<_>) =
                seen.leaving.iter().cloned().partition(|name| *name == self.me.name);
            if going.is_empty() {
                continue;
            }
            let are_complete = self.are_the_others_complete(&seen, &going).await;
            let noted =
                self.amend(&volume, &seen, |record| record.is_verifying = are_complete).await;
            // The last scrub may be days old, and this is the last chance to repair from the leavers.
            if !(noted
                && are_complete
                && self.verify_anew().await
                && self.are_the_others_complete(&seen, &going).await)
            {
                continue;
            }
            let nodes =
                Vec::from_iter(seen.nodes.iter().filter(|it| !going.contains(&it.name)).cloned());
            if self
                .amend(&volume, &seen, |record| record.set_nodes(nodes.clone(), kept.clone()))
                .await
            {
                tracing::trace!(mark = "leavers-are-removed");
                tracing::info!(
                    event = "nodes_removed",
                    "the other nodes have complete copies, so {going:?} leave the volume"
                );
            }
        }
    }

    async fn are_the_others_complete(
        self: &Arc<Self>,
        record: &Record,
        going: &BTreeSet<String>,
    ) -> bool {
        let others =
            Vec::from_iter(record.nodes.iter().filter(|it| !going.contains(&it.name)).cloned());
        let probed = self.probe_each(&others, self.patience()).await;
        let record = self.register.record();
        others.iter().zip(&probed).all(|(node, it)| describe(&record, &node.name, it).complete)
    }

    /// Makes `change`, unless the nodes are no longer as `seen` or another node has taken over.
    async fn amend(
        &self,
        volume: &Volume,
        seen: &Record,
        change: impl Fn(&mut Record) + Send + Sync,
    ) -> bool {
        let amend = |record: &mut Record| {
            let is_same = (&record.nodes, &record.leaving) == (&seen.nodes, &seen.leaving);
            if !is_same || record.rival_of(self.me.identity).is_some() {
                return Err(RecordError::Changed);
            }
            change(record);
            Ok(())
        };
        volume.failure().is_none() && self.register.update(amend).await.is_ok()
    }
}
