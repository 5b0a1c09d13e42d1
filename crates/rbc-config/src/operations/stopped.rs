//! Making sure, as far as this machine can tell, that no node of a volume runs.
//!
//! A node that is missed stops when it next reads the record, which its application sees as a power cut.

use std::io::ErrorKind;

use anyhow::bail;
use futures::future::join_all;
use rbc_crypto::Keys;
use rbc_node::Network;
use rbc_recovery::{NodeEntry, Record};
use rbc_transport::{Credentials, GrpcNetwork, ProcessKey};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::config::Config;

#[derive(Clone, Copy, PartialEq)]
enum Found {
    Stopped,
    Running,
    Silent,
}

/// With `force`, a node that gives no sign counts as stopped.
pub(super) async fn require_stopped(
    config: &Config,
    keys: &Keys,
    record: &Record,
    force: bool,
) -> anyhow::Result<()> {
    let credentials = Credentials::new(keys, "operator", &ProcessKey::new(None)?)?;
    let network = &GrpcNetwork::new(credentials, config.nodes.clone(), config.timeout());
    let look = async |node: &NodeEntry| {
        let Some(address) = node.locate(&config.nodes) else { return Found::Silent };
        match TcpStream::connect(address).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Found::Stopped,
            // An attested node would turn this process away.
            Ok(_) if config.is_attested() || network.peer(node).probe().await.is_ok() => {
                Found::Running
            }
            _ => Found::Silent,
        }
    };
    let found =
        join_all(record.nodes.iter().map(|node| timeout(config.timeout(), look(node)))).await;
    let names = |wanted| {
        let nodes = record
            .nodes
            .iter()
            .zip(&found)
            .filter(|(_, it)| *it.as_ref().unwrap_or(&Found::Silent) == wanted);
        Vec::from_iter(nodes.map(|(node, _)| node.name.as_str())).join(", ")
    };
    let [running, silent] = [Found::Running, Found::Silent].map(names);
    if !running.is_empty() {
        bail!(
            "nothing was changed, because these nodes still run: {running}. Unmount the volume, and stop each with `systemctl stop rbc@{}` or `rbc detach`",
            config.name
        );
    } else if !silent.is_empty() && !force {
        bail!(
            "nothing was changed, because these nodes do not answer, and may still run: {silent}. If you know that they are off, add --force"
        );
    }
    Ok(())
}
