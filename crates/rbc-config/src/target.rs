//! The node that a command is about, and talking to it while it runs.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rbc_daemon::request::{Request, Status};
use rbc_daemon::{DaemonStatus, RunDir};

use crate::config::Config;
use crate::error::{CommandError, usage};
use crate::names::parse_name;
use crate::places;

/// A running node answers a status within about two seconds, whatever its peers do.
pub(crate) const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Target {
    pub config: Config,
    pub node: String,
    pub(crate) run_root: PathBuf,
    pub run_dir: RunDir,
    is_identified: AtomicBool,
}

impl Target {
    /// Without a `node`, it is the one with this machine's name.
    pub fn new(
        config: Config,
        run_root: Option<&Path>,
        node: Option<String>,
    ) -> anyhow::Result<Self> {
        let given = node
            .unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
        // A node that was added later is known only to the ledger.
        let listed = config.spelling(&given).cloned();
        let node = listed.map_or_else(|| parse_name(&given).map_err(usage), Ok)?;
        let default = || places::run_root(&config.path, &config.name, &node);
        let run_root = run_root.map_or_else(default, Path::to_owned);
        let run_root = std::path::absolute(run_root).map_err(usage)?;
        let run_dir = RunDir::new(&run_root, &config.name, &node);
        Ok(Self { config, node, run_root, run_dir, is_identified: false.into() })
    }

    /// The whole path of the disk that was `given`, or else of the configured one.
    pub fn disk(&self, given: Option<&Path>) -> anyhow::Result<PathBuf> {
        let Some(given) = given else {
            return self.config.disk(&self.node).ok_or_else(|| {
                let (node, file) = (&self.node, self.config.path.display());
                usage(format!(
                    "node {node:?} has no disk; name one, add `disks.{node:?} = \"PATH\"` to {file}, or choose another node with --node"
                ))
            });
        };
        std::path::absolute(given).map_err(usage)
    }

    /// It first makes sure, once, that the node is of this volume.
    pub fn ask<R: Request>(
        &self,
        request: R,
        limit: Option<Duration>,
    ) -> Result<R::Reply, CommandError> {
        if !self.is_identified.load(Ordering::Relaxed) {
            self.status()?;
        }
        self.call(request, limit)
    }

    fn call<R: Request>(
        &self,
        request: R,
        limit: Option<Duration>,
    ) -> Result<R::Reply, CommandError> {
        call(&self.run_dir, request, limit).map_err(CommandError::Unanswered)
    }

    pub fn status(&self) -> Result<DaemonStatus, CommandError> {
        let status = self.call(Status, Some(STATUS_TIMEOUT))?;
        let own = self.config.pin().volume;
        let other = status.id.filter(|id| *id != own);
        self.is_identified.store(other.is_none(), Ordering::Relaxed);
        match other {
            None => Ok(status),
            Some(other) => Err(CommandError::OtherVolume(format!(
                "node {:?} in {} belongs to another volume called {:?}: its id is {other}, and {} has {own}. Name that volume's configuration, or give this one its own --run-dir",
                self.node,
                self.run_root.display(),
                self.config.name,
                self.config.path.display()
            ))),
        }
    }
}

pub(crate) fn call<R: Request>(
    run_dir: &RunDir,
    request: R,
    limit: Option<Duration>,
) -> Result<R::Reply, String> {
    rbc_daemon::call(run_dir, request, limit).unwrap_or_else(|error| {
        let (volume, node) = run_dir.names().unwrap_or_default();
        let who = format!("node {node:?} of volume {volume:?}");
        Err(match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                let root = run_dir.path().parent().unwrap_or(run_dir.path()).display();
                format!("{who} is not running in {root}; start it with `rbc attach` or `rbc serve`, or choose another with --node")
            }
            ErrorKind::PermissionDenied => format!("{who} belongs to another user; run this as that user"),
            ErrorKind::WouldBlock => format!("{who} does not answer; it may be paused"),
            _ => format!("{who} ended before it answered ({error}); see its log"),
        })
    })
}
