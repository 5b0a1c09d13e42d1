//! Waiting for batches to reach the disk: first the journal, then in place, then a sync.

use std::sync::Arc;

use crate::core::Core;
use crate::signals::Wake;
use crate::state::State;
use crate::{Sequence, StoreError, journal_writer};

pub(crate) async fn hold(core: &Arc<Core>, sequence: Sequence) -> Result<(), StoreError> {
    let mut last_bulk = None;
    let lacks_only_journal = |state: &State| {
        last_bulk = state.write_back().last_bulk(sequence);
        last_bulk.is_none() && state.journal().journaled() < sequence
    };
    // When one write is all that is missing, this thread makes it.
    journal_writer::write_here(core, lacks_only_journal).await;
    core.lock().journal_mut().want(sequence);
    if let Some(bulk) = last_bulk {
        make_durable(core, bulk).await?;
    }
    core.wait(Wake::Progress, |state| state.journal().journaled() >= sequence).await
}

/// Waits until every batch up to `sequence` is durable in place.
pub(crate) async fn make_durable(core: &Core, sequence: Sequence) -> Result<(), StoreError> {
    wait_until_placed(core, sequence).await?;
    core.lock().write_back_mut().want_synced(sequence);
    core.wait(Wake::Progress, |state| state.write_back().durable() >= sequence).await
}

pub(crate) async fn wait_until_placed(core: &Core, sequence: Sequence) -> Result<(), StoreError> {
    core.lock().journal_mut().want(sequence);
    core.lock().write_back_mut().want_placed(sequence);
    core.wait(Wake::Progress, |state| state.write_back().placed() >= sequence).await
}

/// Waits until all that is now in the write-back buffer has been placed.
pub(crate) async fn drain(core: &Core) -> Result<(), StoreError> {
    let is_drained = core.lock().write_back().drained();
    core.wait(Wake::Progress, |state| is_drained(state.write_back())).await
}

/// Syncs in a task of its own, so that a waiter that gives up cannot swallow an error.
pub(crate) async fn sync_on_demand(core: Arc<Core>) {
    while core.wait(Wake::Sync, |state| state.write_back().awaits_sync()).await.is_ok()
        && core.sync().await.is_ok()
    {}
}
