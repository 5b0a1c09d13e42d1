//! A network that drops, delays, replays, partitions and goes silent.
//! A call runs in the process that it reaches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fastrand::Rng;
use futures::stream::{self, BoxStream, StreamExt};
use rbc_node::{CatchUp, Consent, Frame, Network, Peer, PeerError, Probed, WireBatch};
use rbc_recovery::{Audit, NodeEntry, Reconfigure, Report, Settle};
use rbc_replication::Ack;
use rbc_store::PageRequest;
use rbc_testkit::{SimRuntime, assert_no_plaintext};
use rbc_types::{Ballot, Blocks, Digest, Identity, Mutex, Reach, Runtime, WriteIndex};
use tokio::sync::mpsc;
use tokio::time::sleep;

/// The longest that a message is held up, or that its loss goes unnoticed.
const MAX_DELAY_MS: u64 = 1000;

type Listener = (Arc<SimRuntime>, Arc<dyn Peer>);

pub(crate) struct Wires {
    rng: Rng,
    listeners: BTreeMap<String, Vec<Listener>>,
    /// Nothing from the first machine reaches the second.
    pub(crate) severed: BTreeSet<(String, String)>,
    /// The same, and nobody is told for as long as it lasts.
    pub(crate) silences: BTreeSet<(String, String)>,
    /// One message in this many is dropped, as many are delayed, and as many replayed.
    pub(crate) fault_odds: Option<u32>,
}

/// The way from one process to one machine.
#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) wires: Arc<Mutex<Wires>>,
    pub(crate) process: Arc<SimRuntime>,
    pub(crate) from: String,
    pub(crate) to: String,
}

impl Wires {
    pub(crate) fn new(seed: u64) -> Self {
        let rng = Rng::with_seed(seed);
        Self {
            rng,
            listeners: BTreeMap::new(),
            severed: BTreeSet::new(),
            silences: BTreeSet::new(),
            fault_odds: None,
        }
    }

    pub(crate) fn listen(&mut self, name: &str, listener: Listener) {
        self.listeners.entry(name.to_owned()).or_default().push(listener);
    }

    /// Lets go of the nodes, which hold this in turn.
    pub(crate) fn close(&mut self) {
        self.listeners.clear();
    }

    /// Of duplicates, the host picks which one gets each call.
    fn find(&mut self, name: &str) -> Option<Listener> {
        let listeners = self.listeners.get_mut(name)?;
        listeners.retain(|(process, _)| !process.is_dead());
        self.rng.choice(listeners.iter()).cloned()
    }

    /// Whether a fault strikes, and for how long.
    pub(crate) fn fault(&mut self) -> Option<Duration> {
        (self.rng.u32(..self.fault_odds?) == 0).then(|| self.delay())
    }

    fn delay(&mut self) -> Duration {
        Duration::from_millis(self.rng.u64(..MAX_DELAY_MS) >> self.rng.u8(..6))
    }
}

impl Route {
    /// Carries one message there, or with `back`, a reply.
    pub(crate) async fn carry(&self, back: bool) -> Result<(), PeerError> {
        let ends = if back { (&self.to, &self.from) } else { (&self.from, &self.to) };
        let is_silent = || self.wires.lock().silences.iter().any(|(from, to)| (from, to) == ends);
        if is_silent() {
            while is_silent() {
                sleep(Duration::from_millis(100)).await;
            }
            return Err(gone());
        }
        let (lost, delay) = {
            let mut wires = self.wires.lock();
            let is_severed = wires.severed.iter().any(|(from, to)| (from, to) == ends);
            (if is_severed { Some(wires.delay()) } else { wires.fault() }, wires.fault())
        };
        if let Some(delay) = lost.or(delay) {
            sleep(delay).await;
        }
        lost.map_or(Ok(()), |_| Err(gone()))
    }

    async fn call<T, F>(
        &self,
        request: impl FnOnce(Arc<dyn Peer>) -> F + Clone + Send + 'static,
    ) -> Result<T, PeerError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, PeerError>> + Send + 'static,
    {
        if let Some(delay) = self.wires.lock().fault() {
            let (route, request) = (self.clone(), request.clone());
            tokio::spawn(async move {
                sleep(delay).await;
                route.deliver(|(_, peer)| request(peer)).await.ok();
            });
        }
        self.round_trip(|(_, peer)| request(peer)).await
    }

    async fn round_trip<T, F>(&self, request: impl FnOnce(Listener) -> F) -> Result<T, PeerError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, PeerError>> + Send + 'static,
    {
        self.process.step().await;
        self.carry(false).await?;
        let reply = self.deliver(request).await;
        self.carry(true).await?;
        reply
    }

    async fn deliver<T, F>(&self, request: impl FnOnce(Listener) -> F) -> Result<T, PeerError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, PeerError>> + Send + 'static,
    {
        let listener = self.wires.lock().find(&self.to).ok_or_else(gone)?;
        let (process, work) = (listener.0.clone(), request(listener));
        let served = process.clone().run(async move {
            let reply = work.await;
            process.step().await;
            reply
        });
        served.await.ok_or_else(gone)?
    }

    /// Polls `items` in the process of their `sender`, and delivers them until one is lost.
    fn relay<T: Clone + Send + 'static>(
        &self,
        sender: &Arc<SimRuntime>,
        back: bool,
        mut items: BoxStream<'static, T>,
    ) -> BoxStream<'static, T> {
        let (queue, mut arrived) = mpsc::channel(4);
        let (route, process) = (self.clone(), sender.clone());
        sender.spawn(Box::pin(async move {
            while let Some(item) = items.next().await {
                process.step().await;
                let copies = 1 + usize::from(route.wires.lock().fault().is_some());
                for item in std::iter::repeat_n(item, copies) {
                    if route.carry(back).await.is_err() || queue.send(item).await.is_err() {
                        return;
                    }
                }
            }
        }));
        stream::poll_fn(move |context| arrived.poll_recv(context)).boxed()
    }
}

fn eavesdrop(batch: &WireBatch) {
    batch.data.iter().for_each(|data| assert_no_plaintext(data));
}

fn gone() -> PeerError {
    PeerError::Unreachable("the connection failed".into())
}

impl Network for Route {
    fn peer(&self, node: &NodeEntry) -> Arc<dyn Peer> {
        Arc::new(Self { to: node.name.clone(), ..self.clone() })
    }
}

#[async_trait]
impl Peer for Route {
    async fn probe(&self) -> Result<Probed, PeerError> {
        self.call(|peer| async move { peer.probe().await }).await
    }

    async fn promise(&self, ballot: Ballot) -> Result<Report, PeerError> {
        self.call(move |peer| async move { peer.promise(ballot).await }).await
    }

    async fn settle(&self, request: Settle) -> Result<(Reach, Digest), PeerError> {
        self.call(|peer| async move { peer.settle(request).await }).await
    }

    async fn reconfigure(&self, request: Reconfigure) -> Result<(), PeerError> {
        self.call(|peer| async move { peer.reconfigure(request).await }).await
    }

    async fn catch_up(&self, request: CatchUp) -> Result<(), PeerError> {
        self.call(|peer| async move { peer.catch_up(request).await }).await
    }

    async fn replicate(
        &self,
        ballot: Ballot,
        to: Identity,
        frames: BoxStream<'static, Frame>,
    ) -> Result<BoxStream<'static, Result<Ack, PeerError>>, PeerError> {
        let frames = frames.inspect(|frame| frame.batch.iter().for_each(eavesdrop)).boxed();
        let (route, frames) = (self.clone(), self.relay(&self.process, false, frames));
        self.round_trip(|(process, peer)| async move {
            Ok(route.relay(&process, true, peer.replicate(ballot, to, frames).await?))
        })
        .await
    }

    async fn batches(&self, after: WriteIndex) -> Result<Vec<WireBatch>, PeerError> {
        self.call(move |peer| async move { peer.batches(after).await })
            .await
            .inspect(|all| all.iter().for_each(eavesdrop))
    }

    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, PeerError> {
        self.call(move |peer| async move { peer.page(request).await })
            .await
            .inspect(|page| page.iter().for_each(|page| assert_no_plaintext(page)))
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, PeerError> {
        self.call(|peer| async move { peer.blocks(runs).await })
            .await
            .inspect(|data| assert_no_plaintext(data))
    }

    async fn resize(&self) -> Result<u64, PeerError> {
        self.call(|peer| async move { peer.resize().await }).await
    }

    async fn audit(&self, request: Audit) -> Result<(), PeerError> {
        self.call(|peer| async move { peer.audit(request).await }).await
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, PeerError> {
        self.call(|peer| async move { peer.verify(runs).await }).await
    }

    async fn written(&self) -> Result<u64, PeerError> {
        self.call(|peer| async move { peer.written().await }).await
    }

    async fn consent(&self, request: Consent) -> Result<(), PeerError> {
        // TLS lets no call be replayed, and this and the next are those whose repeat would mean something else.
        self.round_trip(|(_, peer)| async move { peer.consent(request).await }).await
    }

    async fn hand_over(&self, to: String) -> Result<(), PeerError> {
        self.round_trip(|(_, peer)| async move { peer.hand_over(to).await }).await
    }

    async fn succeed(&self, ballot: Ballot, to: Identity) -> Result<(), PeerError> {
        self.call(move |peer| async move { peer.succeed(ballot, to).await }).await
    }

    async fn user(&self) -> Result<Option<String>, PeerError> {
        self.call(|peer| async move { peer.user().await }).await
    }
}
