//! The ciphertext that certain leaves name, for a snapshot.

use std::pin::pin;

use bytes::Bytes;
use futures::StreamExt;
use futures::future::join_all;
use rbc_crypto::Leaf;
use rbc_types::{BLOCK, Blocks};

use crate::StoreError;
use crate::core::Core;
use crate::read::{ciphertext, read, view};
use crate::scheduler::Class;

/// Blocks that are at most this far apart (32 KiB) are read together.
const GAP: u64 = 8;

pub(crate) async fn sealed(
    core: &Core,
    wanted: &[(u64, Leaf)],
) -> Result<Vec<Option<Bytes>>, StoreError> {
    if wanted.iter().any(|(block, _)| *block >= core.capacity()) {
        return Err(StoreError::OutOfRange);
    }
    let reads = wanted.chunk_by(|a, b| b.0 <= a.0 + GAP).map(|near| read_here(core, near));
    let mut found = join_all(Vec::from_iter(reads)).await.concat();
    for (found, (block, leaf)) in found.iter_mut().zip(wanted) {
        if found.is_none() {
            *found = Box::pin(recover(core, *block, *leaf)).await?;
        }
    }
    Ok(found)
}

async fn read_here(core: &Core, near: &[(u64, Leaf)]) -> Vec<Option<Bytes>> {
    let span: Blocks = near[0].0..near[near.len() - 1].0 + 1;
    let buffered = core.look().write_back().buffered(&span);
    let data = ciphertext(core, Class::Peer, span.clone(), &buffered).await.0.freeze();
    let each = near.iter().map(|(block, leaf)| {
        let start = (block - span.start) as usize * BLOCK;
        Some(data.slice(start..start + BLOCK))
            .filter(|it| core.cipher().verifies(*block, *leaf, it))
    });
    each.collect()
}

/// For a block that has failed to verify. `None` if it has been overwritten.
async fn recover(core: &Core, block: u64, leaf: Leaf) -> Result<Option<Bytes>, StoreError> {
    let blocks = block..block + 1;
    let is_overwritten =
        async || ![leaf, Leaf::LOST].contains(&view(core, &blocks).await.leaves[0]);
    if is_overwritten().await {
        tracing::trace!(mark = "snapshot-meets-a-newer-block");
        return Ok(None);
    }
    // This repairs it, as far as the disk takes that.
    let repaired = read(core, Class::Peer, blocks.clone()).await.map(drop);
    if let Some(sealed) = read_here(core, &[(block, leaf)]).await.pop().flatten() {
        tracing::trace!(mark = "snapshot-repairs-a-block");
        return Ok(Some(sealed));
    }
    let mut answers = pin!(core.tree().sources().ask_blocks(blocks.clone()));
    while let Some(answer) = answers.next().await {
        if let Some(sealed) = answer.ok().filter(|it| core.cipher().verifies(block, leaf, it)) {
            return Ok(Some(sealed));
        }
    }
    if is_overwritten().await {
        return Ok(None);
    }
    repaired.and(Err(StoreError::Damaged(block, "no node supplies it just now".into())))
}
