//! Commands for the machine that keeps the key: `provision` and `authority`.

mod policies;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use rbc_attest::Attester;
use rbc_node::{Register, RegisterError};
use rbc_transport::{GiveError, KeyGiver, Lookout, PinnedKey};
use rbc_types::Digest;
use tokio::time::error::Elapsed;
use tokio::time::{sleep, timeout};

use crate::cli::ProvisionArgs;
use crate::config::Config;
use crate::exit::usage;
use crate::ledger::Access;
use crate::names::same_name;
use crate::{block_on, key, policy, say, warn};

/// The longest that a handshake, the node's answer or a read of the ledger may take.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(200);

pub(crate) fn run(config: &Config, args: &ProvisionArgs) -> anyhow::Result<()> {
    let ledger = Access::read(config)?;
    let attester = policy::attester(config, &ledger)?.ok_or_else(|| {
        usage(format!(
            "{} has no [attestation] table, so nothing says who may have the key; add one",
            config.path.display()
        ))
    })?;
    block_on(provision(config, args, &ledger, attester, key::require(config)?))
}

async fn provision(
    config: &Config,
    args: &ProvisionArgs,
    ledger: &Access,
    attester: Arc<Attester>,
    key: PinnedKey,
) -> anyhow::Result<()> {
    let (node, own) = (&args.recipient, Digest(attester.configuration));
    let caveat = if attester.is_hardware() {
        ""
    } else {
        " It is not hardware-attested: the policy trusts a test root."
    };
    let register = timeout(PATIENCE, ledger.register(key.keys.clone())).await;
    let register = register.ok().transpose().and_then(answered);
    let (address, register) = address(config, register, node)?;
    let (lookout, giver) = (Lookout::new(&key.keys)?, KeyGiver::new(key, attester));

    // A refusal suggests the wrong file, which should not change the list.
    let greeted =
        persist(args.wait, async || giver.greet(node, &address, PATIENCE).await.map(drop)).await;
    let revised = match (&greeted, register) {
        (Err(GiveError::Refused(_)), _) if !args.force => Ok(()),
        (_, Ok(register)) => policies::revise(config, &register, &lookout, own, args.force).await,
        (_, Err(error)) => Err(ledger_trouble(error)),
    };
    if let Err(error) = &revised {
        let outcome = if error.is::<Elapsed>() { "perhaps nothing" } else { "nothing" };
        warn!(
            "{outcome} was revoked: {error}. A node stops if it finds a record that does not allow its policy"
        );
    }
    // A new connection, because a node does not wait for as long as the ledger may take.
    let given = match greeted {
        Ok(()) => persist(args.wait, async || giver.give(node, &address, PATIENCE).await).await,
        Err(error) => Err(error),
    };
    match given {
        Ok(()) => say!("Node {node:?} has passed the policy, and has the key.{caveat}"),
        // Its peers may have been quicker.
        Err(GiveError::NotWanted) => {
            say!("Node {node:?} is not waiting for a key, so none was sent.")
        }
        Err(GiveError::Refused(why)) => bail!("node {node:?} does not get the key: {why}"),
        Err(GiveError::Unreachable(why)) => {
            bail!("{why}; start node {node:?}, or see `rbc status` there")
        }
    }
    if args.force && revised.is_err() {
        bail!("--force has not taken effect; do what the warning says");
    }
    Ok(())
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

fn answered<T>(answer: Option<T>) -> anyhow::Result<T> {
    answer.context("the ledger does not answer")
}

/// Adds what to do about a record that cannot be read.
fn ledger_trouble(error: anyhow::Error) -> anyhow::Error {
    if error.downcast_ref().is_some_and(RegisterError::is_loss) {
        anyhow!(
            "{error}. If the record is lost, give each node the key, and run `rbc recover` on one that has this configuration: the new record allows only that"
        )
    } else {
        anyhow!("{error}. Run this again when this machine can read the record")
    }
}

pub(crate) fn show_authority(config: &Config) -> anyhow::Result<()> {
    let keys = key::require(config)?.keys;
    let (certificate, _) = Access::read(config)?.own_identity(&keys)?;
    say!("{}", certificate.trim_end());
    Ok(())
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
    let configured = config.nodes.iter().find(|(name, _)| same_name(name, node));
    let recorded = entry.and_then(|entry| entry.locate(&config.nodes));
    if let Some(address) = recorded.or(configured.map(|(_, address)| address)) {
        return Ok((address.clone(), register));
    }
    register?;
    let names: Vec<_> = nodes.iter().map(|entry| &entry.name).collect();
    Err(usage(format!("the volume has no node {node:?}, only {names:?}")))
}
