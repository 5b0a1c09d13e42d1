//! Giving the key to a waiting node, from the machine that keeps it.

use std::time::{Duration, Instant};

use anyhow::bail;
use rbc_node::Register;
use rbc_transport::{GiveError, KeyGiver, Lookout};
use rbc_types::Digest;
use tokio::time::{sleep, timeout};

use super::policies::{PATIENCE, Revision, Unrevised, answered, ledger_trouble, revise};
use crate::access::Access;
use crate::attester::attester;
use crate::config::Config;
use crate::error::usage;
use crate::key;
use crate::names::same_name;

const RETRY: Duration = Duration::from_millis(200);

pub enum Delivery {
    Given {
        is_hardware: bool,
    },
    /// The node's peers may have been quicker.
    NotWanted,
}

/// Revises the list of policies, tells `revised` how that went, and then gives `node` the key. It
/// keeps trying to reach the node for as long as `wait`.
pub async fn provision(
    config: &Config,
    node: &str,
    wait: Duration,
    force: bool,
    revised: impl FnOnce(Result<Revision, Unrevised>),
) -> anyhow::Result<Delivery> {
    let ledger = Access::read(config)?;
    let attester = attester(config, &ledger)?.ok_or_else(|| {
        usage(format!(
            "{} has no [attestation] table, so nothing says who may have the key; add one",
            config.path.display()
        ))
    })?;
    let key = key::require(config)?;
    let (own, is_hardware) = (Digest(attester.configuration), attester.is_hardware());
    let register = timeout(PATIENCE, ledger.register(key.keys.clone())).await;
    let register = register.ok().transpose().and_then(answered);
    let (address, register) = address(config, register, node)?;
    let (lookout, giver) = (Lookout::new(&key.keys)?, KeyGiver::new(key, attester));

    // A refusal suggests the wrong file, which should not change the list.
    let greeted =
        persist(wait, async || giver.greet(node, &address, PATIENCE).await.map(drop)).await;
    match (&greeted, register) {
        (Err(GiveError::Refused(_)), _) if !force => {}
        (_, Ok(register)) => revised(revise(config, &register, &lookout, own, force).await),
        (_, Err(error)) => revised(Err(ledger_trouble(error))),
    }
    // A new connection, because a node does not wait for as long as the ledger may take.
    let given = match greeted {
        Ok(()) => persist(wait, async || giver.give(node, &address, PATIENCE).await).await,
        Err(error) => Err(error),
    };
    match given {
        Ok(()) => Ok(Delivery::Given { is_hardware }),
        Err(GiveError::NotWanted) => Ok(Delivery::NotWanted),
        Err(GiveError::Refused(why)) => bail!("node {node:?} does not get the key: {why}"),
        Err(GiveError::Unreachable(why)) => {
            bail!("{why}; start node {node:?}, or see `rbc status` there")
        }
    }
}

/// Tries again while the node is unreachable, until `wait` has passed.
async fn persist(
    wait: Duration,
    attempt: impl AsyncFn() -> Result<(), GiveError>,
) -> Result<(), GiveError> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(GiveError::Unreachable(_)) if began.elapsed() < wait => sleep(RETRY).await,
            outcome => return outcome,
        }
    }
}

/// The record is needed only for a node that was added. An old one may lack a configured node.
fn address(
    config: &Config,
    register: anyhow::Result<Register>,
    node: &str,
) -> anyhow::Result<(String, anyhow::Result<Register>)> {
    let record = register.as_ref().ok().map(Register::record);
    let nodes = record.as_ref().map_or(&[][..], |record| &record.nodes);
    let entry = nodes.iter().find(|entry| same_name(&entry.name, node));
    let configured = config.spelling(node).map(|name| &config.nodes[name]);
    let recorded = entry.and_then(|entry| entry.locate(&config.nodes));
    if let Some(address) = recorded.or(configured) {
        return Ok((address.clone(), register));
    }
    register?;
    let names: Vec<_> = nodes.iter().map(|entry| &entry.name).collect();
    Err(usage(format!("the volume has no node {node:?}, only {names:?}")))
}
