//! Changes the tree on the disk: merges an overlay into it, and rewrites pages that are gone.
//!
//! Invariant: the leaves of a page that cannot be had are replaced only with the operator's
//! consent, or on a copy that is being overwritten anyway.

use std::io;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use rbc_crypto::Leaf;
use rbc_types::{Buffer, Digest, Disk, Durability};

use super::{Missing, Page, Root, Tree, ZERO, hash_of, is_stored};
use crate::PageId;
use crate::overlay::Overlay;
use crate::scheduler::Class;

/// The sole right to write pages. It is held until the root above them is the checkpoint.
pub(crate) struct TreeWriter<'a> {
    tree: &'a Tree,
    _turn: tokio::sync::MutexGuard<'a, ()>,
}

/// Who depends on the tree that a merge makes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stake {
    /// Nobody: a tree comparison is about to fetch any page that is not here.
    Overwritten,
    Alone,
    /// Backups make the same tree, so a page that one of them may have is not given up.
    Followed,
}

pub(crate) enum MergeError {
    Missing(Missing),
    Disk(io::Error),
}

/// How many children of a page at `level` are merged at once: 128 leaf pages in all.
fn parallelism(level: u8) -> usize {
    match level {
        1 => 8,
        2 => 16,
        _ => 1,
    }
}

impl Tree {
    pub(crate) async fn writer(&self) -> TreeWriter<'_> {
        TreeWriter { tree: self, _turn: self.writer.lock().await }
    }
}

impl TreeWriter<'_> {
    /// Writes `new` beside `old`, and returns its hash.
    pub(crate) async fn save(&self, id: PageId, old: &Page, new: &[u8]) -> io::Result<Digest> {
        let hash = hash_of(new);
        if hash == old.hash {
            return Ok(hash);
        }
        if is_stored(hash) {
            // A read that failed hides which slot has the old version, and a crash would need it.
            if old.slot.is_none() && is_stored(old.hash) {
                let aligned = Buffer::copy_of(&old.bytes).freeze();
                self.tree
                    .scheduler
                    .queue(Class::Background)
                    .write(self.tree.layout.slots(id) + 1, aligned, Durability::Synchronous)
                    .await?;
                let moved = Page { slot: Some(1), ..old.clone() };
                self.tree.cache.write().pages.put((id, old.hash), moved);
            }
            self.write(id, hash, new, old.slot.map_or(0, |slot| 1 - slot), Durability::Cached)
                .await?;
        }
        self.tree.cache.write().replaced.push((id, old.hash));
        Ok(hash)
    }

    async fn write(
        &self,
        id: PageId,
        hash: Digest,
        bytes: &[u8],
        slot: u64,
        durability: Durability,
    ) -> io::Result<()> {
        let aligned = Buffer::copy_of(bytes).freeze();
        self.tree
            .scheduler
            .queue(Class::Background)
            .write(self.tree.layout.slots(id) + slot, aligned, durability)
            .await?;
        self.tree.hints.note(id, slot);
        let page = Page { bytes: Bytes::copy_from_slice(bytes), hash, slot: Some(slot) };
        self.tree.cache.write().pages.put((id, hash), page);
        Ok(())
    }

    /// Notes that the saved pages are now the checkpoint, or with `completed` false, never will be.
    pub(crate) fn conclude(&self, completed: bool) {
        let mut cache = self.tree.cache.write();
        cache.epoch += 1;
        for key in std::mem::take(&mut cache.replaced).into_iter().filter(|_| completed) {
            cache.pages.remove(&key);
            cache.absent.forget(&key);
        }
    }

    /// Checks a page on the disk itself, and rewrites it if it is not there.
    pub(crate) async fn restore(
        &self,
        root: Root,
        id: PageId,
        hash: Digest,
    ) -> io::Result<Result<Page, Missing>> {
        if let Some(page) = Page::uniform(hash) {
            return Ok(Ok(page));
        }
        if let Some(page) = self.tree.read_slots(Class::Background, id, hash).await {
            let mut cache = self.tree.cache.write();
            cache.absent.forget(&(id, hash));
            cache.pages.put((id, hash), page.clone());
            return Ok(Ok(page));
        }
        let page = self.tree.load(root, id, hash).await;
        let first = id.span().start;
        self.tree.integrity.note(1, format_args!("a tree page over block {first}"), page.is_ok());
        if let Ok(page) = &page {
            // An audit may count on it at once, and no checkpoint has to follow.
            self.write(id, hash, &page.bytes, page.slot.unwrap_or(0), Durability::Synchronous)
                .await?;
        }
        Ok(page)
    }

    /// Saves the pages that `overlay` changes beneath page `id`, and returns that page's new hash.
    /// The caller may have `read` the page already.
    pub(crate) fn merge<'a>(
        &'a self,
        root: Root,
        (id, hash): (PageId, Digest),
        read: Option<Page>,
        overlay: &'a Overlay,
        stake: Stake,
    ) -> BoxFuture<'a, Result<Digest, MergeError>> {
        async move {
            let span = id.span();
            if overlay.erases(span.clone()) || (hash == ZERO && !overlay.has_data_in(span.clone()))
            {
                return Ok(ZERO);
            }
            let old = if let Some(page) = read {
                page
            } else if stake == Stake::Overwritten {
                self.tree.load_here(id, hash).await.unwrap_or_else(|_| Page::lost())
            } else {
                let loaded = match self.tree.load(root, id, hash).await {
                    Err(missing) if missing.is_everywhere && overlay.covers(span.clone()) => {
                        tracing::trace!(mark = "lost-page-is-written-over");
                        self.tree.absent(|absent| absent.forget(&missing.page));
                        Ok(Page::lost())
                    }
                    loaded => loaded,
                };
                let required = self.tree.require(loaded.clone());
                let may_be_had = loaded.as_ref().is_err_and(|missing| !missing.is_everywhere);
                if stake == Stake::Followed && may_be_had { loaded } else { required }
                    .map_err(MergeError::Missing)?
            };
            let mut new = old.bytes.to_vec();
            if id.level() == 0 {
                let leaves: &mut [Leaf] = bytemuck::cast_slice_mut(&mut new);
                overlay.each_leaf(&span, |offset, leaf| leaves[offset] = leaf);
            } else {
                let next_from =
                    |block| Some(PageId::over(id.level() - 1, overlay.first_in(block..span.end)?));
                let changed = std::iter::successors(next_from(span.start), |child| {
                    next_from(child.span().end)
                });
                let changed =
                    Vec::from_iter(changed.map(|child| (child, old.hashes()[child.entry()])));
                let is_needed = |&(child, hash): &(PageId, Digest)| {
                    child.level() == 0
                        && is_stored(hash)
                        && !overlay.erases(child.span())
                        && self.tree.cached(child, hash).is_none()
                };
                let needed = Vec::from_iter(changed.iter().copied().filter(is_needed));
                let mut read = self.tree.read_neighbours(Class::Background, &needed).await;
                let merges = Vec::from_iter(changed.into_iter().map(|(child, hash)| {
                    let merge =
                        self.merge(root, (child, hash), read.remove(&child), overlay, stake);
                    merge.map(move |hash| (child, hash))
                }));
                // Every child runs to its end, so that no write outlives a failed merge.
                let merged: Vec<_> =
                    stream::iter(merges).buffer_unordered(parallelism(id.level())).collect().await;
                for (child, hash) in merged {
                    bytemuck::cast_slice_mut(&mut new)[child.entry()] = hash?;
                }
            }
            self.save(id, &old, &new).await.map_err(MergeError::Disk)
        }
        .boxed()
    }
}
