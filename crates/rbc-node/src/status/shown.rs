//! A node's answer to "is my data protected?".

use std::time::Duration;

use rbc_recovery::Commit;
use rbc_types::{SectorSize, SnapshotId, WriteIndex};
use serde::{Deserialize, Serialize};

use crate::FlushWaitSeconds;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub node: String,
    pub role: Role,
    pub state: State,
    /// Why the state is not `protected`.
    pub reason: Option<String>,
    /// The active ballot's number.
    pub ballot: u64,
    pub write_index: WriteIndex,
    /// The node that the ledger names as the primary.
    pub primary: Option<String>,
    pub size: Option<u64>,
    pub sector_size: Option<SectorSize>,
    /// Whether the volume is closed until a restore or an import has finished.
    pub filling: bool,
    /// The newest snapshot in any repository, and its time in seconds since 1970.
    pub snapshot: Option<SnapshotId>,
    pub snapshot_time: Option<u64>,
    pub f: Option<usize>,
    pub commit: Option<Commit>,
    /// Whether there are too few backups to vouch for a flush, so that the ledger must.
    pub anchored: bool,
    /// Whether the volume is closed because no state can be proved fresh.
    pub unproved: bool,
    /// How often a block or a page has failed verification.
    pub integrity_failures: u64,
    pub repaired_blocks: u64,
    pub damaged_blocks: u64,
    pub copied_blocks: u64,
    pub rollbacks_accepted: usize,
    /// How many disks have come back older than their nodes had left them.
    pub rollbacks_detected: u64,
    /// Whether the volume can do without this node for a while, and lose or hold up nothing.
    pub safe_to_stop: bool,
    /// Why it cannot.
    pub stop_reason: Option<String>,
    /// Whether even an orderly stop would leave the volume in need of a consent.
    pub stop_needs_consent: bool,
    /// The operator has taken this node out of the volume.
    pub removed: bool,
    pub record_lost: bool,
    /// Since the last full scrub ended.
    pub scrub_age_seconds: Option<f64>,
    /// How long the oldest request to the disk has waited.
    pub disk_request_age_seconds: f64,
    pub flush_wait_seconds: FlushWaitSeconds,
    /// How far this node's scrub or tree comparison is, from 0 to 1.
    pub progress: f64,
    pub ledger_error: Option<String>,
    pub ledger_warning: Option<String>,
    /// The format of the ledger's record.
    pub record_version: Option<u64>,
    pub nodes: Vec<NodeStatus>,
    pub catch_up: Vec<CatchUpStatus>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Primary,
    #[default]
    Backup,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Protected,
    Degraded,
    Syncing,
    #[default]
    Waiting,
    NeedsConsent,
    Failed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub name: String,
    /// A running process of the active configuration, with a working disk.
    pub member: bool,
    /// A member that has scrubbed and has no damage.
    pub complete: bool,
    /// What keeps it from being complete.
    pub problem: Option<String>,
    /// On the primary, the bytes that this backup has yet to acknowledge.
    pub lag_bytes: Option<u64>,
    /// It is removed once the others have complete copies.
    pub leaving: bool,
    /// It would replace a dead primary by itself.
    pub standby: bool,
    /// Of rbc, if it answers.
    pub version: Option<String>,
    /// What the host can reach there.
    pub exposed: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CatchUpStatus {
    pub node: String,
    pub progress: f64,
    pub seconds_since_progress: f64,
    pub error: Option<String>,
}

impl CatchUpStatus {
    /// For a copy that had got to `progress` when it last `moved`.
    pub(crate) fn new(node: &str, (progress, moved): (f64, Duration), now: Duration) -> Self {
        let seconds_since_progress = now.saturating_sub(moved).as_secs_f64();
        Self { node: node.to_owned(), progress, seconds_since_progress, error: None }
    }
}

impl State {
    pub const ALL: [Self; 6] = [
        Self::Protected,
        Self::Degraded,
        Self::Syncing,
        Self::Waiting,
        Self::NeedsConsent,
        Self::Failed,
    ];
}

impl Status {
    /// Whether the node has called the ledger, which it does once it has the key.
    pub fn has_tried_ledger(&self) -> bool {
        self.primary.is_some() || self.ledger_error.is_some()
    }

    pub fn has_sound_ledger(&self) -> bool {
        self.ledger_error.is_none() && self.ledger_warning.is_none()
    }

    /// The entry of the node that answered.
    pub fn own(&self) -> Option<&NodeStatus> {
        self.nodes.iter().find(|node| node.name == self.node)
    }

    /// Whether a tree comparison is overwriting its disk.
    pub fn is_copying(&self) -> bool {
        self.catch_up.iter().any(|copy| copy.node == self.node)
    }

    pub fn live_copies(&self) -> usize {
        self.nodes.iter().filter(|node| node.complete).count()
    }
}
