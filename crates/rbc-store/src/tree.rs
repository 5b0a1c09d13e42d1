//! The Merkle tree of the last checkpoint, in pages on disk and in a cache with a fixed budget.
//!
//! Invariants:
//! - A page is used only after its hash has matched its parent's entry (R2).
//! - A page has two slots. The checkpoint's version is in the one that matches that entry, and a
//!   new version goes into the other, so nothing needs to note which is which.
//! - The cache holds only pages that a checkpoint has written or will write, so evicting is free.
//! - The leaves of a page that cannot be had are replaced only with the operator's consent, or
//!   on a copy that is being overwritten anyway.

use std::io;
use std::pin::pin;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use rbc_crypto::{Leaf, sha256};
use rbc_types::{BLOCK, Buffer, Digest, Disk, Durability, Mutex, Position};

use crate::absent::AbsentPages;
use crate::integrity::Integrity;
use crate::overlay::Overlay;
use crate::page_cache::PageCache;
use crate::salvage::salvage;
use crate::sources::Sources;
use crate::watched::WatchedDisk;
use crate::{Layout, PageId, PageRequest};

/// The hash of a subtree in which nothing is written.
pub(crate) const ZERO: Digest = Digest([0; 32]);
/// The hash of a subtree in which every leaf is [`Leaf::LOST`].
pub(crate) const LOST: Digest = Digest([0xFF; 32]);

pub(crate) struct Tree {
    disk: Arc<WatchedDisk>,
    integrity: Arc<Integrity>,
    layout: Layout,
    cache: Mutex<Cache>,
    writer: tokio::sync::Mutex<()>,
    sources: Sources,
}

/// The sole right to write pages. It is held until the root above them is the checkpoint.
pub(crate) struct TreeWriter<'a> {
    tree: &'a Tree,
    _turn: tokio::sync::MutexGuard<'a, ()>,
}

struct Cache {
    pages: PageCache<Page>,
    /// Versions that the next checkpoint makes obsolete.
    replaced: Vec<(PageId, Digest)>,
    /// How often a writer has concluded.
    epoch: u64,
    /// Whether a page had to be sought on other nodes since the last call to `take_missed`.
    missed: bool,
    absent: AbsentPages,
}

/// The top of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Root {
    pub(crate) hash: Digest,
    pub(crate) position: Position,
}

/// An authenticated page.
#[derive(Clone)]
pub(crate) struct Page {
    pub(crate) bytes: Bytes,
    hash: Digest,
    /// `None` if this disk does not have it.
    slot: Option<u64>,
}

/// A page that could not be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Missing {
    pub(crate) page: (PageId, Digest),
    /// This disk plainly lacks it, and every other node that was asked has said the same.
    pub(crate) is_everywhere: bool,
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

impl Page {
    /// The page for [`ZERO`] or [`LOST`], which are never stored.
    pub(crate) fn uniform(hash: Digest) -> Option<Self> {
        static BYTES: LazyLock<[Bytes; 2]> =
            LazyLock::new(|| [0, 0xFF].map(|byte| vec![byte; BLOCK].into()));
        let nth = [ZERO, LOST].iter().position(|uniform| *uniform == hash)?;
        Some(Self { bytes: BYTES[nth].clone(), hash, slot: None })
    }

    pub(crate) fn lost() -> Self {
        Self::uniform(LOST).expect("LOST is uniform")
    }

    pub(crate) fn is_uniform(&self) -> bool {
        !is_stored(self.hash)
    }

    pub(crate) fn hashes(&self) -> &[Digest] {
        bytemuck::cast_slice(&self.bytes)
    }

    /// The pages beneath it, if it is page `id`, with their hashes.
    pub(crate) fn children(&self, id: PageId) -> impl Iterator<Item = (PageId, Digest)> {
        id.children().zip(self.hashes().iter().copied())
    }

    pub(crate) fn leaves(&self) -> &[Leaf] {
        bytemuck::cast_slice(&self.bytes)
    }
}

pub(crate) fn is_stored(hash: Digest) -> bool {
    ![ZERO, LOST].contains(&hash)
}

pub(crate) fn is_data(leaf: &Leaf) -> bool {
    ![Leaf::ZERO, Leaf::LOST].contains(leaf)
}

pub(crate) fn hash_of(page: &[u8]) -> Digest {
    let entries: &[Digest] = bytemuck::cast_slice(page);
    let uniform = [ZERO, LOST].into_iter().find(|hash| entries.iter().all(|entry| entry == hash));
    uniform.unwrap_or_else(|| sha256(page))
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
    pub(crate) fn new(
        disk: Arc<WatchedDisk>,
        integrity: Arc<Integrity>,
        layout: Layout,
        cache_bytes: u64,
        sources: Sources,
    ) -> Self {
        let pages = PageCache::new(cache_bytes as usize / BLOCK);
        let (replaced, absent, writer) = Default::default();
        let cache = Mutex::new(Cache { pages, replaced, epoch: 0, missed: false, absent });
        Self { disk, integrity, layout, cache, writer, sources }
    }

    pub(crate) async fn writer(&self) -> TreeWriter<'_> {
        TreeWriter { tree: self, _turn: self.writer.lock().await }
    }

    pub(crate) fn sources(&self) -> &Sources {
        &self.sources
    }

    pub(crate) fn take_missed(&self) -> bool {
        std::mem::take(&mut self.cache.lock().missed)
    }

    pub(crate) fn absent<T>(&self, work: impl FnOnce(&mut AbsentPages) -> T) -> T {
        work(&mut self.cache.lock().absent)
    }

    /// The same page, or lost leaves in its place if the operator has given it up. Otherwise this
    /// copy cannot do without it.
    pub(crate) fn require(&self, loaded: Result<Page, Missing>) -> Result<Page, Missing> {
        match loaded {
            Err(missing) if !self.absent(|absent| absent.need(missing.page)) => Ok(Page::lost()),
            loaded => loaded,
        }
    }

    /// The hash of page `id` under `root`.
    pub(crate) async fn hash(&self, root: Root, id: PageId) -> Result<Digest, Missing> {
        let mut hash = root.hash;
        for level in (id.level()..PageId::ROOT.level()).rev() {
            let parent = self.load(root, PageId::over(level + 1, id.span().start), hash).await?;
            hash = parent.hashes()[PageId::over(level, id.span().start).entry()];
        }
        Ok(hash)
    }

    /// Page `id` under `root`.
    pub(crate) async fn find(&self, root: Root, id: PageId) -> Result<Page, Missing> {
        self.load(root, id, self.hash(root, id).await?).await
    }

    /// The page with this hash, from the cache, the disk or another node.
    pub(crate) async fn load(&self, root: Root, id: PageId, hash: Digest) -> Result<Page, Missing> {
        match self.load_here(id, hash).await {
            Err(missing) => Box::pin(self.load_elsewhere(root, missing)).await,
            found => found,
        }
    }

    pub(crate) async fn load_here(&self, id: PageId, hash: Digest) -> Result<Page, Missing> {
        if let Some(page) = Page::uniform(hash) {
            return Ok(page);
        }
        let epoch = {
            let mut cache = self.cache.lock();
            if let Some(page) = cache.pages.get(&(id, hash)) {
                return Ok(page.clone());
            }
            cache.epoch
        };
        let failed_reads = self.disk.failed_reads();
        let page = self.read_slots(id, hash).await;
        let is_everywhere = self.disk.failed_reads() == failed_reads;
        page.inspect(|page| self.remember(id, page, epoch))
            .ok_or(Missing { page: (id, hash), is_everywhere })
    }

    pub(crate) fn cached(&self, id: PageId, hash: Digest) -> Option<Page> {
        self.cache.lock().pages.peek(&(id, hash)).cloned()
    }

    async fn read_slots(&self, id: PageId, hash: Digest) -> Option<Page> {
        let first = self.layout.slots(id);
        let (both, _) = salvage(&*self.disk, first..first + 2).await;
        let (slot, bytes) =
            (0..).zip(both.chunks_exact(BLOCK)).find(|(_, bytes)| hash_of(bytes) == hash)?;
        Some(Page { bytes: Bytes::copy_from_slice(bytes), hash, slot: Some(slot) })
    }

    async fn load_elsewhere(&self, root: Root, here: Missing) -> Result<Page, Missing> {
        let Missing { page: (id, hash), mut is_everywhere } = here;
        let epoch = {
            let mut cache = self.cache.lock();
            cache.missed = true;
            cache.epoch
        };
        let request =
            PageRequest { page: id, hash, checkpoint: Some(root.position), or_newer: false };
        let mut answers =
            pin!(self.sources.ask(|source| async move { source.page(request).await }));
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(Some(bytes)) if bytes.len() == BLOCK && hash_of(&bytes) == hash => {
                    let page = Page { bytes: Bytes::copy_from_slice(&bytes), hash, slot: None };
                    self.remember(id, &page, epoch);
                    return Ok(page);
                }
                Ok(_) => {}
                Err(_) => is_everywhere = false,
            }
        }
        self.absent(|absent| absent.notice((id, hash)));
        Err(Missing { page: (id, hash), is_everywhere })
    }

    /// Caches a page that a reader found, unless a writer may know its slot better.
    fn remember(&self, id: PageId, page: &Page, epoch: u64) {
        let mut cache = self.cache.lock();
        cache.absent.forget(&(id, page.hash));
        if cache.epoch == epoch && cache.pages.get(&(id, page.hash)).is_none() {
            cache.pages.put((id, page.hash), page.clone());
        }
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
                    .disk
                    .write(self.tree.layout.slots(id) + 1, aligned, Durability::Synchronous)
                    .await?;
                let moved = Page { slot: Some(1), ..old.clone() };
                self.tree.cache.lock().pages.put((id, old.hash), moved);
            }
            self.write(id, hash, new, old.slot.map_or(0, |slot| 1 - slot)).await?;
        }
        self.tree.cache.lock().replaced.push((id, old.hash));
        Ok(hash)
    }

    async fn write(&self, id: PageId, hash: Digest, bytes: &[u8], slot: u64) -> io::Result<()> {
        let aligned = Buffer::copy_of(bytes).freeze();
        self.tree
            .disk
            .write(self.tree.layout.slots(id) + slot, aligned, Durability::Cached)
            .await?;
        let page = Page { bytes: Bytes::copy_from_slice(bytes), hash, slot: Some(slot) };
        self.tree.cache.lock().pages.put((id, hash), page);
        Ok(())
    }

    /// Notes that the saved pages are now the checkpoint, or with `completed` false, never will be.
    pub(crate) fn conclude(&self, completed: bool) {
        let mut cache = self.tree.cache.lock();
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
        if let Some(page) = self.tree.read_slots(id, hash).await {
            let mut cache = self.tree.cache.lock();
            cache.absent.forget(&(id, hash));
            cache.pages.put((id, hash), page.clone());
            return Ok(Ok(page));
        }
        let page = self.tree.load(root, id, hash).await;
        let first = id.span().start;
        self.tree.integrity.note(1, format_args!("a tree page over block {first}"), page.is_ok());
        if let Ok(page) = &page {
            self.write(id, hash, &page.bytes, page.slot.unwrap_or(0)).await?;
        }
        Ok(page)
    }

    /// Saves the pages that `overlay` changes beneath page `id`, and returns that page's new hash.
    pub(crate) fn merge<'a>(
        &'a self,
        root: Root,
        (id, hash): (PageId, Digest),
        overlay: &'a Overlay,
        stake: Stake,
    ) -> BoxFuture<'a, Result<Digest, MergeError>> {
        async move {
            let span = id.span();
            if overlay.erases(span.clone()) || (hash == ZERO && !overlay.has_data_in(span.clone()))
            {
                return Ok(ZERO);
            }
            let old = if stake == Stake::Overwritten {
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
                let merges: Vec<_> = changed
                    .map(|child| {
                        let merge =
                            self.merge(root, (child, old.hashes()[child.entry()]), overlay, stake);
                        merge.map(move |hash| (child, hash))
                    })
                    .collect();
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
