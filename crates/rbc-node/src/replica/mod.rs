//! What every node is, the primary too: an acceptor with a copy of the volume.
//!
//! One lock makes each of these atomic:
//! - A promise, and failing the device of an older ballot (R12).
//! - Checking the promise, and taking a batch. So an answer covers all that was acknowledged before it.

pub(crate) mod follow;
pub(crate) mod join;

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::Batch;
use rbc_recovery::{
    Acceptor, BALLOT_MARGIN, Commit, Configuration, Record, Refusal, Report, Rollback,
};
use rbc_replication::Window;
use rbc_store::{MAX_MARKS, Sequence, Source, StoreError};
use rbc_types::{Ballot, FinalMark, Identity, Mutex, Position, Reach, Standing, WriteIndex};

use crate::context::Context;
use crate::peers::PeerSource;
use crate::{Frame, PeerError, Volume, WireBatch};

const POLICY_DROPPED: &str = "the ledger's record does not allow this node's attestation policy; give the node the present configuration or, to allow this one, run `rbc provision` with it";
/// A replay's answer stops once it has passed this cost, or that of a quarter of the backlog.
const MAX_REPLAY_BYTES: u64 = 1 << 20;
/// How often a failed disk is offered the final mark.
const MARK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stop goes on passing discards down, after its final mark. The rest keep their space.
const LAST_DISCARDS: Duration = Duration::from_secs(5);

pub(crate) struct Replica {
    cx: Arc<Context>,
    state: Mutex<State>,
    window: Arc<Mutex<Window>>,
    job: tokio::sync::Mutex<()>,
    /// Each stream of acknowledgements shares this until its last word has been sent.
    answering: Arc<tokio::sync::RwLock<()>>,
}

#[derive(Default)]
struct State {
    acceptor: Acceptor,
    /// The device of the present or last term as primary.
    volume: Option<Arc<Volume>>,
    /// The highest ballot that the ledger has given this process.
    proposed: Ballot,
    /// The ballot that it is asking the ledger for, which a rival may yet win.
    pending: Option<Ballot>,
    /// When someone else's ballot last raised the promise.
    rival_seen: Duration,
    /// The operator's consent to reopen from this copy.
    consent: Option<Rollback>,
    /// Why the process must end.
    dismissal: Option<String>,
    /// Counts streams from a primary. Only the newest may deliver batches.
    streams: u64,
    /// As a backup, when its primary was last heard.
    heard: Option<Duration>,
    /// What the last frame has said. It outlasts a ballot, in which the primary may be stopping.
    spare: Option<Identity>,
    /// While a tree comparison overwrites this disk, when it last made progress.
    copying: Option<Duration>,
    fetches: u64,
    /// Its copy has been seen to be of another history than the serving primary's.
    was_astray: bool,
}

/// The right to change the store for a ballot's step or a catch-up. There is one at a time.
pub(crate) struct Job<'a> {
    _turn: tokio::sync::MutexGuard<'a, ()>,
}

/// One stream of batches from the primary of `ballot`.
#[derive(Clone, Copy)]
pub(crate) struct Stream {
    ballot: Ballot,
    number: u64,
}

impl Replica {
    pub(crate) fn new(cx: &Arc<Context>) -> Arc<Self> {
        let (state, window, answering) = Default::default();
        Arc::new(Self { cx: cx.clone(), state, window, job: ().into(), answering })
    }

    pub(crate) async fn job(&self) -> Job<'_> {
        Job { _turn: self.job.lock().await }
    }

    pub(crate) fn acceptor(&self) -> Acceptor {
        self.state.lock().acceptor
    }

    pub(crate) fn check(&self, ballot: Ballot) -> Result<(), Refusal> {
        self.acceptor().check(ballot)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.acceptor().is_stopped()
    }

    /// The device, while this node is the primary and it works.
    pub(crate) fn volume(&self) -> Option<Arc<Volume>> {
        self.state.lock().volume.clone().filter(|volume| volume.failure().is_none())
    }

    pub(crate) fn report(&self) -> Report {
        let (store, state) = (&self.cx.store, self.state.lock());
        let usable = !matches!(store.can_follow(), Err(StoreError::Disk(_)));
        Report {
            node: self.cx.me.clone(),
            live: state.acceptor.has_opened().then(|| self.answer(&state)),
            marks: store.marks(),
            offer: store.offer(),
            is_flawed: store.is_flawed(),
            consent: state.consent,
            capacity: if usable { store.capacity() } else { 0 },
        }
    }

    /// No flush has completed beyond this. A primary whose disk has failed knows its last flush, and
    /// so need not answer with writes that no disk may have.
    fn answer(&self, state: &State) -> Standing {
        let mut standing = self.cx.store.standing();
        let flushed = self.last_flush(state);
        for reach in std::iter::once(&mut standing.head).chain(&mut standing.parent) {
            if let Some(flushed) = flushed.filter(|it| it.ballot == reach.position.ballot) {
                *reach = Reach::exactly(flushed);
            }
        }
        standing
    }

    /// Only of a primary whose disk has failed.
    fn last_flush(&self, state: &State) -> Option<Position> {
        let store = &self.cx.store;
        let has_failed = matches!(store.can_follow(), Err(StoreError::Disk(_)));
        let flushed = state.volume.as_ref().filter(|_| has_failed)?.last_flush();
        flushed.filter(|it| store.standing().within(it.ballot).is_some())
    }

    pub(crate) fn carry(&self, consent: Rollback) {
        self.state.lock().consent = Some(consent);
    }

    pub(crate) fn dismiss(&self, reason: String) {
        self.state.lock().dismissal.get_or_insert(reason);
        self.cx.changed.notify();
    }

    pub(crate) fn dismissal(&self) -> Option<String> {
        self.state.lock().dismissal.clone()
    }

    /// Applies the newest record seen, and returns it: old ballots are over, and nodes come and go.
    pub(crate) fn observe(&self) -> Arc<Record> {
        let (cx, record) = (&self.cx, self.cx.register.record());
        let highest = record.highest_ballot();
        // A record that is older than this disk may be from before the policy was allowed.
        let is_outdated = || cx.store.standing().head.position.ballot > highest;
        if cx.settings.policy.is_some_and(|policy| !record.allows(policy)) && !is_outdated() {
            self.dismiss(POLICY_DROPPED.into());
        }
        self.raise_promise(highest, |_| record.rival_of(cx.me.identity).is_some()).ok();
        if let Some(others) = cx.peers.update(&record) {
            let source = |peer| Arc::new(PeerSource::new(peer, &cx.runtime, cx.timeouts));
            cx.store
                .set_sources(others.into_iter().map(|it| source(it) as Arc<dyn Source>).collect());
            cx.changed.notify();
        }
        record
    }

    /// Promises a ballot that its proposer has asked for. This process asks for its own only
    /// after the ledger has granted it, so any higher one is a rival's.
    pub(crate) fn promise(&self, ballot: Ballot) -> Result<(), Refusal> {
        self.raise_promise(ballot, |state| ballot > state.proposed)
    }

    /// Acts on a backup's word that it has promised `ballot`. It may have read this process's own
    /// proposal in the ledger before the ledger's reply got here.
    pub(crate) fn hear_of(&self, ballot: Ballot) {
        if self.state.lock().pending != Some(ballot) {
            self.promise(ballot).ok();
        }
    }

    /// A primary fails its device for good if `ballot` is someone else's (R12).
    fn raise_promise(
        &self,
        ballot: Ballot,
        is_rivals: impl FnOnce(&State) -> bool,
    ) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        let (rival, raised) = (is_rivals(&state), ballot > state.acceptor.promised());
        let promised = state.acceptor.promise(ballot);
        if rival
            && let Some(volume) = state.volume.as_ref().filter(|volume| volume.ballot() < ballot)
        {
            volume.fail(&format!(
                "another process has proposed ballot {ballot} to replace this primary"
            ));
        }
        if raised {
            if rival {
                state.rival_seen = self.cx.now();
            }
            self.cx.changed.notify();
        }
        promised
    }

    pub(crate) fn rival_seen(&self) -> Duration {
        self.state.lock().rival_seen
    }

    /// Counts `ballot` as this process's own once `proposal`, its append to the ledger, has succeeded.
    pub(crate) async fn claim<T, E>(
        &self,
        ballot: Ballot,
        proposal: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.state.lock().pending = Some(ballot);
        let outcome = proposal.await;
        let mut state = self.state.lock();
        state.pending = None;
        outcome.inspect(|_| state.proposed = ballot)
    }

    pub(crate) fn proposed(&self) -> Ballot {
        self.state.lock().proposed
    }

    /// Opens a device in the `configuration` that has just been activated, from the state `parent`.
    pub(crate) fn lead(
        &self,
        configuration: Configuration,
        record: &Record,
        parent: Reach,
    ) -> Arc<Volume> {
        let volume = Volume::open(&self.cx, self.window.clone(), configuration, record, parent);
        let mut state = self.state.lock();
        // A promise made since the activation found no device to fail.
        if let Err(refusal) = state.acceptor.check(volume.ballot()) {
            volume.fail(&format!("this primary was replaced as it opened: {refusal}"));
        }
        state.volume.insert(volume).clone()
    }

    /// Takes the opening batch of `ballot`, and so becomes a member of it.
    pub(crate) fn open(
        &self,
        _: &Job,
        ballot: Ballot,
        parent: Reach,
    ) -> Result<Sequence, PeerError> {
        let opening = Arc::new(Batch::opening(&self.cx.keys, ballot, parent));
        let mut state = self.state.lock();
        state.acceptor.check(ballot)?;
        let sequence = self.cx.store.apply(opening)?;
        state.acceptor.open(ballot);
        (state.was_astray, state.copying, state.heard) = (false, None, Some(self.cx.now()));
        Ok(sequence)
    }

    /// Ends any earlier stream.
    pub(crate) fn begin_stream(&self, ballot: Ballot) -> Result<Stream, Refusal> {
        let mut state = self.state.lock();
        state.acceptor.follows(ballot)?;
        state.streams += 1;
        self.cx.changed.notify();
        Ok(Stream { ballot, number: state.streams })
    }

    /// How long it has heard nothing from the primary that it last followed.
    pub(crate) fn silence(&self) -> Option<Duration> {
        Some(self.cx.now().saturating_sub(self.state.lock().heard?))
    }

    /// Whether the primary is not to be replaced. One that may run rbc 0.1.0 could not have said so.
    pub(crate) fn spares_primary(&self) -> bool {
        let record = self.cx.register.record();
        let primary = record.active.as_ref().map(|active| active.primary.identity);
        record.version < 2 || self.state.lock().spare == primary
    }

    /// The index that may be acknowledged on `stream`.
    pub(crate) fn received(&self, stream: Stream) -> Result<WriteIndex, PeerError> {
        let state = self.state.lock();
        state.follows(stream)?;
        Ok(self.cx.store.standing().head.position.index)
    }

    /// Takes a frame, whose `batch` has been verified.
    pub(crate) fn take(
        &self,
        stream: Stream,
        batch: Option<Arc<Batch>>,
        &Frame { released, checkpoint, spare, .. }: &Frame,
    ) -> Result<(), PeerError> {
        let mut state = self.state.lock();
        state.follows(stream)?;
        (state.heard, state.spare) = (Some(self.cx.now()), spare);
        self.window.lock().release(released);
        self.cx.store.keep_checkpoint(Some(checkpoint));
        let Some(batch) = batch else { return Ok(()) };
        if batch.header().ballot != stream.ballot {
            return Err(PeerError::Refused("a batch of another ballot came on this stream".into()));
        }
        self.keep(&state, batch)
    }

    /// Takes a batch of the last ballot, on the way into `ballot`.
    pub(crate) fn replay(
        &self,
        _: &Job,
        ballot: Ballot,
        batch: Arc<Batch>,
    ) -> Result<(), PeerError> {
        let state = self.state.lock();
        state.acceptor.check(ballot)?;
        self.keep(&state, batch)
    }

    /// Adds a batch to the store, and keeps it for members that may lack it.
    fn keep(&self, _locked: &State, batch: Arc<Batch>) -> Result<(), PeerError> {
        if batch.header().opens_from.is_some() {
            return Err(PeerError::Refused("an opening batch came outside a ballot".into()));
        }
        self.cx.store.apply(batch.clone())?;
        self.window.lock().push(batch);
        Ok(())
    }

    /// The next batches for another node's replay.
    pub(crate) fn kept_after(&self, index: WriteIndex) -> Vec<WireBatch> {
        let (mut bytes, window) = (0, self.window.lock());
        let batches = window.after(index).take_while(|batch| {
            bytes += batch.cost();
            bytes - batch.cost() < MAX_REPLAY_BYTES.min(self.cx.settings.backlog_bytes / 4)
        });
        batches.map(|batch| WireBatch::new(batch)).collect()
    }

    /// Whether this copy is of another history than the `active` ballot's. It stays so while that
    /// history's ballots overtake its own, until a founding leaves both behind.
    pub(crate) fn is_astray(&self, active: Ballot) -> bool {
        let (report, mut state) = (self.report(), self.state.lock());
        state.was_astray |= report.has_gone_past(active);
        state.was_astray &= active.number() < report.newest_ballot().number() + BALLOT_MARGIN;
        state.was_astray
    }

    /// Gives up the state that it has answered with, for a tree comparison in `ballot`, if the `audit`
    /// of its replacement passes (R16).
    pub(crate) async fn forget(
        &self,
        _: &Job<'_>,
        ballot: Ballot,
        audit: impl Future<Output = Result<(), StoreError>>,
    ) -> Result<(), PeerError> {
        self.state.lock().copying = Some(self.cx.now());
        let audited = audit.await.map_err(PeerError::from);
        let mut state = self.state.lock();
        if let Err(error) = audited.and_then(|()| Ok(state.acceptor.check(ballot)?)) {
            tracing::trace!(mark = "copy-is-kept");
            state.copying = None;
            return Err(error);
        }
        state.acceptor.forget();
        self.window.lock().clear();
        Ok(())
    }

    pub(crate) fn note_fetch(&self) {
        let mut state = self.state.lock();
        state.copying = state.copying.map(|_| self.cx.now());
        state.fetches += 1;
    }

    pub(crate) fn fetches(&self) -> u64 {
        self.state.lock().fetches
    }

    /// While a tree comparison overwrites this disk, when it last made progress.
    pub(crate) fn copying(&self) -> Option<Duration> {
        self.state.lock().copying
    }

    /// Whether this node's lack of a page of the checkpoint `wanted` is no sign that the page's
    /// blocks are lost: it has yet to write that checkpoint, or is a backup that has gone on.
    pub(crate) fn may_have_other_version(&self, wanted: Position) -> bool {
        let (store, health) = (&self.cx.store, self.cx.store.health());
        if store.can_follow().is_err() || (health.awaits_page && health.read_error.is_none()) {
            return false;
        }
        let acceptor = self.acceptor();
        let has_taken = acceptor.has_opened() && store.standing().head.position >= wanted;
        match store.last_checkpoint().0.cmp(&wanted) {
            Ordering::Less => has_taken || acceptor.follows(wanted.ballot).is_ok(),
            Ordering::Equal => false,
            Ordering::Greater => self.volume().is_none() && acceptor.is_current(),
        }
    }

    /// See [`crate::Node::stop`].
    pub(crate) async fn stop(&self) -> Result<(), StoreError> {
        let (cx, store) = (&self.cx, &self.cx.store);
        if let Some(volume) = self.volume() {
            volume.wind_down().await;
        }
        {
            let mut state = self.state.lock();
            state.acceptor.stop();
            state.volume.iter().for_each(|volume| volume.fail("the node is stopping"));
        }
        cx.changed.notify();

        let _job = self.job().await;
        if !self.acceptor().has_opened() {
            return Ok(());
        }
        let (finished, record) = (store.finish().await, cx.register.record());
        let short = finished.clone().ok().flatten();
        // No flush of this primary has completed beyond its disk, so that is the better answer.
        let has_led = |end: &Position| {
            let volume = self.state.lock().volume.clone();
            record.commit != Commit::Memory && volume.is_some_and(|it| it.ballot() == end.ballot)
        };
        let on_disk = short.filter(has_led).map(|end| Standing::at(Reach::exactly(end)));
        let may_mark = finished.is_ok() || self.last_flush(&self.state.lock()).is_some();
        let marked = if may_mark { self.leave_mark(on_disk).await } else { Ok(()) };
        cx.limit(LAST_DISCARDS, store.give_back()).await;
        // A primary that is not told would hold its flushes until this node counts as silent.
        cx.limit(cx.timeouts.probe, self.answering.write()).await;
        finished.and(marked).and(short.map_or(Ok(()), |_| Err(StoreError::PageMissing)))
    }

    /// The answer of a primary whose disk has failed is final already, and the disk may yet take
    /// that, as a full one often does. A backup's may be a write that no disk has, so it leaves none.
    pub(crate) async fn outlive_disk(self: Arc<Self>) {
        loop {
            self.cx.runtime.sleep(MARK_INTERVAL).await;
            let Err(error @ StoreError::Disk(_)) = self.cx.store.can_follow() else { continue };
            self.volume().inspect(|volume| volume.fail(&error.to_string()));
            let _job = self.job().await;
            let has_led = self.last_flush(&self.state.lock()).is_some();
            if !has_led || self.is_stopped() || self.leave_mark(None).await.is_ok() {
                return;
            }
        }
    }

    /// Writes the final mark, with this node's answer unless there is a `better` one.
    async fn leave_mark(&self, better: Option<Standing>) -> Result<(), StoreError> {
        let (cx, record) = (&self.cx, self.cx.register.record());
        let standing = better.unwrap_or_else(|| self.answer(&self.state.lock()));
        let own = FinalMark { identity: cx.me.identity, standing };
        let others = cx.store.marks().into_iter().filter(|mark| mark.identity != own.identity);
        let marks = std::iter::once(own).chain(others).filter(|mark| record.counts(mark));
        cx.store.replace_marks(marks.take(MAX_MARKS).collect()).await
    }
}

impl State {
    fn follows(&self, stream: Stream) -> Result<(), PeerError> {
        self.acceptor.follows(stream.ballot)?;
        let replaced = || PeerError::Unreachable("a newer stream has replaced this one".into());
        (self.streams == stream.number).then_some(()).ok_or_else(replaced)
    }
}
