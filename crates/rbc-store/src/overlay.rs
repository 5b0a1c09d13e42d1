//! Leaves that are newer than the tree.
//!
//! A write only adds to the overlay, so it never waits for a tree page. A checkpoint freezes the
//! overlay and merges it into the tree in block order. The journal's size bounds its size.

use bytes::Bytes;
use rbc_crypto::{Extent, Leaf};
use rbc_types::{Blocks, MAX_BLOCKS, RangeMap};

/// Each run holds its extent's leaves, or nothing for zeros.
#[derive(Default)]
pub(crate) struct Overlay(RangeMap<Bytes>);

impl Overlay {
    pub(crate) fn add(&mut self, extent: &Extent) {
        self.0.insert(extent.blocks.clone(), extent.leaves.clone());
    }

    pub(crate) fn runs(&self) -> usize {
        self.0.runs()
    }

    /// Calls `visit` with each leaf inside `blocks` and its offset from their start.
    pub(crate) fn each_leaf(&self, blocks: &Blocks, mut visit: impl FnMut(usize, Leaf)) {
        for piece in self.0.within(blocks.clone()) {
            let leaves: &[Leaf] = bytemuck::cast_slice(piece.value);
            for (nth, block) in piece.blocks.enumerate() {
                let leaf = if leaves.is_empty() { Leaf::ZERO } else { leaves[piece.skipped + nth] };
                visit((block - blocks.start) as usize, leaf);
            }
        }
    }

    /// The first of `blocks` that this overlay changes.
    pub(crate) fn first_in(&self, blocks: Blocks) -> Option<u64> {
        self.0.within(blocks).next().map(|piece| piece.blocks.start)
    }

    pub(crate) fn has_data_in(&self, blocks: Blocks) -> bool {
        self.0.within(blocks).any(|piece| !piece.value.is_empty())
    }

    /// How many of `blocks` have data here.
    pub(crate) fn data_in(&self, blocks: Blocks) -> u64 {
        let written = self.0.within(blocks).filter(|piece| !piece.value.is_empty());
        written.map(|piece| piece.blocks.end - piece.blocks.start).sum()
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = Blocks> {
        self.0.within(0..MAX_BLOCKS).map(|piece| piece.blocks)
    }

    /// The end of the last run that has data.
    pub(crate) fn data_end(&self) -> u64 {
        let written = self.0.within(0..MAX_BLOCKS).filter(|piece| !piece.value.is_empty());
        written.last().map_or(0, |piece| piece.blocks.end)
    }

    /// Whether it changes every one of `blocks`.
    pub(crate) fn covers(&self, blocks: Blocks) -> bool {
        self.0.covered(blocks.clone()) == blocks.end - blocks.start
    }

    /// Whether one run of zeros covers all of `blocks`.
    pub(crate) fn erases(&self, blocks: Blocks) -> bool {
        let first = self.0.within(blocks.clone()).next();
        first.is_some_and(|piece| piece.value.is_empty() && piece.blocks == blocks)
    }
}
