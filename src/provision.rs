//! `rbc provision`.

use std::collections::BTreeSet;

use anyhow::ensure;
use rbc_config::{Config, Delivery, Revision, Unrevised, block_on, provision};

use crate::cli::ProvisionArgs;

pub(crate) fn run(config: &Config, args: &ProvisionArgs) -> anyhow::Result<()> {
    let (node, mut is_revised) = (&args.recipient, false);
    let revised =
        |revision: Result<_, _>| is_revised = revision.map(show).map_err(show_error).is_ok();
    match block_on(provision(config, node, args.wait, args.force, revised))? {
        Delivery::Given { is_hardware } => {
            let caveat = " It is not hardware-attested: the policy trusts a test root.";
            let caveat = if is_hardware { "" } else { caveat };
            say!("Node {node:?} has passed the policy, and has the key.{caveat}");
        }
        Delivery::NotWanted => say!("Node {node:?} is not waiting for a key, so none was sent."),
    }
    ensure!(is_revised || !args.force, "--force has not taken effect; do what the warning says");
    Ok(())
}

fn show_error(error: Unrevised) {
    let outcome =
        if matches!(error, Unrevised::Unconfirmed) { "perhaps nothing" } else { "nothing" };
    warn!(
        "{outcome} was revoked: {error}. A node stops if it finds a record that does not allow its policy"
    );
}

fn show(revision: Revision) {
    let Revision { own, before, after, running, silent } = &revision;
    if after.is_empty() {
        say!("The record lists no policy yet, so it still allows every one.");
    } else {
        let since = if before.contains(own) { "already" } else { "now" };
        say!("This configuration's policy, {own:?}, is {since} allowed.");
    }
    let known: BTreeSet<_> = before.iter().chain(running.keys()).collect();
    let others = known.into_iter().filter(|policy| *policy != own && !after.is_empty());
    for policy in others {
        match (after.contains(policy), running.get(policy).map(|names| nodes(names))) {
            (true, Some(nodes)) => say!(
                "Kept policy {policy:?}: it is in use on {nodes}. To drop it, move each to this configuration and run this again, or use --force."
            ),
            (true, None) => say!("Kept policy {policy:?}: a silent node may have it."),
            (false, Some(nodes)) => {
                say!("Dropped policy {policy:?}, as forced: {nodes} will stop and wipe the key.")
            }
            (false, None) if silent.is_empty() => {
                say!("Dropped policy {policy:?}: no running node has it.");
            }
            (false, None) => say!("Dropped policy {policy:?}, as forced."),
        }
    }
    if before.is_empty() && !after.is_empty() {
        say!("The record listed no policy before. Any that it does not list now is revoked.");
    }
    for (name, why) in silent.iter().filter(|_| *after != [*own].into()) {
        warn!(
            "nothing was revoked, because node {name:?} may be running with another policy ({why}); run this again once it answers, or use --force"
        );
    }
}

fn nodes(names: &[String]) -> String {
    let quoted = Vec::from_iter(names.iter().map(|name| format!("{name:?}")));
    format!("node{} {}", if names.len() == 1 { "" } else { "s" }, quoted.join(", "))
}
