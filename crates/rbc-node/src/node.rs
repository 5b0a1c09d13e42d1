//! A node's shared state, its start and its orderly stop.
//!
//! Locks are taken in the order node, volume, window, store. A promise and the taking of a batch
//! both hold the node's lock, so an answer covers everything that was acknowledged before it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rbc_crypto::Keys;
use rbc_recovery::{
    Acceptor, Commit, Member, NodeEntry, RECORD_VERSION, Record, Refusal, Report, Rollback,
};
use rbc_replication::Window;
use rbc_store::{MAX_MARKS, Store, StoreError};
use rbc_types::{
    Ballot, Digest, FinalMark, Identity, Mutex, Position, Reach, Runtime, Signal, Standing,
    Throttle, timeout,
};

use crate::catch_up::Straggler;
use crate::scrubber::Scrubs;
use crate::service::Service;
use crate::{Condition, Network, Peer, PeerError, Probed, Register, VERSION, Volume};

const POLICY_DROPPED: &str = "the ledger's record does not allow this node's attestation policy; give the node the present configuration or, to allow this one, run `rbc provision` with it";
/// The longest that a stop waits for the backups, which must leave time for the final mark.
const MAX_WIND_DOWN: Duration = Duration::from_secs(5);

/// One process's part in a volume.
pub struct Node {
    pub(crate) me: Member,
    pub(crate) settings: Settings,
    pub(crate) keys: Arc<Keys>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) store: Arc<Store>,
    pub(crate) register: Arc<Register>,
    network: Arc<dyn Network>,
    pub(crate) window: Arc<Mutex<Window>>,
    pub(crate) state: Mutex<NodeState>,
    /// Notified when a promise, the role or a request from the operator changes.
    pub(crate) changed: Arc<Signal>,
    /// Held by the one ballot step or catch-up that may be changing the store.
    pub(crate) job: tokio::sync::Mutex<()>,
    pub(crate) scrub_pace: Throttle,
    pub(crate) surroundings: Mutex<Surroundings>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    /// The nodes that the configuration names, for when the record is lost.
    pub nodes: Vec<String>,
    /// What to call the disk.
    pub disk: String,
    /// The process that ran as this node on this machine before, and so has ended.
    pub predecessor: Option<Identity>,
    /// The fingerprint of this node's attestation policy.
    pub policy: Option<Digest>,
    /// The longest that a silent backup holds up flushes.
    pub timeout: Duration,
    /// Hold flushes while there are too few backups, instead of anchoring them.
    pub block_on_backup_loss: bool,
    /// Writers wait while this many bytes lack the acknowledgements that a flush needs. A backup
    /// that no flush needs is dropped at four times as many.
    pub backlog_bytes: u64,
    /// From the end of one scrub to the start of a routine one.
    pub scrub_interval: Duration,
    pub scrub_bytes_per_second: Option<u64>,
    pub catch_up_bytes_per_second: Option<u64>,
}

/// What only the program around a node knows, and other nodes should show too.
#[derive(Clone, Debug, Default)]
pub struct Surroundings {
    pub exposed: Vec<String>,
    pub device_error: Option<String>,
    /// Why the disk will not be there at the next start.
    pub disk_error: Option<String>,
}

#[derive(Default)]
pub(crate) struct NodeState {
    pub(crate) acceptor: Acceptor,
    /// The device of the present or last term as primary.
    pub(crate) volume: Option<Arc<Volume>>,
    /// The highest ballot that the ledger has given this process.
    pub(crate) proposed: Ballot,
    /// The ballot that it is asking the ledger for, which a rival may yet win.
    pub(crate) pending: Option<Ballot>,
    /// When someone else's ballot last raised the promise.
    pub(crate) rival_seen: Duration,
    pub(crate) takeover: bool,
    /// The operator's consent to reopen from this copy.
    pub(crate) consent: Option<Rollback>,
    /// While this is the record's consent, the volume is this node's to open.
    pub(crate) opens_for: Option<Rollback>,
    /// Why the process must end.
    dismissal: Option<String>,
    pub(crate) proposing: bool,
    /// Counts streams from a primary. Only the newest may deliver batches.
    pub(crate) stream: u64,
    /// While a tree comparison overwrites this disk, when it last made progress.
    pub(crate) copying: Option<Duration>,
    pub(crate) fetches: u64,
    /// Its copy has been seen to be of another history than the serving primary's.
    pub(crate) was_astray: bool,
    pub(crate) scrubs: Scrubs,
    /// On a primary, the nodes that are not members, by name.
    pub(crate) stragglers: BTreeMap<String, Straggler>,
    /// Why the last attempt to open the volume did not.
    pub(crate) obstacle: Option<String>,
    peers: BTreeMap<String, (NodeEntry, Arc<dyn Peer>)>,
}

impl Node {
    /// Starts the node's tasks. `identity` must never have been used before.
    pub fn start(
        settings: Settings,
        identity: Identity,
        keys: Arc<Keys>,
        runtime: Arc<dyn Runtime>,
        store: Arc<Store>,
        register: Arc<Register>,
        network: Arc<dyn Network>,
    ) -> Arc<Self> {
        let node = Arc::new(Self {
            me: Member { name: settings.name.clone(), identity },
            settings,
            keys,
            runtime,
            store,
            register,
            network,
            window: Arc::default(),
            state: Mutex::default(),
            changed: Arc::default(),
            job: ().into(),
            scrub_pace: Throttle::default(),
            surroundings: Mutex::default(),
        });
        node.observe(&node.register.record());
        node.runtime.spawn(Box::pin(node.clone().watch_ledger()));
        node.runtime.spawn(Box::pin(node.clone().try_ledger()));
        node.runtime.spawn(Box::pin(node.clone().supervise()));
        node.runtime.spawn(Box::pin(node.clone().run_scrubs()));
        node.runtime.spawn(Box::pin(node.clone().check_spots()));
        node.runtime.spawn(Box::pin(node.clone().log_disk_stalls()));
        node
    }

    /// What other nodes call.
    pub fn service(self: &Arc<Self>) -> Arc<dyn Peer> {
        Arc::new(Service(self.clone()))
    }

    /// The device, while this node is the primary and it works.
    pub fn volume(&self) -> Option<Arc<Volume>> {
        self.state.lock().volume.clone().filter(|volume| volume.failure().is_none())
    }

    /// Waits until this node is the primary.
    pub async fn serving(&self) -> Arc<Volume> {
        self.changed.wait_for(|| self.volume()).await
    }

    /// Waits until the record no longer lets this process run, and returns why. The caller must then
    /// [stop](Node::stop) it, and let go of the key.
    pub async fn dismissed(&self) -> String {
        self.changed.wait_for(|| self.state.lock().dismissal.clone()).await
    }

    pub(crate) fn dismiss(&self, state: &mut NodeState, reason: String) {
        state.dismissal.get_or_insert(reason);
        self.changed.notify();
    }

    pub fn set_surroundings(&self, surroundings: Surroundings) {
        *self.surroundings.lock() = surroundings;
    }

    /// Whether a tree comparison is overwriting this copy, or is about to.
    pub fn is_copying(&self) -> bool {
        self.state.lock().copying.is_some()
    }

    /// Stops for good, and leaves a final mark so that the volume can reopen without this process.
    /// It needs neither the ledger nor any peer. An error means that the disk lacks its last writes.
    pub async fn stop(&self) -> Result<(), StoreError> {
        if let Some(volume) = self.volume() {
            volume.wind_down(MAX_WIND_DOWN.min(self.settings.timeout / 2)).await;
        }
        {
            let mut state = self.state.lock();
            state.acceptor.stop();
            state.volume.iter().for_each(|volume| volume.fail("the node is stopping"));
        }
        self.changed.notify();

        let _job = self.job.lock().await;
        if !self.state.lock().acceptor.has_opened() {
            return Ok(());
        }
        let (short, record) = (self.store.finish().await?, self.register.record());
        // No flush of this primary has completed beyond its disk, so that is the better answer.
        let has_led = |end: &Position| {
            let volume = self.state.lock().volume.clone();
            record.commit != Commit::Memory && volume.is_some_and(|it| it.ballot() == end.ballot)
        };
        let on_disk = short.filter(has_led).map(|end| Standing::at(Reach::exactly(end)));
        let standing = on_disk.unwrap_or_else(|| self.store.standing());
        let own = FinalMark { identity: self.me.identity, standing };
        let marks = std::iter::once(own).chain(self.store.marks());
        let marks = marks.filter(|mark| record.counts(mark)).take(MAX_MARKS).collect();
        self.store.replace_marks(marks).await?;
        short.map_or(Ok(()), |_| Err(StoreError::PageMissing))
    }

    /// Applies what a record means for this node: old ballots are over, and nodes come and go.
    pub(crate) fn observe(&self, record: &Record) {
        let mut state = self.state.lock();
        // A record that is older than this disk may be from before the policy was allowed.
        let is_outdated = || self.store.standing().head.position.ballot > record.highest_ballot();
        if self.settings.policy.is_some_and(|policy| !record.allows(policy)) && !is_outdated() {
            self.dismiss(&mut state, POLICY_DROPPED.into());
        }
        let rival = record.rival_of(self.me.identity).is_some();
        if record.highest_ballot() > state.acceptor.promised() || rival {
            self.raise_promise(&mut state, record.highest_ballot(), rival).ok();
        }
        // A node that was removed can supply repairs until a ballot has done without it.
        let is_leaving = |node: &&NodeEntry| {
            let mut members = record.active.iter().flat_map(|active| active.members());
            !record.has_node(&node.name) && members.any(|member| member.name == node.name)
        };
        let leaving = state.peers.values().map(|(node, _)| node).filter(is_leaving);
        let others = record.nodes.iter().chain(leaving).filter(|node| node.name != self.me.name);
        let others: BTreeMap<_, _> = others.map(|node| (&node.name, node)).collect();
        if !others.values().copied().eq(state.peers.values().map(|(node, _)| node)) {
            let connect =
                |node: &NodeEntry| (node.name.clone(), (node.clone(), self.network.peer(node)));
            state.peers = others.into_values().map(connect).collect();
            self.store.set_sources(
                state.peers.values().map(|(_, peer)| self.source(peer.clone())).collect(),
            );
            self.changed.notify();
        }
    }

    /// Promises `ballot`. A primary fails its device for good if that is someone else's (R12).
    fn raise_promise(
        &self,
        state: &mut NodeState,
        ballot: Ballot,
        rival: bool,
    ) -> Result<(), Refusal> {
        let raised = ballot > state.acceptor.promised();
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
                state.rival_seen = self.runtime.now();
            }
            self.changed.notify();
        }
        promised
    }

    /// Promises a ballot that its proposer has asked for. This process asks for its own only
    /// after the ledger has granted it, so any higher one is a rival's.
    pub(crate) fn promise(&self, ballot: Ballot) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        let rival = ballot > state.proposed;
        self.raise_promise(&mut state, ballot, rival)
    }

    /// Acts on a backup's word that it has promised `ballot`. It may have read this process's own
    /// proposal in the ledger before the ledger's reply got here.
    pub(crate) fn hear_of(&self, ballot: Ballot) {
        if self.state.lock().pending != Some(ballot) {
            self.promise(ballot).ok();
        }
    }

    pub(crate) fn check(&self, ballot: Ballot) -> Result<(), Refusal> {
        self.state.lock().acceptor.check(ballot)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.state.lock().acceptor.is_stopped()
    }

    pub(crate) fn report(&self) -> Report {
        let state = self.state.lock();
        let usable = !matches!(self.store.can_follow(), Err(StoreError::Disk(_)));
        Report {
            node: self.me.clone(),
            live: state.acceptor.has_opened().then(|| self.store.standing()),
            marks: self.store.marks(),
            offer: self.store.offer(),
            is_flawed: self.store.is_flawed(),
            consent: state.consent,
            capacity: if usable { self.store.capacity() } else { 0 },
        }
    }

    pub(crate) fn probed(&self) -> Probed {
        let (report, health, serving) =
            (self.report(), self.store.health(), self.volume().is_some());
        let Surroundings { exposed, device_error, .. } = self.surroundings.lock().clone();
        let state = self.state.lock();
        let condition = Condition {
            serving,
            proposing: state.proposing,
            scrubbed: state.scrubs.is_current(),
            read_error: health.read_error.map(|error| error.to_string()),
            damaged_blocks: health.damaged_blocks,
            fetches: state.fetches,
            progress: health.progress,
            record_version: RECORD_VERSION,
            version: VERSION.to_owned(),
            disk_stall: self.disk_stall(health.request_age),
            ledger_error: self.ledger_trouble().map(|error| error.to_string()),
            exposed,
            device_error: device_error.filter(|_| serving),
            blocks_at_stake: match report.is_flawed {
                true => self
                    .store
                    .blocks_at_stake(self.register.record().blocks.unwrap_or(report.capacity)),
                false => 0,
            },
        };
        Probed { report, condition }
    }

    /// A handle on a node, which may be this one.
    pub(crate) fn peer(self: &Arc<Self>, node: &NodeEntry) -> Arc<dyn Peer> {
        if node.name == self.me.name {
            return self.service();
        }
        let known = self
            .state
            .lock()
            .peers
            .get(&node.name)
            .filter(|known| known.0 == *node)
            .map(|known| known.1.clone());
        known.unwrap_or_else(|| self.network.peer(node))
    }

    pub(crate) fn peer_named(self: &Arc<Self>, name: &str) -> Arc<dyn Peer> {
        self.peer(&self.entry(name))
    }

    /// The entry of the node called `name`, which may have been removed since.
    pub(crate) fn entry(&self, name: &str) -> NodeEntry {
        let listed = self.register.record().nodes.iter().find(|node| node.name == name).cloned();
        listed.unwrap_or_else(|| NodeEntry { name: name.to_owned(), address: None })
    }

    /// Probes every node of `record`, in its order.
    pub(crate) async fn probe_all(
        self: &Arc<Self>,
        record: &Record,
        limit: Duration,
    ) -> Vec<Result<Probed, PeerError>> {
        self.probe_each(&record.nodes, limit).await
    }

    pub(crate) async fn probe_each(
        self: &Arc<Self>,
        nodes: &[NodeEntry],
        limit: Duration,
    ) -> Vec<Result<Probed, PeerError>> {
        let probe = |node| async move { self.within(limit, self.peer(node).probe()).await };
        join_all(nodes.iter().map(probe)).await
    }

    pub(crate) async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T, PeerError>>,
    ) -> Result<T, PeerError> {
        within(&*self.runtime, limit, call).await
    }

    /// How long a backup may be silent. The rest of the timeout is for the ballot that drops it.
    pub(crate) fn patience(&self) -> Duration {
        self.settings.timeout * 3 / 4
    }

    /// How long the disk or the ledger may keep a request before that counts as a fault.
    pub(crate) fn stall_limit(&self) -> Duration {
        self.settings.timeout.clamp(Duration::from_secs(2), Duration::from_secs(10))
    }

    /// How often supervising tasks look around, and idle streams ask for a sign of life.
    pub(crate) fn tick(&self) -> Duration {
        (self.settings.timeout / 20).min(Duration::from_millis(250))
    }
}

pub(crate) async fn within<T>(
    runtime: &dyn Runtime,
    limit: Duration,
    call: impl Future<Output = Result<T, PeerError>>,
) -> Result<T, PeerError> {
    timeout(runtime, limit, call)
        .await
        .unwrap_or_else(|| Err(PeerError::Unreachable("it does not answer".into())))
}
