//! What nodes ask of each other. A [`Network`] authenticates both ends of every call.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use rbc_crypto::{Batch, BatchError, Keys};
use rbc_recovery::{
    Audit, Configuration, NodeEntry, Reconfigure, Record, Refusal, Report, Rollback, Settle,
};
use rbc_replication::Ack;
use rbc_store::{PageRequest, StoreError};
use rbc_types::{Ballot, Blocks, Digest, Identity, Reach, WriteIndex};

use crate::Sighting;

use crate::status::copies::is_astray;

pub trait Network: Send + Sync + 'static {
    /// A handle on whichever process runs as `node`. It connects when it is used.
    fn peer(&self, node: &NodeEntry) -> Arc<dyn Peer>;
}

#[async_trait]
pub trait Peer: Send + Sync + 'static {
    /// Changes nothing.
    async fn probe(&self) -> Result<Probed, PeerError>;

    /// P1a and P1b.
    async fn promise(&self, ballot: Ballot) -> Result<Report, PeerError>;

    /// Has the designated source hold its state on disk, and returns that state and its root.
    async fn settle(&self, request: Settle) -> Result<(Reach, Digest), PeerError>;

    /// Returns when the node's disk holds the ballot's opening batch.
    async fn reconfigure(&self, request: Reconfigure) -> Result<(), PeerError>;

    /// Has a stranger copy what differs from the primary, once.
    async fn catch_up(&self, request: CatchUp) -> Result<(), PeerError>;

    /// Takes the primary's batches. The first acknowledgement comes before any frame is sent.
    async fn replicate(
        &self,
        ballot: Ballot,
        to: Identity,
        frames: BoxStream<'static, Frame>,
    ) -> Result<BoxStream<'static, Result<Ack, PeerError>>, PeerError>;

    /// The next batches that the node has kept.
    async fn batches(&self, after: WriteIndex) -> Result<Vec<WireBatch>, PeerError>;

    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, PeerError>;

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, PeerError>;

    /// Has the node take up space added to its disk, and returns its capacity in blocks.
    async fn resize(&self) -> Result<u64, PeerError>;

    /// Has a node that a ballot passes over check the source, wherever their copies differ.
    async fn audit(&self, request: Audit) -> Result<(), PeerError>;

    /// Whether the node can read `runs`, or the operator has given up what it cannot.
    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, PeerError>;

    /// The smallest size, in blocks, that covers all that is written in the node's copy.
    async fn written(&self) -> Result<u64, PeerError>;

    async fn consent(&self, request: Consent) -> Result<(), PeerError>;

    /// Has the primary give its place to the node called `to`, and returns once that has it.
    async fn hand_over(&self, to: String) -> Result<(), PeerError>;

    /// Has process `to` follow the primary of `ballot`, unless another ballot has come since.
    async fn succeed(&self, ballot: Ballot, to: Identity) -> Result<(), PeerError>;

    /// Says how the node's device is in use, if it is.
    async fn user(&self) -> Result<Option<String>, PeerError>;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PeerError {
    #[error("it has promised the higher ballot {0}")]
    Superseded(Ballot),
    /// Asking the same process again will not help.
    #[error("{0}")]
    Refused(String),
    #[error(
        "its disk has writes that the ledger's record does not know of, so it is kept. To choose between the disks, detach the primary, start it again and run `rbc recover`; to do without this one, replace it with a blank disk"
    )]
    Astray,
    #[error("{0}")]
    Unreachable(String),
}

#[derive(Clone, Debug)]
pub struct Probed {
    pub report: Report,
    pub condition: Condition,
}

/// What operators and supervisors want to know of a node. Safety never depends on it.
#[derive(Clone, Debug, Default)]
pub struct Condition {
    /// It is the primary, and its device works.
    pub serving: bool,
    /// It is trying to become the primary.
    pub proposing: bool,
    /// A scrub has finished since it was started, overwritten or found damaged.
    pub scrubbed: bool,
    pub damaged_blocks: u64,
    pub read_error: Option<String>,
    /// Requests that its tree comparisons have completed.
    pub fetches: u64,
    /// How far its tree comparison or scrub is, from 0 to 1.
    pub progress: f64,
    /// The newest version of the record that it reads, or zero for version 1.
    pub record_version: u64,
    /// If its copy is flawed, how many blocks a consent would give up.
    pub blocks_at_stake: u64,
    /// Empty from rbc 0.1.0.
    pub version: String,
    pub ledger_error: Option<String>,
    /// Says so if its disk hangs, or has been deleted.
    pub disk_stall: Option<String>,
    /// What the host can reach there.
    pub exposed: Vec<String>,
    /// Why it has no device, although it is the primary.
    pub device_error: Option<String>,
    /// As a backup, for how many milliseconds it has heard nothing from its primary.
    pub silence: Option<u64>,
    pub sightings: Vec<Sighting>,
    /// It is a backup that would replace a dead primary.
    pub standby: bool,
    /// Its primary's last frame has said that it is not to be replaced.
    pub spares_primary: bool,
    /// Why it could make no device, if it were the primary.
    pub front_end_error: Option<String>,
}

/// The operator's consent, for the process whose copy it is about.
#[derive(Clone, Debug)]
pub struct Consent {
    pub to: Identity,
    /// To reopen from that copy or, with `None`, to give up its damaged blocks.
    pub rollback: Option<Rollback>,
}

#[derive(Clone, Debug)]
pub struct CatchUp {
    pub to: Identity,
    pub active: Configuration,
    pub size: u64,
    pub source: NodeEntry,
    pub root: Digest,
    pub bytes_per_second: Option<u64>,
}

/// What the primary streams to a backup. One without a batch asks for a sign of life.
#[derive(Clone, Debug)]
pub struct Frame {
    pub batch: Option<WireBatch>,
    /// No member needs the batches up to here any more.
    pub released: WriteIndex,
    /// The index of the primary's last complete checkpoint.
    pub checkpoint: WriteIndex,
    /// Its journal has every batch up to here.
    pub journaled: WriteIndex,
    /// The primary's own identity, if it is not to be replaced when it falls silent.
    pub spare: Option<Identity>,
}

/// A batch that has not been verified.
#[derive(Clone, Debug)]
pub struct WireBatch {
    pub signed: Bytes,
    pub data: Vec<Bytes>,
}

impl Probed {
    /// What keeps this node from taking the primary's place.
    pub(crate) fn why_unfit(&self, record: &Record) -> Option<String> {
        let Condition { front_end_error, ledger_error, .. } = &self.condition;
        self.why_absent(record).or_else(|| front_end_error.clone().or(ledger_error.clone()))
    }

    /// Why it is not a member with a working disk, if it is not.
    pub(crate) fn why_absent(&self, record: &Record) -> Option<String> {
        if !self.report.fits(record) {
            Some("its disk has failed or is too small".into())
        } else if self.condition.disk_stall.is_some() {
            self.condition.disk_stall.clone()
        } else if is_astray(record, &self.report) {
            Some(PeerError::Astray.to_string())
        } else {
            let is_member = self.report.is_live_member(record.active.as_ref());
            (!is_member).then(|| "it is not a member yet".into())
        }
    }
}

impl WireBatch {
    pub(crate) fn new(batch: &Batch) -> Self {
        Self { signed: batch.signed().clone(), data: batch.data().cloned().collect() }
    }

    pub(crate) fn verify(&self, keys: &Keys) -> Result<Arc<Batch>, BatchError> {
        Ok(Arc::new(Batch::verify(keys, &self.signed)?.with_data(&self.data)?))
    }
}

impl PeerError {
    pub(crate) fn refused(reason: impl ToString) -> Self {
        Self::Refused(reason.to_string())
    }

    /// The outcome of a call that has taken too long.
    pub(crate) fn silence<T>() -> Result<T, Self> {
        Err(Self::Unreachable("it does not answer".into()))
    }
}

impl From<Refusal> for PeerError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Superseded(ballot) => Self::Superseded(ballot),
            Refusal::Stranger | Refusal::Stopped => Self::Refused(refusal.to_string()),
        }
    }
}

impl From<StoreError> for PeerError {
    fn from(error: StoreError) -> Self {
        Self::Refused(error.to_string())
    }
}

impl From<BatchError> for PeerError {
    fn from(error: BatchError) -> Self {
        Self::Refused(error.to_string())
    }
}
