//! Reads back a little of the disk at random, so that wide damage shows within seconds.

use rbc_types::{Digest, Disk, overlap, random};

use crate::core::Core;
use crate::layout::FANOUT;
use crate::read::{ciphertext, locked_view, read, view};
use crate::scheduler::Class;
use crate::superblock::Superblock;
use crate::tree::{Page, TreeWriter, ZERO, is_data, is_stored};
use crate::{PageId, StoreError};

pub(crate) async fn spot_check(core: &Core, size: u64) -> Result<bool, StoreError> {
    let failures = core.integrity().failures();
    let doubtful = {
        let writer = core.tree().writer().await;
        match check_a_path(core, &writer, size).await? {
            Some(block) if !verifies_here(core, block).await => Some(block),
            _ => None,
        }
    };
    // A write may have overtaken it. A repair can wait for a checkpoint, and so for that lock.
    if let Some(block) = doubtful {
        read(core, Class::Background, block..block + 1).await.ok();
    }
    let is_sound = core.integrity().failures() == failures;
    core.lock().damage_mut().suspect_if(!is_sound);
    Ok(is_sound)
}

async fn verifies_here(core: &Core, block: u64) -> bool {
    let view = view(core, &(block..block + 1)).await;
    let (sealed, _) = ciphertext(core, Class::Background, block..block + 1, &view.buffered).await;
    core.cipher().verifies(block, view.leaves[0], &sealed)
}

/// Descends through children that have data, and returns the block that this leads to.
async fn check_a_path(
    core: &Core,
    writer: &TreeWriter<'_>,
    size: u64,
) -> Result<Option<u64>, StoreError> {
    let root = core.lock().settled_root()?;
    let (mut path, mut id, mut hash) = (Vec::new(), PageId::ROOT, root.hash);
    let block = loop {
        let span = overlap(&id.span(), &(0..size));
        // Known damage is no news, and has its own retries.
        let is_known = core.tree().absent(|absent| absent.contains(&(id, hash)));
        if span.is_empty() || is_known {
            break None;
        }
        let Ok(page) = core.tree().load(root, id, hash).await else { break None };
        path.extend(is_stored(hash).then_some((id, hash)));
        if id.level() == 0 {
            let (view, state) = locked_view(core, &span).await;
            let written = span.zip(view.leaves).filter(|(block, leaf)| {
                is_data(leaf) && !state.damage().touches(*block..block + 1)
            });
            break pick(core, written.map(|(block, _)| block));
        }
        let weighed = page.children(id).map(|(id, hash)| ((id, hash), weight(core, id, hash)));
        let Some(child) = pick_by_weight(core, weighed) else { break None };
        (id, hash) = child;
    };
    match pick(core, path.into_iter().map(Some).chain([None])).flatten() {
        Some((id, hash)) => drop(writer.restore(root, id, hash).await.map_err(|it| core.fail(it))?),
        None => check_a_superblock(core).await,
    }
    Ok(block)
}

async fn check_a_superblock(core: &Core) {
    let superblock = core.superblock().await;
    let last = core.lock().disk_blocks() - 1;
    let address = pick(core, [0, last].into_iter()).unwrap_or_default();
    if let Ok(read) = core.disk().read(address, 1).await
        && Superblock::decode(core.keys(), &read).as_ref() != Some(&superblock)
    {
        // The scrub that follows rewrites it.
        core.integrity().note(1, "a superblock", true);
    }
}

/// About how many of a page's entries have data, so that a lone block is not checked as often
/// as a full page. It reads nothing, and takes a page that is not in the cache for half full.
fn weight(core: &Core, id: PageId, hash: Digest) -> u64 {
    let in_use = |page: Page| page.hashes().iter().filter(|entry| **entry != ZERO).count() as u64;
    let stored = match Page::uniform(hash) {
        Some(_) => 0,
        None => core.tree().cached(id, hash).map_or(FANOUT / 2, in_use),
    };
    let span = id.span();
    let recent: u64 = core.lock().leaves().overlays().map(|it| it.data_in(span.clone())).sum();
    stored.max(recent.div_ceil((span.end - span.start) / FANOUT))
}

fn pick<T>(core: &Core, among: impl Iterator<Item = T>) -> Option<T> {
    pick_by_weight(core, among.map(|item| (item, 1)))
}

fn pick_by_weight<T>(core: &Core, among: impl Iterator<Item = (T, u64)>) -> Option<T> {
    let all = Vec::from_iter(among);
    let total = all.iter().map(|(_, weight)| weight).sum();
    let mut left = u64::from_le_bytes(random(core.runtime())).checked_rem(total)?;
    let is_hit =
        |(_, weight): &(T, u64)| left.checked_sub(*weight).map(|rest| left = rest).is_none();
    all.into_iter().find(is_hit).map(|(item, _)| item)
}
