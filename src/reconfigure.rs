//! `rbc reconfigure`. It changes the ledger's record, and the primary does the rest.

use std::time::Duration;

use anyhow::Context;
use rbc_recovery::{NodeEntry, Record, RecordError};

use crate::cli::ReconfigureArgs;
use crate::config::Config;
use crate::exit::usage;
use crate::names::{check_distinct, same_name};
use crate::{block_on, say};

const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn run(config: &Config, args: &ReconfigureArgs) -> anyhow::Result<()> {
    let record = block_on(async {
        let register = config.register().await?;
        let before = register.record();
        let nodes = new_nodes(config, &before, args).map_err(usage)?;
        let f = args.f.unwrap_or(before.f);
        let change = |record: &mut Record| {
            if ![(&before.nodes, before.f), (&nodes, f)].contains(&(&record.nodes, record.f)) {
                return Err(RecordError::Invalid(
                    "someone else changed the nodes meanwhile; look again".into(),
                ));
            }
            (record.nodes, record.f) = (nodes.clone(), f);
            Ok(())
        };
        let updated = tokio::time::timeout(PATIENCE, register.update(change)).await;
        updated
            .context(
                "the ledger did not answer, so the change may or may not be made; see `rbc status`",
            )?
            .map_err(usage)
    })?;
    let names: Vec<_> = record.nodes.iter().map(|node| node.name.as_str()).collect();
    say!("The volume's nodes are {}, with f = {}.", names.join(", "), record.f);
    let (first, what) = match config.attestation {
        Some(_) => ("Add it to `nodes`, copy", "the configuration"),
        None => ("Copy", "the configuration and the key"),
    };
    for (name, _) in &args.add {
        say!("{first} {what} to {name}, and run `rbc serve DISK --node {name}` there.");
    }
    Ok(())
}

fn new_nodes(
    config: &Config,
    record: &Record,
    args: &ReconfigureArgs,
) -> Result<Vec<NodeEntry>, String> {
    let mut nodes = record.nodes.clone();
    for name in &args.remove {
        let at = nodes
            .iter()
            .position(|node| same_name(&node.name, name))
            .ok_or_else(|| format!("the volume has no node {name:?}"))?;
        if nodes.remove(at).name == record.primary_name() {
            return Err(format!(
                "node {name:?} is the primary; run `rbc attach --takeover` on another node before removing it"
            ));
        }
    }
    nodes.extend(
        args.add.iter().map(|(name, address)| NodeEntry {
            name: name.clone(),
            address: Some(address.clone()),
        }),
    );
    let address = |node: &NodeEntry| node.locate(&config.nodes).unwrap_or(&node.name).clone();
    check_distinct(
        &nodes.iter().map(|node| (node.name.clone(), address(node))).collect::<Vec<_>>(),
    )?;
    Ok(nodes)
}
