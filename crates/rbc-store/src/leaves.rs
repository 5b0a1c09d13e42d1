//! Where each block's current leaf is: in the newest overlay that has it, or else under the root.
//!
//! Invariants:
//! - A frozen overlay has whole batches, and no write that is only staged.
//! - Frozen overlays are merged in order, and each stays until the root has its leaves.

use std::collections::VecDeque;
use std::sync::Arc;

use rbc_crypto::{Extent, Leaf};
use rbc_types::{Blocks, Standing, WriteIndex};

use crate::journal_record::Cursor;
use crate::overlay::Overlay;
use crate::signals::{Signals, Wake};
use crate::tree::{Missing, Root};
use crate::{Layout, StoreError};

pub(crate) struct Leaves {
    signals: Arc<Signals>,
    root: Root,
    /// Waiting to be merged, oldest first.
    frozen: VecDeque<Arc<Frozen>>,
    overlay: Overlay,
    /// Extents in `overlay` whose batch has not been taken yet.
    staged: usize,
    /// See [`crate::Store::keep_checkpoint`].
    kept: Option<WriteIndex>,
    merges: Merges,
    missing_page: Option<Missing>,
}

/// The leaves that a checkpoint adds, exactly as they were at the end of one batch.
pub(crate) struct Frozen {
    pub(crate) overlay: Overlay,
    pub(crate) standing: Standing,
    pub(crate) cursor: Cursor,
}

/// Counts since the store was opened.
#[derive(Clone, Copy, Default)]
pub(crate) struct Merges {
    done: u64,
    failed: u64,
}

impl Leaves {
    pub(crate) fn new(root: Root, signals: Arc<Signals>) -> Self {
        let (frozen, overlay, merges) = Default::default();
        Self { signals, root, frozen, overlay, staged: 0, kept: None, merges, missing_page: None }
    }

    pub(crate) fn root(&self) -> Root {
        self.root
    }

    /// Every overlay, oldest first.
    pub(crate) fn overlays(&self) -> impl Iterator<Item = &Overlay> {
        self.frozen.iter().map(|frozen| &frozen.overlay).chain([&self.overlay])
    }

    /// Calls `visit` with the overlays' leaves inside `blocks`, by offset. The last one counts.
    pub(crate) fn each_recent(&self, blocks: &Blocks, mut visit: impl FnMut(usize, Leaf)) {
        for overlay in self.overlays().filter(|overlay| overlay.runs() > 0) {
            overlay.each_leaf(blocks, &mut visit);
        }
    }

    pub(crate) fn has_recent_data(&self, blocks: &Blocks) -> bool {
        self.overlays().any(|overlay| overlay.has_data_in(blocks.clone()))
    }

    /// The page that the last merge lacked, if it failed.
    pub(crate) fn missing_page(&self) -> Option<Missing> {
        self.missing_page
    }

    pub(crate) fn stage(&mut self, extent: &Extent) {
        self.overlay.add(extent);
        self.staged += 1;
    }

    /// Notes that a batch with this many `extents` has been taken.
    pub(crate) fn take_staged(&mut self, extents: usize) {
        assert_eq!(std::mem::take(&mut self.staged), extents, "a batch has the staged writes");
    }

    /// Freezes the open overlay, or the one that a replay has `rebuilt` in its place.
    pub(crate) fn freeze(&mut self, rebuilt: Option<Overlay>, standing: Standing, cursor: Cursor) {
        assert_eq!(self.staged, 0, "no write may be staged when a checkpoint begins");
        let overlay = rebuilt.unwrap_or_else(|| std::mem::take(&mut self.overlay));
        self.frozen.push_back(Arc::new(Frozen { overlay, standing, cursor }));
        self.signals.notify(Wake::Checkpoint);
    }

    pub(crate) fn checkpoint_is_due(&self, layout: Layout) -> bool {
        self.overlay.runs() >= layout.runs_per_checkpoint()
    }

    /// Whether writers are outrunning the merges, which leaves ever more for a recovery to redo.
    pub(crate) fn merges_lag(&self, layout: Layout) -> bool {
        let has_backlog =
            self.frozen.len() > 1 || self.overlay.runs() > layout.runs_per_checkpoint() / 4;
        has_backlog && self.may_merge() && self.missing_page.is_none()
    }

    /// A merge overwrites the pages of the checkpoint before the last completed one.
    pub(crate) fn may_merge(&self) -> bool {
        !self.frozen.is_empty() && self.kept.is_none_or(|kept| self.root.position.index <= kept)
    }

    pub(crate) fn keep(&mut self, index: Option<WriteIndex>) {
        if !self.frozen.is_empty() && index.is_some_and(|kept| self.root.position.index > kept) {
            tracing::trace!(mark = "checkpoint-waits-for-the-primary");
        }
        if std::mem::replace(&mut self.kept, index) != index {
            self.signals.notify(Wake::Checkpoint);
        }
    }

    pub(crate) fn oldest_frozen(&self) -> Arc<Frozen> {
        self.frozen[0].clone()
    }

    pub(crate) fn set_root(&mut self, root: Root) {
        self.root = root;
    }

    /// Ends a try at merging the oldest frozen overlay, which stays if a page was `missing`.
    pub(crate) fn end_merge(&mut self, missing: Option<Missing>) {
        self.missing_page = missing;
        if missing.is_some() {
            self.merges.failed += 1;
        } else {
            self.frozen.pop_front();
            self.merges.done += 1;
        }
        self.signals.notify(Wake::Checkpoint);
    }

    /// The counts once all that is frozen now has been merged. An attempt that is under way began
    /// with older rules and sources, so its failure does not count.
    pub(crate) fn goal(&self) -> Merges {
        let done = self.merges.done + self.frozen.len() as u64;
        Merges { done, failed: self.merges.failed + u64::from(self.missing_page.is_some()) }
    }

    /// `None` until the `goal` is reached or a merge on the way has failed.
    pub(crate) fn outcome(&self, goal: Merges) -> Option<Result<(), StoreError>> {
        if self.merges.done >= goal.done {
            return Some(Ok(()));
        }
        (self.merges.failed > goal.failed).then_some(Err(StoreError::PageMissing))
    }
}

#[cfg(test)]
mod tests {
    use rbc_types::{Digest, Position};

    use super::*;
    use crate::PageId;

    const MISSING: Missing = Missing { page: (PageId::ROOT, Digest([1; 32])), is_everywhere: true };

    /// With a checkpoint at index 10.
    fn leaves(frozen: usize) -> Leaves {
        let position = Position { index: WriteIndex(10), ..Position::default() };
        let mut leaves = Leaves::new(Root { hash: Digest::default(), position }, Arc::default());
        (0..frozen).for_each(|_| leaves.freeze(None, Standing::default(), Cursor::default()));
        leaves
    }

    #[test]
    fn a_merge_waits_while_it_would_overwrite_the_kept_checkpoint() {
        for (frozen, kept, may_merge) in
            [(0, None, false), (1, None, true), (1, Some(9), false), (1, Some(10), true)]
        {
            let mut leaves = leaves(frozen);
            leaves.keep(kept.map(WriteIndex));
            assert_eq!(leaves.may_merge(), may_merge, "{frozen} frozen, keeping {kept:?}");
        }
    }

    #[test]
    fn a_wait_for_two_merges_excuses_only_a_retry_that_was_under_way() {
        let (done, failed) = (None, Some(MISSING));
        let table: [(&[_], &[_], _); 6] = [
            (&[], &[done], None),
            (&[], &[done, done], Some(Ok(()))),
            (&[], &[failed], Some(Err(StoreError::PageMissing))),
            (&[failed], &[failed], None),
            (&[failed], &[failed, failed], Some(Err(StoreError::PageMissing))),
            (&[failed], &[failed, done, done], Some(Ok(()))),
        ];
        for (before, after, outcome) in table {
            let mut leaves = leaves(2);
            before.iter().for_each(|missing| leaves.end_merge(*missing));
            let goal = leaves.goal();
            after.iter().for_each(|missing| leaves.end_merge(*missing));
            assert_eq!(leaves.outcome(goal), outcome, "{before:?}, then {after:?}");
        }
    }

    #[test]
    #[should_panic(expected = "no write may be staged")]
    fn a_staged_write_is_never_frozen() {
        let mut leaves = leaves(0);
        leaves.stage(&Extent::zeros(0..1));
        leaves.freeze(None, Standing::default(), Cursor::default());
    }

    #[test]
    #[should_panic(expected = "a batch has the staged writes")]
    fn a_batch_cannot_leave_out_a_staged_write() {
        let mut leaves = leaves(0);
        leaves.stage(&Extent::zeros(0..1));
        leaves.take_staged(0);
    }
}
