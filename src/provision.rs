//! Commands for the machine that keeps the key: `provision` and `authority`.

use std::time::{Duration, Instant};

use anyhow::bail;
use rbc_transport::{GiveError, KeyGiver};

use crate::cli::ProvisionArgs;
use crate::config::Config;
use crate::exit::usage;
use crate::units::same_name;
use crate::{block_on, key, policy, say};

/// The longest that a handshake, or the node's answer, may take.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(200);

pub(crate) fn run(config: &Config, args: &ProvisionArgs) -> anyhow::Result<()> {
    let node = &args.recipient;
    let attester = policy::attester(config)?.ok_or_else(|| {
        usage(format!(
            "{} has no [attestation] table, so nothing says who may have the key; add one",
            config.path.display()
        ))
    })?;
    let caveat = if attester.policy.test_roots.is_empty() {
        ""
    } else {
        " It is not hardware-attested: the policy trusts a test root."
    };
    let giver = KeyGiver::new(key::require(config)?, attester);
    let (address, began) = (address(config, node)?, Instant::now());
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
    let keys = key::require(config)?.derive(config.pin().volume);
    say!("{}", rbc_transport::authority_pem(&keys)?.trim_end());
    Ok(())
}

/// From the configuration or, for a node that was added later, from the ledger.
fn address(config: &Config, node: &str) -> anyhow::Result<String> {
    if let Some((_, address)) = config.nodes.iter().find(|(name, _)| same_name(name, node)) {
        return Ok(address.clone());
    }
    let record = block_on(config.register())?.record();
    let entry = record.nodes.iter().find(|entry| same_name(&entry.name, node));
    entry.and_then(|entry| entry.address.clone()).ok_or_else(|| {
        let names: Vec<_> = record.nodes.iter().map(|entry| &entry.name).collect();
        usage(format!("the volume has no node {node:?}, only {names:?}"))
    })
}
