//! Tree comparison: makes this copy equal to another node's, at a cost that follows what differs.

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use rbc_crypto::{Cipher, Leaf};
use rbc_types::{
    BLOCK, Ballot, Blocks, Buffer, Digest, Mutex, Reach, Standing, WriteIndex, overlap, run_there,
};

use crate::checkpoint::{complete, settle};
use crate::core::Core;
use crate::hold::drain;
use crate::lanes::Lanes;
use crate::layout::{FANOUT, runs};
use crate::placer::write_blocks;
use crate::tree::{Page, TreeWriter, ZERO, hash_of, is_data, is_stored};
use crate::{PageId, PageRequest, Source, StoreError};

/// One pass, which copies what differs from block `from` on. It ends early once it has done as much
/// as a checkpoint is worth, so that a copy that is cut off goes on from there.
struct Comparison<'a> {
    core: &'a Core,
    writer: &'a TreeWriter<'a>,
    source: &'a dyn Source,
    lanes: Lanes,
    size: u64,
    from: u64,
    /// The source is still taking writes, so it may have only newer pages than those asked for.
    moving: bool,
    pass: Mutex<Pass>,
}

struct Pass {
    /// How many more leaf pages it may begin.
    pages: u64,
    /// The first block that it has left for the next pass.
    end: u64,
    /// After the first error the pass unwinds, and keeps what it has copied.
    error: Option<StoreError>,
}

/// Claims the position `reach`, once a comparison has left the tree with this `root`.
pub(crate) async fn adopt(
    core: &Core,
    root: Digest,
    reach: Reach,
    ballot: Ballot,
) -> Result<(), StoreError> {
    let writer = core.tree().writer().await;
    if core.root().hash != root {
        return Err(StoreError::Source("the roots still differ".into()));
    }
    let standing = Standing::at(reach);
    let cursor = core.lock().journal().head().relink(core.runtime());
    complete(core, &writer, root, standing, cursor, |superblock| {
        (superblock.syncing, superblock.copied_for) = (false, ballot);
    })
    .await?;
    let mut state = core.lock();
    state.end_syncing(standing, cursor);
    core.tree().absent(std::mem::take);
    Ok(())
}

pub(crate) async fn compare(
    core: &Core,
    source: &dyn Source,
    size: u64,
    root: Digest,
    moving: bool,
) -> Result<(), StoreError> {
    if size > core.capacity() {
        return Err(StoreError::OutOfRange);
    }
    core.lock().set_progress(0.0);
    begin_syncing(core).await?;
    let mut from = 0;
    while from < size {
        let writer = &core.tree().writer().await;
        let (have, share) = (core.root().hash, 1.0 - core.lock().health().progress);
        let pass =
            Mutex::new(Pass { pages: core.layout().pages_per_pass(), end: size, error: None });
        let it = Comparison { core, writer, source, lanes: Lanes::new(), size, from, moving, pass };
        let now = it.visit(PageId::ROOT, have, root, share).await;
        if now != have {
            let cursor = core.lock().journal().head();
            complete(core, writer, now, Standing::default(), cursor, |_| {}).await?;
        }
        let Pass { end, error, .. } = it.pass.into_inner();
        from = error.map_or(Ok(end), Err)?;
    }
    core.lock().set_progress(1.0);
    Ok(())
}

/// Gives up this copy's position durably (R11), and leaves its leaves in the tree, where they
/// say which blocks need no fetching.
async fn begin_syncing(core: &Core) -> Result<(), StoreError> {
    core.lock().begin_syncing();
    core.update_superblock(|superblock| superblock.syncing = true).await?;
    // A merge that began before the flag may still give up. The next one cannot.
    while let Err(error) = settle(core, WriteIndex(0)).await {
        if error != StoreError::PageMissing {
            return Err(error);
        }
    }
    tracing::debug!(step = "syncing");
    drain(core).await
}

impl Comparison<'_> {
    fn needs_copying(&self, id: PageId, have: Digest, want: Digest) -> bool {
        have != want && is_stored(want) && !overlap(&id.span(), &(self.from..self.size)).is_empty()
    }

    /// The hash of a subtree that needs no copying.
    fn without_copying(&self, id: PageId, have: Digest, want: Digest) -> Digest {
        if want == ZERO && have != ZERO {
            self.core.lock().write_back_mut().free(overlap(&id.span(), &(0..self.size)), None);
        }
        if id.span().start >= self.size || !is_stored(want) { want } else { have }
    }

    /// Whether page `id` is for this pass. Those over its first block always are, so that it gets on.
    fn begins(&self, id: PageId) -> bool {
        let (mut pass, start) = (self.pass.lock(), id.span().start);
        if pass.pages == 0 && start > self.from {
            pass.end = pass.end.min(start);
            return false;
        }
        pass.pages = pass.pages.saturating_sub(u64::from(id.level() == 0));
        pass.error.is_none()
    }

    /// Turns the subtree at `id` from `have` towards `want`, and returns the hash it now has. That
    /// is a `share` of the progress, which the children that differ divide among them.
    fn visit(&self, id: PageId, have: Digest, want: Digest, share: f64) -> BoxFuture<'_, Digest> {
        async move {
            if !self.needs_copying(id, have, want) {
                return self.without_copying(id, have, want);
            }
            let _lane = self.lanes.page(id).await;
            if !self.begins(id) {
                return have;
            }
            self.copy_page(id, have, want, share).await.unwrap_or_else(|error| {
                self.pass.lock().error.get_or_insert(error);
                have
            })
        }
        .boxed()
    }

    async fn copy_page(
        &self,
        id: PageId,
        have: Digest,
        want: Digest,
        share: f64,
    ) -> Result<Digest, StoreError> {
        let request = PageRequest { page: id, hash: want, checkpoint: None, or_newer: self.moving };
        let theirs = self.source.page(request).await?;
        // A page that the source has lost is lost here too, unless some other node has it.
        let Some(theirs) = theirs else { return Ok(want) };
        if theirs.len() != BLOCK || !(self.moving || hash_of(&theirs) == want) {
            return Err(StoreError::Source("it sent a page that does not match its root".into()));
        }
        let mine = self.core.tree().load_here(id, have).await.unwrap_or_else(|_| Page::lost());
        let saved = if id.level() == 0 {
            self.copy_blocks(id, mine.leaves(), bytemuck::cast_slice(&theirs)).await?;
            // Only now, because after an error the tree would still have their leaves.
            let both =
                id.span().zip(mine.leaves().iter().zip(bytemuck::cast_slice::<_, Leaf>(&theirs)));
            let freed = both.filter(|(block, (mine, theirs))| {
                *block < self.size && **theirs == Leaf::ZERO && mine != theirs
            });
            for run in runs(freed.map(|(block, _)| block)) {
                self.core.lock().write_back_mut().free(run, None);
            }
            self.core.lock().note_copied(0, share);
            self.writer.save(id, &mine, &theirs).await
        } else {
            let wanted: &[Digest] = bytemuck::cast_slice(&theirs);
            let children = || mine.children(id).map(|(id, have)| (id, have, wanted[id.entry()]));
            let differing =
                children().filter(|&(id, have, want)| self.needs_copying(id, have, want));
            let share = share / differing.count().max(1) as f64;
            let visits = children().map(|(id, have, want)| self.visit(id, have, want, share));
            let hashes = join_all(Vec::from_iter(visits)).await;
            self.writer.save(id, &mine, bytemuck::cast_slice(&hashes)).await
        };
        saved.map_err(|error| self.core.fail(error))
    }

    /// Fetches the blocks whose leaves differ. One that does not verify is left alone: the source
    /// has overwritten it, and a later pass will see that, or it is damaged, and a scrub will.
    async fn copy_blocks(
        &self,
        id: PageId,
        mine: &[Leaf],
        theirs: &[Leaf],
    ) -> Result<(), StoreError> {
        let blocks = overlap(&id.span(), &(0..self.size));
        let leaf = |block: u64| theirs[(block % FANOUT) as usize];
        let differs =
            |block: &u64| is_data(&leaf(*block)) && leaf(*block) != mine[(block % FANOUT) as usize];
        let wanted: Vec<u64> = blocks.filter(differs).collect();
        runs(wanted.iter().copied())
            .iter()
            .for_each(|run| self.core.lock().write_back_mut().keep(run));
        if wanted.is_empty() {
            return Ok(());
        }
        let _lane = self.lanes.blocks(wanted.len()).await;
        let data = self.source.blocks(runs(wanted.iter().copied())).await?;
        if data.len() != wanted.len() * BLOCK {
            return Err(StoreError::Source("it sent the wrong number of blocks".into()));
        }
        // The caller's thread is busy with the stream, so this goes to the store's.
        let (cipher, count) = (self.core.cipher().clone(), wanted.len() as u64);
        let leaves: Vec<Leaf> = wanted.iter().copied().map(leaf).collect();
        let sift = move || authentic_runs(&cipher, &wanted, &leaves, &data);
        let authentic = run_there(self.core.runtime(), sift).await;
        let writes = authentic.into_iter().map(|(start, run)| write_blocks(self.core, start, run));
        join_all(writes).await.into_iter().collect::<Result<(), _>>()?;
        self.core.lock().note_copied(count, 0.0);
        tracing::debug!(step = "copied-blocks");
        Ok(())
    }
}

/// The runs of `data` that verify, aligned, each by its first block.
fn authentic_runs(
    cipher: &Cipher,
    blocks: &[u64],
    leaves: &[Leaf],
    data: &[u8],
) -> Vec<(u64, Bytes)> {
    assert!(blocks.is_sorted());
    let authentic = blocks.iter().zip(leaves).zip(data.chunks_exact(BLOCK));
    let authentic =
        authentic.filter(|((block, leaf), sealed)| cipher.verifies(**block, **leaf, sealed));
    let offset = |block: u64| blocks.partition_point(|other| *other < block) * BLOCK;
    let aligned = |run: Blocks| {
        (run.start, Buffer::copy_of(&data[offset(run.start)..offset(run.end)]).freeze())
    };
    runs(authentic.map(|((block, _), _)| *block)).into_iter().map(aligned).collect()
}
