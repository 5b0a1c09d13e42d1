//! Blocks that a power cut has torn, on a disk that writes less than a block atomically.
//!
//! Such a block is neither the version that was being written nor the one before. Another node that
//! has the older one repairs it like any damage. One that has only the newer is of use only before
//! the replay drops that write.

use std::pin::pin;

use futures::StreamExt;
use rbc_types::{BLOCK, Blocks, WriteIndex};

use crate::core::Core;
use crate::layout::{FANOUT, split};
use crate::overlay::Overlay;
use crate::read::{ciphertext, view};
use crate::scheduler::Class;
use crate::tree::is_data;

/// Gives a replay that has not been carried out the other nodes' versions of its torn blocks.
pub(crate) async fn rescue(core: &Core) {
    let doubts = core.lock().replay().map(|it| (it.missing(), it.resolve(WriteIndex(0)).0));
    let Some((missing, fallback)) = doubts.filter(|_| !core.tree().sources().is_empty()) else {
        return;
    };
    let mut has_met_silence = false;
    for run in Vec::from_iter(missing.into_iter().flat_map(|run| split(run, FANOUT))) {
        let mut torn = torn_in(core, &run, &fallback).await;
        let mut answers = pin!(core.tree().sources().ask_blocks(run.clone()));
        let mut has_answer = false;
        while !torn.is_empty()
            && let Some(answer) = answers.next().await
        {
            let Ok(remote) = answer else {
                has_met_silence = true;
                continue;
            };
            let sealed = |block: u64| remote.chunks_exact(BLOCK).nth((block - run.start) as usize);
            let mut state = core.lock();
            torn.retain(|&block| {
                !sealed(block).is_some_and(|it| state.adopt(core.cipher(), block, it))
            });
            has_answer = true;
        }
        // Each further run would wait for the same nodes.
        if has_met_silence && !has_answer && !torn.is_empty() {
            return;
        }
    }
}

/// The blocks of `run` that do not even have the version that the replay would fall back to.
async fn torn_in(core: &Core, run: &Blocks, fallback: &Overlay) -> Vec<u64> {
    let mut leaves = view(core, run).await.leaves;
    fallback.each_leaf(run, |offset, leaf| leaves[offset] = leaf);
    let (local, _) = ciphertext(core, Class::Background, run.clone(), &[]).await;
    let blocks = run.clone().zip(leaves).zip(local.chunks_exact(BLOCK));
    let torn = blocks.filter(|((block, leaf), sealed)| {
        is_data(leaf) && !core.cipher().verifies(*block, *leaf, sealed)
    });
    torn.map(|((block, _), _)| block).collect()
}
