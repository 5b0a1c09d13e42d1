//! `rbc recover`.

use anyhow::ensure;
use rbc_config::{Machine, Outages, Target, VolumeOutage};
use rbc_daemon::word;
use rbc_node::{Founding, Outage, Terms};
use rbc_recovery::NodeEntry;
use rbc_types::BLOCK_BYTES;

use crate::cli::RecoverArgs;
use crate::output::{say_json, show_size};

/// `volume` is the name that the command was given.
pub(crate) fn run(target: &Target, volume: Option<&str>, args: RecoverArgs) -> anyhow::Result<()> {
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
        reason: args.reason,
    };
    let name = volume.map(|name| format!(" {name}")).unwrap_or_default();
    let (consented, options) = (args.accept_rollback.is_some(), name + &options(&terms));
    let outage = rbc_config::recover(target, terms, args.accept_rollback)?;
    if args.json {
        say_json(&outage)?;
    } else if consented {
        show_accepted(&outage);
    } else {
        show(&outage);
        outage.token.iter().for_each(|token| show_command(&options, token));
    }
    Ok(())
}

pub(crate) fn all(machine: Machine, args: &RecoverArgs) -> anyhow::Result<()> {
    let consent = args.accept_rollback.as_deref();
    let outages @ Outages { volumes, token } = &machine.recover(consent, args.reason.as_deref())?;
    if args.json {
        say_json(outages)?;
    } else {
        for VolumeOutage { volume, node, error, outage } in volumes {
            say!("== {volume}, on node {node}");
            match error {
                Some(error) => say!("It is left out: {error}."),
                None if consent.is_some() && outage.token.is_some() => show_accepted(outage),
                None => show(outage),
            }
            say!();
        }
        token.iter().filter(|_| consent.is_none()).for_each(|token| {
            show_command(
                &format!(" --all{}", String::from_iter(args.reason.as_deref().map(reason_option))),
                token,
            )
        });
    }
    let failed =
        Vec::from_iter(volumes.iter().filter(|it| it.error.is_some()).map(|it| it.volume.as_str()));
    ensure!(
        failed.is_empty(),
        "these volumes are left out: {}; see `rbc status` for each",
        failed.join(", ")
    );
    Ok(())
}

fn show_command(options: &str, token: &str) {
    say!(
        "To accept that and go on, with a --reason for `rbc history` if you like:\n\n  rbc recover{options} --accept-rollback {token}"
    );
}

fn show_accepted(outage: &Outage) {
    let chosen = outage.chosen.as_deref().unwrap_or_default();
    if outage.blocks_at_stake.is_some() {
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
}

/// The options that stand for `terms`, each after a space.
fn options(Terms { from, blocks, sector_size, f, commit, nodes, reason }: &Terms) -> String {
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
        reason.as_deref().map(reason_option),
    ];
    options.into_iter().flatten().collect()
}

fn reason_option(reason: &str) -> String {
    format!(" --reason='{}'", reason.replace('\'', r"'\''"))
}

fn show(outage: &Outage) {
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
    if outage.token.is_none() {
        return;
    }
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
