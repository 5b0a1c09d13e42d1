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
    pub run_root: PathBuf,
}
