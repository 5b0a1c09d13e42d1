//! Where things are on a disk.
//!
//! ```text
//! | superblock | journal ring | group 0 | group 1 | ... | superblock |
//! group: | two slots for each of levels 1 to 4 | two slots for each of 128 leaf pages | 64 MiB |
//! ```
//!
//! The tree always has five levels, and a page lives in the group where its span begins. No
//! address and no hash depends on the volume's size, so growing moves only the second superblock.

use rbc_types::{BLOCK_BYTES, Blocks, MAX_BLOCKS};

/// Entries in a page.
pub const FANOUT: u64 = 128;
/// Data blocks in a group: the span of one level-1 page.
pub(crate) const GROUP_DATA: u64 = FANOUT * FANOUT;
const TOP_LEVEL: u8 = 4;
const GROUP_SLOTS: u64 = 2 * (TOP_LEVEL as u64 + FANOUT);
const GROUP: u64 = GROUP_SLOTS + GROUP_DATA;

/// The addresses on one disk, in blocks.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub journal_blocks: u64,
}

/// A page of the tree. Level 0 holds leaves, and the others hold hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId {
    level: u8,
    index: u64,
}

impl Layout {
    pub(crate) const JOURNAL_START: u64 = 1;

    /// The largest volume that fits on a disk of `disk_blocks`.
    pub(crate) fn capacity(self, disk_blocks: u64) -> u64 {
        let room = disk_blocks.saturating_sub(self.journal_blocks + 2);
        (room / GROUP * GROUP_DATA + (room % GROUP).saturating_sub(GROUP_SLOTS)).min(MAX_BLOCKS)
    }

    /// A checkpoint is due once this many separate runs have changed (32,768 with the usual
    /// journal), which bounds how many pages it writes and so how long a recovery takes.
    pub(crate) fn runs_per_checkpoint(self) -> usize {
        self.journal_blocks as usize * 8 / 3
    }

    /// A sync follows this many bytes in place (64 MiB), which bounds what a replay has to verify.
    pub(crate) fn bytes_per_sync(self) -> u64 {
        self.journal_blocks * BLOCK_BYTES * 4 / 3
    }

    /// A tree comparison checkpoints after this many leaf pages, which span 8 GiB.
    pub(crate) fn pages_per_pass(self) -> u64 {
        self.journal_blocks * 4 / 3
    }

    /// The most blocks in one write to the journal (2 MiB). Any journal record fits.
    pub(crate) fn journal_write_blocks(self) -> u64 {
        (self.journal_blocks / 4).min(512)
    }

    /// The smallest disk that holds a volume of `blocks`.
    pub fn disk_blocks(self, blocks: u64) -> u64 {
        self.data(blocks.saturating_sub(1)) + 2
    }

    /// The address of a block of the volume.
    pub fn data(self, block: u64) -> u64 {
        self.group(block) + GROUP_SLOTS + block % GROUP_DATA
    }

    /// The addresses of `blocks`, which lie in one group.
    pub(crate) fn home(self, blocks: &Blocks) -> Blocks {
        self.data(blocks.start)..self.data(blocks.end - 1) + 1
    }

    /// The address of a page's first slot. The second follows it.
    pub fn slots(self, page: PageId) -> u64 {
        let pair = match page.level {
            0 => u64::from(TOP_LEVEL) + page.index % FANOUT,
            level => u64::from(level) - 1,
        };
        self.group(page.span().start) + 2 * pair
    }

    fn group(self, block: u64) -> u64 {
        Self::JOURNAL_START + self.journal_blocks + block / GROUP_DATA * GROUP
    }
}

/// The blocks that `data` fills from `start` on.
pub(crate) fn span(start: u64, data: &[u8]) -> Blocks {
    start..start + data.len() as u64 / BLOCK_BYTES
}

/// Splits `blocks` at each multiple of `step`.
pub(crate) fn split(blocks: Blocks, step: u64) -> impl Iterator<Item = Blocks> + Send {
    let mut start = blocks.start;
    std::iter::from_fn(move || {
        let piece = start..((start / step + 1) * step).min(blocks.end);
        start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// Joins ascending block numbers into runs.
pub(crate) fn runs(numbers: impl IntoIterator<Item = u64>) -> Vec<Blocks> {
    let mut runs: Vec<Blocks> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some(run) if run.end == number => run.end += 1,
            _ => runs.push(number..number + 1),
        }
    }
    runs
}

impl PageId {
    pub const ROOT: Self = Self { level: TOP_LEVEL, index: 0 };

    /// `None` if the tree has no such page.
    pub fn new(level: u32, index: u64) -> Option<Self> {
        let level = u8::try_from(level).ok().filter(|level| *level <= TOP_LEVEL)?;
        (index < MAX_BLOCKS / Self::width(level)).then_some(Self { level, index })
    }

    /// The page at `level` whose span contains `block`.
    pub(crate) fn over(level: u8, block: u64) -> Self {
        Self { level, index: block / Self::width(level) }
    }

    pub fn level(self) -> u8 {
        self.level
    }

    pub fn index(self) -> u64 {
        self.index
    }

    /// The blocks beneath this page.
    pub fn span(self) -> Blocks {
        let width = Self::width(self.level);
        self.index * width..(self.index + 1) * width
    }

    /// The pages one level down, in the order of this page's entries.
    pub fn children(self) -> impl Iterator<Item = Self> + Send {
        (0..FANOUT)
            .map(move |entry| Self { level: self.level - 1, index: self.index * FANOUT + entry })
    }

    /// This page's entry in its parent.
    pub fn entry(self) -> usize {
        (self.index % FANOUT) as usize
    }

    fn width(level: u8) -> u64 {
        1 << (FANOUT.ilog2() * (u32::from(level) + 1))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::Options;

    const LAYOUT: Layout = Layout { journal_blocks: Options::DEFAULT.journal_blocks };

    #[test]
    fn three_percent_and_64_mib_are_always_enough() {
        for blocks in [1, 2, GROUP_DATA - 1, GROUP_DATA, GROUP_DATA + 1, 1 << 28, MAX_BLOCKS] {
            let needed = LAYOUT.disk_blocks(blocks);
            assert!(needed <= blocks + blocks * 3 / 100 + 16_384);
            assert!(LAYOUT.capacity(needed) >= blocks);
            assert!(LAYOUT.capacity(needed - 1) < blocks);
        }
    }

    #[test]
    fn nothing_shares_an_address() {
        let blocks = 0..3 * GROUP_DATA;
        let pages: HashSet<_> = (0..=TOP_LEVEL)
            .flat_map(|level| blocks.clone().map(move |block| PageId::over(level, block)))
            .collect();
        let slots = pages.iter().flat_map(|page| [LAYOUT.slots(*page), LAYOUT.slots(*page) + 1]);
        let mut used: HashSet<_> = (0..=LAYOUT.journal_blocks).collect();
        for address in slots.chain(blocks.map(|block| LAYOUT.data(block))) {
            assert!(used.insert(address));
        }
    }
}
