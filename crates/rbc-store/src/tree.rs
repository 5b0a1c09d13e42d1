//! The Merkle tree of the last checkpoint, in pages on disk and in a cache with a fixed budget.
//!
//! Invariants:
//! - A page is used only after its hash has matched its parent's entry (R2).
//! - A page has two slots. The checkpoint's version is in the one that matches that entry, and a
//!   new version goes into the other, so nothing needs to note which is which.
//! - The cache holds only pages that a checkpoint has written or will write, so evicting is free.

mod writer;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::{StreamExt, stream};
use rbc_crypto::{Leaf, sha256};
use rbc_types::{BLOCK, Digest, Disk, Position, RwLock};
use thread_local::ThreadLocal;

pub(crate) use self::writer::{MergeError, Stake, TreeWriter};
use crate::absent::AbsentPages;
use crate::integrity::Integrity;
use crate::layout::FANOUT;
use crate::page_cache::PageCache;
use crate::salvage::salvage;
use crate::scheduler::{Class, Scheduler};
use crate::shared::Shared;
use crate::slot_hints::SlotHints;
use crate::sources::Sources;
use crate::{Layout, PageId, PageRequest};

/// The hash of a subtree in which nothing is written.
pub(crate) const ZERO: Digest = Digest([0; 32]);
/// The hash of a subtree in which every leaf is [`Leaf::LOST`].
pub(crate) const LOST: Digest = Digest([0xFF; 32]);

/// A merge reads leaf pages together if they are at most this far apart (64 KiB), among this many (512 KiB).
const NEIGHBOURS_GAP: u64 = 8;
const NEIGHBOURS: u64 = 64;
/// A page there spans 8 GiB.
const SHORTCUT_LEVEL: u8 = 2;

pub(crate) struct Tree {
    scheduler: Arc<Scheduler>,
    integrity: Arc<Integrity>,
    layout: Layout,
    cache: RwLock<Cache>,
    /// The page at [`SHORTCUT_LEVEL`] that each thread's last read has passed, and under which root.
    shortcuts: ThreadLocal<RefCell<Option<(Digest, PageId, Page)>>>,
    /// The pages that are being read for clients.
    misses: Shared<(PageId, Digest), Option<Page>>,
    /// Those that are being looked for on the disk itself.
    checks: Shared<(PageId, Digest), bool>,
    hints: SlotHints,
    writer: tokio::sync::Mutex<()>,
    sources: Sources,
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

impl Page {
    /// The page for [`ZERO`] or [`LOST`], which are never stored.
    pub(crate) fn uniform(hash: Digest) -> Option<Self> {
        static BYTES: LazyLock<[Bytes; 2]> =
            LazyLock::new(|| [0, 0xFF].map(|byte| vec![byte; BLOCK].into()));
        let nth = [ZERO, LOST].iter().position(|uniform| *uniform == hash)?;
        Some(Self { bytes: BYTES[nth].clone(), hash, slot: None })
    }

    /// The child on the way to page `goal`, if this is page `id`.
    fn towards(&self, id: PageId, goal: PageId) -> (PageId, Digest) {
        let child = PageId::over(id.level() - 1, goal.span().start);
        (child, self.hashes()[child.entry()])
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

/// Whether a page lies beneath `hash`, which is not so if all there is zeros or lost.
pub fn is_stored(hash: Digest) -> bool {
    ![ZERO, LOST].contains(&hash)
}

pub(crate) fn is_data(leaf: &Leaf) -> bool {
    ![Leaf::ZERO, Leaf::LOST].contains(leaf)
}

/// The entry that a page has in its parent.
pub fn hash_of(page: &[u8]) -> Digest {
    let entries: &[Digest] = bytemuck::cast_slice(page);
    let uniform = [ZERO, LOST].into_iter().find(|hash| entries.iter().all(|entry| entry == hash));
    uniform.unwrap_or_else(|| sha256(page))
}

impl Tree {
    pub(crate) fn new(
        scheduler: Arc<Scheduler>,
        integrity: Arc<Integrity>,
        layout: Layout,
        cache_bytes: u64,
        sources: Sources,
    ) -> Self {
        let pages = PageCache::new(cache_bytes as usize / BLOCK);
        let (replaced, absent, misses, checks, writer) = Default::default();
        let cache = RwLock::new(Cache { pages, replaced, epoch: 0, missed: false, absent });
        Self {
            shortcuts: ThreadLocal::new(),
            scheduler,
            integrity,
            layout,
            cache,
            misses,
            checks,
            hints: SlotHints::new(),
            writer,
            sources,
        }
    }

    pub(crate) fn sources(&self) -> &Sources {
        &self.sources
    }

    pub(crate) fn take_missed(&self) -> bool {
        std::mem::take(&mut self.cache.write().missed)
    }

    pub(crate) fn absent<T>(&self, work: impl FnOnce(&mut AbsentPages) -> T) -> T {
        work(&mut self.cache.write().absent)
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
        if id == PageId::ROOT {
            return Ok(root.hash);
        }
        let parent = PageId::over(id.level() + 1, id.span().start);
        Ok(self.find(root, parent).await?.hashes()[id.entry()])
    }

    /// Page `id` under `root`.
    pub(crate) async fn find(&self, root: Root, id: PageId) -> Result<Page, Missing> {
        self.find_for(Class::Background, root, id).await
    }

    pub(crate) async fn find_for(
        &self,
        class: Class,
        root: Root,
        id: PageId,
    ) -> Result<Page, Missing> {
        let mut next = (PageId::ROOT, root.hash);
        loop {
            let (missed, hash) = match self.descend(next, id, Page::clone) {
                Ok(page) => return Ok(page),
                Err(missed) => missed,
            };
            let page = Box::pin(self.load_for(class, root, missed, hash)).await?;
            if missed == id {
                return Ok(page);
            }
            next = page.towards(missed, id);
        }
    }

    /// Goes down from the page `next` through the cache, and looks at page `id`. The error is the
    /// first page on the way that is not there.
    pub(crate) fn descend<T>(
        &self,
        mut next: (PageId, Digest),
        id: PageId,
        look: impl FnOnce(&Page) -> T,
    ) -> Result<T, (PageId, Digest)> {
        let cache = self.cache.read();
        loop {
            if let Some(page) = Page::uniform(next.1) {
                return Ok(look(&page));
            }
            let page = cache.pages.get(&next).ok_or(next)?;
            if next.0 == id {
                return Ok(look(page));
            }
            next = page.towards(next.0, id);
        }
    }

    /// Looks at the leaf page `id` under `root`, if that takes no read.
    pub(crate) fn look_at_once(
        &self,
        root: Digest,
        id: PageId,
        look: impl FnOnce(&Page),
    ) -> Option<()> {
        let upper = PageId::over(SHORTCUT_LEVEL, id.span().start);
        let mut shortcut = self.shortcuts.get_or_default().borrow_mut();
        let page = match &*shortcut {
            Some((under, at, page)) if (*at, under) == (upper, &root) => page,
            _ => {
                let page = self.descend((PageId::ROOT, root), upper, Page::clone).ok()?;
                &shortcut.insert((root, upper, page)).2
            }
        };
        self.descend(page.towards(upper, id), id, look).ok()
    }

    /// The page with this hash, from the cache, the disk or another node.
    pub(crate) async fn load(&self, root: Root, id: PageId, hash: Digest) -> Result<Page, Missing> {
        self.load_for(Class::Background, root, id, hash).await
    }

    async fn load_for(
        &self,
        class: Class,
        root: Root,
        id: PageId,
        hash: Digest,
    ) -> Result<Page, Missing> {
        let mut own = None;
        if class == Class::Client {
            let read = async { own.insert(self.read_here(class, id, hash).await).clone().ok() };
            if let Some(page) = self.misses.get((id, hash), read).await {
                return Ok(page);
            }
        }
        // A failure is not shared: it may be older than this request.
        let here = match own {
            Some(own) => own,
            None => self.read_here(class, id, hash).await,
        };
        match here {
            Err(missing) => Box::pin(self.load_elsewhere(root, missing)).await,
            found => found,
        }
    }

    pub(crate) async fn load_here(&self, id: PageId, hash: Digest) -> Result<Page, Missing> {
        self.read_here(Class::Background, id, hash).await
    }

    pub(crate) async fn read_here(
        &self,
        class: Class,
        id: PageId,
        hash: Digest,
    ) -> Result<Page, Missing> {
        if let Some(page) = Page::uniform(hash) {
            return Ok(page);
        }
        let epoch = {
            let cache = self.cache.read();
            if let Some(page) = cache.pages.get(&(id, hash)) {
                return Ok(page.clone());
            }
            cache.epoch
        };
        let failed_reads = self.scheduler.unscheduled().failed_reads();
        let page = self.read_slots(class, id, hash).await;
        let is_everywhere = self.scheduler.unscheduled().failed_reads() == failed_reads;
        page.inspect(|page| self.remember(id, page, epoch))
            .ok_or(Missing { page: (id, hash), is_everywhere })
    }

    /// For another node's audit, whatever the cache has. Its many calls share the upper pages.
    pub(crate) async fn is_on_disk(&self, id: PageId, hash: Digest) -> bool {
        let read = async { self.read_slots(Class::Peer, id, hash).await.is_some() };
        !is_stored(hash) || self.checks.get((id, hash), read).await
    }

    pub(crate) fn cached(&self, id: PageId, hash: Digest) -> Option<Page> {
        self.cache.read().pages.peek(&(id, hash)).cloned()
    }

    /// The one of a page's two `slots` that has this hash.
    fn among(&self, id: PageId, slots: &[u8], hash: Digest) -> Option<Page> {
        let (likely, bytes) =
            (self.hints.guess(id), |slot| &slots[slot as usize * BLOCK..][..BLOCK]);
        let slot = [likely, 1 - likely].into_iter().find(|slot| hash_of(bytes(*slot)) == hash)?;
        // Everyone must agree on which of two equal slots is the old one.
        let slot = if slot == 1 && bytes(0) == bytes(1) { 0 } else { slot };
        self.hints.note(id, slot);
        Some(Page { bytes: Bytes::copy_from_slice(bytes(slot)), hash, slot: Some(slot) })
    }

    async fn read_slots(&self, class: Class, id: PageId, hash: Digest) -> Option<Page> {
        let first = self.layout.slots(id);
        self.among(id, &salvage(&self.scheduler.queue(class), first..first + 2).await.0, hash)
    }

    /// Reads those of some leaf pages of one group that lie close together, with one request for
    /// several. It leaves out what it does not find. The pages are in ascending order.
    async fn read_neighbours(
        &self,
        class: Class,
        pages: &[(PageId, Digest)],
    ) -> BTreeMap<PageId, Page> {
        let (queue, epoch) = (&self.scheduler.queue(class), self.cache.read().epoch);
        let are_close = |(a, _): &(PageId, _), (b, _): &(PageId, _)| {
            b.index() - a.index() <= NEIGHBOURS_GAP
                && a.index() / NEIGHBOURS == b.index() / NEIGHBOURS
        };
        let reads = pages.chunk_by(are_close).filter(|run| run.len() > 1).map(|run| async move {
            let [first, last] = [run[0], run[run.len() - 1]].map(|(id, _)| self.layout.slots(id));
            let Ok(read) = queue.read(first, (last + 2 - first) as usize).await else {
                return Vec::new();
            };
            Vec::from_iter(run.iter().filter_map(|&(id, hash)| {
                let slots = &read[(self.layout.slots(id) - first) as usize * BLOCK..][..2 * BLOCK];
                self.among(id, slots, hash)
                    .inspect(|page| self.remember(id, page, epoch))
                    .map(|page| (id, page))
            }))
        });
        stream::iter(Vec::from_iter(reads)).buffered(2).concat().await.into_iter().collect()
    }

    /// Whether the cache has room for a group's pages.
    pub(crate) fn may_warm(&self) -> bool {
        self.cache.read().pages.has_room(FANOUT as usize)
    }

    /// Caches those leaf pages of the group at block `start` that are quick to read here. Returns
    /// about how many bytes that took, and the next block that may have pages.
    pub(crate) async fn warm(&self, root: Root, start: u64) -> (u64, u64) {
        let (group, (mut id, mut hash)) = (PageId::over(1, start), (PageId::ROOT, root.hash));
        while is_stored(hash)
            && let Ok(page) = self.load_here(id, hash).await
        {
            if id == group {
                let wanted = |&(id, hash): &_| is_stored(hash) && self.cached(id, hash).is_none();
                let pages = Vec::from_iter(page.children(id).filter(wanted));
                let read = self.read_neighbours(Class::Scrub, &pages).await.len();
                return ((2 * read * BLOCK) as u64, id.span().end);
            }
            (id, hash) = page.towards(id, group);
        }
        (0, id.span().end)
    }

    async fn load_elsewhere(&self, root: Root, here: Missing) -> Result<Page, Missing> {
        let Missing { page: (id, hash), mut is_everywhere } = here;
        let epoch = {
            let mut cache = self.cache.write();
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
        let mut cache = self.cache.write();
        cache.absent.forget(&(id, page.hash));
        if cache.epoch == epoch && cache.pages.get(&(id, page.hash)).is_none() {
            cache.pages.put((id, page.hash), page.clone());
        }
    }
}
