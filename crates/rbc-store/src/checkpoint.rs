//! Merges frozen overlays into the tree, and commits them with a superblock.

use std::sync::Arc;
use std::time::Duration;

use rbc_types::{Digest, Disk, FinalMark, Position, Standing, WriteIndex, random, timeout};

use crate::journal::Cursor;
use crate::overlay::Overlay;
use crate::store::State;
use crate::superblock::Superblock;
use crate::tree::{MergeError, Root, Stake};
use crate::{Layout, PageId, Sequence, Store, StoreError};

/// How long a checkpoint waits before it asks again for a page that it lacks.
const PAGE_RETRY: Duration = Duration::from_millis(500);
/// How long a stop goes on asking, if the disk gives read errors and the journal is full.
const LAST_TRIES: Duration = Duration::from_secs(8);

/// An exact cut through the volume, at the end of one batch.
pub(crate) struct Cut {
    pub(crate) overlay: Overlay,
    standing: Standing,
    cursor: Cursor,
}

impl State {
    pub(crate) fn cut(&mut self) {
        let overlay = std::mem::take(&mut self.overlay);
        self.cuts.push_back(Arc::new(Cut { overlay, standing: self.standing, cursor: self.head }));
        self.last_cut = self.head.offset;
    }

    /// Whether writers are outrunning the merges, which leaves ever more for a recovery to redo.
    pub(crate) fn merges_lag(&self, layout: Layout) -> bool {
        let has_backlog =
            self.cuts.len() > 1 || self.overlay.runs() > layout.runs_per_checkpoint() / 4;
        has_backlog && self.may_merge() && self.missing_page.is_none()
    }

    /// A merge overwrites the pages of the checkpoint before the committed one.
    fn may_merge(&self) -> bool {
        !self.cuts.is_empty() && self.kept.is_none_or(|kept| self.root.position.index <= kept)
    }
}

impl Store {
    /// Whether the primary should flag its next batch as a checkpoint.
    pub fn checkpoint_is_due(&self) -> bool {
        let state = self.state.lock();
        state.head.offset - state.last_cut >= self.layout.journal_blocks / 3
            || state.overlay.runs() >= self.layout.runs_per_checkpoint()
    }

    /// Whether some records have to wait for the space that a checkpoint will free.
    pub(crate) fn overflows_journal(&self, state: &State) -> bool {
        state.head.offset - state.tail > self.layout.journal_blocks
    }

    /// Checkpoints everything taken so far, and returns the root. No write may be staged.
    ///
    /// The first call also carries out the replay: writes after `floor` whose data never reached
    /// the disk are dropped, and those up to it are kept as damaged blocks.
    pub async fn settle(&self, floor: WriteIndex) -> Result<Digest, StoreError> {
        if self.state.lock().replay.is_some() {
            // What replay read may have come from the disk's cache.
            self.sync().await?;
        }
        {
            let mut state = self.state.lock();
            if state.has_unread_journal() && !state.syncing {
                return Err(StoreError::Unread);
            }
            if let Some(replay) = state.replay.take() {
                (state.overlay, state.standing) = replay.resolve(floor);
                // A new chain. Otherwise the old superblock would lead through the dropped writes
                // to the records that follow, and bring those writes back.
                state.head = Cursor { link: Digest(random(&*self.runtime)), ..replay.end };
                state.journaled = replay.end.sequence;
                state.rewrite(replay.copies);
                state.cut();
                self.signals.place.notify();
                self.signals.checkpoint.notify();
            }
        }
        self.begin_checkpoint();
        self.checkpoints_done().await?;
        Ok(self.last_checkpoint().1)
    }

    /// Has everything taken so far checkpointed, on this node alone. No write may be staged.
    pub fn begin_checkpoint(&self) {
        let mut state = self.state.lock();
        if state.head.offset != state.last_cut {
            state.cut();
            self.signals.checkpoint.notify();
        }
    }

    /// Keeps the pages of the checkpoint at `index`, which is the primary's committed one, by
    /// staying at most one checkpoint ahead. A primary that loses a page can use no other version.
    /// With `None`, checkpoints go on freely.
    pub fn keep_checkpoint(&self, index: Option<WriteIndex>) {
        let mut state = self.state.lock();
        if !state.cuts.is_empty() && index.is_some_and(|kept| state.root.position.index > kept) {
            tracing::trace!(mark = "checkpoint-waits-for-the-primary");
        }
        if std::mem::replace(&mut state.kept, index) != index {
            self.signals.checkpoint.notify();
        }
    }

    /// Waits for the checkpoints that have begun, unless one finds a page missing. They no longer
    /// wait for the primary's.
    pub async fn checkpoints_done(&self) -> Result<(), StoreError> {
        self.keep_checkpoint(None);
        let (target, failures) = {
            let state = self.state.lock();
            // An attempt that is under way began with older rules and sources, so its failure
            // does not count.
            (
                state.checkpoints + state.cuts.len() as u64,
                state.failed_merges + u64::from(state.missing_page.is_some()),
            )
        };
        let signal = &self.signals.checkpoint;
        self.wait(signal, |state| state.checkpoints >= target || state.failed_merges > failures)
            .await?;
        if self.state.lock().checkpoints >= target { Ok(()) } else { Err(StoreError::PageMissing) }
    }

    /// Makes durable all that it can, before a stop. Nothing may be added afterwards. If the journal
    /// has no room for the last batches, it returns the position that the disk ends at.
    pub async fn finish(&self) -> Result<Option<Position>, StoreError> {
        let deadline = self.runtime.now() + LAST_TRIES;
        // The journal is enough, so a checkpoint that lacks a page does not matter, unless records
        // are waiting for the space that it would free.
        while self.checkpoints_done().await == Err(StoreError::PageMissing) && self.health().is_full
        {
            if self.disk.read_error().is_none() || self.runtime.now() > deadline {
                return self.finish_short().await;
            }
        }
        let last = self.state.lock().head.sequence;
        self.make_durable(last).await.map(|()| None)
    }

    async fn finish_short(&self) -> Result<Option<Position>, StoreError> {
        tracing::trace!(mark = "stop-with-a-full-journal");
        let (last, end) = {
            let state = self.state.lock();
            let room = state.tail + self.layout.journal_blocks;
            match state.unjournaled.iter().find(|record| record.end.offset > room) {
                Some(left) => {
                    (Sequence(left.end.sequence.0 - 1), Some(left.batch.header().previous))
                }
                None => (state.head.sequence, None),
            }
        };
        self.make_durable(last).await.map(|()| end)
    }

    /// Notes on the disk that the ballot of that `opening` batch has been activated, so that it no
    /// longer ranks as its parent.
    pub async fn confirm_opening(&self, opening: Position) -> Result<(), StoreError> {
        self.checkpoints_done().await?;
        let confirm = |standing: &mut Standing| {
            if standing.head.position == opening {
                standing.parent = None;
            }
        };
        self.update_superblock(|superblock| confirm(&mut superblock.standing)).await?;
        confirm(&mut self.state.lock().standing);
        Ok(())
    }

    pub async fn replace_marks(&self, marks: Vec<FinalMark>) -> Result<(), StoreError> {
        self.update_superblock(|superblock| superblock.marks = marks).await
    }

    /// Takes up space that has been added to the disk, and returns the new capacity.
    pub async fn resize(&self) -> Result<u64, StoreError> {
        let blocks = self.disk.blocks().map_err(|error| self.fail(error))?;
        if blocks > self.state.lock().disk_blocks {
            self.update_superblock(|_| self.state.lock().disk_blocks = blocks).await?;
        }
        Ok(self.capacity())
    }

    pub(crate) async fn write_checkpoints(self: Arc<Self>) {
        let signal = &self.signals.checkpoint;
        while self.wait(signal, |state| state.may_merge()).await.is_ok() {
            if self.write_checkpoint().await == Err(StoreError::PageMissing) {
                timeout(&*self.runtime, PAGE_RETRY, self.wait(signal, |state| state.syncing)).await;
            }
        }
    }

    async fn write_checkpoint(&self) -> Result<(), StoreError> {
        let _writer = self.tree_writer.lock().await;
        let (cut, root, stake) = {
            let state = self.state.lock();
            let stake = if state.syncing { Stake::Overwritten } else { state.stake };
            (state.cuts[0].clone(), state.root, stake)
        };
        let merged = match cut.overlay.runs() {
            0 => Ok(root.hash),
            _ => self.tree.merge(root, (PageId::ROOT, root.hash), &cut.overlay, stake).await,
        };
        let hash = match merged {
            Ok(hash) => hash,
            Err(MergeError::Disk(error)) => return Err(self.fail(error)),
            Err(MergeError::Missing(missing)) => {
                tracing::trace!(mark = "merge-lacks-a-page");
                self.tree.conclude(false);
                let mut state = self.state.lock();
                state.missing_page = Some(missing);
                state.failed_merges += 1;
                self.signals.checkpoint.notify();
                return Err(StoreError::PageMissing);
            }
        };
        self.wait_until_placed(cut.cursor.sequence).await?;
        self.commit_root(hash, cut.standing, cut.cursor, |_| {}).await?;

        // Until here readers saw the new root under the old overlay, which changes nothing.
        let mut state = self.state.lock();
        state.cuts.pop_front();
        state.checkpoints += 1;
        state.missing_page = None;
        state.linked = true;
        self.signals.checkpoint.notify();
        Ok(())
    }

    /// Syncs the pages and data beneath `hash`, and then makes it the checkpoint.
    pub(crate) async fn commit_root(
        &self,
        hash: Digest,
        standing: Standing,
        cursor: Cursor,
        also: impl FnOnce(&mut Superblock) + Send,
    ) -> Result<(), StoreError> {
        self.sync().await?;
        self.update_superblock(|superblock| {
            (superblock.root, superblock.standing, superblock.cursor) = (hash, standing, cursor);
            also(superblock);
        })
        .await?;
        {
            let mut state = self.state.lock();
            state.root = Root { hash, position: standing.head.position };
            state.tail = cursor.offset;
        }
        self.tree.conclude(true);
        self.signals.journal.notify();
        Ok(())
    }

    pub(crate) async fn update_superblock(
        &self,
        change: impl FnOnce(&mut Superblock) + Send,
    ) -> Result<(), StoreError> {
        let mut superblock = self.superblock.lock().await;
        self.state.lock().check()?;
        change(&mut superblock);
        superblock.generation = superblock.generation.saturating_add(1);
        let disk_blocks = self.state.lock().disk_blocks;
        superblock
            .write(&*self.disk, &self.keys, disk_blocks)
            .await
            .map_err(|error| self.fail(error))
    }
}
