//! Recently used tree pages, within a budget.
//!
//! A page of hashes serves at least 128 times as many blocks as a page of leaves. So leaves are
//! evicted first, or random reads would push out the upper levels and then need them again. The
//! upper levels can take three quarters of the budget, if the volume has that many such pages.
//!
//! A use only sets a flag, so that readers can share the cache. The flag spares a page once.

use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};

use lru::LruCache;
use rbc_types::Digest;

use crate::PageId;

type Key = (PageId, Digest);
type Part<V> = LruCache<Quick, (V, AtomicBool)>;

/// A key that hashes as one word. Most of it is a hash already.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Quick(Key);

impl Hash for Quick {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let (id, Digest(hash)) = &self.0;
        hasher.write_u64(id.index() ^ bytemuck::pod_read_unaligned::<u64>(&hash[..8]));
    }
}

/// An eviction spares at most this many pages, so that it is quick however large the cache is.
const MAX_SPARED: usize = 16;

pub(crate) struct PageCache<V> {
    /// The leaves, and the upper levels.
    parts: [Part<V>; 2],
    budget: usize,
}

fn part((id, _): &Key) -> usize {
    usize::from(id.level() > 0)
}

impl<V> PageCache<V> {
    pub(crate) fn new(pages: usize) -> Self {
        // Unbounded, so that the tables grow with use instead of up front.
        Self { parts: [LruCache::unbounded(), LruCache::unbounded()], budget: pages }
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&V> {
        let (page, is_used) = self.parts[part(key)].peek(&Quick(*key))?;
        // A store would take the root's cache line from every other core.
        if !is_used.load(Ordering::Relaxed) {
            is_used.store(true, Ordering::Relaxed);
        }
        Some(page)
    }

    /// The same, but it does not count as a use.
    pub(crate) fn peek(&self, key: &Key) -> Option<&V> {
        self.parts[part(key)].peek(&Quick(*key)).map(|(page, _)| page)
    }

    /// Whether this many more pages would evict none.
    pub(crate) fn has_room(&self, pages: usize) -> bool {
        self.parts[0].len() + self.parts[1].len() + pages <= self.budget
    }

    pub(crate) fn put(&mut self, key: Key, page: V) {
        self.parts[part(&key)].put(Quick(key), (page, false.into()));
        let [leaves, upper] = &mut self.parts;
        if leaves.len() + upper.len() > self.budget {
            // Leaves keep a quarter, which is enough for runs of neighbouring blocks.
            evict(if leaves.len() > self.budget / 4 { leaves } else { upper });
        }
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        self.parts[part(key)].pop(&Quick(*key));
    }
}

fn evict<V>(part: &mut Part<V>) {
    // The newest page is the one that is making room for itself.
    for _ in 0..MAX_SPARED.min(part.len().saturating_sub(2)) {
        match part.peek_lru() {
            Some((&key, (_, is_used))) if is_used.swap(false, Ordering::Relaxed) => {
                part.promote(&key)
            }
            _ => break,
        };
    }
    part.pop_lru();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(level: u32, index: u64) -> Key {
        (PageId::new(level, index).unwrap(), Digest::default())
    }

    #[test]
    fn neither_kind_of_page_pushes_out_all_of_the_other() {
        let mut cache = PageCache::new(16);
        let mut fill_and_count = |level, pages| {
            (0..pages).for_each(|index| cache.put(key(level, index), ()));
            [0, 1].map(|level| (0..100).filter(|n| cache.get(&key(level, *n)).is_some()).count())
        };
        assert_eq!(fill_and_count(1, 10), [0, 10]);
        assert_eq!(fill_and_count(0, 100), [6, 10]);
        assert_eq!(fill_and_count(1, 100), [4, 12]);
    }

    #[test]
    fn a_page_in_use_outlasts_any_number_that_are_not() {
        let mut cache = PageCache::new(8);
        for index in 0..100 {
            cache.put(key(0, index), ());
            assert!(cache.get(&key(0, 0)).is_some(), "after {index} others");
        }
        assert!(cache.peek(&key(0, 1)).is_none());
    }
}
