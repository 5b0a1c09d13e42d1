//! The store's state, and how batches enter it.
//!
//! A batch passes four points, each of which is a prefix of the batches before it:
//! *committed* (in memory), *journaled* (its record is durable), *placed* (its data is written in
//! place) and *durable* (and synced).
//!
//! Invariants:
//! - A block is written in place only after a durable record names its new leaf (R3).
//! - A checkpoint is committed only when every batch in it is durable.
//! - After a failed write or sync, nothing is ever again reported as held (R4).

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use rbc_crypto::{Batch, Cipher, Extent, Keys};
use rbc_types::{
    BLOCK, Buffer, Digest, Disk, Durability, FinalMark, MAX_BLOCKS, Mutex, Offer, Position,
    RangeMap, Runtime, Signal, Standing, WriteIndex, random,
};

use crate::absent::AbsentPages;
use crate::checkpoint::Cut;
use crate::contents::signpost;
use crate::integrity::Integrity;
use crate::journal::{Cursor, JOURNAL_LIMITS, Record, addresses};
use crate::layout::split;
use crate::overlay::Overlay;
use crate::placer::Placement;
use crate::replay::Replay;
use crate::superblock::Superblock;
use crate::tree::{Missing, Root, Stake, Tree, ZERO};
use crate::watched::WatchedDisk;
use crate::{Layout, Source, Urgent};

/// One node's copy of a volume.
pub struct Store {
    pub(crate) disk: Arc<WatchedDisk>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) cipher: Arc<Cipher>,
    pub(crate) layout: Layout,
    pub(crate) buffer_limit: u64,
    pub(crate) tree: Tree,
    pub(crate) integrity: Integrity,
    pub(crate) state: Mutex<State>,
    pub(crate) signals: Signals,
    /// What the disk's superblocks say. Held while they are rewritten.
    pub(crate) superblock: tokio::sync::Mutex<Superblock>,
    /// Held from writing a tree page until the root above it is committed.
    pub(crate) tree_writer: tokio::sync::Mutex<()>,
    /// The kernel reports a failed sync to one caller only, so syncs take turns.
    pub(crate) syncer: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The budget of the tree's page cache.
    pub cache_bytes: u64,
    /// Writers wait while this much is not yet in place.
    pub buffer_bytes: u64,
    /// Used when formatting. A disk keeps the size that it was formatted with.
    pub journal_blocks: u64,
}

/// A batch's number on this disk. Unlike a write index, it never goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(pub(crate) u64);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the disk failed: {0}")]
    Disk(Arc<str>),
    /// The first block that could not be had, and why.
    #[error("block {0} cannot be read: {1}")]
    Damaged(u64, String),
    #[error("this disk's journal cannot be read just now")]
    Unread,
    #[error(
        "this copy is kept, because the one that would replace it is damaged where they differ; see `rbc recover` on the primary"
    )]
    SourceDamaged,
    #[error(
        "a checkpoint needs a tree page that this disk has lost and no other node has supplied"
    )]
    PageMissing,
    #[error("the batch does not continue this copy")]
    OutOfOrder,
    #[error("the request goes past the end of the disk, or is too large")]
    OutOfRange,
    #[error("this copy is being recovered")]
    Recovering,
    #[error("the copy from another node stopped: {0}")]
    Source(String),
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

#[derive(Default)]
pub(crate) struct Signals {
    pub(crate) journal: Signal,
    pub(crate) place: Signal,
    pub(crate) sync: Signal,
    pub(crate) checkpoint: Signal,
    /// A batch was journaled, placed or synced.
    pub(crate) progress: Signal,
    pub(crate) room: Signal,
}

pub(crate) struct State {
    pub(crate) standing: Standing,
    pub(crate) marks: Vec<FinalMark>,
    pub(crate) disk_blocks: u64,
    /// Present from opening until `settle`.
    pub(crate) replay: Option<Replay>,
    /// Whether the superblock leads to `head`, so that a new record would be found.
    pub(crate) linked: bool,
    pub(crate) syncing: bool,
    pub(crate) stake: Stake,

    pub(crate) root: Root,
    /// Frozen overlays that are waiting to be merged, oldest first.
    pub(crate) cuts: VecDeque<Arc<Cut>>,
    pub(crate) overlay: Overlay,
    pub(crate) checkpoints: u64,
    /// See [`Store::keep_checkpoint`].
    pub(crate) kept: Option<WriteIndex>,
    pub(crate) failed_merges: u64,
    pub(crate) missing_page: Option<Missing>,

    /// The newest ciphertext of each block that is not yet in place.
    pub(crate) buffer: RangeMap<Bytes>,
    pub(crate) buffered_bytes: u64,
    pub(crate) head: Cursor,
    /// The journal offsets of the newest cut and of the committed checkpoint.
    pub(crate) last_cut: u64,
    pub(crate) tail: u64,
    pub(crate) unjournaled: VecDeque<Record>,
    /// Records are on their way to the disk. The next ones wait for them.
    pub(crate) journaling: bool,
    pub(crate) unplaced: Vec<Placement>,
    /// Bytes that have ever entered the write-back buffer, less those still in it.
    pub(crate) retired_bytes: u64,
    /// Batches that are not durable and whose data is not in the journal.
    pub(crate) bulk: VecDeque<Sequence>,
    pub(crate) journaled: Sequence,
    pub(crate) placed: Sequence,
    pub(crate) durable: Sequence,
    pub(crate) journal_wanted: Sequence,
    pub(crate) place_wanted: Sequence,
    pub(crate) sync_wanted: Sequence,

    pub(crate) failure: Option<Arc<str>>,
    pub(crate) damaged: RangeMap<()>,
    /// Damaged blocks that another node has a version of, each with whether it is given up.
    pub(crate) contested: RangeMap<bool>,
    /// Whether the operator has given up pages since this copy last followed another.
    pub(crate) has_waived: bool,
    /// Whether a read has found new damage since `take_suspicion`.
    pub(crate) suspect: bool,
    pub(crate) repaired_blocks: u64,
    pub(crate) copied_blocks: u64,
    pub(crate) progress: f64,
}

impl Options {
    pub const DEFAULT: Self =
        Self { cache_bytes: 128 << 20, buffer_bytes: 32 << 20, journal_blocks: 12_288 };
}

impl Store {
    /// Reads the checkpoint and the journal, and writes nothing until [`Store::settle`]. A disk
    /// without an authentic superblock is formatted as an empty copy that claims nothing (R13).
    pub async fn open(
        disk: Arc<dyn Disk>,
        keys: Arc<Keys>,
        runtime: Arc<dyn Runtime>,
        options: Options,
    ) -> io::Result<Arc<Self>> {
        let disk = Arc::new(WatchedDisk::new(disk, runtime.clone()));
        let disk_blocks = disk.blocks()?;
        let superblock = match Superblock::read(&*disk, &keys).await? {
            Some(superblock) => superblock,
            None => format(&*disk, &keys, &*runtime, options.journal_blocks).await?,
        };
        let layout = Layout { journal_blocks: superblock.journal_blocks };
        let cipher = Arc::new(Cipher::new(keys.clone(), runtime.clone()));
        let replay = Replay::read(&*disk, &keys, &cipher, &superblock).await;
        let store = Arc::new(Self {
            tree: Tree::new(disk.clone(), layout, options.cache_bytes),
            integrity: Integrity::new(runtime.clone()),
            state: Mutex::new(State::new(&superblock, replay, disk_blocks)),
            superblock: superblock.into(),
            buffer_limit: options.buffer_bytes,
            signals: Signals::default(),
            tree_writer: ().into(),
            syncer: ().into(),
            disk,
            runtime,
            keys,
            cipher,
            layout,
        });
        store.runtime.spawn(Box::pin(store.clone().write_journal().map(drop)));
        store.runtime.spawn(Box::pin(store.clone().write_in_place()));
        store.runtime.spawn(Box::pin(store.clone().sync_on_demand()));
        store.runtime.spawn(Box::pin(store.clone().write_checkpoints()));
        store.runtime.spawn(Box::pin(store.clone().retry_flaws()));
        store.runtime.spawn(Box::pin(store.clone().reread_journal()));
        Ok(store)
    }

    pub fn cipher(&self) -> &Cipher {
        &self.cipher
    }

    /// The largest volume that fits, in blocks.
    pub fn capacity(&self) -> u64 {
        self.layout.capacity(self.state.lock().disk_blocks)
    }

    /// The newest batch taken, in memory. It outlives a failure of the disk.
    pub fn standing(&self) -> Standing {
        self.state.lock().standing
    }

    /// What this copy can supply: nothing once its disk has failed, or while it is overwritten.
    pub fn offer(&self) -> Option<Offer> {
        let state = self.state.lock();
        let held = state.replay.as_ref().map_or(state.standing.head.position.index, Replay::held);
        (!state.syncing && state.failure.is_none())
            .then_some(Offer { standing: state.standing, held })
    }

    /// The final marks that earlier processes left on this disk.
    pub fn marks(&self) -> Vec<FinalMark> {
        self.state.lock().marks.clone()
    }

    /// The position of the committed checkpoint, and its root.
    pub fn last_checkpoint(&self) -> (Position, Digest) {
        let root = self.state.lock().root;
        (root.position, root.hash)
    }

    pub fn health(&self) -> Health {
        let state = self.state.lock();
        Health {
            failure: state.failure.clone(),
            read_error: self.disk.read_error(),
            request_age: self.disk.request_age(),
            integrity_failures: self.integrity.failures(),
            repaired_blocks: state.repaired_blocks,
            damaged_blocks: state.damaged.covered(0..MAX_BLOCKS),
            awaits_page: state.missing_page.is_some(),
            is_full: self.overflows_journal(&state),
            copied_blocks: state.copied_blocks,
            progress: state.progress,
        }
    }

    /// Fails if this copy cannot go on following a primary: its disk has failed, or it lacks a
    /// page that will not come, so that only a tree comparison can mend it.
    pub fn can_follow(&self) -> Result<(), StoreError> {
        let state = self.state.lock();
        state.check()?;
        if state.missing_page.is_some_and(|missing| missing.is_everywhere) {
            Err(StoreError::PageMissing)
        } else {
            Ok(())
        }
    }

    /// Whether damage has turned up since the last call, so that there may be more.
    pub fn take_suspicion(&self) -> bool {
        self.tree.take_missed() | std::mem::take(&mut self.state.lock().suspect)
    }

    /// Sets the nodes that repairs ask, in order.
    pub fn set_sources(&self, sources: Vec<Arc<dyn Source>>) {
        self.tree.set_sources(sources);
    }

    /// The size of the write-back buffer.
    pub fn buffer_bytes(&self) -> u64 {
        self.buffer_limit
    }

    /// How many more bytes of batches fit in the write-back buffer.
    pub fn free_bytes(&self) -> u64 {
        self.buffer_limit.saturating_sub(self.state.lock().buffered_bytes)
    }

    /// Waits until [`Store::free_bytes`] is at least `bytes`, or half the buffer if that is less.
    pub async fn room(&self, bytes: u64) -> Result<(), StoreError> {
        let most = self.buffer_limit - bytes.min(self.buffer_limit / 2);
        self.wait(&self.signals.room, |state| state.buffered_bytes <= most).await
    }

    /// Makes a write readable. The next [`Store::append`] must contain it.
    pub fn stage(&self, extent: &Extent) {
        self.state.lock().stage(extent);
    }

    /// Takes a batch whose extents have been staged.
    pub fn append(&self, batch: Arc<Batch>) -> Sequence {
        self.append_own(batch, false)
    }

    /// The same for a batch that a flush waits for. No other thread is woken to journal it.
    pub fn append_urgent(self: &Arc<Self>, batch: Arc<Batch>) -> Urgent<'_> {
        Urgent::new(self, self.append_own(batch, true))
    }

    fn append_own(&self, batch: Arc<Batch>, urgent: bool) -> Sequence {
        let mut state = self.state.lock();
        let standing = batch.after(&state.standing).expect("the primary continues its own chain");
        self.enqueue(&mut state, standing, batch, urgent)
    }

    /// Takes a batch from another node, if it continues this copy.
    pub fn apply(&self, batch: Arc<Batch>) -> Result<Sequence, StoreError> {
        let mut state = self.state.lock();
        state.check()?;
        if !state.linked || state.syncing {
            return Err(StoreError::Recovering);
        }
        let standing = batch.after(&state.standing).ok_or(StoreError::OutOfOrder)?;
        let capacity = self.layout.capacity(state.disk_blocks);
        if batch.extents().iter().any(|extent| extent.blocks.end > capacity) {
            return Err(StoreError::OutOfRange);
        }
        // A copy that follows another would come to differ from it by giving up a page.
        if batch.header().opens_from.is_none() && std::mem::take(&mut state.has_waived) {
            self.tree.absent(AbsentPages::revoke_waivers);
        }
        batch.extents().iter().for_each(|extent| state.stage(extent));
        Ok(self.enqueue(&mut state, standing, batch, false))
    }

    fn enqueue(
        &self,
        state: &mut State,
        standing: Standing,
        batch: Arc<Batch>,
        urgent: bool,
    ) -> Sequence {
        let flagged = batch.header().checkpoint;
        state.buffered_bytes += batch.cost();
        let record = Record::new(&self.keys, self.layout, state.head, state.durable, batch, urgent);
        (state.standing, state.head) = (standing, record.end);
        if !record.inline && record.batch.data_blocks() > 0 {
            state.bulk.push_back(record.end.sequence);
        }
        state.unjournaled.push_back(record);
        // A record takes at most a quarter, so the primary's flag comes first unless its journal
        // is larger. A cut of its own would give this copy pages that no other has.
        if flagged || state.head.offset - state.last_cut >= self.layout.journal_blocks * 2 / 3 {
            state.cut();
            self.signals.checkpoint.notify();
        }
        if (state.unjournaled.len() == 1 && !urgent) || self.is_crowded(state) {
            self.signals.journal.notify();
        }
        state.head.sequence
    }

    /// Waits on `signal` until `ready`, unless the disk fails first.
    pub(crate) async fn wait(
        &self,
        signal: &Signal,
        mut ready: impl FnMut(&mut State) -> bool,
    ) -> Result<(), StoreError> {
        let check = || {
            let mut state = self.state.lock();
            state.check().map(|()| ready(&mut state).then_some(())).transpose()
        };
        signal.wait_for(check).await
    }

    /// Records that a write or sync failed, for good.
    pub(crate) fn fail(&self, error: io::Error) -> StoreError {
        let reason =
            self.state.lock().failure.get_or_insert_with(|| error.to_string().into()).clone();
        let Signals { journal, place, sync, checkpoint, progress, room } = &self.signals;
        [journal, place, sync, checkpoint, progress, room]
            .iter()
            .for_each(|signal| signal.notify());
        StoreError::Disk(reason)
    }
}

impl State {
    fn new(superblock: &Superblock, replay: Replay, disk_blocks: u64) -> Self {
        let Cursor { offset, sequence, .. } = superblock.cursor;
        Self {
            standing: replay.standing,
            marks: superblock.marks.clone(),
            disk_blocks,
            replay: Some(replay),
            linked: false,
            syncing: superblock.syncing,
            stake: Stake::Alone,
            root: Root { hash: superblock.root, position: superblock.standing.head.position },
            cuts: VecDeque::new(),
            overlay: Overlay::default(),
            checkpoints: 0,
            kept: None,
            failed_merges: 0,
            missing_page: None,
            buffer: RangeMap::default(),
            buffered_bytes: 0,
            head: superblock.cursor,
            last_cut: offset,
            tail: offset,
            unjournaled: VecDeque::new(),
            journaling: false,
            unplaced: Vec::new(),
            retired_bytes: 0,
            bulk: VecDeque::new(),
            journaled: sequence,
            placed: sequence,
            durable: sequence,
            journal_wanted: sequence,
            place_wanted: sequence,
            sync_wanted: sequence,
            failure: None,
            damaged: RangeMap::default(),
            contested: RangeMap::default(),
            has_waived: false,
            suspect: false,
            repaired_blocks: 0,
            copied_blocks: 0,
            progress: 0.0,
        }
    }

    pub(crate) fn check(&self) -> Result<(), StoreError> {
        self.failure.clone().map_or(Ok(()), |reason| Err(StoreError::Disk(reason)))
    }

    /// The root, unless the copy is failed, or not yet one whose blocks can be checked against it.
    pub(crate) fn settled_root(&self) -> Result<Root, StoreError> {
        self.check()?;
        if self.syncing || !self.linked { Err(StoreError::Recovering) } else { Ok(self.root) }
    }

    /// Every overlay, oldest first.
    pub(crate) fn overlays(&self) -> impl Iterator<Item = &Overlay> {
        self.cuts.iter().map(|cut| &cut.overlay).chain([&self.overlay])
    }

    fn stage(&mut self, extent: &Extent) {
        self.overlay.add(extent);
        self.damaged.remove(&extent.blocks);
        self.contested.remove(&extent.blocks);
        if !extent.data.is_empty() {
            self.buffer.insert(extent.blocks.clone(), extent.data.clone());
        }
    }
}

async fn format(
    disk: &dyn Disk,
    keys: &Keys,
    runtime: &dyn Runtime,
    journal_blocks: u64,
) -> io::Result<Superblock> {
    assert!(JOURNAL_LIMITS.contains(&journal_blocks), "unsupported journal size");
    let superblock = Superblock {
        generation: 0,
        journal_blocks,
        cursor: Cursor { offset: 0, sequence: Sequence(0), link: Digest(random(runtime)) },
        standing: Standing::default(),
        root: ZERO,
        syncing: false,
        marks: Vec::new(),
    };
    superblock.write(disk, keys, disk.blocks()?).await?;
    // In a sparse file or a thin volume, a first write allocates. Pay for that now, not in flushes.
    for piece in
        split(0..journal_blocks, 1024).flat_map(|piece| addresses(Layout { journal_blocks }, piece))
    {
        let mut zeros = Buffer::zeroed((piece.end - piece.start) as usize);
        let last = zeros.len() - BLOCK;
        let sign = signpost(keys);
        zeros[last..][..sign.len()].copy_from_slice(&sign);
        disk.write(piece.start, zeros.freeze(), Durability::Cached).await?;
    }
    disk.sync().await?;
    Ok(superblock)
}
