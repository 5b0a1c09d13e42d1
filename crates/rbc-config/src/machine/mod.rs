//! All that runs on this machine, which is what has a folder in its run directory.

pub(crate) mod consents;
mod reboot;

use std::path::{Path, PathBuf};
use std::thread::scope;

use anyhow::Context;
use rbc_daemon::request::Status;
use rbc_daemon::{DaemonStatus, RunDir};
use rbc_node::Role;
use rbc_types::VolumeId;
use serde::Serialize;

use crate::config::Config;
use crate::names::same_name;
use crate::places;
use crate::target::STATUS_TIMEOUT;

/// Stands for the volume in an endorser's folder, whose node is its address.
pub(crate) const ENDORSER: &str = ".endorser";

pub struct Machine {
    nodes: Vec<RunDir>,
    /// Where each listens.
    endorsers: Vec<String>,
}

/// One line of `rbc list`.
#[derive(Default, Serialize)]
pub struct Listed {
    pub volume: String,
    pub id: Option<VolumeId>,
    pub node: Option<String>,
    pub role: Option<Role>,
    /// A node's state, or `stopped`, or `unknown`.
    pub state: String,
    pub since: Option<u64>,
    pub reason: Option<String>,
    pub primary: Option<String>,
    pub size: Option<u64>,
    pub device: Option<PathBuf>,
    pub config: Option<PathBuf>,
}

impl Machine {
    /// Where several nodes of one volume run here, as in a trial, `node` says which is this machine's.
    pub fn look(run_root: Option<&Path>, node: Option<&str>) -> anyhow::Result<Self> {
        let mut all = Vec::new();
        for root in run_root.map_or_else(places::run_roots, |root| vec![root.to_owned()]) {
            let found = RunDir::running_in(&root);
            all.extend(found.with_context(|| format!("cannot look into {}", root.display()))?);
        }
        let is_named = |it: &RunDir| node.is_some_and(|node| same_name(node, names(it).1));
        let is_anothers = |it: &RunDir| {
            !is_named(it)
                && all.iter().any(|other| is_named(other) && names(other).0 == names(it).0)
        };
        let (endorsers, nodes): (Vec<_>, _) = all
            .iter()
            .filter(|it| !is_anothers(it))
            .cloned()
            .partition(|it| names(it).0 == ENDORSER);
        Ok(Self { nodes, endorsers: endorsers.iter().map(|it| names(it).1.to_owned()).collect() })
    }

    /// Every running node, and every volume that is installed or `named` and has none.
    pub fn list(&self, named: Option<Config>) -> Vec<Listed> {
        let is_other = |path: &PathBuf| named.as_ref().is_none_or(|named| named.path != *path);
        let paths = Vec::from_iter(places::installed_configurations().into_iter().filter(is_other));
        let read = |path: PathBuf| match Config::find(Some(&path), None) {
            Ok(config) => stopped(config),
            Err(error) => Listed {
                volume: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
                state: "unknown".into(),
                reason: Some(crate::redact::text(&error.to_string())),
                config: Some(path),
                ..Listed::default()
            },
        };
        let mut idle = Vec::from_iter(paths.into_iter().map(read).chain(named.map(stopped)));
        let mut listed = self.each(|node| running(node, status_of(node)));
        let is_same = |a: &Listed, b: &Listed| {
            a.volume == b.volume && a.id.zip(b.id).is_none_or(|(a, b)| a == b)
        };
        for line in &mut listed {
            line.config = idle.iter().find(|it| is_same(it, line)).and_then(|it| it.config.clone());
        }
        idle.retain(|it| !listed.iter().any(|line| is_same(it, line)));
        listed.extend(idle);
        listed.sort_by(|a, b| a.volume.cmp(&b.volume));
        listed
    }

    /// All at once, so that one which hangs costs its wait only once.
    fn each<T: Send>(&self, work: impl Fn(&RunDir) -> T + Sync) -> Vec<T> {
        scope(|scope| {
            let threads = Vec::from_iter(self.nodes.iter().map(|node| scope.spawn(|| work(node))));
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a panic ends the process"))
                .collect()
        })
    }
}

/// The volume's and the node's.
fn names(folder: &RunDir) -> (&str, &str) {
    folder.names().unwrap_or_default()
}

fn status_of(node: &RunDir) -> Result<DaemonStatus, String> {
    crate::target::call(node, Status, Some(STATUS_TIMEOUT))
}

fn stopped(config: Config) -> Listed {
    let (id, state) = (Some(config.pin().volume), "stopped".into());
    Listed { volume: config.name, id, state, config: Some(config.path), ..Listed::default() }
}

fn running(folder: &RunDir, status: Result<DaemonStatus, String>) -> Listed {
    let (volume, node) = names(folder);
    let line = Listed { volume: volume.into(), node: Some(node.into()), ..Listed::default() };
    match status {
        Err(why) => Listed { state: "unknown".into(), reason: Some(why), ..line },
        Ok(DaemonStatus { id, since, device, node, .. }) => Listed {
            id,
            role: Some(node.role),
            state: rbc_daemon::word(node.state),
            since,
            reason: node.reason,
            primary: node.primary,
            size: node.size,
            device,
            ..line
        },
    }
}
