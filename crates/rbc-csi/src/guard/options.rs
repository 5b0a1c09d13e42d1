//! What the chart tells a guard.

use std::path::PathBuf;

#[derive(Clone)]
pub struct GuardOptions {
    pub namespace: String,
    /// Helm's name for what is installed.
    pub release: String,
    pub node: String,
    /// The volumes whose primaries it may move.
    pub volumes: Vec<String>,
    /// Whether it replaces outdated pods.
    pub updates: bool,
    /// It creates this once its node is not cordoned.
    pub ready_file: PathBuf,
    pub run_root: PathBuf,
}
