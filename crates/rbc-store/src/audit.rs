//! Looks at what a copy holds, without changing it.

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use rbc_crypto::Leaf;
use rbc_types::{BLOCK, Digest, Mutex, WriteIndex, overlap};

use crate::core::Core;
use crate::lanes::Lanes;
use crate::layout::{FANOUT, runs};
use crate::overlay::Overlay;
use crate::tree::{Page, Root, is_data, is_stored};
use crate::{PageId, PageRequest, Source, StoreError};

/// One walk over the places where this copy has data and the source has something else.
struct Audit<'a> {
    core: &'a Core,
    source: &'a dyn Source,
    size: u64,
    journal: Overlay,
    lanes: Lanes,
    /// After damage the walk goes on, so that the source learns of all of it.
    outcome: Mutex<Result<(), StoreError>>,
}

pub(crate) async fn audit(
    core: &Core,
    source: &dyn Source,
    size: u64,
    root: Digest,
) -> Result<(), StoreError> {
    let _writer = core.tree().writer().await;
    if core.lock().offer().is_none() {
        return Ok(());
    }
    let (journal, lanes) = (unreplayed(core), Lanes::new());
    let audit = Audit { core, source, size, journal, lanes, outcome: Mutex::new(Ok(())) };
    audit.visit(PageId::ROOT, Some(core.root().hash), root).await;
    audit.outcome.into_inner()
}

pub(crate) async fn written_end(core: &Core) -> u64 {
    let _writer = core.tree().writer().await;
    let journal = unreplayed(core);
    let recent = core.lock().leaves().overlays().chain([&journal]).map(Overlay::data_end).max();
    let root = core.root();
    let stored = last_written(core, root, PageId::ROOT, root.hash).await;
    stored.max(recent).unwrap_or(0).min(core.capacity())
}

fn last_written(core: &Core, root: Root, id: PageId, hash: Digest) -> BoxFuture<'_, Option<u64>> {
    async move {
        let Ok(page) = core.tree().load(root, id, hash).await else { return Some(id.span().end) };
        if id.level() == 0 {
            let last = page.leaves().iter().rposition(is_data)?;
            return Some(id.span().start + last as u64 + 1);
        }
        let children = Vec::from_iter(page.children(id));
        for (child, hash) in children.into_iter().rev() {
            if is_stored(hash)
                && let Some(end) = last_written(core, root, child, hash).await
            {
                return Some(end);
            }
        }
        None
    }
    .boxed()
}

/// The leaves of a journal that has not been replayed yet.
fn unreplayed(core: &Core) -> Overlay {
    core.lock().replay().map(|replay| replay.resolve(WriteIndex(0)).0).unwrap_or_default()
}

impl Audit<'_> {
    /// `have` is `None` beneath a page that cannot be read just now, where anything may be written.
    fn visit(&self, id: PageId, have: Option<Digest>, want: Digest) -> BoxFuture<'_, ()> {
        async move {
            if id.span().start >= self.size || !is_stored(want) {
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
        let is_rewritten = self.core.lock().leaves().has_recent_data(&id.span())
            || self.journal.has_data_in(id.span());
        if have == Some(want) && !is_rewritten {
            return Ok(());
        }
        let _lane = self.lanes.page(id).await;
        if let Err(silent @ StoreError::Source(_)) = self.outcome.lock().clone() {
            return Err(silent);
        }
        let mine = match have {
            Some(have) => self.own_page(id, have).await,
            None => None,
        };
        if mine.as_ref().is_some_and(Page::is_uniform) && !is_rewritten {
            return Ok(());
        }
        let request = PageRequest { page: id, hash: want, checkpoint: None, or_newer: true };
        let theirs = self.source.page(request).await?;
        let theirs = theirs.filter(|page| page.len() == BLOCK).ok_or(StoreError::SourceDamaged)?;
        if id.level() == 0 {
            return self.compare_leaves(id, mine, bytemuck::cast_slice(&theirs)).await;
        }
        let wanted: &[Digest] = bytemuck::cast_slice(&theirs);
        let have = |child: PageId| mine.as_ref().map(|mine| mine.hashes()[child.entry()]);
        let visit = |child: PageId| self.visit(child, have(child), wanted[child.entry()]);
        let visits = Vec::from_iter(id.children().map(visit));
        join_all(visits).await;
        Ok(())
    }

    /// A page that is plainly gone protects nothing. `None` if a read has failed.
    async fn own_page(&self, id: PageId, hash: Digest) -> Option<Page> {
        let page = self.core.tree().load_here(id, hash).await;
        page.map_or_else(|missing| missing.is_everywhere.then(Page::lost), Some)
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
        for overlay in self.core.lock().leaves().overlays().chain([&self.journal]) {
            overlay.each_leaf(&id.span(), |offset, leaf| own[offset] = Some(leaf));
        }
        let is_replaced = |block: &u64| {
            let (own, new) = (own[(block % FANOUT) as usize], theirs[(block % FANOUT) as usize]);
            is_data(&new) && own.is_none_or(|own| is_data(&own) && own != new)
        };
        let replaced = Vec::from_iter(overlap(&id.span(), &(0..self.size)).filter(is_replaced));
        if replaced.is_empty() {
            return Ok(());
        }
        let _lane = self.lanes.blocks(replaced.len()).await;
        self.source.verify(runs(replaced)).await?.then_some(()).ok_or(StoreError::SourceDamaged)
    }
}
