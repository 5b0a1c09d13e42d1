//! Reads back a little of the disk at random, so that wide damage shows within seconds.

use rbc_crypto::Leaf;
use rbc_types::{Digest, Disk, overlap, random};

use crate::superblock::Superblock;
use crate::tree::{MergeError, Page};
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
        Ok(is_sound && self.disk.read_error().is_none())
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
            let state = self.state.lock();
            let written = id.children().zip(page.hashes().iter().copied()).filter(|(id, hash)| {
                is_stored(*hash) || state.overlays().any(|it| it.has_data_in(id.span()))
            });
            let Some(child) = self.pick(written) else { break None };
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

    fn pick<T>(&self, among: impl Iterator<Item = T>) -> Option<T> {
        let mut all = Vec::from_iter(among);
        let nth = (u32::from_le_bytes(random(&*self.runtime)) as usize).checked_rem(all.len())?;
        Some(all.swap_remove(nth))
    }
}
