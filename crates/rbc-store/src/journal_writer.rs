//! Writes the batches that have been taken to the journal, several at a time.
//!
//! Later journal records wait for those that a write has begun with. So none leave this module,
//! and whatever begins a write here sees it through.

use std::sync::Arc;
use std::time::Duration;

use rbc_types::{Durability, run_here};

use crate::StoreError;
use crate::core::Core;
use crate::journal_record::{JournalRecord, addresses};
use crate::scheduler::Class;
use crate::signals::Wake;
use crate::state::State;

/// Batches that nobody waits for gather for this long, to share one synchronous write.
const JOURNAL_LINGER: Duration = Duration::from_millis(4);

pub(crate) async fn run(core: Arc<Core>) -> Result<(), StoreError> {
    let urgent = |state: &State| state.journal().is_awaited() || state.write_back().is_crowded();
    // While the placer is behind they gather longer, because their data could not go anywhere.
    let is_due = |state: &State| state.journal().is_awaited() || !state.write_back().has_backlog();
    loop {
        core.wait(Wake::Journal, |state| state.journal().writable() > 0 && is_due(state)).await?;
        core.linger(JOURNAL_LINGER, Wake::Journal, urgent).await?;
        let class = if core.look().journal().is_awaited() { Class::Client } else { Class::Prompt };
        if let Some(records) = begin(&core, |_| true) {
            write(&core, class, records).await?;
        }
    }
}

/// Makes the next write on the caller's thread, if one can begin now and it `is_wanted`.
pub(crate) async fn write_here(core: &Arc<Core>, is_wanted: impl FnOnce(&State) -> bool) {
    if let Some(records) = begin(core, is_wanted) {
        let shared = core.clone();
        let write = async move { drop(write(&shared, Class::Client, records).await) };
        run_here(core.runtime(), Box::pin(write)).await;
    }
}

fn begin(core: &Core, is_wanted: impl FnOnce(&State) -> bool) -> Option<Vec<JournalRecord>> {
    let mut state = core.lock();
    (is_wanted(&state) && state.check().is_ok()).then(|| state.journal_mut().begin_write())?
}

async fn write(core: &Core, class: Class, records: Vec<JournalRecord>) -> Result<(), StoreError> {
    let offsets = records[0].start.offset..records[records.len() - 1].end.offset;
    let bytes = JournalRecord::encode(&records);
    core.write(class, addresses(core.layout(), offsets), bytes, Durability::Synchronous).await?;
    let mut state = core.lock();
    state.write_back_mut().release(&records);
    state.journal_mut().end_write(&records);
    Ok(())
}
