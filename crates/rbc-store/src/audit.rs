//! Looks at what a copy holds, without changing it.

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use rbc_crypto::Leaf;
use rbc_types::{BLOCK, Digest, Mutex, WriteIndex, overlap};

use crate::layout::{FANOUT, runs};
use crate::overlay::Overlay;
use crate::tree::{Page, Root, parallelism};
use crate::{PageId, PageRequest, Source, Store, StoreError};

/// Requests to verify in flight, of up to 512 KiB each.
const PARALLEL_CHECKS: usize = 16;

/// One walk over the places where this copy has data and the source has something else.
struct Audit<'a> {
    store: &'a Store,
    source: &'a dyn Source,
    size: u64,
    journal: Overlay,
    checks: tokio::sync::Semaphore,
    /// After damage the walk goes on, so that the source learns of all of it.
    outcome: Mutex<Result<(), StoreError>>,
}

impl Store {
    /// Fails unless `source`, whose tree has this `root`, can read everything that a tree
    /// comparison would replace here. The cost follows what differs.
    pub async fn audit(
        &self,
        source: &dyn Source,
        size: u64,
        root: Digest,
    ) -> Result<(), StoreError> {
        let _writer = self.tree_writer.lock().await;
        if self.offer().is_none() {
            return Ok(());
        }
        let (journal, checks) = (self.unreplayed(), tokio::sync::Semaphore::new(PARALLEL_CHECKS));
        let audit =
            Audit { store: self, source, size, journal, checks, outcome: Mutex::new(Ok(())) };
        audit.visit(PageId::ROOT, Some(self.last_checkpoint().1), root).await;
        audit.outcome.into_inner()
    }

    /// The smallest size that covers every written block. Under a lost page, any may be written.
    pub async fn written_end(&self) -> u64 {
        let _writer = self.tree_writer.lock().await;
        let journal = self.unreplayed();
        let (root, recent) = {
            let state = self.state.lock();
            (state.root, state.overlays().chain([&journal]).map(Overlay::data_end).max())
        };
        let stored = self.last_written(root, PageId::ROOT, root.hash).await;
        stored.max(recent).unwrap_or(0).min(self.capacity())
    }

    fn last_written(&self, root: Root, id: PageId, hash: Digest) -> BoxFuture<'_, Option<u64>> {
        async move {
            let Ok(page) = self.tree.load(root, id, hash).await else { return Some(id.span().end) };
            if id.level() == 0 {
                let last = page.leaves().iter().rposition(is_data)?;
                return Some(id.span().start + last as u64 + 1);
            }
            let children = Vec::from_iter(id.children().zip(page.hashes().iter().copied()));
            for (child, hash) in children.into_iter().rev() {
                if Page::uniform(hash).is_none()
                    && let Some(end) = self.last_written(root, child, hash).await
                {
                    return Some(end);
                }
            }
            None
        }
        .boxed()
    }

    /// The leaves of a journal that has not been replayed yet.
    fn unreplayed(&self) -> Overlay {
        let state = self.state.lock();
        state.replay.as_ref().map(|replay| replay.resolve(WriteIndex(0)).0).unwrap_or_default()
    }
}

fn is_data(leaf: &Leaf) -> bool {
    ![Leaf::ZERO, Leaf::LOST].contains(leaf)
}

impl Audit<'_> {
    /// `have` is `None` beneath a page that cannot be read just now, where anything may be written.
    fn visit(&self, id: PageId, have: Option<Digest>, want: Digest) -> BoxFuture<'_, ()> {
        async move {
            let is_ended = matches!(*self.outcome.lock(), Err(StoreError::Source(_)));
            if is_ended || id.span().start >= self.size || Page::uniform(want).is_some() {
                return;
            }
            if let Err(error) = self.compare(id, have, want).await {
                *self.outcome.lock() = Err(error);
            }
        }
        .boxed()
    }

    async fn compare(
        &self,
        id: PageId,
        have: Option<Digest>,
        want: Digest,
    ) -> Result<(), StoreError> {
        let is_rewritten = {
            let state = self.store.state.lock();
            state.overlays().chain([&self.journal]).any(|overlay| overlay.has_data_in(id.span()))
        };
        if have == Some(want) && !is_rewritten {
            return Ok(());
        }
        let mine = match have {
            Some(have) => self.own_page(id, have).await,
            None => None,
        };
        if mine.as_ref().is_some_and(Page::is_uniform) && !is_rewritten {
            return Ok(());
        }
        let request = PageRequest { page: id, hash: want, checkpoint: None, or_newer: true };
        let theirs =
            self.source.page(request).await.map_err(|error| StoreError::Source(error.0))?;
        let theirs = theirs.filter(|page| page.len() == BLOCK).ok_or(StoreError::SourceDamaged)?;
        if id.level() == 0 {
            return self.compare_leaves(id, mine, bytemuck::cast_slice(&theirs)).await;
        }
        let wanted: &[Digest] = bytemuck::cast_slice(&theirs);
        let have = |child: PageId| mine.as_ref().map(|mine| mine.hashes()[child.entry()]);
        let visit = |child: PageId| self.visit(child, have(child), wanted[child.entry()]);
        let visits = Vec::from_iter(id.children().map(visit));
        stream::iter(visits).buffer_unordered(parallelism(id.level())).count().await;
        Ok(())
    }

    /// A page that is plainly gone protects nothing. `None` if a read has failed.
    async fn own_page(&self, id: PageId, hash: Digest) -> Option<Page> {
        let (disk, tree) = (&self.store.disk, &self.store.tree);
        let failed_reads = disk.failed_reads();
        let page = tree.load_here(id, hash).await;
        page.or_else(|| (disk.failed_reads() == failed_reads).then(Page::lost))
    }

    async fn compare_leaves(
        &self,
        id: PageId,
        mine: Option<Page>,
        theirs: &[Leaf],
    ) -> Result<(), StoreError> {
        let mut own = [None; FANOUT as usize];
        own.iter_mut()
            .zip(mine.iter().flat_map(Page::leaves))
            .for_each(|(own, leaf)| *own = Some(*leaf));
        for overlay in self.store.state.lock().overlays().chain([&self.journal]) {
            overlay.each_leaf(&id.span(), |offset, leaf| own[offset] = Some(leaf));
        }
        let is_replaced = |block: &u64| {
            let (own, new) = (own[(block % FANOUT) as usize], theirs[(block % FANOUT) as usize]);
            is_data(&new) && own.is_none_or(|own| is_data(&own) && own != new)
        };
        let replaced = runs(overlap(&id.span(), &(0..self.size)).filter(is_replaced));
        if replaced.is_empty() {
            return Ok(());
        }
        let _permit = self.checks.acquire().await;
        match self.source.verify(replaced).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(StoreError::SourceDamaged),
            Err(error) => Err(StoreError::Source(error.0)),
        }
    }
}
