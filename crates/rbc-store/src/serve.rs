//! Blocks and pages for other nodes, and pages for a snapshot.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use rbc_crypto::MAX_BATCH_BLOCKS;
use rbc_types::{Blocks, Digest, run_here};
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
    let pieces = futures::future::join_all(reads).await;
    Ok(if let [only] = &pieces[..] { only.clone() } else { pieces.concat().into() })
}

pub(crate) async fn verify(core: &Core, runs: &[Blocks]) -> Result<bool, StoreError> {
    check_runs(core, runs)?;
    // The asker may have been sent by an earlier process.
    if !core.look().has_current_leaves() {
        tracing::trace!(mark = "audit-comes-before-the-replay");
        return Err(StoreError::Recovering);
    }
    let reads = runs.iter().map(|run| read_around_damage(core, Class::Peer, run.clone()));
    let damaged = futures::future::join_all(reads).await.into_iter().flat_map(|read| read.1);
    Ok(core.lock().damage_mut().contest(damaged.flat_map(|damage| damage.blocks)))
}

pub(crate) async fn page(
    core: &Arc<Core>,
    request: PageRequest,
) -> Result<Option<Bytes>, StoreError> {
    if request.page.span().start >= core.capacity() {
        return Err(StoreError::OutOfRange);
    } else if request.or_newer {
        return lasting_page(core, request.page, request.hash).await;
    }
    match core.tree().read_here(Class::Peer, request.page, request.hash).await {
        Ok(page) => Ok(Some(page.bytes)),
        Err(missing) if request.checkpoint.is_some() && !missing.is_everywhere => {
            Err(StoreError::PageMissing)
        }
        Err(_) => Ok(None),
    }
}

/// That version of the page or the newest, once it is on the disk itself. The asker gives up its
/// own on the strength of it (R16), and the cache could drop it before the copy gets there.
async fn lasting_page(
    core: &Arc<Core>,
    id: PageId,
    hash: Digest,
) -> Result<Option<Bytes>, StoreError> {
    if let Some(page) = core.tree().reread(Class::Peer, id, hash).await {
        return Ok(Some(page.bytes));
    }
    let found = loop {
        let root = core.root();
        let found = core.tree().find(root, id).await;
        if found.is_ok() || core.root() == root {
            break found;
        }
    };
    let page = match core.tree().require(found) {
        Ok(page) => page,
        Err(missing) if missing.is_everywhere => return Ok(None),
        Err(_) => return Err(StoreError::PageMissing),
    };
    if core.tree().reread(Class::Peer, id, page.hash()).await.is_none() {
        // If the asker gives up, the write must still end before the next writer begins.
        let (own, (done, outcome)) = (core.clone(), oneshot::channel());
        let task = async move { drop(done.send(restore(&own, id).await)) };
        run_here(core.runtime(), task.boxed()).await;
        outcome.await.unwrap_or(Err(StoreError::PageMissing))?;
    }
    Ok(Some(page.bytes))
}

async fn restore(core: &Core, id: PageId) -> Result<(), StoreError> {
    let writer = core.tree().writer().await;
    let root = core.lock().settled_root()?;
    let hash = core.tree().hash(root, id).await.map_err(|_| StoreError::PageMissing)?;
    let failures = core.integrity().failures();
    let restored = writer.restore(root, id, hash).await.map_err(|error| core.fail(error))?;
    let is_damage = core.integrity().failures() != failures;
    core.lock().damage_mut().suspect_if(is_damage);
    restored.map_err(|_| StoreError::PageMissing)?;
    core.sync().await
}

fn check_runs(core: &Core, runs: &[Blocks]) -> Result<(), StoreError> {
    let capacity = core.capacity();
    let is_valid = runs.len() as u64 <= MAX_BATCH_BLOCKS
        && runs.iter().all(|run| !run.is_empty() && run.end <= capacity)
        && runs.iter().map(|run| run.end - run.start).sum::<u64>() <= MAX_BATCH_BLOCKS;
    if is_valid { Ok(()) } else { Err(StoreError::OutOfRange) }
}
