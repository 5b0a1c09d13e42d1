//! All that the store's one lock guards, and the steps that change several parts of it at once.
//!
//! A batch passes four points, each of which is a prefix of the batches before it:
//! *taken* (in memory), *journaled* (its journal record is durable), *placed* (its data is written
//! in place) and *durable* (and synced).
//!
//! Invariant: after a failed write or sync, nothing is ever again reported as held (R4).

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rbc_crypto::{Batch, Cipher, Extent, Keys};
use rbc_types::{FinalMark, MAX_BLOCKS, Offer, Position, Runtime, Standing, WriteIndex};

use crate::absent::AbsentPages;
use crate::damage::Damage;
use crate::journal::Journal;
use crate::journal_record::Cursor;
use crate::leaves::Leaves;
use crate::replay::Replay;
use crate::signals::{Signals, Wake};
use crate::superblock::Superblock;
use crate::tree::{Root, Stake, Tree};
use crate::write_back::WriteBack;
use crate::{Layout, Sequence, StoreError};

pub(crate) struct State {
    leaves: Leaves,
    journal: Journal,
    write_back: WriteBack,
    damage: Damage,

    signals: Arc<Signals>,
    layout: Layout,
    disk_blocks: u64,
    standing: Standing,
    marks: Vec<FinalMark>,
    /// Present from opening until `settle`.
    replay: Option<Replay>,
    /// Whether the superblock leads to the journal's head, so that a new batch would be found.
    linked: bool,
    syncing: bool,
    stake: Stake,
    duty: Duty,
    /// No scrub has filled the cache yet.
    is_cold: bool,
    failure: Option<Arc<str>>,
    /// Only [`Health`] reads these.
    copied_blocks: u64,
    progress: f64,
}

/// What the node is doing. It decides only which requests to the disk go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Following,
    Serving,
    /// It serves reads, and writes wait for a ballot.
    Paused,
}

/// Counts for operators, since the process started.
#[derive(Clone, Debug, Default)]
pub struct Health {
    pub failure: Option<Arc<str>>,
    /// Why a read failed, until a scrub has read the whole copy without that happening.
    pub read_error: Option<Arc<str>>,
    /// How long the oldest request to the disk has waited.
    pub request_age: Duration,
    /// How often a block or a page has failed verification.
    pub integrity_failures: u64,
    pub repaired_blocks: u64,
    pub damaged_blocks: u64,
    /// A checkpoint is waiting for a tree page from another node.
    pub awaits_page: bool,
    /// The journal is full, so new batches wait for a checkpoint.
    pub is_full: bool,
    /// Blocks fetched by tree comparisons.
    pub copied_blocks: u64,
    /// How far through the volume the running tree comparison or scrub is, from 0 to 1.
    pub progress: f64,
}

impl State {
    pub(crate) fn new(
        superblock: &Superblock,
        replay: Replay,
        disk_blocks: u64,
        buffer_bytes: u64,
        signals: Arc<Signals>,
    ) -> Self {
        let root = Root { hash: superblock.root, position: superblock.standing.head.position };
        Self {
            leaves: Leaves::new(root, signals.clone()),
            journal: Journal::new(superblock.layout(), superblock.cursor, signals.clone()),
            write_back: WriteBack::new(buffer_bytes, superblock.cursor.sequence, signals.clone()),
            damage: Damage::default(),
            signals,
            layout: superblock.layout(),
            disk_blocks,
            standing: replay.standing(),
            marks: superblock.marks.clone(),
            replay: Some(replay),
            linked: false,
            syncing: superblock.syncing,
            stake: Stake::Alone,
            duty: Duty::Following,
            is_cold: true,
            failure: None,
            copied_blocks: 0,
            progress: 0.0,
        }
    }

    pub(crate) fn leaves(&self) -> &Leaves {
        &self.leaves
    }

    pub(crate) fn leaves_mut(&mut self) -> &mut Leaves {
        &mut self.leaves
    }

    pub(crate) fn journal(&self) -> &Journal {
        &self.journal
    }

    pub(crate) fn journal_mut(&mut self) -> &mut Journal {
        &mut self.journal
    }

    pub(crate) fn write_back(&self) -> &WriteBack {
        &self.write_back
    }

    pub(crate) fn write_back_mut(&mut self) -> &mut WriteBack {
        &mut self.write_back
    }

    pub(crate) fn damage(&self) -> &Damage {
        &self.damage
    }

    pub(crate) fn damage_mut(&mut self) -> &mut Damage {
        &mut self.damage
    }

    pub(crate) fn set_progress(&mut self, progress: f64) {
        self.progress = progress;
    }

    /// Counts the `blocks` that a tree comparison has fetched, and a `share` of its progress.
    pub(crate) fn note_copied(&mut self, blocks: u64, share: f64) {
        self.copied_blocks += blocks;
        self.progress = (self.progress + share).min(1.0);
    }

    pub(crate) fn standing(&self) -> Standing {
        self.standing
    }

    pub(crate) fn marks(&self) -> Vec<FinalMark> {
        self.marks.clone()
    }

    pub(crate) fn set_marks(&mut self, marks: Vec<FinalMark>) {
        self.marks = marks;
    }

    pub(crate) fn replay(&self) -> Option<&Replay> {
        self.replay.as_ref()
    }

    pub(crate) fn disk_blocks(&self) -> u64 {
        self.disk_blocks
    }

    pub(crate) fn grow(&mut self, disk_blocks: u64) {
        self.disk_blocks = disk_blocks;
    }

    pub(crate) fn stake(&self) -> Stake {
        if self.syncing { Stake::Overwritten } else { self.stake }
    }

    pub(crate) fn set_followed(&mut self, is_followed: bool) {
        self.stake = if is_followed { Stake::Followed } else { Stake::Alone };
    }

    pub(crate) fn set_duty(&mut self, duty: Duty) {
        self.duty = duty;
    }

    pub(crate) fn take_cold(&mut self) -> bool {
        std::mem::take(&mut self.is_cold)
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.duty != Duty::Following
    }

    /// Whether clients wait for background work, or soon will.
    pub(crate) fn is_pressed(&self) -> bool {
        self.duty == Duty::Paused
            || self.write_back.is_awaited()
            || self.write_back.is_crowded()
            || self.journal.is_short_of_space()
            || self.leaves.merges_lag(self.layout)
    }

    pub(crate) fn check(&self) -> Result<(), StoreError> {
        self.failure.clone().map_or(Ok(()), |reason| Err(StoreError::Disk(reason)))
    }

    /// Notes that a write or sync failed, for good.
    pub(crate) fn fail(&mut self, error: io::Error) -> StoreError {
        let reason = self.failure.get_or_insert_with(|| error.to_string().into()).clone();
        self.signals.notify_all();
        StoreError::Disk(reason)
    }

    /// The root, unless the copy is failed, or not yet one whose blocks can be checked against it.
    pub(crate) fn settled_root(&self) -> Result<Root, StoreError> {
        self.check()?;
        (self.linked && !self.syncing).then(|| self.leaves.root()).ok_or(StoreError::Recovering)
    }

    /// Whether the leaves say what this copy holds. Before a replay they are the checkpoint's, against
    /// which every later write looks like damage, and an older block like its repair.
    pub(crate) fn has_current_leaves(&self) -> bool {
        self.replay.is_none() && !self.syncing
    }

    pub(crate) fn offer(&self) -> Option<Offer> {
        let held = self.replay().map_or(self.standing.head.position.index, Replay::held);
        (!self.syncing && self.failure.is_none()).then_some(Offer { standing: self.standing, held })
    }

    /// Without what the disk and the integrity log know.
    pub(crate) fn health(&self) -> Health {
        Health {
            failure: self.failure.clone(),
            repaired_blocks: self.damage.repairs(),
            damaged_blocks: self.damage.count(),
            awaits_page: self.leaves.missing_page().is_some(),
            is_full: self.journal.overflows(),
            copied_blocks: self.copied_blocks,
            progress: self.progress,
            ..Health::default()
        }
    }

    pub(crate) fn stage(&mut self, extent: &Extent) {
        self.leaves.stage(extent);
        self.damage.clear(&extent.blocks);
        self.write_back.stage(extent.blocks.start, &extent.data);
        if extent.leaves.is_empty() {
            self.write_back.free(extent.blocks.clone(), Some(self.journal.head().sequence));
        }
    }

    /// Hands the placer a few discards. False if none is due.
    pub(crate) fn queue_discards(&mut self) -> bool {
        self.settled_root().is_ok() && self.write_back.queue_discards(self.journal.journaled())
    }

    /// Takes a batch from another node, if it continues this copy.
    pub(crate) fn apply(
        &mut self,
        keys: &Keys,
        tree: &Tree,
        batch: Arc<Batch>,
    ) -> Result<Sequence, StoreError> {
        self.settled_root()?;
        batch.after(&self.standing).ok_or(StoreError::OutOfOrder)?;
        let capacity = self.layout.capacity(self.disk_blocks);
        if batch.extents().iter().any(|extent| extent.blocks.end > capacity) {
            return Err(StoreError::OutOfRange);
        }
        // A copy that follows another would come to differ from it by giving up a page.
        if batch.header().opens_from.is_none() && self.damage.take_waiver() {
            tree.absent(AbsentPages::revoke_waivers);
        }
        batch.extents().iter().for_each(|extent| self.stage(extent));
        Ok(self.append(keys, batch, false))
    }

    /// Takes a batch whose extents have been staged.
    pub(crate) fn append(&mut self, keys: &Keys, batch: Arc<Batch>, urgent: bool) -> Sequence {
        self.standing = batch.after(&self.standing).expect("the primary continues its own chain");
        self.leaves.take_staged(batch.extents().len());
        let flagged = batch.header().checkpoint;
        let record = self.journal.push(keys, self.write_back.durable(), batch, urgent);
        self.write_back.admit(record);
        // A journal record takes at most a quarter, so the primary's flag comes first unless its
        // journal is larger. A checkpoint of its own would give this copy pages that no other has.
        if flagged || self.journal.unfrozen_blocks() >= self.layout.journal_blocks * 2 / 3 {
            self.begin_checkpoint();
        }
        if (self.journal.has_lone_record() && !urgent) || self.write_back.is_crowded() {
            self.signals.notify(Wake::Journal);
        }
        self.journal.head().sequence
    }

    pub(crate) fn checkpoint_is_due(&self) -> bool {
        self.journal.unfrozen_blocks() >= self.layout.journal_blocks / 3
            || self.leaves.checkpoint_is_due(self.layout)
    }

    pub(crate) fn begin_checkpoint(&mut self) {
        if self.journal.unfrozen_blocks() > 0 {
            self.leaves.freeze(None, self.standing, self.journal.freeze());
        }
    }

    /// Drops the frozen overlay whose checkpoint has been completed.
    pub(crate) fn end_checkpoint(&mut self) {
        self.linked = true;
        self.leaves.end_merge(None);
    }

    /// Carries out the replay, unless that has been done, and begins its checkpoint.
    pub(crate) fn settle(
        &mut self,
        floor: WriteIndex,
        runtime: &dyn Runtime,
    ) -> Result<(), StoreError> {
        if self.has_unread_journal() && !self.syncing {
            return Err(StoreError::Unread);
        }
        if let Some(replay) = self.replay.take() {
            let (overlay, standing) = replay.resolve(floor);
            let (end, copies) = replay.into_rest(&overlay);
            self.standing = standing;
            // A new chain. Otherwise the old superblock would lead through the dropped writes
            // to the journal records that follow, and bring those writes back.
            self.journal.begin_chain(end.relink(runtime));
            self.write_back.rewrite(end.sequence, copies);
            self.leaves.freeze(Some(overlay), standing, self.journal.freeze());
        }
        Ok(())
    }

    /// Offers the replay another node's version of `block`. True if it was of use.
    pub(crate) fn adopt(&mut self, cipher: &Cipher, block: u64, sealed: &[u8]) -> bool {
        self.replay.as_mut().is_some_and(|replay| replay.adopt(cipher, block, sealed))
    }

    pub(crate) fn has_unread_journal(&self) -> bool {
        self.replay().is_some_and(Replay::is_partial)
    }

    /// Takes a second reading of the journal, if it found more and the first is not yet replayed.
    pub(crate) fn reconsider(&mut self, again: Replay) {
        if self.replay().is_some_and(|first| again.is_better_than(first)) {
            tracing::trace!(mark = "journal-read-again");
            (self.standing, self.replay) = (again.standing(), Some(again));
        }
    }

    pub(crate) fn confirm_opening(&mut self, opening: Position) {
        confirm(&mut self.standing, opening);
    }

    pub(crate) fn begin_syncing(&mut self) {
        self.syncing = true;
    }

    /// Goes on as the copy that a tree comparison has made.
    pub(crate) fn end_syncing(&mut self, standing: Standing, head: Cursor) {
        (self.standing, self.syncing) = (standing, false);
        self.journal.begin_chain(head);
        self.damage.clear(&(0..MAX_BLOCKS));
    }

    /// Queues good copies of single blocks, whose leaves are current and durable.
    pub(crate) fn repair(&mut self, blocks: Vec<(u64, Bytes)>) {
        blocks.iter().for_each(|(block, _)| self.damage.repair(*block));
        self.write_back.rewrite(self.journal.journaled(), blocks);
    }

    pub(crate) fn is_flawed(&self, tree: &Tree) -> bool {
        self.has_unread_journal()
            || (self.leaves.missing_page().is_some() && self.stake == Stake::Followed)
            || self.damage.first_contested().is_some()
            || tree.absent(|absent| absent.needed().next().is_some())
    }

    pub(crate) fn waive(&mut self, tree: &Tree) {
        self.damage.waive();
        self.replay.iter_mut().for_each(Replay::waive);
        tree.absent(|absent| absent.waive(|id| self.damage.touches(id.span())));
    }
}

/// A standing at the `opening` batch of an active ballot no longer ranks as its parent.
pub(crate) fn confirm(standing: &mut Standing, opening: Position) {
    if standing.head.position == opening {
        standing.parent = None;
    }
}
