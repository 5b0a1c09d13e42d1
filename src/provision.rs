//! Commands for the machine that keeps the key: `provision` and `authority`.

use std::time::{Duration, Instant};

use anyhow::bail;
use rbc_node::Register;
use rbc_transport::{GiveError, KeyGiver, PinnedKey};

use crate::cli::ProvisionArgs;
use crate::config::Config;
use crate::exit::usage;
use crate::ledger::Access;
use crate::names::same_name;
use crate::{block_on, key, policy, say};

/// The longest that a handshake, or the node's answer, may take.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(200);

pub(crate) fn run(config: &Config, args: &ProvisionArgs) -> anyhow::Result<()> {
    let node = &args.recipient;
    let ledger = Access::read(config)?;
    let attester = policy::attester(config, &ledger)?.ok_or_else(|| {
        usage(format!(
            "{} has no [attestation] table, so nothing says who may have the key; add one",
            config.path.display()
        ))
    })?;
    let caveat = if attester.is_hardware() {
        ""
    } else {
        " It is not hardware-attested: the policy trusts a test root."
    };
    let PinnedKey { key, keys } = key::require(config)?;
    let address = address(config, block_on(ledger.register(keys)), node)?;
    let (giver, began) = (KeyGiver::new(key, attester), Instant::now());
    loop {
        match block_on(async { Ok(giver.give(node, &address, PATIENCE).await) })? {
            Ok(()) => break say!("Node {node:?} has passed the policy, and has the key.{caveat}"),
            // Its peers may have been quicker.
            Err(GiveError::NotWanted) => {
                break say!("Node {node:?} is not waiting for a key, so none was sent.");
            }
            Err(GiveError::Refused(why)) => bail!("node {node:?} does not get the key: {why}"),
            Err(GiveError::Unreachable(why)) if began.elapsed() >= args.wait => {
                bail!("{why}; start node {node:?}, or see `rbc status` there")
            }
            Err(GiveError::Unreachable(_)) => std::thread::sleep(RETRY),
        }
    }
    Ok(())
}

pub(crate) fn show_authority(config: &Config) -> anyhow::Result<()> {
    let keys = key::require(config)?.keys;
    say!("{}", rbc_transport::authority_pem(&keys)?.trim_end());
    Ok(())
}

/// This machine may have no way to the ledger, which is needed only for a node that was added.
fn address(
    config: &Config,
    register: anyhow::Result<Register>,
    node: &str,
) -> anyhow::Result<String> {
    let record = match register {
        Ok(register) => register.record(),
        Err(error) => {
            let configured = config.nodes.iter().find(|(name, _)| same_name(name, node));
            return configured.map(|(_, address)| address.clone()).ok_or(error);
        }
    };
    let entry = record.nodes.iter().find(|entry| same_name(&entry.name, node));
    entry.and_then(|entry| entry.locate(&config.nodes).cloned()).ok_or_else(|| {
        let names: Vec<_> = record.nodes.iter().map(|entry| &entry.name).collect();
        usage(format!("the volume has no node {node:?}, only {names:?}"))
    })
}
