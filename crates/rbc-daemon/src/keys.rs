//! A node's report, and the volume key's way from node to node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rbc_node::Register;
use rbc_transport::{GiveError, KeyGiver, PinnedKey, ProcessKey, TlsError, receive_key};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::startup::bind;
use crate::{Options, StartError};

/// Hosts throttle a guest that asks for reports faster than this.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// How often a node looks for others that lack the key.
const OFFER_INTERVAL: Duration = Duration::from_secs(1);

/// Makes this process's key. Under a policy, it waits until there is a report that passes.
pub(crate) async fn attest(
    options: &Options,
    waiting: impl Fn(String),
) -> Result<ProcessKey, StartError> {
    loop {
        let attester = options.attester.clone();
        match spawn_blocking(|| ProcessKey::new(attester)).await.map_err(std::io::Error::from)? {
            Err(error @ TlsError::Attest(_)) => waiting(error.to_string()),
            made => return Ok(made?),
        }
        sleep(REPORT_INTERVAL).await;
    }
}

pub(crate) async fn await_key(
    options: &Options,
    process: &ProcessKey,
    waiting: impl Fn(String),
) -> Result<PinnedKey, StartError> {
    let name = &options.settings.name;
    let address = options.listen.as_ref().or(options.addresses.get(name));
    let listener = bind(address.ok_or_else(|| StartError::NoAddress(name.clone()))?).await?;
    let remedy =
        format!("start a node that has it, or run `rbc provision {name}` where it is kept");
    waiting(format!("this node lacks the volume key; {remedy}"));
    let refused = || {
        waiting(format!("this node lacks the volume key, and has refused a wrong one; {remedy}"))
    };
    let key =
        receive_key(listener, process, &options.pin, options.settings.timeout, refused).await?;
    tracing::info!("this node has been given the volume key");
    Ok(key)
}

/// Gives the key to each of the volume's nodes that asks for it and passes the policy, for ever.
pub(crate) fn offer_key(
    giver: KeyGiver,
    options: &Options,
    register: Arc<Register>,
) -> impl Future<Output = ()> + use<> {
    let (settings, addresses) = (options.settings.clone(), options.addresses.clone());
    async move {
        let mut refusals = BTreeMap::new();
        loop {
            let record = register.record();
            let others = record.nodes.iter().filter(|node| node.name != settings.name);
            let offers = others.filter_map(|node| {
                let address = node.locate(&addresses)?;
                let given = giver.give(&node.name, address, settings.timeout / 2);
                Some(async move { (&node.name, given.await) })
            });
            let before = std::mem::take(&mut refusals);
            for (name, given) in join_all(offers).await {
                match given {
                    Ok(()) => tracing::info!("gave the volume key to node {name:?}"),
                    Err(GiveError::Refused(why)) => {
                        if before.get(name) != Some(&why) {
                            tracing::warn!("node {name:?} does not get the volume key: {why}");
                        }
                        refusals.insert(name.clone(), why);
                    }
                    Err(GiveError::NotWanted | GiveError::Unreachable(_)) => {}
                }
            }
            sleep(OFFER_INTERVAL).await;
        }
    }
}
