//! The primary's data path: the block device that front ends serve. It waits for what its [`Leader`] says.
//!
//! Invariants:
//! - A write is sealed on the caller's thread, outside every lock. Then, in one step, it takes its
//!   index, becomes readable and joins the open batch.
//! - A read completes only while the lease lasts (R17).
//! - A failed volume stays failed (R7, R12). A new term as primary is a new volume.

mod steering;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use rbc_crypto::{Extent, LEAF_BYTES};
use rbc_recovery::{Configuration, Lease, Origin, Record, Written};
use rbc_replication::{Barrier, Flush, FlushRule, Leader, MAX_EXTENT_BLOCKS, Window};
use rbc_store::{Duty, StoreError, Urgent};
use rbc_types::{
    BLOCK, BLOCK_BYTES, Ballot, BlockDevice, Blocks, DeviceError, MAX_REQUEST_BYTES, Mutex,
    Plaintext, Position, Reach, Signal, Stretch, Throttle, WriteIndex,
};

use super::error_log::ErrorLog;
use super::tap::Tap;
use crate::context::Context;
use crate::flush_waits::Waiting;

/// Writes that no flush has followed gather for this long before they are sent.
const LINGER: Duration = Duration::from_millis(3);
/// A checkpoint follows a write within this time, however few the writes.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(30);
/// One look at the lease serves the reads of this long, so that they need no lock.
const VOUCH_AHEAD: Duration = Duration::from_millis(10);
/// Writers are never slowed below this.
pub(super) const MIN_PACE_BYTES_PER_SECOND: u64 = 256 << 10;

pub struct Volume {
    cx: Arc<Context>,
    rule: FlushRule,
    origin: Origin,
    blocks: AtomicU64,
    /// Until this nanosecond, `state` would let a read complete. It changes only under that lock.
    vouched_until: AtomicU64,
    window: Arc<Mutex<Window>>,
    state: Mutex<State>,
    /// Slows writers so that a catch-up or a snapshot can overtake them.
    pace: Throttle,
    /// Held by a snapshot, a fill or a restart.
    pub(crate) job: Arc<tokio::sync::Mutex<()>>,
    /// An acknowledgement, an anchor or an activation came.
    progress: Signal,
    /// There is a batch to send, or credit to send it with.
    outgoing: Signal,
    anchor_wanted: Signal,
    opened_batch: Signal,
    errors: ErrorLog,
}

struct State {
    leader: Leader,
    lease: Lease,
    /// The last flush that has completed in this ballot, or else its opening batch.
    flushed: Position,
    /// Frames then say that this primary is not to be replaced.
    is_stopping: bool,
    winding_down: bool,
    /// A restart keeps the device, so the end of this volume is no news, and the primary is not to be spared.
    is_bequeathed: bool,
    failure: Option<String>,
    written_bytes: u64,
    wants_ballot: bool,
    /// When the first write since the last checkpoint came.
    dirty_since: Option<Duration>,
    /// What each [`Pacer`] asks for.
    paces: [Option<u64>; 2],
    tap: Option<Tap>,
}

#[derive(Clone, Copy)]
pub(super) enum Pacer {
    CatchUp,
    Snapshot,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    /// The batch is full or has waited long enough.
    Size,
    Flush,
    Checkpoint,
}

impl State {
    fn may_read_at(&self, time: Duration) -> bool {
        self.lease.lasts(time, self.leader.configuration())
    }
}

impl Volume {
    /// Why [`Self::job`] is not to be had.
    pub(crate) const BUSY: &str =
        "a snapshot, a restore or an import is under way; try again when it has ended";

    pub(crate) fn open(
        cx: &Arc<Context>,
        window: Arc<Mutex<Window>>,
        configuration: Configuration,
        record: &Record,
        parent: Reach,
    ) -> Arc<Self> {
        let block_on_backup_loss = cx.settings.block_on_backup_loss;
        let rule = FlushRule { commit: record.commit, block_on_backup_loss };
        let volume = Arc::new(Self {
            cx: cx.clone(),
            rule,
            origin: Origin::new(record, parent, configuration.ballot()),
            blocks: record.size().into(),
            vouched_until: 0.into(),
            state: Mutex::new(State {
                flushed: configuration.anchor,
                leader: lead(cx, &window, configuration, rule),
                lease: Lease::default(),
                is_stopping: false,
                winding_down: false,
                is_bequeathed: false,
                failure: None,
                written_bytes: 0,
                wants_ballot: false,
                dirty_since: None,
                paces: [None; 2],
                tap: None,
            }),
            window,
            pace: Throttle::default(),
            job: Arc::default(),
            progress: Signal::default(),
            outgoing: Signal::default(),
            anchor_wanted: Signal::default(),
            opened_batch: Signal::default(),
            errors: ErrorLog::new(cx.runtime.clone()),
        });
        cx.store.set_duty(Duty::Serving);
        cx.spawn(volume.clone().send_lingering_writes());
        volume.confirm_lease();
        volume
    }

    /// Why the device no longer works.
    pub fn failure(&self) -> Option<String> {
        self.state.lock().failure.clone()
    }

    /// Waits until the device has failed.
    pub async fn failed(&self) {
        self.cx.changed.wait_for(|| self.failure()).await;
    }

    /// The ballot that it serves in now.
    pub fn ballot(&self) -> Ballot {
        self.state.lock().leader.ballot()
    }

    pub fn configuration(&self) -> Configuration {
        self.state.lock().leader.configuration().clone()
    }

    /// The index of its last write.
    pub fn write_index(&self) -> WriteIndex {
        self.written().index
    }

    /// Stands for every write that has completed so far.
    pub fn written(&self) -> Written {
        let leader = &self.state.lock().leader;
        Written { ballot: leader.ballot(), index: leader.sequencer().last(), is_flushed: false }
    }

    /// Whether it is certain to have those writes, which an earlier device may have taken.
    pub fn has_kept(&self, written: Written) -> bool {
        self.origin.has_kept(written)
    }

    /// Whether a device whose `last` write was flushed may go on with this volume (R7).
    pub fn continues(&self, last: Written) -> bool {
        self.origin.continues(last)
    }

    /// Once the device has failed, a position that none of its flushes is beyond.
    pub(crate) fn last_flush(&self) -> Option<Position> {
        let state = self.state.lock();
        state.failure.is_some().then_some(state.flushed)
    }

    pub(crate) fn written_bytes(&self) -> u64 {
        self.state.lock().written_bytes
    }

    /// Holds writers to a rate, or lifts that.
    pub(super) fn set_pace(&self, pacer: Pacer, bytes_per_second: Option<u64>) {
        let paces = &mut self.state.lock().paces;
        paces[pacer as usize] = bytes_per_second;
        self.pace.set(paces.iter().flatten().copied().min());
    }

    /// While there is a tap, it is given every batch.
    pub(super) fn tap<T>(&self, work: impl FnOnce(&mut Option<Tap>) -> T) -> T {
        work(&mut self.state.lock().tap)
    }

    /// The size that the record had in this ballot.
    pub(crate) fn blocks(&self) -> u64 {
        self.blocks.load(Ordering::Relaxed)
    }

    pub(crate) fn may_read_at(&self, time: Duration) -> bool {
        self.state.lock().may_read_at(time)
    }

    pub(crate) fn extend_lease(&self, until: Duration) {
        if self.state.lock().lease.extend(until) {
            self.progress.notify();
        }
    }

    /// Extends the lease by the ledger's last answer.
    pub(crate) fn confirm_lease(&self) {
        let (cx, (record, asked)) = (&self.cx, self.cx.register.confirmed());
        let is_longer = self.with(|state| {
            // The record may have gained a node, and a lone primary's lease has no end.
            self.vouched_until.store(0, Ordering::SeqCst);
            state.lease.confirm(&record, cx.me.identity, asked + cx.timeouts.lease)
        });
        if is_longer {
            self.progress.notify();
        }
    }

    pub(crate) fn fail(&self, reason: &str) {
        let is_first = self.with(|state| {
            self.close_batch(state);
            let is_first = state.failure.is_none();
            state.failure.get_or_insert_with(|| reason.to_owned());
            self.vouched_until.store(0, Ordering::SeqCst);
            if is_first {
                self.cx.store.set_duty(Duty::Following);
            }
            is_first
        });
        if is_first {
            if !self.state.lock().is_bequeathed {
                tracing::warn!(event = "device_closed", "the device is closed: {reason}");
            }
            tracing::trace!(mark = reason);
            let Self { progress, outgoing, anchor_wanted, opened_batch, cx, .. } = self;
            for signal in [progress, outgoing, anchor_wanted, opened_batch, &cx.changed] {
                signal.notify();
            }
        }
    }

    /// Has every member checkpoint, unless nothing has been written since the last time.
    pub(crate) fn checkpoint(&self) {
        if self.state.lock().dirty_since.is_some() {
            self.force_checkpoint().ok();
        }
    }

    /// The same without that exception. It fails while writes are held back.
    pub(crate) fn force_checkpoint(&self) -> Result<(), StoreError> {
        self.with(|state| {
            if state.failure.is_some() || state.leader.is_paused() {
                return Err(StoreError::Recovering);
            }
            self.cut(state, Reason::Checkpoint);
            Ok(())
        })
    }

    /// The same, as soon as writes are not held back.
    pub(super) async fn cut_checkpoint(&self) -> Result<(), DeviceError> {
        let cut = |state: &mut State| {
            (!state.leader.is_paused()).then(|| drop(self.cut(state, Reason::Checkpoint)))
        };
        self.wait(&self.progress, cut).await
    }

    /// The chores of one tick.
    pub(crate) fn tend(&self) {
        let dirty_since = self.state.lock().dirty_since;
        if dirty_since.is_some_and(|since| self.cx.now() >= since + CHECKPOINT_INTERVAL) {
            self.checkpoint();
        }
        // No flush waits for this anchor. It only bounds what an accepted rollback can lose.
        let leader = &mut self.state.lock().leader;
        if !leader.configuration().anchors_flushes(self.rule.commit) {
            self.want_anchor(leader, self.cx.store.last_checkpoint().0);
        }
    }

    /// [`BlockDevice::read`] without its allocation, for a wrapper that makes one of its own.
    pub async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError> {
        let read = self.cx.store.read(self.transfer(offset, length)?).await;
        if !self.is_vouched_for() {
            Box::pin(self.vouch()).await?;
        }
        read.map_err(|error| {
            match error {
                StoreError::Damaged(block, cause) => self.errors.note(cause, Some(block)),
                other => self.errors.note(other.to_string(), None),
            }
            DeviceError::Damaged
        })
    }

    /// [`BlockDevice::write`] without its allocation.
    pub async fn write(&self, offset: u64, data: Plaintext, fua: bool) -> Result<(), DeviceError> {
        let length = data.expose().len();
        let mut blocks = self.transfer(offset, length)?;
        self.pace.admit(&*self.cx.runtime, length as u64).await;
        let (mut leaves, mut data) = self.cx.store.cipher().seal(blocks.start, data);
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

    /// Sets `blocks` to zeros, whether or not they are inside the device yet.
    pub(crate) async fn erase(&self, blocks: Blocks, flush: bool) -> Result<(), DeviceError> {
        self.submit(Some(Extent::zeros(blocks)), flush).await
    }

    /// Runs `work` under the lock. If it has cut a batch, the links are woken afterwards: under the
    /// lock, that would wake a thread only to have it sleep there.
    fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let before = state.leader.sequencer().head().index;
        let output = work(&mut state);
        if state.leader.sequencer().head().index != before {
            drop(state);
            self.outgoing.notify();
        }
        output
    }

    /// Waits on `signal` until `ready` gives a value, unless the device fails first.
    async fn wait<T>(
        &self,
        signal: &Signal,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T, DeviceError> {
        let mut check = |state: &mut State| match state.failure {
            Some(_) => Some(Err(DeviceError::Failed)),
            None => ready(state).map(Ok),
        };
        signal.wait_for(|| self.with(&mut check)).await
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
        let mut waiting = self.cx.flush_waits.begin(&*self.cx.runtime);
        if flush {
            waiting.turn_to(Barrier::Disk);
        }
        if !self.cx.store.has_room(1) {
            Box::pin(self.on_store(self.cx.store.room(1))).await?;
        }
        let take_index = |state: &mut State| {
            if !state.leader.admits(&self.window.lock()) {
                waiting.turn_to(if flush { Barrier::Backups } else { Barrier::Passed });
                return None;
            }
            if let Some(extent) = extent.take() {
                self.add(state, extent);
            }
            if !flush && state.leader.sequencer().is_full() {
                self.cut(state, Reason::Size);
            }
            Some(flush.then(|| self.cut(state, Reason::Flush)))
        };
        match self.wait(&self.progress, take_index).await? {
            Some((position, urgent)) => {
                Box::pin(self.complete_flush(position, urgent, waiting)).await
            }
            None => Ok(()),
        }
    }

    fn add(&self, state: &mut State, extent: Extent) {
        if state.leader.sequencer().is_empty() {
            state.dirty_since.get_or_insert_with(|| self.cx.now());
            self.opened_batch.notify();
        }
        state.written_bytes += extent.data.len() as u64;
        self.cx.store.stage(&extent);
        state.leader.push(extent);
    }

    fn close_batch(&self, state: &mut State) {
        if !state.leader.sequencer().is_empty() {
            self.cut(state, Reason::Size);
        }
    }

    /// Returns the batch's end and, if a flush is to wait for the disk, the means to.
    fn cut(&self, state: &mut State, reason: Reason) -> (Position, Option<Urgent<'_>>) {
        let store = &self.cx.store;
        let checkpoint = reason == Reason::Checkpoint || store.checkpoint_is_due();
        if checkpoint {
            state.dirty_since = None;
        }
        let batch = state.leader.cut(&self.cx.keys, checkpoint, &mut self.window.lock());
        state.tap.iter_mut().for_each(|tap| tap.take(&batch));
        let flush = Flush { position: batch.position(), is_held: false };
        if reason == Reason::Flush && state.leader.barrier(flush) == Barrier::Disk {
            return (flush.position, Some(store.append_urgent(batch)));
        }
        store.append(batch);
        (flush.position, None)
    }

    async fn complete_flush(
        &self,
        position: Position,
        urgent: Option<Urgent<'_>>,
        mut waiting: Waiting<'_>,
    ) -> Result<(), DeviceError> {
        let flush = Flush { position, is_held: urgent.is_some() };
        if let Some(urgent) = urgent {
            waiting.turn_to(Barrier::Disk);
            self.on_store(urgent.hold()).await?;
        }
        let has_passed = |State { leader, flushed, .. }: &mut State| {
            let barrier = leader.barrier(flush);
            waiting.turn_to(barrier);
            match barrier {
                Barrier::Passed => *flushed = position.max(*flushed),
                Barrier::Disk | Barrier::Blocked | Barrier::Backups => {}
                Barrier::Anchor => self.want_anchor(leader, position),
            }
            (barrier == Barrier::Passed).then_some(())
        };
        self.wait(&self.progress, has_passed).await
    }

    fn want_anchor(&self, leader: &mut Leader, position: Position) {
        if leader.want_anchor(position) {
            self.anchor_wanted.notify();
        }
    }

    /// Waits for the store, unless the device fails first. A failed disk fails the device (R4).
    async fn on_store(
        &self,
        work: impl Future<Output = Result<(), StoreError>>,
    ) -> Result<(), DeviceError> {
        tokio::select! {
            biased;
            done = work => done.map_err(|error| {
                self.fail(&error.to_string());
                DeviceError::Failed
            }),
            () = self.failed() => Err(DeviceError::Failed),
        }
    }

    async fn send_lingering_writes(self: Arc<Self>) {
        let open_batch = |State { leader, .. }: &mut State| {
            Some(leader.sequencer()).filter(|it| !it.is_empty()).map(|it| it.head())
        };
        while let Ok(head) = self.wait(&self.opened_batch, open_batch).await {
            self.cx.runtime.sleep(LINGER).await;
            self.with(|state| (open_batch(state) == Some(head)).then(|| self.close_batch(state)));
        }
    }

    /// Whether a read may complete without a look at the lease. Ask after the read: once the device
    /// has failed, the store may be someone else's backup.
    fn is_vouched_for(&self) -> bool {
        (self.cx.now().as_nanos() as u64) < self.vouched_until.load(Ordering::SeqCst)
    }

    /// Waits for the lease, where [`Volume::is_vouched_for`] does not settle it.
    async fn vouch(&self) -> Result<(), DeviceError> {
        let is_current = |state: &mut State| {
            let now = self.cx.now();
            if state.may_read_at(now + VOUCH_AHEAD) {
                self.vouched_until.store((now + VOUCH_AHEAD).as_nanos() as u64, Ordering::SeqCst);
            }
            state.may_read_at(now).then_some(())
        };
        self.wait(&self.progress, is_current).await.map_err(|_| self.closed())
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

/// Begins a ballot. Every member's disk holds all that came before it.
fn lead(cx: &Context, window: &Mutex<Window>, active: Configuration, rule: FlushRule) -> Leader {
    cx.store.set_followed(!active.backups.is_empty());
    window.lock().clear();
    Leader::new(active, rule, cx.settings.backlog_bytes, cx.now())
}

#[async_trait]
impl BlockDevice for Volume {
    fn size(&self) -> u64 {
        self.blocks() * BLOCK_BYTES
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError> {
        Self::read(self, offset, length).await
    }

    async fn write(&self, offset: u64, data: Plaintext, fua: bool) -> Result<(), DeviceError> {
        Self::write(self, offset, data, fua).await
    }

    async fn zero(&self, offset: u64, length: u64, fua: bool) -> Result<(), DeviceError> {
        self.erase(self.range(offset, length)?, fua).await
    }

    async fn map(&self, offset: u64, length: u64) -> Result<Vec<Stretch>, DeviceError> {
        let runs = self.cx.store.map(self.range(offset, length)?).await;
        if !self.is_vouched_for() {
            Box::pin(self.vouch()).await?;
        }
        let stretch = |(run, is_hole): (Blocks, _)| Stretch {
            length: (run.end - run.start) * BLOCK_BYTES,
            is_hole,
        };
        Ok(runs.into_iter().map(stretch).collect())
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        self.submit(None, true).await
    }
}
