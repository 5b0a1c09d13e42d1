//! The node that a command is about, and talking to it while it runs.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::anyhow;
use rbc_daemon::request::{Request, Status};
use rbc_daemon::{DaemonStatus, RunDir};

use crate::cli::{Common, NodeArg};
use crate::config::Config;
use crate::exit::usage;
use crate::names::{parse_name, same_name};

/// A running node answers a status within about two seconds, whatever its peers do.
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Target {
    pub(crate) config: Config,
    pub(crate) node: String,
    pub(crate) run_root: PathBuf,
    pub(crate) run_dir: RunDir,
    is_identified: AtomicBool,
}

impl Target {
    pub(crate) fn find(common: &Common, NodeArg { node }: NodeArg) -> anyhow::Result<Self> {
        let config = Config::find(common)?;
        let given = node
            .unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
        // A node that was added later is known only to the ledger.
        let listed = config.nodes.keys().find(|name| same_name(name, &given)).cloned();
        let node = listed.map_or_else(|| parse_name(&given).map_err(usage), Ok)?;
        let run_root = std::path::absolute(&common.run_dir).map_err(usage)?;
        let run_dir = RunDir::new(&run_root, &config.name, &node);
        Ok(Self { config, node, run_root, run_dir, is_identified: false.into() })
    }

    /// The whole path of the disk that was `given`, or else of the configured one.
    pub(crate) fn disk(&self, given: Option<&Path>) -> anyhow::Result<PathBuf> {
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
    pub(crate) fn ask<R: Request>(
        &self,
        request: R,
        limit: Option<Duration>,
    ) -> anyhow::Result<R::Reply> {
        if !self.is_identified.load(Ordering::Relaxed) {
            self.status()?;
        }
        self.call(request, limit)
    }

    fn call<R: Request>(&self, request: R, limit: Option<Duration>) -> anyhow::Result<R::Reply> {
        let reply = rbc_daemon::call(&self.run_dir, request, limit).map_err(|error| {
            let who = format!("node {:?} of volume {:?}", self.node, self.config.name);
            match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                    anyhow!("{who} is not running in {}; start it with `rbc attach` or `rbc serve`, or choose another with --node", self.run_root.display())
                }
                ErrorKind::PermissionDenied => anyhow!("{who} belongs to another user; run this as that user"),
                ErrorKind::WouldBlock => anyhow!("{who} does not answer; it may be paused"),
                _ => anyhow!("{who} ended before it answered ({error}); see its log"),
            }
        })?;
        reply.map_err(|refusal| anyhow!(refusal))
    }

    pub(crate) fn status(&self) -> anyhow::Result<DaemonStatus> {
        let status = self.call(Status, Some(STATUS_TIMEOUT))?;
        let own = self.config.pin().volume;
        let other = status.id.filter(|id| *id != own);
        self.is_identified.store(other.is_none(), Ordering::Relaxed);
        match other {
            None => Ok(status),
            Some(other) => Err(usage(format!(
                "node {:?} in {} belongs to another volume called {:?}: its id is {other}, and {} has {own}. Name that volume's configuration, or give this one its own --run-dir",
                self.node,
                self.run_root.display(),
                self.config.name,
                self.config.path.display()
            ))),
        }
    }
}
