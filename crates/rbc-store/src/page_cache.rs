//! Recently used tree pages, within a budget.
//!
//! A page of hashes serves at least 128 times as many blocks as a page of leaves. So leaves are
//! evicted first, or random reads would push out the upper levels and then need them again. The
//! upper levels can take three quarters of the budget, if the volume has that many such pages.

use lru::LruCache;
use rbc_types::Digest;

use crate::PageId;

type Key = (PageId, Digest);

pub(crate) struct PageCache<V> {
    leaves: LruCache<Key, V>,
    upper: LruCache<Key, V>,
    budget: usize,
}

impl<V> PageCache<V> {
    pub(crate) fn new(pages: usize) -> Self {
        // Unbounded, so that the tables grow with use instead of up front.
        Self { leaves: LruCache::unbounded(), upper: LruCache::unbounded(), budget: pages }
    }

    pub(crate) fn get(&mut self, key: &Key) -> Option<&V> {
        self.part(key).get(key)
    }

    /// The same, but it does not count as a use.
    pub(crate) fn peek(&mut self, key: &Key) -> Option<&V> {
        self.part(key).peek(key)
    }

    pub(crate) fn put(&mut self, key: Key, page: V) {
        self.part(&key).put(key, page);
        if self.leaves.len() + self.upper.len() > self.budget {
            // Leaves keep a quarter, which is enough for runs of neighbouring blocks.
            let is_spare = self.leaves.len() > self.budget / 4;
            if is_spare { &mut self.leaves } else { &mut self.upper }.pop_lru();
        }
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        self.part(key).pop(key);
    }

    fn part(&mut self, (id, _): &Key) -> &mut LruCache<Key, V> {
        if id.level() == 0 { &mut self.leaves } else { &mut self.upper }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_kind_of_page_pushes_out_all_of_the_other() {
        let key = |level, index| (PageId::new(level, index).unwrap(), Digest::default());
        let mut cache = PageCache::new(16);
        let mut fill_and_count = |level, pages| {
            (0..pages).for_each(|index| cache.put(key(level, index), ()));
            [0, 1].map(|level| (0..100).filter(|n| cache.get(&key(level, *n)).is_some()).count())
        };
        assert_eq!(fill_and_count(1, 10), [0, 10]);
        assert_eq!(fill_and_count(0, 100), [6, 10]);
        assert_eq!(fill_and_count(1, 100), [4, 12]);
    }
}
