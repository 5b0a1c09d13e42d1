//! Finds every blob that some snapshots need. What they share is visited once.

use std::collections::BTreeMap;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rbc_store::PageId;
use rbc_types::Mutex;

use crate::error::{Result, SnapshotError};
use crate::pack::{Blob, PackId, SLOT_BYTES};
use crate::repository::CHUNK_BLOCKS;
use crate::tree::{Child, Page};
use crate::{Repository, Snapshot};

const GROUPS: usize = 6;

/// What is needed of one pack.
#[derive(Default)]
pub(crate) struct Need {
    /// A bit for each block.
    slots: Vec<u64>,
    /// The length of each page by its offset, and whether all beneath it has been visited.
    pages: BTreeMap<u32, (u32, bool)>,
}

/// Goes through snapshots' trees, and verifies what it reads.
pub struct Verifier<'a> {
    repository: &'a Repository,
    reads_blocks: bool,
    /// A blob is noted only once it has passed, so one snapshot's failure hides nothing of the next.
    needs: Mutex<BTreeMap<PackId, Need>>,
    progress: Mutex<f64>,
}

impl Need {
    /// In their order.
    pub(crate) fn blobs(&self, pack: PackId) -> Vec<Blob> {
        let offsets = (0..self.slots.len() as u32 * 64).map(|slot| slot * SLOT_BYTES);
        let blocks = offsets.filter(|offset| self.has_block(*offset)).map(|it| (it, SLOT_BYTES));
        let all = blocks.chain(self.pages.iter().map(|(offset, (length, _))| (*offset, *length)));
        all.map(|(offset, length)| Blob { pack, offset, length }).collect()
    }

    fn has_block(&self, offset: u32) -> bool {
        let slot = (offset / SLOT_BYTES) as usize;
        self.slots.get(slot / 64).is_some_and(|bits| bits >> (slot % 64) & 1 == 1)
    }

    fn add_block(&mut self, offset: u32) {
        let slot = (offset / SLOT_BYTES) as usize;
        self.slots.resize(self.slots.len().max(slot / 64 + 1), 0);
        self.slots[slot / 64] |= 1 << (slot % 64);
    }
}

impl<'a> Verifier<'a> {
    /// One that reads the blocks too.
    pub fn new(repository: &'a Repository) -> Self {
        Self { reads_blocks: true, ..Self::of_trees(repository) }
    }

    pub(crate) fn of_trees(repository: &'a Repository) -> Self {
        Self {
            repository,
            reads_blocks: false,
            needs: Mutex::default(),
            progress: Mutex::default(),
        }
    }

    pub async fn verify(&self, snapshot: &Snapshot) -> Result<()> {
        *self.progress.lock() = 0.0;
        let verified = self.visit(PageId::ROOT, snapshot.manifest.root, 1.0).await;
        if let Err(SnapshotError::Damaged(_)) = verified {
            // It may have been pruned.
            self.repository.snapshot(snapshot.name()).await?;
        }
        verified
    }

    /// How far it is in the present snapshot, from 0 to 1.
    pub fn progress(&self) -> f64 {
        self.progress.lock().min(1.0)
    }

    pub(crate) fn into_needs(self) -> BTreeMap<PackId, Need> {
        self.needs.into_inner()
    }

    fn is_new(&self, child: Child) -> bool {
        child.blob.is_some_and(|blob| {
            let needs = self.needs.lock();
            !needs.get(&blob.pack).and_then(|it| it.pages.get(&blob.offset)).is_some_and(|it| it.1)
        })
    }

    fn note_page(&self, blob: Option<Blob>, is_visited: bool) {
        if let Some(Blob { pack, offset, length }) = blob {
            let mut needs = self.needs.lock();
            needs.entry(pack).or_default().pages.entry(offset).or_insert((length, false)).1 |=
                is_visited;
        }
    }

    fn visit(&self, id: PageId, subtree: Child, share: f64) -> BoxFuture<'_, Result<()>> {
        async move {
            let all = id.children().zip(subtree.children(&self.repository.packs).await?);
            let (ids, new): (Vec<_>, Vec<_>) = all.filter(|(_, child)| self.is_new(*child)).unzip();
            if id.level() == 1 {
                self.visit_pages(&ids, &new).await?;
                *self.progress.lock() += share;
            } else {
                let share = share / new.len().max(1) as f64;
                let visits = ids.into_iter().zip(new).map(|(id, it)| self.visit(id, it, share));
                let at_once = if id.level() == 2 { GROUPS } else { 1 };
                let visits = stream::iter(Vec::from_iter(visits)).buffer_unordered(at_once);
                visits.try_collect::<()>().await?;
            }
            self.note_page(subtree.blob, true);
            Ok(())
        }
        .boxed()
    }

    async fn visit_pages(&self, ids: &[PageId], children: &[Child]) -> Result<()> {
        let pages = Page::read_all(&self.repository.packs, children).await?;
        let mut blocks = Vec::new();
        for (id, page) in ids.iter().zip(&pages) {
            let needs = self.needs.lock();
            let is_new = |it: Blob| !needs.get(&it.pack).is_some_and(|n| n.has_block(it.offset));
            let entries = id.span().zip(page.entries().iter().copied());
            blocks.extend(entries.filter(|(_, entry)| entry.block().is_some_and(is_new)));
        }
        for chunk in blocks.chunks(CHUNK_BLOCKS) {
            if self.reads_blocks {
                self.repository.plaintext(chunk).await?;
            }
            let mut needs = self.needs.lock();
            for blob in chunk.iter().filter_map(|(_, entry)| entry.block()) {
                needs.entry(blob.pack).or_default().add_block(blob.offset);
            }
        }
        for (child, page) in children.iter().zip(pages) {
            self.note_page(page.base, false);
            self.note_page(child.blob, true);
        }
        Ok(())
    }
}
