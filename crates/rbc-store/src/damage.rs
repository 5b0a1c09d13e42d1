//! The blocks that no node has supplied, and which of them the operator has given up.

use std::collections::VecDeque;

use rbc_types::{Blocks, MAX_BLOCKS, RangeMap};

use crate::layout::runs;

/// At most this many separate runs of damaged blocks are remembered, for counting.
const MAX_DAMAGED_RUNS: usize = 1 << 20;
/// A block is rewritten twice only if this many others are repaired while a reader fetches it.
const REMEMBERED_REPAIRS: usize = 4096;

#[derive(Default)]
pub(crate) struct Damage {
    damaged: RangeMap<()>,
    /// How many blocks `damaged` covers.
    count: u64,
    /// Damaged blocks that another node has a version of, each with whether it is given up.
    contested: RangeMap<bool>,
    /// Whether the operator has given up pages since this copy last followed another.
    has_waived: bool,
    /// Whether new damage has been found since `take_suspicion`.
    is_suspect: bool,
    /// How many blocks have been repaired, and the last of them, newest first.
    repairs: u64,
    repaired: VecDeque<u64>,
}

impl Damage {
    pub(crate) fn count(&self) -> u64 {
        self.count
    }

    pub(crate) fn touches(&self, blocks: Blocks) -> bool {
        self.damaged.touches(blocks)
    }

    pub(crate) fn within(&self, blocks: Blocks) -> impl Iterator<Item = Blocks> {
        self.damaged.within(blocks).map(|piece| piece.blocks)
    }

    /// True if some of them were not known to be damaged.
    pub(crate) fn mark(&mut self, blocks: Blocks) -> bool {
        let new = blocks.end - blocks.start - self.damaged.covered(blocks.clone());
        if self.damaged.runs() < MAX_DAMAGED_RUNS {
            self.damaged.insert(blocks, ());
            self.count += new;
        }
        new > 0
    }

    pub(crate) fn unmark(&mut self, blocks: &Blocks) {
        self.count -= self.damaged.covered(blocks.clone());
        self.damaged.remove(blocks);
    }

    /// Forgets all about `blocks`, which have been replaced or have verified.
    pub(crate) fn clear(&mut self, blocks: &Blocks) {
        self.unmark(blocks);
        self.uncontest(blocks);
    }

    pub(crate) fn repair(&mut self, block: u64) {
        self.unmark(&(block..block + 1));
        (self.repairs, self.is_suspect) = (self.repairs + 1, true);
        self.repaired.push_front(block);
        self.repaired.truncate(REMEMBERED_REPAIRS);
    }

    pub(crate) fn repairs(&self) -> u64 {
        self.repairs
    }

    /// Whether `block` has been repaired since there were that many `repairs`.
    pub(crate) fn is_repaired_since(&self, repairs: u64, block: u64) -> bool {
        self.repaired.iter().take((self.repairs - repairs) as usize).any(|other| *other == block)
    }

    pub(crate) fn suspect_if(&mut self, is_news: bool) {
        self.is_suspect |= is_news;
    }

    pub(crate) fn take_suspicion(&mut self) -> bool {
        std::mem::take(&mut self.is_suspect)
    }

    /// Notes that another node has a version of these `damaged` blocks. True if they have all been
    /// given up.
    pub(crate) fn contest(&mut self, damaged: impl Iterator<Item = u64>) -> bool {
        let is_waived =
            |block: &u64| self.contested.within(*block..block + 1).any(|piece| *piece.value);
        let open = runs(damaged.filter(|block| !is_waived(block)));
        open.iter().for_each(|run| self.contested.insert(run.clone(), false));
        open.is_empty()
    }

    pub(crate) fn uncontest(&mut self, blocks: &Blocks) {
        self.contested.remove(blocks);
    }

    /// The first contested run that has not been given up.
    pub(crate) fn first_contested(&self) -> Option<Blocks> {
        self.contested.within(0..MAX_BLOCKS).find(|piece| !piece.value).map(|piece| piece.blocks)
    }

    /// Gives up the blocks that are damaged or contested now, and no others.
    pub(crate) fn waive(&mut self) {
        let contested = self.contested.within(0..MAX_BLOCKS).map(|piece| piece.blocks);
        for blocks in Vec::from_iter(contested.chain(self.within(0..MAX_BLOCKS))) {
            self.contested.insert(blocks, true);
        }
        self.has_waived = true;
    }

    pub(crate) fn take_waiver(&mut self) -> bool {
        std::mem::take(&mut self.has_waived)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_follows_overlapping_marks() {
        let mut damage = Damage::default();
        // What is marked, whether that is news, what is then cleared, and the count.
        for (marked, is_news, cleared, count) in [
            (0..10, true, 50..60, 10),
            (2..8, false, 4..6, 8),
            (5..15, true, 14..20, 13),
            (0..4, false, 0..MAX_BLOCKS, 0),
        ] {
            assert_eq!(damage.mark(marked), is_news);
            damage.clear(&cleared);
            assert_eq!((damage.count(), damage.damaged.covered(0..MAX_BLOCKS)), (count, count));
        }
    }

    #[test]
    fn a_waiver_covers_only_what_was_known_and_has_not_been_replaced() {
        // A block that is contested after the waiver, and whether it has been given up.
        for (block, is_given_up) in [(0, true), (1, false), (5, true), (9, false)] {
            let mut damage = Damage::default();
            damage.mark(0..2);
            assert!(!damage.contest(5..6));
            damage.waive();
            damage.clear(&(1..2));
            assert_eq!(damage.contest(block..block + 1), is_given_up, "block {block}");
            assert_eq!(damage.first_contested().is_none(), is_given_up);
        }
    }
}
