//! What a running node says of itself.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf, absolute};

use rbc_node::Role;
use rbc_types::VolumeId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DaemonStatus {
    pub volume: String,
    /// What tells it from another volume of that name. rbc 0.1.0 does not say.
    pub id: Option<VolumeId>,
    #[serde(default = "first_version")]
    pub version: String,
    pub pid: u32,
    pub disk: PathBuf,
    /// The path or socket, while it serves I/O.
    pub device: Option<PathBuf>,
    /// Why a primary has no device.
    pub device_error: Option<String>,
    /// Why the last `--on-promote` and `--on-demote` commands have failed.
    #[serde(default)]
    pub hook_errors: Vec<String>,
    /// It is the primary, and has no device until a restore or an import has finished.
    #[serde(default)]
    pub awaits_fill: bool,
    /// It has a complete copy, a sound ledger and, as the primary, a device. The next node may restart.
    pub ready: bool,
    pub attestation: Attestation,
    /// What the host can reach, on any node that answers.
    #[serde(default)]
    pub exposed: BTreeSet<String>,
    /// The same for this node, with the causes.
    #[serde(default)]
    pub exposures: Vec<Exposure>,
    /// What has changed and takes effect at the next start: `program`, `configuration` or `size`.
    #[serde(default)]
    pub restart_for: Vec<String>,
    /// When the node's state last changed, in seconds since 1970. rbc 0.1.0 does not say.
    pub since: Option<u64>,
    /// The setting `timeout`. rbc 0.1.0 does not say.
    #[serde(default)]
    pub timeout_seconds: f64,
    #[serde(flatten)]
    pub node: rbc_node::Status,
}

/// What rbc can tell is in the host's reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Exposed {
    Ledger,
    Key,
    Swap,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exposure {
    pub what: Exposed,
    /// Why, and what to do.
    pub detail: String,
}

/// What a look at this machine has shown.
#[derive(Clone, Debug, Default)]
pub struct Inspection {
    pub exposures: Vec<Exposure>,
    pub restart_for: Vec<String>,
    pub disk_error: Option<String>,
}

impl Exposed {
    pub(crate) const ALL: [Self; 3] = [Self::Ledger, Self::Key, Self::Swap];
}

fn first_version() -> String {
    rbc_node::FIRST_VERSION.to_owned()
}

impl DaemonStatus {
    /// Whether its own part is in order, whatever the ledger does.
    pub(crate) fn has_copy_and_device(&self) -> bool {
        self.node.own().is_some_and(|own| own.complete)
            && (self.node.role != Role::Primary || self.device.is_some())
    }

    /// Such as "ledger and key".
    pub fn exposed_in_words(&self) -> Option<String> {
        let mut words = Vec::from_iter(self.exposed.iter().map(String::as_str));
        words.sort_by_key(|name| Exposed::ALL.iter().position(|known| word(known) == *name));
        let last = words.pop()?;
        Some(if words.is_empty() {
            last.to_owned()
        } else {
            format!("{} and {last}", words.join(", "))
        })
    }

    /// Whether `disk` is this node's, by any of its names.
    pub fn runs_on(&self, disk: &Path) -> bool {
        let canonical = |path: &Path| path.canonicalize().or_else(|_| absolute(path)).ok();
        canonical(&self.disk) == canonical(disk)
    }

    /// One line for people.
    pub(crate) fn summary(&self) -> String {
        let status = &self.node;
        let mut text = format!("{}, {}", word(status.role), word(status.state));
        let other = status.primary.as_ref().filter(|_| status.role == Role::Backup);
        text.extend(other.map(|primary| format!(", the primary is {primary}")));
        text.extend(self.device.iter().map(|device| format!(", serving {}", device.display())));
        if status.is_copying() {
            text += &format!(", {:.0}% copied", status.progress * 100.0);
        }
        text.extend(self.exposed_in_words().map(|what| format!(", {what} exposed to the host")));
        text.extend(self.hook_errors.iter().map(|error| format!(", {error}")));
        text.extend(status.reason.iter().map(|reason| format!(": {reason}")));
        text
    }
}

/// A value's name in JSON, which is also its name for people.
pub fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

/// What vouches for a node and the peers that it accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attestation {
    /// There is no policy.
    None,
    /// It has yet to get a report that passes its policy.
    Pending,
    /// Its policy trusts a root that is neither AMD's nor Intel's.
    TestRoot,
    Hardware,
}
