//! Reads back a little of the disk at random, so that wide damage shows within seconds.

use rbc_crypto::Leaf;
use rbc_types::{Digest, Disk, overlap, random};

use crate::layout::FANOUT;
use crate::superblock::Superblock;
use crate::tree::{MergeError, Page, ZERO};
use crate::{PageId, Store, StoreError};

impl Store {
    /// Verifies one written block of the first `size`, and one of the pages or superblocks that lead
    /// to it. False if it finds new damage, which [`Store::take_suspicion`] then reports too.
    pub async fn spot_check(&self, size: u64) -> Result<bool, StoreError> {
        let failures = self.integrity.failures();
        let doubtful = {
            let _writer = self.tree_writer.lock().await;
            match self.check_a_path(size).await? {
                Some(block) if !self.verifies_here(block).await => Some(block),
                _ => None,
            }
        };
        // A write may have overtaken it. A repair can wait for a checkpoint, and so for that lock.
        if let Some(block) = doubtful {
            self.read(block..block + 1).await.ok();
        }
        let is_sound = self.integrity.failures() == failures;
        self.state.lock().suspect |= !is_sound;
        Ok(is_sound)
    }

    /// Makes one request, which shows in [`Store::health`] if it hangs.
    pub async fn try_disk(&self) {
        if self.health().failure.is_none() {
            self.disk.read(0, 1).await.ok();
        }
    }

    /// Writes the superblocks again, which shows a disk that still reads but takes no writes.
    pub async fn try_writing(&self) -> Result<(), StoreError> {
        self.update_superblock(|_| {}).await
    }

    async fn verifies_here(&self, block: u64) -> bool {
        let view = self.view(&(block..block + 1)).await;
        let (sealed, _) = self.ciphertext(block..block + 1, &view.buffered).await;
        self.cipher.verifies(block, view.leaves[0], &sealed)
    }

    /// Descends through children that have data, and returns the block that this leads to.
    async fn check_a_path(&self, size: u64) -> Result<Option<u64>, StoreError> {
        let root = self.state.lock().settled_root()?;
        let is_stored = |hash: Digest| Page::uniform(hash).is_none();
        let (mut path, mut id, mut hash) = (Vec::new(), PageId::ROOT, root.hash);
        let block = loop {
            let span = overlap(&id.span(), &(0..size));
            // Known damage is no news, and has its own retries.
            let is_known = self.tree.absent(|absent| absent.contains(&(id, hash)));
            if span.is_empty() || is_known {
                break None;
            }
            let Ok(page) = self.tree.load(root, id, hash).await else { break None };
            path.extend(is_stored(hash).then_some((id, hash)));
            if id.level() == 0 {
                let (view, state) = self.locked_view(&span).await;
                let written = span.zip(view.leaves).filter(|(block, leaf)| {
                    ![Leaf::ZERO, Leaf::LOST].contains(leaf)
                        && !state.damaged.touches(*block..block + 1)
                });
                break self.pick(written.map(|(block, _)| block));
            }
            let children = id.children().zip(page.hashes().iter().copied());
            let weighed = children.map(|(id, hash)| ((id, hash), self.weight(id, hash)));
            let Some(child) = self.pick_by_weight(weighed) else { break None };
            (id, hash) = child;
        };
        match self.pick(path.into_iter().map(Some).chain([None])).flatten() {
            Some((id, hash)) => match self.tree.restore(root, id, hash, &self.integrity).await {
                Err(MergeError::Disk(error)) => return Err(self.fail(error)),
                Ok(_) | Err(MergeError::Missing(_)) => {}
            },
            None => self.check_a_superblock().await,
        }
        Ok(block)
    }

    async fn check_a_superblock(&self) {
        let superblock = self.superblock.lock().await;
        let last = self.state.lock().disk_blocks - 1;
        let address = self.pick([0, last].into_iter()).unwrap_or_default();
        if let Ok(read) = self.disk.read(address, 1).await
            && Superblock::decode(&self.keys, &read).as_ref() != Some(&superblock)
        {
            // The scrub that follows rewrites it.
            self.integrity.note(1, "a superblock", true);
        }
    }

    /// About how many of a page's entries have data, so that a lone block is not checked as often
    /// as a full page. It reads nothing, and takes a page that is not in the cache for half full.
    fn weight(&self, id: PageId, hash: Digest) -> u64 {
        let in_use =
            |page: Page| page.hashes().iter().filter(|entry| **entry != ZERO).count() as u64;
        let stored = match Page::uniform(hash) {
            Some(_) => 0,
            None => self.tree.cached(id, hash).map_or(FANOUT / 2, in_use),
        };
        let span = id.span();
        let recent: u64 = self.state.lock().overlays().map(|it| it.data_in(span.clone())).sum();
        stored.max(recent.div_ceil((span.end - span.start) / FANOUT))
    }

    fn pick<T>(&self, among: impl Iterator<Item = T>) -> Option<T> {
        self.pick_by_weight(among.map(|item| (item, 1)))
    }

    fn pick_by_weight<T>(&self, among: impl Iterator<Item = (T, u64)>) -> Option<T> {
        let all = Vec::from_iter(among);
        let total = all.iter().map(|(_, weight)| weight).sum();
        let mut left = u64::from_le_bytes(random(&*self.runtime)).checked_rem(total)?;
        let is_hit =
            |(_, weight): &(T, u64)| left.checked_sub(*weight).map(|rest| left = rest).is_none();
        all.into_iter().find(is_hit).map(|(item, _)| item)
    }
}
