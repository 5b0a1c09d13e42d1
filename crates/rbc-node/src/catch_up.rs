//! Brings a node that is not a member close to the primary, while writes go on.
//!
//! It works in rounds. Each compares trees with the primary's newest checkpoint, and so copies
//! what was written during the round before. When little is left, a ballot pauses writes for the
//! last round. If two rounds do not get there, writers are slowed to half the speed of the copy.

use std::sync::Arc;
use std::time::Duration;

use rbc_recovery::Member;
use rbc_types::Backoff;

use crate::{CatchUp, Node, Peer, PeerError, Volume};

/// A ballot can take over once a round is this short, or leaves this little to copy, and no more
/// than half of what writers may have outstanding.
const SHORT_ROUND: Duration = Duration::from_millis(250);
const SMALL_REMAINDER_BYTES: u64 = 2 << 20;
/// Writers are never slowed below this.
const MIN_PACE_BYTES_PER_SECOND: u64 = 256 << 10;
/// The longest wait before another try with a node that keeps failing or dropping out.
const MAX_RETRY: Duration = Duration::from_secs(30);

/// The primary's view of a node that is not a member.
#[derive(Clone, Default)]
pub(crate) struct Straggler {
    /// Set while it waits for its ballot.
    ready: Option<Member>,
    /// How far its copy is, and when that last moved. `None` until a copy has begun.
    pub(crate) progress: Option<(f64, Duration)>,
    pub(crate) error: Option<String>,
    /// The most bytes per second that its copy can keep up with.
    pace: Option<u64>,
}

impl Node {
    /// Gives each other node a task that catches it up whenever it is not a member.
    pub(crate) fn watch_stragglers(self: &Arc<Self>, volume: &Arc<Volume>) {
        for node in self.register.record().nodes.iter().filter(|node| node.name != self.me.name) {
            let mut state = self.state.lock();
            if !state.stragglers.contains_key(&node.name) {
                state.stragglers.insert(node.name.clone(), Straggler::default());
                self.runtime.spawn(Box::pin(
                    self.clone().keep_caught_up(volume.clone(), node.name.clone()),
                ));
            }
        }
    }

    pub(crate) fn caught_up(&self) -> Vec<Member> {
        self.state
            .lock()
            .stragglers
            .values()
            .filter_map(|straggler| straggler.ready.clone())
            .collect()
    }

    /// Tells the tasks of `members` that their ballot is over, however it went.
    pub(crate) fn conclude_catch_ups(&self, members: &[Member]) {
        members
            .iter()
            .for_each(|member| self.note(&member.name, |straggler| straggler.ready = None));
        self.changed.notify();
    }

    async fn keep_caught_up(self: Arc<Self>, volume: Arc<Volume>, name: String) {
        tokio::select! {
            biased;
            () = volume.failed() => {}
            () = self.catch_up_repeatedly(&volume, &name) => {}
        }
        self.state.lock().stragglers.remove(&name);
    }

    async fn catch_up_repeatedly(self: &Arc<Self>, volume: &Volume, name: &str) {
        let is_member = || volume.configuration().backups.iter().any(|backup| backup.name == name);
        let mut retries = Backoff::new(self.tick(), MAX_RETRY);
        let mut last_attempt: Option<(Member, Duration)> = None;
        while self.register.record().has_node(name) {
            self.changed.wait_until(|| !is_member()).await;
            let peer = self.peer_named(name);
            let probed = self.within(self.settings.timeout / 4, peer.probe()).await;
            let member = match probed {
                Ok(probed) if probed.report.capacity >= volume.blocks() => probed.report.node,
                unusable => {
                    let error = unusable.map_or_else(
                        |error| error.to_string(),
                        |_| "its disk has failed or is too small".into(),
                    );
                    self.note(name, |straggler| straggler.error = Some(error));
                    self.runtime.sleep(self.tick()).await;
                    continue;
                }
            };
            // A new process gets its turn at once. One that has just failed or dropped out waits.
            match last_attempt.take() {
                Some((last, at)) if last == member && self.runtime.now() < at + MAX_RETRY => {
                    retries.wait(&*self.runtime).await;
                }
                _ => retries.reset(),
            }
            // Its disk stays a fallback.
            if !self.register.record().has_node(name) {
                tracing::trace!(mark = "removed-node-is-left-alone");
                break;
            }
            let outcome = self.catch_up(volume, &*peer, &member).await;
            self.slow_writers(volume, name, None);
            last_attempt = Some((member, self.runtime.now()));
            let error = outcome.err().map(|error| match error {
                PeerError::Superseded(_) => format!("{error}; if that lasts, restart it"),
                error => error.to_string(),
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

    async fn catch_up(
        self: &Arc<Self>,
        volume: &Volume,
        peer: &dyn Peer,
        member: &Member,
    ) -> Result<(), PeerError> {
        let now = self.runtime.now();
        self.note(&member.name, |straggler| {
            straggler.progress.get_or_insert((0.0, now)).0 = 0.0;
        });
        let written = || volume.state.lock().written_bytes;
        // What the coming round has to copy. The first may have to copy everything.
        let mut backlog = None;
        let mut free_rate = None;
        loop {
            let (began, written_before) = (self.runtime.now(), written());
            volume.checkpoint();
            self.store.checkpoints_done().await?;
            let request = CatchUp {
                to: member.identity,
                active: volume.configuration(),
                size: volume.blocks(),
                source: self.entry(&self.me.name),
                root: self.store.last_checkpoint().1,
                bytes_per_second: self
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

            let (took, remainder) = (self.runtime.now() - began, written() - written_before);
            if took <= SHORT_ROUND
                || remainder <= SMALL_REMAINDER_BYTES.min(self.settings.backlog_bytes / 2)
            {
                break;
            }
            let rate = |bytes: u64| (bytes as f64 / took.as_secs_f64()) as u64;
            let free_rate = *free_rate.get_or_insert(rate(remainder));
            if let Some(copied) = backlog.replace(remainder) {
                let pace = (rate(copied) / 2).max(MIN_PACE_BYTES_PER_SECOND);
                // A spare copy is not worth more than three quarters of the writers' speed.
                let floor = if volume.configuration().is_replicated() { free_rate / 4 } else { 0 };
                self.slow_writers(volume, &member.name, (pace >= floor).then_some(pace));
            }
        }
        tracing::debug!(step = "caught-up");
        self.note(&member.name, |straggler| straggler.ready = Some(member.clone()));
        self.changed.notify();
        self.changed.wait_until(|| !self.caught_up().contains(member)).await;
        Ok(())
    }

    /// Follows a round from outside, and returns only when the node has gone.
    async fn watch_progress(&self, peer: &dyn Peer, member: &Member) -> PeerError {
        let mut fetches = None;
        loop {
            self.runtime.sleep(self.tick()).await;
            let probed = match self.within(self.settings.timeout, peer.probe()).await {
                Ok(probed) if probed.report.node == *member => probed.condition,
                Ok(_) => return PeerError::Refused("it has restarted".into()),
                Err(error) => return error,
            };
            if fetches.replace(probed.fetches).is_some_and(|before| before != probed.fetches) {
                let now = self.runtime.now();
                self.note(&member.name, |straggler| {
                    (straggler.progress, straggler.error) = (Some((probed.progress, now)), None);
                });
            }
        }
    }

    /// The slowest catch-up sets the pace.
    fn slow_writers(&self, volume: &Volume, name: &str, pace: Option<u64>) {
        self.note(name, |straggler| straggler.pace = pace);
        volume.pace.set(self.state.lock().stragglers.values().filter_map(|it| it.pace).min());
    }

    fn note(&self, name: &str, change: impl FnOnce(&mut Straggler)) {
        self.state.lock().stragglers.get_mut(name).map(change);
    }
}
