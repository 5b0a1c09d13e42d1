//! Reads back every written block and page, and repairs what it can.

use futures::{StreamExt, stream};
use rbc_crypto::Leaf;
use rbc_types::{BLOCK_BYTES, Blocks, Digest, Throttle, overlap};

use crate::core::Core;
use crate::hold::drain;
use crate::journal_record::Reader;
use crate::layout::{FANOUT, GROUP_DATA, runs, split};
use crate::read::{locked_view, read};
use crate::scheduler::Class;
use crate::tree::{LOST, Page, ZERO, is_data};
use crate::{PageId, StoreError};

/// Leaf pages, of up to 512 KiB of data each, that are checked at once.
const PARALLEL_PAGES: usize = 8;

pub(crate) async fn scrub(core: &Core, size: u64, throttle: &Throttle) -> Result<(), StoreError> {
    let (mut upper_pages, failed_reads) = (Vec::new(), core.disk().failed_reads());
    core.lock().set_progress(0.0);
    core.scheduler().expect_scrub(size * BLOCK_BYTES);
    if core.lock().take_cold() {
        warm(core, size, throttle).await;
    }
    let mut start = 0;
    while start < size {
        let pages;
        (pages, start) = restore_pages(core, start..size, &mut upper_pages).await?;
        let checks = pages.into_iter().map(|blocks| scrub_blocks(core, blocks, throttle));
        stream::iter(checks).buffer_unordered(PARALLEL_PAGES).count().await;
        core.lock().set_progress(start as f64 / size as f64);
    }
    // The scrub of an empty volume reads nothing, and would clear a disk that takes no reads.
    if core.disk().read_error().is_some() && core.disk().failed_reads() == failed_reads {
        core.disk().try_reading().await;
    }
    core.disk().forgive(failed_reads);
    // The repairs must be durable before this copy counts as complete.
    drain(core).await?;
    core.sync().await?;
    core.update_superblock(|_| {}).await
}

/// Fills the cache. Clients would otherwise miss each page until the scrub has read all the data before it.
async fn warm(core: &Core, size: u64, throttle: &Throttle) {
    let mut start = 0;
    while start < size && core.tree().may_warm() {
        let (bytes, next) = core.tree().warm(core.root(), start).await;
        throttle.admit(core.runtime(), bytes).await;
        start = next;
    }
}

pub(crate) async fn journal_is_intact(core: &Core) -> bool {
    let _writer = core.tree().writer().await;
    let mut cursor = core.superblock().await.cursor;
    let journaled = core.lock().journal().journaled();
    let queue = core.scheduler().queue(Class::Background);
    let mut reader = Reader::new(&queue, core.keys(), core.layout(), cursor);
    while cursor.sequence < journaled {
        let Some(found) = reader.next().await else { return false };
        cursor = found.end;
    }
    true
}

/// Checks the tree pages over the first group of `rest` on the disk. It returns the spans of the leaf
/// pages that have data, and where to go on. Pages in `done` were checked for an earlier group.
async fn restore_pages(
    core: &Core,
    rest: Blocks,
    done: &mut Vec<PageId>,
) -> Result<(Vec<Blocks>, u64), StoreError> {
    let group = &(rest.start..rest.end.min(rest.start + GROUP_DATA));
    let writer = &core.tree().writer().await;
    let root = core.lock().settled_root()?;
    let restore = |id, hash| async move {
        let restored = writer.restore(root, id, hash).await;
        restored.map(|page| page.unwrap_or_else(|_| Page::lost())).map_err(|error| core.fail(error))
    };
    let path: Vec<_> =
        (2..=PageId::ROOT.level()).rev().map(|level| PageId::over(level, group.start)).collect();
    for &id in path.iter().filter(|id| !done.contains(id)) {
        restore(id, core.tree().hash(root, id).await.unwrap_or(LOST)).await?;
    }
    *done = path;

    let id = PageId::over(1, group.start);
    let hash = core.tree().hash(root, id).await.unwrap_or(LOST);
    // What seemed damaged under a page that could not be read may never have been written.
    let is_empty = |blocks: &Blocks, hash: Digest| {
        let is_empty = hash == ZERO && !core.lock().leaves().has_recent_data(blocks);
        if is_empty {
            core.lock().damage_mut().unmark(blocks);
        }
        is_empty
    };
    let above = PageId::over(2, group.start);
    let region = overlap(&above.span(), &rest);
    if is_empty(&region, core.tree().hash(root, above).await.unwrap_or(LOST)) {
        return Ok((Vec::new(), region.end));
    } else if is_empty(group, hash) {
        return Ok((Vec::new(), group.end));
    }
    let parent = restore(id, hash).await?;
    let children: Vec<_> = parent.children(id).take(split(group.clone(), FANOUT).count()).collect();
    let restores: Vec<_> = children.iter().map(|&(child, hash)| restore(child, hash)).collect();
    let restored: Vec<_> = stream::iter(restores).buffer_unordered(PARALLEL_PAGES).collect().await;
    restored.into_iter().try_for_each(|page| page.map(drop))?;

    let spans = children.into_iter().map(|(child, hash)| (overlap(&child.span(), group), hash));
    Ok((
        spans.filter(|(span, hash)| !is_empty(span, *hash)).map(|(span, _)| span).collect(),
        group.end,
    ))
}

async fn scrub_blocks(core: &Core, blocks: Blocks, throttle: &Throttle) {
    let written = {
        let (view, mut state) = locked_view(core, &blocks).await;
        let having = |wanted: fn(&Leaf) -> bool| {
            let leaves = blocks.clone().zip(&view.leaves);
            runs(leaves.filter(|(_, leaf)| wanted(leaf)).map(|(block, _)| block))
        };
        having(|leaf| *leaf == Leaf::ZERO).iter().for_each(|run| state.damage_mut().unmark(run));
        for run in having(|leaf| *leaf == Leaf::LOST) {
            state.damage_mut().mark(run);
        }
        having(is_data)
    };
    for run in written {
        throttle.admit(core.runtime(), (run.end - run.start) * BLOCK_BYTES).await;
        if read(core, Class::Scrub, run.clone()).await.is_ok() {
            core.lock().damage_mut().clear(&run);
        }
    }
}
