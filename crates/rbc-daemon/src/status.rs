//! What a running node says of itself.

use std::path::{Path, PathBuf, absolute};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DaemonStatus {
    pub volume: String,
    pub pid: u32,
    pub disk: PathBuf,
    /// The path or socket, while it serves I/O.
    pub device: Option<PathBuf>,
    /// Why a primary has no device.
    pub device_error: Option<String>,
    /// It has scrubbed as a member, and has no damage. A rolling update may go on to the next node.
    pub ready: bool,
    pub attestation: Attestation,
    #[serde(flatten)]
    pub node: rbc_node::Status,
}

impl DaemonStatus {
    /// Whether `disk` is this node's, by any of its names.
    pub fn runs_on(&self, disk: &Path) -> bool {
        let canonical = |path: &Path| path.canonicalize().or_else(|_| absolute(path)).ok();
        canonical(&self.disk) == canonical(disk)
    }

    /// One line for people.
    pub(crate) fn summary(&self) -> String {
        let status = &self.node;
        let mut text = format!("{}, {}", word(status.role), word(status.state));
        text.extend(self.device.iter().map(|device| format!(", serving {}", device.display())));
        if status.is_copying() {
            text += &format!(", {:.0}% copied", status.progress * 100.0);
        }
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
    /// Its policy trusts a root that is not AMD's.
    TestRoot,
    Hardware,
}
