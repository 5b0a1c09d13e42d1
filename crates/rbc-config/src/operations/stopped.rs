//! Making sure, as far as this machine can tell, that no node of a volume runs.
//!
//! Safety does not rest on it: a node that is missed stops when it next reads the record.

use anyhow::bail;
use futures::future::join_all;
use rbc_crypto::Keys;
use rbc_node::Network;
use rbc_recovery::{NodeEntry, Record};
use rbc_transport::{Credentials, GrpcNetwork, ProcessKey};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::config::Config;

pub(super) async fn require_stopped(
    config: &Config,
    keys: &Keys,
    record: &Record,
) -> anyhow::Result<()> {
    let credentials = Credentials::new(keys, "operator", &ProcessKey::new(None)?)?;
    let network = &GrpcNetwork::new(credentials, config.nodes.clone(), config.timeout());
    let runs = async |node: &NodeEntry| match node.locate(&config.nodes) {
        // An attested node turns this process away, so it is enough that something listens.
        Some(address) if config.is_attested() => TcpStream::connect(address).await.is_ok(),
        _ => network.peer(node).probe().await.is_ok(),
    };
    let answers =
        join_all(record.nodes.iter().map(|node| timeout(config.timeout(), runs(node)))).await;
    let running = record.nodes.iter().zip(answers).filter(|(_, answer)| *answer == Ok(true));
    let names = Vec::from_iter(running.map(|(node, _)| node.name.as_str()));
    if !names.is_empty() {
        bail!(
            "nothing was changed, because these nodes still run: {}. Unmount the volume, and stop each with `systemctl stop rbc@{}` or `rbc detach`",
            names.join(", "),
            config.name
        );
    }
    Ok(())
}
