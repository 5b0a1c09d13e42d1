//! `rbc recover`.

use rbc_config::Target;
use rbc_daemon::word;
use rbc_node::{Founding, Outage, Terms};
use rbc_recovery::NodeEntry;
use rbc_types::BLOCK_BYTES;

use crate::cli::RecoverArgs;
use crate::output::{say_json, show_size};

pub(crate) fn run(target: &Target, args: RecoverArgs) -> anyhow::Result<()> {
    let spelled = |name: String| target.config.spelling(&name).cloned().unwrap_or(name);
    let entry = |(name, address): (String, Option<String>)| {
        target.config.entry(&spelled(name), address.as_deref())
    };
    let nodes = args.nodes.into_iter().map(entry);
    let terms = Terms {
        from: args.from.map(spelled),
        blocks: args.size,
        sector_size: args.sector_size,
        f: args.f,
        commit: args.commit,
        nodes: Some(Vec::from_iter(nodes)).filter(|nodes| !nodes.is_empty()),
    };
    let (consented, options) = (args.accept_rollback.is_some(), options(&terms));
    let outage = rbc_config::recover(target, terms, args.accept_rollback)?;
    let chosen = outage.chosen.as_deref().unwrap_or_default();
    if args.json {
        say_json(&outage)?;
    } else if !consented {
        show(&outage, &options);
    } else if outage.blocks_at_stake.is_some() {
        say!(
            "The damaged blocks are given up, and give EIO until they are written. The volume goes on from the disk of node {chosen}."
        );
    } else if outage.disks.iter().any(|disk| disk.node == chosen && disk.damaged) {
        say!(
            "Your consent is recorded. The disk of node {chosen} is damaged, so the volume reopens once that is mended, or given up with another `rbc recover`."
        );
    } else {
        say!("Your consent is recorded. The volume reopens from the disk of node {chosen}.");
    }
    Ok(())
}

/// The options that stand for `terms`, each after a space.
fn options(Terms { from, blocks, sector_size, f, commit, nodes }: &Terms) -> String {
    let entry = |NodeEntry { name, address, .. }: &NodeEntry| match address {
        Some(address) => format!("{name}={address}"),
        None => name.clone(),
    };
    let options = [
        from.as_ref().map(|from| format!(" --from {from}")),
        blocks.map(|blocks| format!(" --size {}", blocks * BLOCK_BYTES)),
        sector_size.map(|size| format!(" --sector-size {size}")),
        f.map(|f| format!(" --f {f}")),
        commit.map(|commit| format!(" --commit {}", word(commit))),
        nodes.as_ref().map(|nodes| {
            format!(" --nodes '{}'", Vec::from_iter(nodes.iter().map(entry)).join(","))
        }),
    ];
    options.into_iter().flatten().collect()
}

fn show(outage: &Outage, options: &str) {
    let Some(reason) = &outage.reason else { return say!("The volume needs no consent.") };
    let state = if outage.blocks_at_stake.is_some() { "is damaged" } else { "is closed" };
    say!("The volume {state}: {reason}.\n");
    if outage.ballot > 0 {
        say!("{:<20} ballot {}, write {}", "ledger's anchor", outage.ballot, outage.anchor_index);
    }
    for disk in &outage.disks {
        let holds = match disk.ballot.zip(disk.write_index) {
            Some((ballot, index)) => format!("ballot {ballot}, write {index}"),
            None if disk.answered => "nothing usable".to_owned(),
            None => "no answer".to_owned(),
        };
        let damaged = if disk.damaged { ", damaged" } else { "" };
        let chosen = if outage.chosen.as_ref() == Some(&disk.node) { " (chosen)" } else { "" };
        say!("{:<20} {holds}{damaged}{chosen}", format!("disk of {}", disk.node));
    }
    outage.founding.iter().for_each(show_founding);
    for warning in &outage.warnings {
        say!("\nWarning: {warning}.");
    }
    let Some(token) = &outage.token else { return };
    match outage.blocks_at_stake {
        Some(0) => {
            say!(
                "\nIts journal cannot be read, so the last writes may be lost; or a tree page, all of whose blocks have been rewritten since. rbc keeps trying."
            )
        }
        Some(blocks) => say!(
            "\n{blocks} blocks ({}) cannot be read. rbc keeps trying, so mend the disk first if you can.",
            show_size(blocks)
        ),
        None => say!(
            "\nIf the host has rolled these disks back, later writes are lost and rbc cannot tell."
        ),
    }
    say!("To accept that and go on:\n\n  rbc recover{options} --accept-rollback {token}");
}

fn show_founding(founding: &Founding) {
    let Founding { size, sector_size, f, commit, nodes, primary, silent, policy } = founding;
    say!("\nYour consent founds a new record. Check these, and state any that is wrong:\n");
    say!("{:<20} {} ({size} bytes)", "--size", show_size(size / BLOCK_BYTES));
    say!("{:<20} {sector_size}", "--sector-size");
    say!("{:<20} {f}", "--f");
    say!("{:<20} {}", "--commit", word(commit));
    say!("{:<20} {}", "--nodes", nodes.join(","));
    say!("\nThis node, {primary}, becomes the primary.");
    if policy.is_some() {
        say!("Only this node's attestation policy will be allowed the key.");
    }
    if !silent.is_empty() {
        say!(
            "Make sure that {} cannot be running. A silent node is not fenced, and could go on taking writes that are then lost.",
            silent.join(", ")
        );
    }
}
