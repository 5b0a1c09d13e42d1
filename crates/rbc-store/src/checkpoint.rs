//! Merges frozen overlays into the tree, and completes each checkpoint with a superblock.

use std::sync::Arc;
use std::time::Duration;

use rbc_types::{Digest, Position, Standing, WriteIndex};

use crate::core::Core;
use crate::hold::{make_durable, wait_until_placed};
use crate::journal_record::Cursor;
use crate::signals::Wake;
use crate::state::State;
use crate::superblock::Superblock;
use crate::tree::{MergeError, Root, Stake, TreeWriter};
use crate::{PageId, StoreError, torn};

/// How long a checkpoint waits before it asks again for a page that it lacks.
const PAGE_RETRY: Duration = Duration::from_millis(500);
/// How long a stop goes on asking, if the disk gives read errors and the journal is full.
const LAST_TRIES: Duration = Duration::from_secs(8);

pub(crate) async fn settle(core: &Core, floor: WriteIndex) -> Result<Digest, StoreError> {
    if core.lock().replay().is_some() {
        if core.lock().offer().is_some() {
            torn::rescue(core).await;
        }
        // What replay read may have come from the disk's cache.
        core.sync().await?;
    }
    core.lock().settle(floor, core.runtime())?;
    core.lock().begin_checkpoint();
    all_done(core).await?;
    Ok(core.root().hash)
}

pub(crate) async fn all_done(core: &Core) -> Result<(), StoreError> {
    core.lock().leaves_mut().keep(None);
    let goal = core.lock().leaves().goal();
    core.wait(Wake::Checkpoint, |state| state.leaves().outcome(goal).is_some()).await?;
    core.lock().leaves().outcome(goal).expect("the counts only grow")
}

pub(crate) async fn finish(core: &Core) -> Result<Option<Position>, StoreError> {
    let deadline = core.runtime().now() + LAST_TRIES;
    // The journal is enough, so a checkpoint that lacks a page does not matter, unless batches
    // are waiting for the space that it would free.
    while all_done(core).await == Err(StoreError::PageMissing) && core.lock().journal().overflows()
    {
        if core.disk().read_error().is_none() || core.runtime().now() > deadline {
            tracing::trace!(mark = "stop-with-a-full-journal");
            break;
        }
    }
    let (last, end) = core.lock().journal_mut().close();
    make_durable(core, last).await.map(|()| end)
}

pub(crate) async fn run(core: Arc<Core>) {
    while core.wait(Wake::Checkpoint, |state| state.leaves().may_merge()).await.is_ok() {
        if write_checkpoint(&core).await == Err(StoreError::PageMissing) {
            let is_overwritten = |state: &State| state.stake() == Stake::Overwritten;
            core.linger(PAGE_RETRY, Wake::Checkpoint, is_overwritten).await.ok();
        }
    }
}

async fn write_checkpoint(core: &Core) -> Result<(), StoreError> {
    let writer = core.tree().writer().await;
    let (frozen, root, stake) = {
        let state = core.lock();
        (state.leaves().oldest_frozen(), state.leaves().root(), state.stake())
    };
    let merged = match frozen.overlay.runs() {
        0 => Ok(root.hash),
        _ => writer.merge(root, (PageId::ROOT, root.hash), None, &frozen.overlay, stake).await,
    };
    let hash = match merged {
        Ok(hash) => hash,
        Err(MergeError::Disk(error)) => return Err(core.fail(error)),
        Err(MergeError::Missing(missing)) => {
            tracing::trace!(mark = "merge-lacks-a-page");
            writer.conclude(false);
            core.lock().leaves_mut().end_merge(Some(missing));
            return Err(StoreError::PageMissing);
        }
    };
    wait_until_placed(core, frozen.cursor.sequence).await?;
    complete(core, &writer, hash, frozen.standing, frozen.cursor, |_| {}).await?;
    // Until here readers saw the new root under the old overlay, which changes nothing.
    core.lock().end_checkpoint();
    Ok(())
}

/// Syncs the pages and data beneath `hash`, and then makes it the checkpoint.
pub(crate) async fn complete(
    core: &Core,
    writer: &TreeWriter<'_>,
    hash: Digest,
    standing: Standing,
    cursor: Cursor,
    also: impl FnOnce(&mut Superblock) + Send,
) -> Result<(), StoreError> {
    core.sync().await?;
    let durable = core.lock().write_back().durable();
    assert!(durable >= cursor.sequence, "every batch in a checkpoint is durable");
    core.update_superblock(|superblock| {
        (superblock.root, superblock.standing, superblock.cursor) = (hash, standing, cursor);
        also(superblock);
    })
    .await?;
    let mut state = core.lock();
    state.leaves_mut().set_root(Root { hash, position: standing.head.position });
    state.journal_mut().release(cursor);
    drop(state);
    writer.conclude(true);
    Ok(())
}
