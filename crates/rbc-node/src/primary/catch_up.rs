//! Brings a node that is not a member close to the primary, while writes go on.
//!
//! It works in rounds. Each compares trees with the primary's newest checkpoint, and so copies
//! what was written during the round before. When little is left, a ballot pauses writes for the
//! last round. If two rounds do not get there, writers are slowed to half the speed of the copy.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use rbc_recovery::Member;
use rbc_types::{Backoff, Mutex};

use super::volume::{MIN_PACE_BYTES_PER_SECOND, Pacer};
use crate::context::Context;
use crate::{CatchUp, CatchUpStatus, Peer, PeerError, Volume};

/// A ballot can take over once a round is this short, or leaves this little to copy, and no more
/// than half of what writers may have outstanding.
const SHORT_ROUND: Duration = Duration::from_millis(250);
const SMALL_REMAINDER_BYTES: u64 = 2 << 20;
/// The longest wait before another try with a node that keeps failing or dropping out.
const MAX_RETRY: Duration = Duration::from_secs(30);

pub(crate) struct CatchUps {
    cx: Arc<Context>,
    volume: Arc<Volume>,
    stragglers: Mutex<BTreeMap<String, Straggler>>,
}

/// The primary's view of another node, for whenever that is not a member.
#[derive(Default)]
struct Straggler {
    /// Set while it waits for its ballot.
    ready: Option<Member>,
    /// How far its copy is, and when that last moved. `None` until a copy has begun.
    progress: Option<(f64, Duration)>,
    error: Option<PeerError>,
    /// The most bytes per second that its copy can keep up with.
    pace: Option<u64>,
}

impl CatchUps {
    pub(super) fn new(cx: &Arc<Context>, volume: &Arc<Volume>) -> Arc<Self> {
        Arc::new(Self { cx: cx.clone(), volume: volume.clone(), stragglers: Mutex::default() })
    }

    /// Gives each other node a task that catches it up whenever it is not a member.
    pub(super) fn watch(self: &Arc<Self>) {
        let cx = &self.cx;
        for node in cx.register.record().nodes.iter().filter(|node| node.name != cx.me.name) {
            if let Entry::Vacant(entry) = self.stragglers.lock().entry(node.name.clone()) {
                entry.insert(Straggler::default());
                cx.spawn(self.clone().keep_caught_up(node.name.clone()));
            }
        }
    }

    /// The nodes that wait for a ballot.
    pub(super) fn ready(&self) -> Vec<Member> {
        self.stragglers.lock().values().filter_map(|straggler| straggler.ready.clone()).collect()
    }

    /// Tells the tasks of `members` that their ballot is over, however it went.
    pub(super) fn conclude(&self, members: &[Member]) {
        members.iter().for_each(|member| self.note(&member.name, |it| it.ready = None));
        self.cx.changed.notify();
    }

    /// Why the node called `name` does not catch up.
    pub(crate) fn error(&self, name: &str) -> Option<PeerError> {
        self.stragglers.lock().get(name)?.error.clone()
    }

    pub(crate) fn status(&self) -> Vec<CatchUpStatus> {
        let show = |(name, it): (&String, &Straggler)| {
            let error = it.error.as_ref().map(PeerError::to_string);
            Some(CatchUpStatus { error, ..CatchUpStatus::new(name, it.progress?, self.cx.now()) })
        };
        self.stragglers.lock().iter().filter_map(show).collect()
    }

    async fn keep_caught_up(self: Arc<Self>, name: String) {
        tokio::select! {
            biased;
            () = self.volume.failed() => {}
            () = self.catch_up_repeatedly(&name) => {}
        }
        self.stragglers.lock().remove(&name);
    }

    async fn catch_up_repeatedly(&self, name: &str) {
        let is_member =
            || self.volume.configuration().backups.iter().any(|backup| backup.name == name);
        let mut retries = Backoff::new(self.cx.timeouts.tick, MAX_RETRY);
        let mut last_attempt: Option<(Member, Duration)> = None;
        while self.cx.register.record().has_node(name) {
            self.cx.changed.wait_until(|| !is_member()).await;
            let peer = self.cx.peers.named(name);
            let probed = self.cx.call(self.cx.timeouts.probe, peer.probe()).await;
            let member = match probed {
                Ok(probed) if probed.report.capacity >= self.volume.blocks() => probed.report.node,
                unusable => {
                    let error = unusable
                        .err()
                        .unwrap_or(PeerError::refused("its disk has failed or is too small"));
                    self.note(name, |straggler| straggler.error = Some(error));
                    self.cx.runtime.sleep(self.cx.timeouts.tick).await;
                    continue;
                }
            };
            // A new process gets its turn at once. One that has just failed or dropped out waits.
            match last_attempt.take() {
                Some((last, at)) if last == member && self.cx.now() < at + MAX_RETRY => {
                    retries.wait(&*self.cx.runtime).await;
                }
                _ => retries.reset(),
            }
            // Its disk stays a fallback.
            if !self.cx.register.record().has_node(name) {
                tracing::trace!(mark = "removed-node-is-left-alone");
                break;
            }
            let outcome = self.catch_up(&*peer, &member).await;
            self.slow_writers(name, None);
            last_attempt = Some((member, self.cx.now()));
            let error = outcome.err().map(|error| match error {
                PeerError::Superseded(_) => {
                    PeerError::Refused(format!("{error}; if that lasts, restart it"))
                }
                error => error,
            });
            let joined = is_member();
            self.note(name, |straggler| {
                if let Some(error) = error.as_ref().filter(|_| error != straggler.error) {
                    tracing::warn!(
                        "the catch-up of node {name:?} stopped, and will be tried again: {error}"
                    );
                }
                *straggler = Straggler {
                    progress: straggler.progress.filter(|_| !joined),
                    error,
                    ..Straggler::default()
                };
            });
        }
    }

    async fn catch_up(&self, peer: &dyn Peer, member: &Member) -> Result<(), PeerError> {
        let now = self.cx.now();
        self.note(&member.name, |straggler| {
            straggler.progress.get_or_insert((0.0, now)).0 = 0.0;
        });
        let written = || self.volume.written_bytes();
        // What the coming round has to copy. The first may have to copy everything.
        let mut backlog = None;
        let mut free_rate = None;
        loop {
            let (began, written_before) = (self.cx.now(), written());
            self.volume.checkpoint();
            self.cx.store.checkpoints_done().await?;
            let request = CatchUp {
                to: member.identity,
                active: self.volume.configuration(),
                size: self.volume.blocks(),
                source: self.cx.register.record().entry(&self.cx.me.name),
                root: self.cx.store.last_checkpoint().1,
                bytes_per_second: self
                    .cx
                    .settings
                    .catch_up_bytes_per_second
                    .filter(|_| backlog.is_none()),
            };
            tracing::debug!(step = "round");
            tokio::select! {
                biased;
                copied = peer.catch_up(request) => copied?,
                error = self.watch_progress(peer, member) => return Err(error),
            }

            let (took, remainder) = (self.cx.now() - began, written() - written_before);
            if took <= SHORT_ROUND
                || remainder <= SMALL_REMAINDER_BYTES.min(self.cx.settings.backlog_bytes / 2)
            {
                break;
            }
            let rate = |bytes: u64| (bytes as f64 / took.as_secs_f64()) as u64;
            let free_rate = *free_rate.get_or_insert(rate(remainder));
            if let Some(copied) = backlog.replace(remainder) {
                let pace = (rate(copied) / 2).max(MIN_PACE_BYTES_PER_SECOND);
                // A spare copy is not worth more than three quarters of the writers' speed.
                let floor =
                    if self.volume.configuration().is_replicated() { free_rate / 4 } else { 0 };
                self.slow_writers(&member.name, (pace >= floor).then_some(pace));
            }
        }
        tracing::debug!(step = "caught-up");
        self.note(&member.name, |straggler| straggler.ready = Some(member.clone()));
        self.cx.changed.notify();
        self.cx.changed.wait_until(|| !self.ready().contains(member)).await;
        Ok(())
    }

    /// Follows a round from outside, and returns only when the node has gone.
    async fn watch_progress(&self, peer: &dyn Peer, member: &Member) -> PeerError {
        let mut fetches = None;
        loop {
            self.cx.runtime.sleep(self.cx.timeouts.tick).await;
            let probed = match self.cx.call(self.cx.timeouts.call, peer.probe()).await {
                Ok(probed) if probed.report.node == *member => probed.condition,
                Ok(_) => return PeerError::Refused("it has restarted".into()),
                Err(error) => return error,
            };
            if fetches.replace(probed.fetches).is_some_and(|before| before != probed.fetches) {
                let now = self.cx.now();
                self.note(&member.name, |straggler| {
                    (straggler.progress, straggler.error) = (Some((probed.progress, now)), None);
                });
            }
        }
    }

    /// The slowest catch-up sets the pace.
    fn slow_writers(&self, name: &str, pace: Option<u64>) {
        self.note(name, |straggler| straggler.pace = pace);
        let slowest = self.stragglers.lock().values().filter_map(|it| it.pace).min();
        self.volume.set_pace(Pacer::CatchUp, slowest);
    }

    fn note(&self, name: &str, change: impl FnOnce(&mut Straggler)) {
        self.stragglers.lock().get_mut(name).map(change);
    }
}
