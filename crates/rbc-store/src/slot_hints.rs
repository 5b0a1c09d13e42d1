//! Which of its two slots each page was last seen in. A right guess saves hashing the other.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::PageId;

/// A bit for each leaf page of 1 TiB (256 KiB). Further pages share them.
const BITS: u64 = 1 << 21;

pub(crate) struct SlotHints(Vec<AtomicU64>);

impl SlotHints {
    pub(crate) fn new() -> Self {
        Self(Vec::from_iter((0..BITS / 64).map(|_| AtomicU64::new(0))))
    }

    pub(crate) fn guess(&self, id: PageId) -> u64 {
        let (word, bit) = self.place(id);
        u64::from(word.load(Relaxed) & bit != 0)
    }

    pub(crate) fn note(&self, id: PageId, slot: u64) {
        let (word, bit) = self.place(id);
        if slot == 0 {
            word.fetch_and(!bit, Relaxed)
        } else {
            word.fetch_or(bit, Relaxed)
        };
    }

    /// The upper levels count down from the end, where a small volume has no leaves.
    fn place(&self, id: PageId) -> (&AtomicU64, u64) {
        let nth = match u64::from(id.level()) {
            0 => id.index(),
            level => !(id.index() * 4 + level),
        } % BITS;
        (&self.0[(nth / 64) as usize], 1 << (nth % 64))
    }
}
