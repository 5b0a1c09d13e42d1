//! Blocks and pages for other nodes, and pages for a snapshot.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{join, join_all};
use rbc_crypto::MAX_BATCH_BLOCKS;
use rbc_types::{Blocks, run_here};
use tokio::sync::oneshot;

use crate::core::Core;
use crate::read::{ciphertext, read_around_damage};
use crate::scheduler::Class;
use crate::{PageId, PageRequest, StoreError};

pub(crate) async fn blocks(core: &Core, runs: &[Blocks]) -> Result<Bytes, StoreError> {
    check_runs(core, runs)?;
    // A primary is asked by nodes that catch up or repair, and a backup for the primary's clients.
    let class = if core.look().is_leading() { Class::Peer } else { Class::Client };
    let reads = runs.iter().map(|run| async {
        let buffered = core.look().write_back().buffered(run);
        ciphertext(core, class, run.clone(), &buffered).await.0.freeze()
    });
    let pieces = join_all(reads).await;
    Ok(if let [only] = &pieces[..] { only.clone() } else { pieces.concat().into() })
}

pub(crate) async fn verify(core: &Arc<Core>, runs: &[Blocks]) -> Result<bool, StoreError> {
    check_runs(core, runs)?;
    // The asker may have been sent by an earlier process.
    if !core.look().has_current_leaves() {
        tracing::trace!(mark = "audit-comes-before-the-replay");
        return Err(StoreError::Recovering);
    }
    let reads = runs.iter().map(|run| read_around_damage(core, Class::Peer, run.clone()));
    let (reads, has_pages) = join(join_all(reads), has_pages(core, runs)).await;
    let damaged = reads.into_iter().flat_map(|read| read.1).flat_map(|damage| damage.blocks);
    let has_blocks = core.lock().damage_mut().contest(damaged);
    Ok(has_pages? && has_blocks)
}

/// Whether the tree pages over `runs` are on the disk, or could be put back there. The cache may be
/// all that still has one, and could drop it once the asker has given up its own copy (R16).
async fn has_pages(core: &Arc<Core>, runs: &[Blocks]) -> Result<bool, StoreError> {
    let path = |block| (0..=PageId::ROOT.level()).map(move |level| PageId::over(level, block));
    let (pages, root) =
        (BTreeSet::from_iter(runs.iter().cloned().flatten().flat_map(path)), core.root());
    let absent = |id| async move {
        let Ok(hash) = core.tree().hash(root, id).await else { return Some(id) };
        (!core.tree().is_on_disk(id, hash).await).then_some(id)
    };
    let absent =
        Vec::from_iter(join_all(pages.into_iter().map(absent)).await.into_iter().flatten());
    if absent.is_empty() {
        return Ok(true);
    }
    // If the asker gives up, a write must still end before the next writer begins.
    let (own, (done, outcome)) = (core.clone(), oneshot::channel());
    let task = async move { drop(done.send(restore(&own, absent).await)) };
    run_here(core.runtime(), task.boxed()).await;
    outcome.await.expect("the task has run to its end")
}

async fn restore(core: &Core, pages: Vec<PageId>) -> Result<bool, StoreError> {
    let writer = core.tree().writer().await;
    let root = core.lock().settled_root()?;
    let (failures, mut has_all) = (core.integrity().failures(), true);
    for id in pages {
        let page = match core.tree().hash(root, id).await {
            Ok(hash) => writer.restore(root, id, hash).await.map_err(|error| core.fail(error))?,
            Err(missing) => Err(missing),
        };
        has_all &= core.tree().require(page).is_ok();
    }
    let is_damaged = core.integrity().failures() != failures;
    core.lock().damage_mut().suspect_if(is_damaged);
    Ok(has_all)
}

pub(crate) async fn page(core: &Core, request: PageRequest) -> Result<Option<Bytes>, StoreError> {
    if request.page.span().start >= core.capacity() {
        return Err(StoreError::OutOfRange);
    }
    match core.tree().read_here(Class::Peer, request.page, request.hash).await {
        Ok(page) => return Ok(Some(page.bytes)),
        Err(missing) if request.checkpoint.is_some() && !missing.is_everywhere => {
            return Err(StoreError::PageMissing);
        }
        Err(_) if !request.or_newer => return Ok(None),
        Err(_) => {}
    }
    loop {
        let root = core.root();
        let found = core.tree().find(root, request.page).await;
        if found.is_ok() || core.root() == root {
            return match core.tree().require(found) {
                Ok(page) => Ok(Some(page.bytes)),
                Err(missing) if missing.is_everywhere => Ok(None),
                Err(_) => Err(StoreError::PageMissing),
            };
        }
    }
}

fn check_runs(core: &Core, runs: &[Blocks]) -> Result<(), StoreError> {
    let capacity = core.capacity();
    let is_valid = runs.len() as u64 <= MAX_BATCH_BLOCKS
        && runs.iter().all(|run| !run.is_empty() && run.end <= capacity)
        && runs.iter().map(|run| run.end - run.start).sum::<u64>() <= MAX_BATCH_BLOCKS;
    if is_valid { Ok(()) } else { Err(StoreError::OutOfRange) }
}
