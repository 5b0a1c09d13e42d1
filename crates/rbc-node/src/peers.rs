//! Handles on the volume's nodes, this one included, and on the others as the store's sources.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rbc_recovery::{NodeEntry, Record};
use rbc_store::{PageRequest, Source, Unreachable};
use rbc_types::{Blocks, Mutex, Runtime, timeout};

use crate::{Network, Peer, PeerError, Register, Timeouts};

pub(crate) struct Peers {
    name: String,
    own: Weak<dyn Peer>,
    network: Arc<dyn Network>,
    register: Arc<Register>,
    others: Mutex<BTreeMap<String, Link>>,
}

/// A peer, and the entry that it was made for.
type Link = (NodeEntry, Arc<dyn Peer>);

pub(crate) struct PeerSource {
    peer: Arc<dyn Peer>,
    runtime: Arc<dyn Runtime>,
    timeouts: Timeouts,
}

impl Peers {
    pub(crate) fn new(
        name: String,
        own: Weak<dyn Peer>,
        network: Arc<dyn Network>,
        register: Arc<Register>,
    ) -> Self {
        Self { name, own, network, register, others: Mutex::default() }
    }

    pub(crate) fn get(&self, node: &NodeEntry) -> Arc<dyn Peer> {
        let known = match self.others.lock().get(&node.name) {
            Some((entry, peer)) if entry == node => Some(peer.clone()),
            _ => self.own.upgrade().filter(|_| node.name == self.name),
        };
        known.unwrap_or_else(|| self.network.peer(node))
    }

    /// Whichever process the network has under this node's own name.
    pub(crate) fn namesake(&self) -> Arc<dyn Peer> {
        self.network.peer(&self.register.record().entry(&self.name))
    }

    pub(crate) fn named(&self, name: &str) -> Arc<dyn Peer> {
        self.get(&self.register.record().entry(name))
    }

    /// Follows the nodes of `record`. If that changes anything, it returns all the other nodes.
    pub(crate) fn update(&self, record: &Record) -> Option<Vec<Arc<dyn Peer>>> {
        let mut known = self.others.lock();
        // A node that was removed can supply repairs until a ballot has done without it.
        let is_leaving =
            |node: &&NodeEntry| !record.has_node(&node.name) && record.has_member(&node.name);
        let leaving = known.values().map(|(node, _)| node).filter(is_leaving);
        let others = record.nodes.iter().chain(leaving).filter(|node| node.name != self.name);
        let others: BTreeMap<_, _> = others.map(|node| (&node.name, node)).collect();
        if others.values().copied().eq(known.values().map(|(node, _)| node)) {
            return None;
        }
        let connect =
            |node: &NodeEntry| (node.name.clone(), (node.clone(), self.network.peer(node)));
        *known = others.into_values().map(connect).collect();
        Some(known.values().map(|(_, peer)| peer.clone()).collect())
    }
}

impl PeerSource {
    pub(crate) fn new(peer: Arc<dyn Peer>, runtime: &Arc<dyn Runtime>, timeouts: Timeouts) -> Self {
        Self { peer, runtime: runtime.clone(), timeouts }
    }

    async fn ask<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T, PeerError>>,
    ) -> Result<T, Unreachable> {
        let answer = timeout(&*self.runtime, limit, call).await.unwrap_or_else(PeerError::silence);
        answer.map_err(|error| Unreachable(error.to_string()))
    }
}

#[async_trait]
impl Source for PeerSource {
    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, Unreachable> {
        self.ask(self.timeouts.fetch, self.peer.page(request)).await
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, Unreachable> {
        self.ask(self.timeouts.fetch, self.peer.blocks(runs)).await
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, Unreachable> {
        self.ask(self.timeouts.verify, self.peer.verify(runs)).await
    }
}
