//! Blocks and pages for other nodes, and pages for a snapshot.

use bytes::Bytes;
use rbc_crypto::MAX_BATCH_BLOCKS;
use rbc_types::Blocks;

use crate::core::Core;
use crate::read::{ciphertext, read_around_damage};
use crate::scheduler::Class;
use crate::{PageRequest, StoreError};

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
