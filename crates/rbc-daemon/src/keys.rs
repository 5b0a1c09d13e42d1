//! A node's report, and the volume key's way from node to node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rbc_node::{Register, Timeouts};
use rbc_transport::{GiveError, KeyGiver, PinnedKey, ProcessKey, TlsError, receive_key};
use rbc_types::{Ballot, Digest};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::error::StartError;
use crate::options::Options;
use crate::socket::bind;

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
        match spawn_blocking(|| ProcessKey::measuring(attester))
            .await
            .map_err(std::io::Error::from)?
        {
            Err(error @ TlsError::Attest(_)) => waiting(error.to_string()),
            made => {
                let made = made?;
                made.warning.iter().for_each(|warning| tracing::warn!("{warning}"));
                return Ok(made);
            }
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

/// The ledger's say in a release.
pub(crate) struct Gate {
    pub(crate) register: Arc<Register>,
    /// This node's, and so that of any node that it would give the key to.
    pub(crate) policy: Digest,
    /// The ballot that this node's disk had at the start.
    pub(crate) held: Ballot,
    pub(crate) limit: Duration,
}

impl Gate {
    /// Call it after the recipient's handshake. Then the recipient was there while its policy was
    /// allowed, however long the host pauses this process, and wherever.
    async fn check(&self) -> Result<(), String> {
        let unknown = |why: String| {
            format!(
                "only a fresh record can allow that, and {why}; mend the ledger, or use `rbc provision`"
            )
        };
        let read = timeout(self.limit, self.register.refresh()).await;
        let read = read.map_err(|_| unknown("the ledger does not answer".into()))?;
        let record = read.map_err(|error| unknown(error.to_string()))?;
        if self.held > record.highest_ballot() {
            Err(unknown("the ledger's is older than this node's disk".into()))
        } else if !record.allows(self.policy) {
            Err("the operator has dropped its policy; give it the present configuration".into())
        } else {
            Ok(())
        }
    }
}

/// Gives the key to each of the volume's nodes that asks for it and passes the policy, for ever.
pub(crate) fn offer_key(
    giver: KeyGiver,
    options: &Options,
    gate: Gate,
) -> impl Future<Output = ()> + use<> {
    let (settings, addresses) = (options.settings.clone(), options.addresses.clone());
    async move {
        let mut refusals = BTreeMap::new();
        loop {
            let record = gate.register.record();
            let others = record.nodes.iter().filter(|node| node.name != settings.name);
            let offers = others.filter_map(|node| {
                let address = node.locate(&addresses)?;
                let (greeted, gate) = (
                    giver.greet(&node.name, address, Timeouts::new(settings.timeout).survey),
                    &gate,
                );
                let given = async move {
                    let handover = greeted.await?;
                    tracing::debug!(step = "greeted");
                    gate.check().await.map_err(GiveError::Refused)?;
                    handover.give().await
                };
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
