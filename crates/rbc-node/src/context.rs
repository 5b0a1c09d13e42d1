//! What all parts of a node share. None of it is ever replaced.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rbc_crypto::Keys;
use rbc_recovery::{Kind, Member, NodeEntry, Note};
use rbc_store::Store;
use rbc_types::{
    Ballot, Digest, Identity, Runtime, SectorSize, Signal, WriteIndex, random, timeout,
};

use crate::flush_waits::FlushWaits;
use crate::old_disks::Sightings;
use crate::peers::Peers;
use crate::{PeerError, Probed, Register, Timeouts};

pub(crate) struct Context {
    pub(crate) me: Member,
    pub(crate) settings: Settings,
    pub(crate) timeouts: Timeouts,
    pub(crate) keys: Arc<Keys>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) store: Arc<Store>,
    pub(crate) register: Arc<Register>,
    pub(crate) peers: Peers,
    /// Notified when a promise, the role or a request from the operator changes.
    pub(crate) changed: Signal,
    pub(crate) flush_waits: FlushWaits,
    pub(crate) sightings: Sightings,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    /// The nodes that the configuration names, for when the record is lost.
    pub nodes: Vec<String>,
    /// The same for the sector size.
    pub sector_size: SectorSize,
    /// What to call the disk.
    pub disk: String,
    /// The process that ran as this node on this machine before, and so has ended.
    pub predecessor: Option<Identity>,
    /// That process has left it a device, whose requests wait.
    pub keeps_device: bool,
    /// The fingerprint of this node's attestation policy.
    pub policy: Option<Digest>,
    /// The longest that a silent backup holds up flushes.
    pub timeout: Duration,
    /// Hold flushes while there are too few backups, instead of anchoring them.
    pub block_on_backup_loss: bool,
    /// Replace a primary that has died, and be replaced as one.
    pub failover: bool,
    /// Writers wait while this many bytes lack the acknowledgements that a flush needs. A backup
    /// that no flush needs is dropped at four times as many.
    pub backlog_bytes: u64,
    /// From the end of one scrub to the start of a routine one.
    pub scrub_interval: Duration,
    pub scrub_bytes_per_second: Option<u64>,
    pub catch_up_bytes_per_second: Option<u64>,
}

impl Context {
    pub(crate) fn now(&self) -> Duration {
        self.runtime.now()
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(Box::pin(task));
    }

    /// The output of `work`, or `None` if it takes longer than `limit`.
    pub(crate) async fn limit<F: Future>(&self, limit: Duration, work: F) -> Option<F::Output> {
        timeout(&*self.runtime, limit, work).await
    }

    pub(crate) async fn call<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T, PeerError>>,
    ) -> Result<T, PeerError> {
        self.limit(limit, call).await.unwrap_or_else(PeerError::silence)
    }

    /// How far this node's journal has the writes of `ballot`, or zero if it claims none.
    pub(crate) fn journaled(&self, ballot: Ballot) -> WriteIndex {
        self.store.journaled().filter(|it| it.ballot == ballot).unwrap_or_default().index
    }

    /// An event of this node's, now.
    pub(crate) fn note(&self, kind: Kind, detail: String) -> Note {
        Note { time: self.runtime.date(), kind, node: Some(self.me.name.clone()), detail }
    }

    /// The random part of a new ballot (R15).
    pub(crate) fn ballot_tag(&self) -> u64 {
        u64::from_le_bytes(random(&*self.runtime))
    }

    /// Probes all of `nodes` at once, and answers in their order.
    pub(crate) async fn probe(
        &self,
        nodes: &[NodeEntry],
        limit: Duration,
    ) -> Vec<Result<Probed, PeerError>> {
        let probe = |node| async move { self.call(limit, self.peers.get(node).probe()).await };
        join_all(nodes.iter().map(probe)).await
    }
}
