//! Blocks that read as zeros: telling a client where they are, and giving their space back to the disk.

use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::Leaf;
use rbc_types::Blocks;

use crate::core::Core;
use crate::hold::drain;
use crate::read::view;
use crate::tree::ZERO;
use crate::{PageId, StoreError};

/// How often it looks for space to give back. Blocks that are written again by then keep theirs.
const FREE_INTERVAL: Duration = Duration::from_secs(1);
/// One answer covers at most this many pages.
const MAPPED_PAGES: usize = 1024;

/// Passes discards down in the background, a little at a time, so that writers never queue behind many.
pub(crate) async fn give_back(core: Arc<Core>) -> Result<(), StoreError> {
    loop {
        core.runtime().sleep(FREE_INTERVAL).await;
        give_back_now(&core).await?;
    }
}

pub(crate) async fn give_back_now(core: &Core) -> Result<(), StoreError> {
    core.lock().check()?;
    while core.lock().queue_discards() {
        drain(core).await?;
    }
    Ok(())
}

pub(crate) async fn map(core: &Core, blocks: Blocks) -> Vec<(Blocks, bool)> {
    let (mut runs, mut start) = (Vec::<(Blocks, bool)>::new(), blocks.start);
    let mut add = |run: Blocks, is_hole| match runs.last_mut() {
        Some((last, was_hole)) if *was_hole == is_hole => last.end = run.end,
        _ => runs.push((run, is_hole)),
    };
    for _ in 0..MAPPED_PAGES {
        let rest = |level| start..PageId::over(level, start).span().end.min(blocks.end);
        let mut level = PageId::ROOT.level();
        while level > 0 && !is_empty(core, level, rest(level)).await {
            level -= 1;
        }
        let span = rest(level);
        if level > 0 {
            add(span.clone(), true);
        } else {
            let leaves = span.clone().zip(view(core, &span).await.leaves);
            leaves.for_each(|(block, leaf)| add(block..block + 1, leaf == Leaf::ZERO));
        }
        start = span.end;
        if start == blocks.end {
            break;
        }
    }
    runs
}

/// Whether nothing is written in `blocks`, which lie under one page of that `level`.
async fn is_empty(core: &Core, level: u8, blocks: Blocks) -> bool {
    let root = core.root();
    let hash = core.tree().hash(root, PageId::over(level, blocks.start)).await;
    let state = core.lock();
    hash == Ok(ZERO) && state.leaves().root() == root && !state.leaves().has_recent_data(&blocks)
}
