//! A network, ledger included, on which a test can hold any kind of message, and then deliver or lose each one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use rbc_ledger::{Ledger, LedgerError};
use rbc_node::{CatchUp, Consent, Frame, Network, Peer, PeerError, Probed, WireBatch};
use rbc_recovery::{Audit, NodeEntry, Reconfigure, Report, Settle};
use rbc_replication::Ack;
use rbc_sim::SimLedger;
use rbc_store::PageRequest;
use rbc_types::{Ballot, Blocks, Digest, Identity, Mutex, Reach, Signal, WriteIndex};
use tokio::sync::oneshot;

pub(crate) const LEDGER: char = 'L';

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Probe,
    Promise,
    Settle,
    Join,
    Batch,
    Ack,
    Append,
    /// The ledger's answer to an append.
    Appended,
    Read,
    Other,
}

/// From whom, to whom, and what.
pub(crate) type Route = (char, char, Kind);

#[derive(Default)]
pub(crate) struct Wire {
    pub(crate) ledger: SimLedger,
    pub(crate) nodes: Mutex<BTreeMap<char, Arc<dyn Peer>>>,
    held: Mutex<BTreeSet<Route>>,
    waiting: Mutex<Vec<(Route, oneshot::Sender<()>)>>,
    sent: Signal,
}

/// One node's way to another, or to the ledger.
#[derive(Clone)]
pub(crate) struct End(pub(crate) Arc<Wire>, pub(crate) char, pub(crate) char);

impl Wire {
    pub(crate) fn hold(&self, routes: &[Route]) {
        self.held.lock().extend(routes);
    }

    /// Delivers what is held on `route`, and all that follows.
    pub(crate) async fn pass(&self, route: Route) {
        self.held.lock().remove(&route);
        while self.has(route) {
            self.deliver(route).await;
        }
    }

    pub(crate) fn has(&self, route: Route) -> bool {
        self.waiting.lock().iter().any(|(its, message)| *its == route && !message.is_closed())
    }

    /// Waits for the next message on `route`, delivers it, and lets the nodes act on it.
    pub(crate) async fn deliver(&self, route: Route) {
        self.next(route).await.send(()).unwrap();
        settle().await;
    }

    pub(crate) async fn lose(&self, route: Route) {
        drop(self.next(route).await);
        settle().await;
    }

    /// Waits until a message is held on `route`.
    pub(crate) async fn expect(&self, route: Route) {
        let sent = self.sent.wait_until(|| self.has(route));
        let sent = tokio::time::timeout(Duration::from_secs(600), sent).await;
        sent.unwrap_or_else(|_| panic!("{route:?} was never sent"));
    }

    async fn next(&self, route: Route) -> oneshot::Sender<()> {
        self.expect(route).await;
        let mut waiting = self.waiting.lock();
        waiting.retain(|(_, message)| !message.is_closed());
        let first = waiting.iter().position(|(its, _)| *its == route).unwrap();
        waiting.remove(first).1
    }

    /// Whether the message arrives.
    async fn carry(&self, route: Route) -> bool {
        if !self.held.lock().contains(&route) {
            return true;
        }
        let (message, arrival) = oneshot::channel();
        self.waiting.lock().push((route, message));
        self.sent.notify();
        arrival.await.is_ok()
    }
}

/// Enough virtual time for any work on the disks, and far less than any timeout.
pub(crate) async fn settle() {
    tokio::time::sleep(Duration::from_millis(500)).await;
}

impl End {
    async fn send(&self, kind: Kind) -> Result<Arc<dyn Peer>, PeerError> {
        let has_arrived = self.0.carry((self.1, self.2, kind)).await;
        let node = self.0.nodes.lock().get(&self.2).cloned().filter(|_| has_arrived);
        node.ok_or(PeerError::Unreachable("it was lost".into()))
    }

    async fn leg(&self, route: Route) -> Result<(), LedgerError> {
        self.0
            .carry(route)
            .await
            .then_some(())
            .ok_or(LedgerError::Unavailable("it was lost".into()))
    }
}

impl Network for End {
    fn peer(&self, node: &NodeEntry) -> Arc<dyn Peer> {
        Arc::new(Self(self.0.clone(), self.1, node.name.parse().unwrap()))
    }
}

#[async_trait]
impl Ledger for End {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.append(label, entry, 1).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        self.leg((self.1, LEDGER, Kind::Append)).await?;
        let outcome = self.0.ledger.append(label, entry, index).await;
        self.leg((LEDGER, self.1, Kind::Appended)).await.and(outcome)
    }

    async fn read_latest(
        &self,
        label: &str,
        nonce: [u8; 16],
    ) -> Result<(u64, Vec<u8>), LedgerError> {
        self.leg((self.1, LEDGER, Kind::Read)).await?;
        self.0.ledger.read_latest(label, nonce).await
    }

    async fn try_append(&self, label: &str) -> Result<(), LedgerError> {
        self.0.ledger.try_append(label).await
    }
}

#[async_trait]
impl Peer for End {
    async fn probe(&self) -> Result<Probed, PeerError> {
        self.send(Kind::Probe).await?.probe().await
    }

    async fn promise(&self, ballot: Ballot) -> Result<Report, PeerError> {
        self.send(Kind::Promise).await?.promise(ballot).await
    }

    async fn settle(&self, request: Settle) -> Result<(Reach, Digest), PeerError> {
        self.send(Kind::Settle).await?.settle(request).await
    }

    async fn reconfigure(&self, request: Reconfigure) -> Result<(), PeerError> {
        self.send(Kind::Join).await?.reconfigure(request).await
    }

    /// A stream ends where one of its messages is lost, or with its backup. Signs of life are never held.
    async fn replicate(
        &self,
        ballot: Ballot,
        to: Identity,
        frames: BoxStream<'static, Frame>,
    ) -> Result<BoxStream<'static, Result<Ack, PeerError>>, PeerError> {
        let (out, back, mut last) = (self.clone(), self.clone(), None);
        let frames = frames.take_while(move |frame| {
            let (End(wire, from, to), is_idle) = (out.clone(), frame.batch.is_none());
            async move { is_idle || wire.carry((from, to, Kind::Batch)).await }
        });
        let process = self.send(Kind::Other).await?;
        let acks = process.replicate(ballot, to, frames.boxed()).await?;
        let acks = acks.take_while(move |ack| {
            let (End(wire, to, from), index) = (back.clone(), ack.as_ref().ok().map(|it| it.index));
            let is_idle = last.replace(index).is_none_or(|last| last == index);
            let is_alive = wire.nodes.lock().get(&from).is_some_and(|it| Arc::ptr_eq(it, &process));
            async move { is_alive && (is_idle || wire.carry((from, to, Kind::Ack)).await) }
        });
        Ok(acks.boxed())
    }

    async fn catch_up(&self, request: CatchUp) -> Result<(), PeerError> {
        self.send(Kind::Other).await?.catch_up(request).await
    }

    async fn batches(&self, after: WriteIndex) -> Result<Vec<WireBatch>, PeerError> {
        self.send(Kind::Other).await?.batches(after).await
    }

    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, PeerError> {
        self.send(Kind::Other).await?.page(request).await
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, PeerError> {
        self.send(Kind::Other).await?.blocks(runs).await
    }

    async fn resize(&self) -> Result<u64, PeerError> {
        self.send(Kind::Other).await?.resize().await
    }

    async fn audit(&self, request: Audit) -> Result<(), PeerError> {
        self.send(Kind::Other).await?.audit(request).await
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, PeerError> {
        self.send(Kind::Other).await?.verify(runs).await
    }

    async fn written(&self) -> Result<u64, PeerError> {
        self.send(Kind::Other).await?.written().await
    }

    async fn consent(&self, request: Consent) -> Result<(), PeerError> {
        self.send(Kind::Other).await?.consent(request).await
    }

    async fn hand_over(&self, to: String) -> Result<(), PeerError> {
        self.send(Kind::Other).await?.hand_over(to).await
    }

    async fn succeed(&self, ballot: Ballot, to: Identity) -> Result<(), PeerError> {
        self.send(Kind::Other).await?.succeed(ballot, to).await
    }

    async fn user(&self) -> Result<Option<String>, PeerError> {
        self.send(Kind::Other).await?.user().await
    }
}
