//! What all calls to the driver have in common.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use rbc_types::Mutex;

pub struct DriverOptions {
    /// What Kubernetes knows the driver as.
    pub name: String,
    pub node: String,
    /// Those that have a node here. The kubelet labels this machine with each, and pods go by that.
    pub volumes: Vec<String>,
    pub socket: PathBuf,
    pub run_root: PathBuf,
}

#[derive(Clone)]
pub(super) struct Driver(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) options: DriverOptions,
    /// Where it notes what it has mounted. Like the mounts, that outlives this process but no reboot.
    pub(super) notes: PathBuf,
    /// The volumes that a call is changing.
    pub(super) busy: Mutex<BTreeSet<String>>,
}
