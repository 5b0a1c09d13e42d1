//! Reads back every written block and page, and repairs what it can.

use futures::{StreamExt, stream};
use rbc_crypto::Leaf;
use rbc_types::{BLOCK_BYTES, Blocks, Digest, Throttle, overlap};

use crate::journal::Reader;
use crate::layout::{FANOUT, GROUP_DATA, runs, split};
use crate::tree::{LOST, MergeError, Page, ZERO};
use crate::{PageId, Store, StoreError};

/// Leaf pages, of up to 512 KiB of data each, that are checked at once.
const PARALLEL_PAGES: usize = 8;

impl Store {
    /// Scrubs the first `size` blocks. What it could not repair shows in [`Store::health`].
    pub async fn scrub(&self, size: u64, throttle: &Throttle) -> Result<(), StoreError> {
        let (mut upper_pages, failed_reads) = (Vec::new(), self.disk.failed_reads());
        self.state.lock().progress = 0.0;
        for group in split(0..size, GROUP_DATA) {
            let pages = self.restore_pages(&group, &mut upper_pages).await?;
            let checks = pages.into_iter().map(|blocks| self.scrub_blocks(blocks, throttle));
            stream::iter(checks).buffer_unordered(PARALLEL_PAGES).count().await;
            self.state.lock().progress = group.end as f64 / size as f64;
        }
        self.disk.forgive(failed_reads);
        // The repairs must be durable before this copy counts as complete.
        self.drain().await?;
        self.sync().await?;
        self.update_superblock(|_| {}).await
    }

    /// Whether its checkpoint lacks a page, although later writes hide that from every read. A crash
    /// could drop those, and only the next checkpoint shows whether it can do without.
    pub fn hides_a_lost_page(&self) -> bool {
        self.health().damaged_blocks == 0 && self.tree.absent(|absent| absent.has_noticed())
    }

    /// Whether a replay would find every record that has been journaled. If not, only a
    /// checkpoint makes this disk hold them, and any later ones.
    pub async fn journal_is_intact(&self) -> bool {
        let _writer = self.tree_writer.lock().await;
        let mut cursor = self.superblock.lock().await.cursor;
        let journaled = self.state.lock().journaled;
        let mut reader = Reader::new(&*self.disk, &self.keys, self.layout, cursor);
        while cursor.sequence < journaled {
            let Some(found) = reader.next().await else { return false };
            cursor = found.end;
        }
        true
    }

    /// Checks the tree pages over `group` on the disk, and returns the spans of the leaf pages
    /// that have data. Pages in `done` were checked for an earlier group.
    async fn restore_pages(
        &self,
        group: &Blocks,
        done: &mut Vec<PageId>,
    ) -> Result<Vec<Blocks>, StoreError> {
        let _writer = self.tree_writer.lock().await;
        let root = self.state.lock().settled_root()?;
        let restore = |id, hash| async move {
            match self.tree.restore(root, id, hash, &self.integrity).await {
                Ok(page) => Ok(page),
                Err(MergeError::Missing(_)) => Ok(Page::lost()),
                Err(MergeError::Disk(error)) => Err(self.fail(error)),
            }
        };
        let path: Vec<_> = (2..=PageId::ROOT.level())
            .rev()
            .map(|level| PageId::over(level, group.start))
            .collect();
        for &id in path.iter().filter(|id| !done.contains(id)) {
            restore(id, self.tree.hash(root, id).await.unwrap_or(LOST)).await?;
        }
        *done = path;

        let id = PageId::over(1, group.start);
        let hash = self.tree.hash(root, id).await.unwrap_or(LOST);
        let rewritten = |blocks: &Blocks| {
            self.state.lock().overlays().any(|overlay| overlay.has_data_in(blocks.clone()))
        };
        // What seemed damaged under a page that could not be read may never have been written.
        let is_empty = |blocks: &Blocks, hash: Digest| {
            let is_empty = hash == ZERO && !rewritten(blocks);
            if is_empty {
                self.state.lock().damaged.remove(blocks);
            }
            is_empty
        };
        if is_empty(group, hash) {
            return Ok(Vec::new());
        }
        let parent = restore(id, hash).await?;
        let children: Vec<_> = id
            .children()
            .zip(parent.hashes().iter().copied())
            .take(split(group.clone(), FANOUT).count())
            .collect();
        let restores: Vec<_> = children.iter().map(|&(child, hash)| restore(child, hash)).collect();
        let restored: Vec<_> =
            stream::iter(restores).buffer_unordered(PARALLEL_PAGES).collect().await;
        restored.into_iter().try_for_each(|page| page.map(drop))?;

        let spans = children.into_iter().map(|(child, hash)| (overlap(&child.span(), group), hash));
        Ok(spans.filter(|(span, hash)| !is_empty(span, *hash)).map(|(span, _)| span).collect())
    }

    async fn scrub_blocks(&self, blocks: Blocks, throttle: &Throttle) {
        let written = {
            let (view, mut state) = self.locked_view(&blocks).await;
            let having = |wanted: fn(&Leaf) -> bool| {
                let leaves = blocks.clone().zip(&view.leaves);
                runs(leaves.filter(|(_, leaf)| wanted(leaf)).map(|(block, _)| block))
            };
            having(|leaf| *leaf == Leaf::ZERO).iter().for_each(|run| state.damaged.remove(run));
            having(|leaf| *leaf == Leaf::LOST).into_iter().for_each(|run| state.mark_damaged(run));
            having(|leaf| ![Leaf::ZERO, Leaf::LOST].contains(leaf))
        };
        for run in written {
            throttle.admit(&*self.runtime, (run.end - run.start) * BLOCK_BYTES).await;
            if self.read(run.clone()).await.is_ok() {
                let mut state = self.state.lock();
                state.damaged.remove(&run);
                state.contested.remove(&run);
            }
        }
    }
}
