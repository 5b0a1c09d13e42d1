//! What the primary appends to the ledger between ballots: anchors, and the record's new format.

use std::sync::Arc;

use rbc_recovery::{RECORD_VERSION, Record, RecordError};

use crate::context::Context;
use crate::ledger::LEDGER_INTERVAL;
use crate::{Probed, Volume};

/// Appends the positions that flushes wait for. Flushes that come meanwhile share the next.
pub(super) async fn write_anchors(cx: Arc<Context>, volume: Arc<Volume>) {
    while let Ok(position) = volume.wanted_anchor().await {
        match cx.register.update(|record| record.raise_anchor(cx.me.identity, position)).await {
            Ok(_) => volume.note_anchor(position),
            Err(error) => volume.fail(&error.to_string()),
        }
    }
}

/// Moves the record to the newest format, once every node has said that it reads that.
pub(super) async fn upgrade_record(cx: Arc<Context>, volume: Arc<Volume>) {
    while let seen = cx.register.record()
        && seen.version < RECORD_VERSION
        && volume.failure().is_none()
    {
        let probed = cx.probe(&seen.nodes, cx.timeouts.patience).await;
        let reads_it = |node: &Probed| node.condition.record_version >= RECORD_VERSION;
        let upgrade = |record: &mut Record| {
            if record.nodes != seen.nodes {
                return Err(RecordError::Changed);
            }
            (record.version, record.ledger) = (RECORD_VERSION, cx.register.ledger_identity());
            if record.rival_of(cx.me.identity).is_none() {
                record.set_lease(cx.timeouts.lease);
            }
            Ok(())
        };
        if probed.iter().all(|node| node.as_ref().is_ok_and(reads_it))
            && cx.register.update(upgrade).await.is_ok()
        {
            tracing::info!(
                "every node is upgraded, so the record now has version {RECORD_VERSION}"
            );
        }
        cx.runtime.sleep(LEDGER_INTERVAL).await;
    }
}
