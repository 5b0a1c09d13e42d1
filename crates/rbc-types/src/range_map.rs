//! A map from runs of blocks to values, in which a later insert covers earlier ones.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::{BLOCK, Blocks, overlap};

pub struct RangeMap<V> {
    /// By first block. Runs never overlap.
    runs: BTreeMap<u64, Run<V>>,
}

struct Run<V> {
    end: u64,
    /// Where the inserted range began, before any trimming.
    origin: u64,
    value: V,
}

/// What remains of one insert within the range that was asked for.
pub struct Piece<'a, V> {
    pub blocks: Blocks,
    /// How many blocks of the inserted range come before `blocks`.
    pub skipped: usize,
    pub value: &'a V,
}

impl<V> Piece<'_, V> {
    /// Its place in a value that has the inserted blocks' bytes.
    pub fn bytes(&self) -> std::ops::Range<usize> {
        let count = (self.blocks.end - self.blocks.start) as usize;
        self.skipped * BLOCK..(self.skipped + count) * BLOCK
    }
}

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        Self { runs: BTreeMap::new() }
    }
}

impl<V: Clone> RangeMap<V> {
    pub fn runs(&self) -> usize {
        self.runs.len()
    }

    pub fn insert(&mut self, blocks: Blocks, value: V) {
        self.displace(blocks, value, |_| {});
    }

    /// The same, and calls `visit` with the value of each piece that it covers.
    pub fn displace(&mut self, blocks: Blocks, value: V, visit: impl FnMut(&V)) {
        // An append needs no search.
        if self.runs.last_key_value().is_some_and(|(_, last)| last.end > blocks.start) {
            self.take(&blocks, visit);
        }
        self.runs.insert(blocks.start, Run { end: blocks.end, origin: blocks.start, value });
    }

    pub fn remove(&mut self, blocks: &Blocks) {
        self.take(blocks, |_| {});
    }

    fn take(&mut self, blocks: &Blocks, mut visit: impl FnMut(&V)) {
        while let Some((&start, run)) = self.runs.range_mut(..blocks.end).next_back()
            && run.end > blocks.start
        {
            visit(&run.value);
            let rest = (run.end > blocks.end).then(|| Run { value: run.value.clone(), ..*run });
            if start < blocks.start {
                run.end = blocks.start;
            } else {
                self.runs.remove(&start);
            }
            self.runs.extend(rest.map(|rest| (blocks.end, rest)));
            if start <= blocks.start {
                return;
            }
        }
    }

    /// Removes the parts of `blocks` whose value satisfies `matches`.
    pub fn remove_if(&mut self, blocks: &Blocks, matches: impl Fn(&V) -> bool) {
        // Mostly the run is still as it was inserted, which one search shows.
        if let Entry::Occupied(run) = self.runs.entry(blocks.start)
            && run.get().end == blocks.end
        {
            if matches(&run.get().value) {
                run.remove();
            }
            return;
        }
        let doomed = self.within(blocks.clone()).filter(|piece| matches(piece.value));
        for blocks in doomed.map(|piece| piece.blocks).collect::<Vec<_>>() {
            self.remove(&blocks);
        }
    }

    /// The pieces inside `blocks`, in ascending order.
    pub fn within(&self, blocks: Blocks) -> impl Iterator<Item = Piece<'_, V>> {
        let first = self.runs.range(..=blocks.start).next_back();
        let rest =
            (blocks.start + 1 < blocks.end).then(|| self.runs.range(blocks.start + 1..blocks.end));
        first.into_iter().chain(rest.into_iter().flatten()).filter_map(move |(&start, run)| {
            let blocks = overlap(&(start..run.end), &blocks);
            let skipped = (blocks.start - run.origin) as usize;
            (!blocks.is_empty()).then_some(Piece { blocks, skipped, value: &run.value })
        })
    }

    pub fn touches(&self, blocks: Blocks) -> bool {
        self.within(blocks).next().is_some()
    }

    /// How many of `blocks` have a value.
    pub fn covered(&self, blocks: Blocks) -> u64 {
        self.within(blocks).map(|piece| piece.blocks.end - piece.blocks.start).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn matches_an_array(steps in prop::collection::vec((0..40u64, 1..20u64, 0..4u8), 0..40)) {
            let mut map = RangeMap::default();
            let mut array = [None; 60];
            for (step, (start, count, action)) in steps.into_iter().enumerate() {
                let blocks = start..start + count;
                let is_even = |step: &usize| step.is_multiple_of(2);
                match action {
                    0 => map.remove(&blocks),
                    1 => map.remove_if(&blocks, is_even),
                    _ => map.insert(blocks.clone(), step),
                }
                for (offset, block) in blocks.enumerate() {
                    let old = array[block as usize];
                    array[block as usize] = match action {
                        0 => None,
                        1 => old.filter(|(step, _)| !is_even(step)),
                        _ => Some((step, offset)),
                    };
                }
                for block in 0..60 {
                    let found = map.within(block..block + 1).next().map(|piece| (*piece.value, piece.skipped));
                    prop_assert_eq!(found, array[block as usize]);
                }
            }
        }
    }
}
