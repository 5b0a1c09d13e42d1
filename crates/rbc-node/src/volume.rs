//! The primary's data path: the block device that front ends serve.
//!
//! Invariants:
//! - A write is sealed on the caller's thread, outside every lock. Then, in one step, it takes its
//!   index, becomes readable and joins the open batch.
//! - A flush completes only under its configuration's rule (R5), or because a later ballot of
//!   this primary was activated, which put everything before it on every member's disk.
//! - While paused for a ballot, nothing takes an index (R9).
//! - A read completes only while the lease lasts (R17).
//! - A failed volume stays failed (R7, R12). A new term as primary is a new volume.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::{Either, select};
use rbc_crypto::{Extent, Keys, LEAF_BYTES};
use rbc_recovery::{Commit, Configuration, Origin, Record, Written};
use rbc_replication::{Loss, MAX_EXTENT_BLOCKS, Quorum, Sequencer, Window};
use rbc_store::{Store, StoreError, Urgent};
use rbc_types::{
    BLOCK, BLOCK_BYTES, Ballot, BlockDevice, Blocks, DeviceError, MAX_REQUEST_BYTES, Mutex,
    Plaintext, Position, Reach, Runtime, Signal, Throttle, WriteIndex, timeout,
};

use crate::error_log::ErrorLog;
use crate::{Node, Settings};

/// Writes that no flush has followed gather for this long before they are sent.
const LINGER: Duration = Duration::from_millis(3);
/// A checkpoint follows a write within this time, however few the writes.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(30);

pub struct Volume {
    store: Arc<Store>,
    keys: Arc<Keys>,
    runtime: Arc<dyn Runtime>,
    settings: Settings,
    commit: Commit,
    blocks: AtomicU64,
    pub(crate) window: Arc<Mutex<Window>>,
    pub(crate) state: Mutex<VolumeState>,
    /// Slows writers so that a catch-up can overtake them.
    pub(crate) pace: Throttle,
    /// An acknowledgement, an anchor or an activation came.
    pub(crate) progress: Signal,
    /// There is a batch to send, or credit to send it with.
    pub(crate) outgoing: Signal,
    pub(crate) anchor_wanted: Signal,
    opened_batch: Signal,
    errors: ErrorLog,
    origin: Origin,
    /// The node's own signal.
    changed: Arc<Signal>,
}

pub(crate) struct VolumeState {
    pub(crate) configuration: Configuration,
    sequencer: Sequencer,
    pub(crate) quorum: Quorum,
    paused: bool,
    winding_down: bool,
    failure: Option<String>,
    /// What the ledger has, and what flushes want it to have.
    pub(crate) anchored: WriteIndex,
    pub(crate) to_anchor: Position,
    pub(crate) written_bytes: u64,
    /// The size that the record had in this ballot.
    pub(crate) recorded_blocks: u64,
    /// When the first write since the last checkpoint came.
    dirty_since: Option<Duration>,
    /// Until when reads may complete, unless there `is_alone` no other node.
    lease: Duration,
    is_alone: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    /// The batch is full or has waited long enough.
    Size,
    Flush,
    Checkpoint,
}

impl VolumeState {
    /// Whether the volume has no more use for ballots.
    pub(crate) fn is_closing(&self) -> bool {
        self.winding_down || self.failure.is_some()
    }

    fn may_read_at(&self, time: Duration) -> bool {
        time < self.lease || (self.is_alone && self.configuration.backups.is_empty())
    }
}

impl Volume {
    pub(crate) fn open(
        node: &Node,
        configuration: Configuration,
        record: &Record,
        parent: Reach,
    ) -> Arc<Self> {
        let (opening, blocks) = (configuration.anchor, record.blocks.unwrap_or_default());
        node.store.set_followed(!configuration.backups.is_empty());
        let state = VolumeState {
            sequencer: Sequencer::new(opening),
            quorum: Quorum::new(
                configuration.backups.len(),
                configuration.f,
                opening.index,
                node.runtime.now(),
            ),
            configuration,
            paused: false,
            winding_down: false,
            failure: None,
            anchored: opening.index,
            to_anchor: opening,
            written_bytes: 0,
            recorded_blocks: blocks,
            dirty_since: None,
            lease: Duration::ZERO,
            is_alone: false,
        };
        let volume = Arc::new(Self {
            store: node.store.clone(),
            keys: node.keys.clone(),
            runtime: node.runtime.clone(),
            settings: node.settings.clone(),
            commit: record.commit,
            origin: Origin::new(record, parent, opening.ballot),
            blocks: blocks.into(),
            window: node.window.clone(),
            state: Mutex::new(state),
            pace: Throttle::default(),
            progress: Signal::default(),
            outgoing: Signal::default(),
            anchor_wanted: Signal::default(),
            opened_batch: Signal::default(),
            errors: ErrorLog::new(node.runtime.clone()),
            changed: node.changed.clone(),
        });
        node.runtime.spawn(Box::pin(volume.clone().send_lingering_writes()));
        volume
    }

    /// Why the device no longer works.
    pub fn failure(&self) -> Option<String> {
        self.state.lock().failure.clone()
    }

    /// Waits until the device has failed.
    pub async fn failed(&self) {
        self.changed.wait_for(|| self.failure()).await;
    }

    /// The ballot that it serves in now.
    pub fn ballot(&self) -> Ballot {
        self.state.lock().configuration.ballot()
    }

    pub fn configuration(&self) -> Configuration {
        self.state.lock().configuration.clone()
    }

    /// The index of its last write.
    pub fn write_index(&self) -> WriteIndex {
        self.state.lock().sequencer.last()
    }

    /// Stands for every write that has completed so far.
    pub fn written(&self) -> Written {
        let state = self.state.lock();
        Written {
            ballot: state.configuration.ballot(),
            index: state.sequencer.last(),
            is_flushed: false,
        }
    }

    /// Whether it is certain to have those writes, which an earlier device may have taken.
    pub fn has_kept(&self, written: Written) -> bool {
        self.origin.has_kept(written)
    }

    pub(crate) fn may_read_at(&self, time: Duration) -> bool {
        self.state.lock().may_read_at(time)
    }

    pub(crate) fn extend_lease(&self, until: Duration) {
        let mut state = self.state.lock();
        if until > state.lease {
            state.lease = until;
            self.progress.notify();
        }
    }

    pub(crate) fn set_alone(&self, is_alone: bool) {
        self.state.lock().is_alone = is_alone;
    }

    /// The bytes that the backup called `name` has yet to acknowledge, if it is a member.
    pub(crate) fn lag_bytes(&self, name: &str) -> Option<u64> {
        let state = self.state.lock();
        let number = state.configuration.backups.iter().position(|backup| backup.name == name)?;
        Some(self.window.lock().bytes_after(state.quorum.acknowledged(number)))
    }

    pub(crate) fn blocks(&self) -> u64 {
        self.blocks.load(Ordering::Relaxed)
    }

    pub(crate) fn set_blocks(&self, blocks: u64) {
        self.blocks.fetch_max(blocks, Ordering::Relaxed);
    }

    pub(crate) fn fail(&self, reason: &str) {
        let mut state = self.state.lock();
        if state.failure.is_some() {
            return;
        }
        tracing::warn!(event = "device_closed", "the device is closed: {reason}");
        tracing::trace!(mark = reason);
        self.close_batch(&mut state);
        state.failure = Some(reason.to_owned());
        for signal in [
            &self.progress,
            &self.outgoing,
            &self.anchor_wanted,
            &self.opened_batch,
            &*self.changed,
        ] {
            signal.notify();
        }
    }

    pub(crate) fn drop_backups(&self, reason: &str) {
        let mut state = self.state.lock();
        for backup in 0..state.configuration.backups.len() {
            state.quorum.lose(backup, Loss::Left(reason.to_owned()));
        }
    }

    /// Holds back writes until [`Volume::resume`], and returns the last position before that.
    pub(crate) fn pause(&self) -> Position {
        let mut state = self.state.lock();
        self.close_batch(&mut state);
        state.paused = true;
        state.sequencer.head()
    }

    /// Goes on in a configuration that has just been activated.
    pub(crate) fn resume(&self, configuration: Configuration, blocks: u64) {
        let mut state = self.state.lock();
        state.recorded_blocks = blocks;
        self.store.set_followed(!configuration.backups.is_empty());
        let opening = configuration.anchor;
        state.sequencer = Sequencer::new(opening);
        state.quorum = Quorum::new(
            configuration.backups.len(),
            configuration.f,
            opening.index,
            self.runtime.now(),
        );
        (state.anchored, state.to_anchor) = (opening.index, opening);
        (state.configuration, state.paused) = (configuration, state.winding_down);
        self.window.lock().clear();
        self.progress.notify();
        self.outgoing.notify();
    }

    /// Takes no more writes, and gives the backups up to `limit` to receive the last of them.
    pub(crate) async fn wind_down(&self, limit: Duration) {
        self.checkpoint();
        self.state.lock().winding_down = true;
        let head = self.pause();
        let delivered = self.wait(&self.progress, |state| state.quorum.released() >= head.index);
        timeout(&*self.runtime, limit, delivered).await;
    }

    /// Has every member checkpoint, unless nothing has been written since the last time.
    pub(crate) fn checkpoint(&self) {
        if self.state.lock().dirty_since.is_some() {
            self.force_checkpoint().ok();
        }
    }

    /// The same without that exception. It fails while writes are held back.
    pub(crate) fn force_checkpoint(&self) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        if state.failure.is_some() || state.paused {
            return Err(StoreError::Recovering);
        }
        self.cut(&mut state, Reason::Checkpoint);
        self.outgoing.notify();
        Ok(())
    }

    /// The chores of one tick.
    pub(crate) fn tend(&self) {
        let dirty_since = self.state.lock().dirty_since;
        if dirty_since.is_some_and(|since| self.runtime.now() >= since + CHECKPOINT_INTERVAL) {
            self.checkpoint();
        }
        // No flush waits for this anchor. It only bounds what an accepted rollback can lose.
        let mut state = self.state.lock();
        if !state.configuration.anchors_flushes(self.commit) {
            self.want_anchor(&mut state, self.store.last_checkpoint().0);
        }
    }

    /// Sets `blocks` to zeros, whether or not they are inside the device yet.
    pub(crate) async fn erase(&self, blocks: Blocks, flush: bool) -> Result<(), DeviceError> {
        self.submit(Some(Extent::zeros(blocks)), flush).await
    }

    /// Waits on `signal` until `ready`, unless the device fails first.
    pub(crate) async fn wait(
        &self,
        signal: &Signal,
        mut ready: impl FnMut(&mut VolumeState) -> bool,
    ) -> Result<(), DeviceError> {
        let check = || {
            let mut state = self.state.lock();
            if state.failure.is_some() {
                Some(Err(DeviceError::Failed))
            } else {
                ready(&mut state).then_some(Ok(()))
            }
        };
        signal.wait_for(check).await
    }

    /// Forgets the batches that no member needs, and the members that need too many.
    pub(crate) fn release(&self, state: &mut VolumeState) {
        let mut window = self.window.lock();
        state.quorum.shed(|index| window.bytes_after(index) > 4 * self.settings.backlog_bytes);
        window.release(state.quorum.released());
    }

    /// The error for a request to a device that has failed.
    fn closed(&self) -> DeviceError {
        self.errors
            .note(format!("the device is closed: {}", self.failure().unwrap_or_default()), None);
        DeviceError::Failed
    }

    async fn submit(&self, extent: Option<Extent>, flush: bool) -> Result<(), DeviceError> {
        self.sequence(extent, flush).await.map_err(|_| self.closed())
    }

    async fn sequence(&self, mut extent: Option<Extent>, flush: bool) -> Result<(), DeviceError> {
        self.on_store(self.store.room(1)).await?;
        let mut cut = None;
        self.wait(&self.progress, |state| {
            if state.paused
                || self.window.lock().bytes_after(state.quorum.replicated())
                    >= self.settings.backlog_bytes
            {
                return false;
            }
            if let Some(extent) = extent.take() {
                self.add(state, extent);
            }
            if flush {
                cut = Some(self.cut(state, Reason::Flush));
            } else if state.sequencer.is_full() {
                cut = Some(self.cut(state, Reason::Size));
            }
            true
        })
        .await?;
        let Some((position, sequence)) = cut else { return Ok(()) };
        // Under the lock, this would wake a thread only to have it sleep on that.
        self.outgoing.notify();
        if flush { self.complete_flush(position, sequence).await } else { Ok(()) }
    }

    fn add(&self, state: &mut VolumeState, extent: Extent) {
        if state.sequencer.is_empty() {
            state.dirty_since.get_or_insert_with(|| self.runtime.now());
            self.opened_batch.notify();
        }
        state.written_bytes += extent.data.len() as u64;
        self.store.stage(&extent);
        state.sequencer.push(extent);
    }

    fn close_batch(&self, state: &mut VolumeState) {
        if !state.sequencer.is_empty() {
            self.cut(state, Reason::Size);
            self.outgoing.notify();
        }
    }

    fn cut(&self, state: &mut VolumeState, reason: Reason) -> (Position, Option<Urgent<'_>>) {
        let checkpoint = reason == Reason::Checkpoint || self.store.checkpoint_is_due();
        if checkpoint {
            state.dirty_since = None;
        }
        let batch = Arc::new(state.sequencer.cut(&self.keys, checkpoint));
        let position = batch.position();
        self.window.lock().push(batch.clone());
        state.quorum.advance(position.index);
        self.release(state);
        if reason == Reason::Flush && self.waits_for_disk(state) {
            return (position, Some(self.store.append_urgent(batch)));
        }
        self.store.append(batch);
        (position, None)
    }

    fn waits_for_disk(&self, state: &VolumeState) -> bool {
        self.commit != Commit::Memory || !state.configuration.is_replicated()
    }

    async fn complete_flush(
        &self,
        position: Position,
        sequence: Option<Urgent<'_>>,
    ) -> Result<(), DeviceError> {
        // The backups are already at work, so the two waits overlap.
        if let Some(urgent) = sequence {
            self.on_store(urgent.hold()).await?;
        }
        self.wait(&self.progress, |state| {
            let configuration = &state.configuration;
            if self.settings.block_on_backup_loss
                && configuration.f > 0
                && !configuration.is_replicated()
            {
                false
            } else if configuration.ballot() > position.ballot {
                true
            } else if state.quorum.replicated() < position.index {
                false
            } else if configuration.anchors_flushes(self.commit) {
                self.want_anchor(state, position);
                state.anchored >= position.index
            } else {
                true
            }
        })
        .await
    }

    fn want_anchor(&self, state: &mut VolumeState, position: Position) {
        if position.ballot == state.to_anchor.ballot && position.index > state.to_anchor.index {
            state.to_anchor = position;
            self.anchor_wanted.notify();
        }
    }

    /// Waits for the store, unless the device fails first. A failed disk fails the device (R4).
    async fn on_store(
        &self,
        work: impl Future<Output = Result<(), StoreError>>,
    ) -> Result<(), DeviceError> {
        // Unlike tokio's, this `select` always polls `work` at once, which an urgent batch needs.
        match select(pin!(work), pin!(self.failed())).await {
            Either::Left((done, _)) => done.map_err(|error| {
                self.fail(&error.to_string());
                DeviceError::Failed
            }),
            Either::Right(_) => Err(DeviceError::Failed),
        }
    }

    async fn send_lingering_writes(self: Arc<Self>) {
        while self.wait(&self.opened_batch, |state| !state.sequencer.is_empty()).await.is_ok() {
            let head = self.state.lock().sequencer.head();
            self.runtime.sleep(LINGER).await;
            let mut state = self.state.lock();
            if state.sequencer.head() == head {
                self.close_batch(&mut state);
            }
        }
    }

    /// Checks a request once, on entry.
    fn range(&self, offset: u64, length: u64) -> Result<Blocks, DeviceError> {
        if length == 0 || !offset.is_multiple_of(BLOCK_BYTES) || !length.is_multiple_of(BLOCK_BYTES)
        {
            return Err(DeviceError::Malformed);
        }
        let blocks = offset / BLOCK_BYTES..offset / BLOCK_BYTES + length / BLOCK_BYTES;
        if blocks.end > self.blocks() { Err(DeviceError::OutOfRange) } else { Ok(blocks) }
    }

    fn transfer(&self, offset: u64, length: usize) -> Result<Blocks, DeviceError> {
        if length > MAX_REQUEST_BYTES {
            Err(DeviceError::Malformed)
        } else {
            self.range(offset, length as u64)
        }
    }
}

#[async_trait]
impl BlockDevice for Volume {
    fn size(&self) -> u64 {
        self.blocks() * BLOCK_BYTES
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError> {
        let read = self.store.read(self.transfer(offset, length)?).await;
        // Checked afterwards: once the device has failed, the store may be someone else's backup.
        let is_current = |state: &mut VolumeState| state.may_read_at(self.runtime.now());
        self.wait(&self.progress, is_current).await.map_err(|_| self.closed())?;
        read.map_err(|error| {
            match error {
                StoreError::Damaged(block, cause) => self.errors.note(cause, Some(block)),
                other => self.errors.note(other.to_string(), None),
            }
            DeviceError::Damaged
        })
    }

    async fn write(&self, offset: u64, data: Plaintext, fua: bool) -> Result<(), DeviceError> {
        let length = data.expose().len();
        let mut blocks = self.transfer(offset, length)?;
        self.pace.admit(&*self.runtime, length as u64).await;
        let (mut leaves, mut data) = self.store.cipher().seal(blocks.start, data);
        while !blocks.is_empty() {
            let count = (blocks.end - blocks.start).min(MAX_EXTENT_BLOCKS);
            let extent = Extent {
                blocks: blocks.start..blocks.start + count,
                leaves: leaves.split_to(count as usize * LEAF_BYTES),
                data: data.split_to(count as usize * BLOCK),
            };
            blocks.start += count;
            self.submit(Some(extent), fua && blocks.is_empty()).await?;
        }
        Ok(())
    }

    async fn zero(&self, offset: u64, length: u64, fua: bool) -> Result<(), DeviceError> {
        self.erase(self.range(offset, length)?, fua).await
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        self.submit(None, true).await
    }
}
