//! Asks a node on this machine, over its control socket.

use std::time::Duration;

use anyhow::{Context, anyhow};
use rbc_daemon::RunDir;
use rbc_daemon::request::Request;

/// The kubelet gives a call two minutes, and then repeats it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn ask<R: Request>(node: &RunDir, request: R) -> anyhow::Result<R::Reply> {
    let (volume, _) = node.names().unwrap_or_default();
    let silent = || format!("rbc's pod for volume {volume:?} on this node does not answer");
    rbc_daemon::call(node, request, Some(PATIENCE))
        .with_context(silent)?
        .map_err(|why| anyhow!(why))
}
