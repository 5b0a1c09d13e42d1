//! Damage that keeps a copy from going on, or from replacing another.
//!
//! A flaw is a needed tree page that cannot be had, a journal that cannot be read, or a damaged
//! block that another node has a version of. It is tried again for as long as it lasts. Only the
//! operator gives one up.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use rbc_crypto::MAX_BATCH_BLOCKS;
use rbc_types::{Backoff, RangeMap, overlap};

use crate::core::Core;
use crate::overlay::Overlay;
use crate::read::read;
use crate::replay::Replay;
use crate::scheduler::Class;
use crate::tree::is_stored;
use crate::{PageId, StoreError};

const RETRY: Duration = Duration::from_millis(500);
const FIRST_REREAD: Duration = Duration::from_secs(2);
const LAST_REREAD: Duration = Duration::from_secs(60);
/// The pages that [`check_top`] reads, at most: the whole tree over 500 MiB of data, and
/// all that is above the leaves over 63 GiB.
const TOP_PAGES: usize = 1024;
const PARALLEL_PAGES: usize = 32;

pub(crate) fn blocks_at_stake(core: &Core, size: u64) -> u64 {
    let mut lost = RangeMap::default();
    let state = core.lock();
    state.damage().within(0..size).for_each(|blocks| lost.insert(blocks, ()));
    let pages =
        core.tree().absent(|absent| absent.at_stake(|id| state.damage().touches(id.span())));
    pages.into_iter().for_each(|(id, _)| lost.insert(id.span(), ()));
    state.leaves().overlays().flat_map(Overlay::blocks).for_each(|replaced| lost.remove(&replaced));
    lost.covered(0..size)
}

/// A state from before a founding can have pages past `size`. No copy takes those along.
pub(crate) async fn check_top(core: &Core, size: u64) -> Result<(), StoreError> {
    let writer = &core.tree().writer().await;
    let root = core.root();
    let (mut level, mut budget) = (vec![(PageId::ROOT, root.hash)], TOP_PAGES);
    let mut outcome = Ok(());
    while !level.is_empty() {
        budget -= level.len();
        // Not from the cache, which may be all that still has a page.
        let load = |(id, hash)| async move { (id, writer.restore(root, id, hash).await) };
        let loads = Vec::from_iter(level.drain(..).map(load));
        for (id, page) in stream::iter(loads).buffered(PARALLEL_PAGES).collect::<Vec<_>>().await {
            match core.tree().require(page.map_err(|error| core.fail(error))?) {
                Ok(page) if id.level() > 0 => {
                    let stored = page
                        .children(id)
                        .filter(|(id, hash)| is_stored(*hash) && id.span().start < size);
                    level.extend(stored.take(budget - level.len()));
                }
                Ok(_) => {}
                Err(_) => {
                    tracing::trace!(mark = "source-is-flawed");
                    outcome = Err(StoreError::PageMissing);
                }
            }
        }
    }
    outcome
}

pub(crate) async fn retry(core: Arc<Core>) {
    while core.lock().check().is_ok() {
        core.runtime().sleep(RETRY).await;
        retry_pages(&core).await;
        retry_blocks(&core).await;
    }
}

/// A disk that returns garbage for a while reports no error, so a journal is read again for as
/// long as it has not been replayed.
pub(crate) async fn reread_journal(core: Arc<Core>) {
    let mut backoff = Backoff::new(FIRST_REREAD, LAST_REREAD);
    loop {
        if core.lock().has_unread_journal() {
            core.runtime().sleep(RETRY).await;
        } else {
            backoff.wait(core.runtime()).await;
        }
        if core.lock().replay().is_none() {
            return;
        }
        let superblock = core.superblock().await.clone();
        let again = Replay::read(core.disk(), core.keys(), core.cipher(), &superblock).await;
        core.lock().reconsider(again);
    }
}

async fn retry_pages(core: &Core) {
    while let Some((id, hash)) = core.tree().absent(|absent| absent.needed().next()) {
        let root = core.root();
        let is_obsolete = core.tree().hash(root, id).await.is_ok_and(|now| now != hash);
        if !is_obsolete && core.tree().load(root, id, hash).await.is_err() {
            return;
        }
        core.tree().absent(|absent| absent.forget(&(id, hash)));
    }
}

async fn retry_blocks(core: &Core) {
    while let Some(run) = { core.lock().damage().first_contested() } {
        let run = overlap(&run, &(0..run.start + MAX_BATCH_BLOCKS));
        if read(core, Class::Background, run.clone()).await.is_err() {
            return;
        }
        core.lock().damage_mut().uncontest(&run);
    }
}
