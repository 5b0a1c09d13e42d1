//! `rbc status`.

use rbc_daemon::{Attestation, DaemonStatus, word};
use rbc_node::State;
use rbc_types::BLOCK_BYTES;

use crate::config::Config;
use crate::say;
use crate::target::Target;
use crate::units::show_size;

const MEND_THE_LEDGER: &str =
    "Mend the ledger before you reboot this node: the volume would need it to go on.";

pub(crate) fn run(target: &Target, json: bool) -> anyhow::Result<()> {
    let status = target.status()?;
    if json {
        say!("{}", serde_json::to_string_pretty(&status)?);
    } else {
        say!("{}\n{}\n", is_it_protected(&status), can_it_reboot(&status, &target.config));
        for (label, text) in describe(&status) {
            say!("{label:<13} {text}");
        }
    }
    Ok(())
}

fn is_it_protected(DaemonStatus { volume, node: status, .. }: &DaemonStatus) -> String {
    let copies = format!("{} of {}", status.live_copies(), status.nodes.len());
    match status.state {
        State::Protected if status.nodes.len() == 1 => format!(
            "{volume} is protected, by its only copy: a rollback is detected, but cannot be repaired."
        ),
        State::Protected => {
            format!("{volume} is protected: {copies} copies are live and complete.")
        }
        State::Degraded | State::Syncing => {
            format!("{volume} is NOT fully protected: {copies} copies are live and complete.")
        }
        State::Waiting => format!("{volume} is NOT in service here: this node is waiting."),
        State::NeedsConsent => format!("{volume} is CLOSED, and needs your consent to reopen."),
        State::Failed => format!("This node of {volume} has FAILED."),
    }
}

fn can_it_reboot(
    DaemonStatus { device, node: status, .. }: &DaemonStatus,
    config: &Config,
) -> &'static str {
    let is_needed = device.is_none() && Some(status.live_copies()) <= status.f.map(|f| f + 1);
    let has_etcd = config.nodes.get(&status.node).is_some_and(|own| config.ledger.store.is_at(own));
    match (status.safe_to_stop, device) {
        _ if status.ledger_error.is_some() && status.live_copies() > 1 => MEND_THE_LEDGER,
        (true, _) if status.ledger_error.is_some() || status.ledger_warning.is_some() => {
            MEND_THE_LEDGER
        }
        (true, _) if has_etcd => {
            "A reboot loses no data, but etcd runs here too: if that has no other members, writes stop."
        }
        (true, _) if is_needed && config.blocks_on_backup_loss() => {
            "A reboot loses no data, but writes stop until this node is back."
        }
        (true, None) => "You can reboot this node now.",
        (true, Some(_)) => "You can reboot this node now. The device is away until it is back.",
        (false, _) if status.nodes.is_empty() => {
            "It cannot tell yet whether a reboot is safe. Ask another node."
        }
        (false, _) if status.nodes.len() == 1 => {
            "A reboot takes the only copy offline. The volume reopens from this disk."
        }
        (false, _) => "Do NOT reboot this node now: no other has a live, complete copy.",
    }
}

fn describe(
    DaemonStatus { volume, pid, disk, device, attestation, node: status, .. }: &DaemonStatus,
) -> Vec<(&'static str, String)> {
    let mut rules = vec![volume.clone()];
    rules.extend(status.size.map(|bytes| show_size(bytes / BLOCK_BYTES)));
    rules.extend(status.f.map(|f| format!("f = {f}")));
    rules.extend(status.commit.map(|commit| format!("commit = {}", word(commit))));
    let reason = status.reason.as_ref().map_or_else(String::new, |reason| format!(" ({reason})"));
    let flushes = if status.anchored { ", flushes anchored in the ledger" } else { "" };
    let attestation = match attestation {
        Attestation::None => "none: whoever has the key is a node",
        Attestation::Pending => "not attested yet",
        Attestation::TestRoot => "not hardware-attested: the policy trusts a test root",
        Attestation::Hardware => "SEV-SNP",
    };
    let mut lines = vec![
        ("volume", rules.join(", ")),
        ("state", format!("{}{reason}", word(status.state))),
        ("safe to stop", if status.safe_to_stop { "yes" } else { "no" }.to_owned()),
        (
            "this node",
            format!("{}, {}, process {pid}, on {}", status.node, word(status.role), disk.display()),
        ),
        (
            "device",
            device
                .as_ref()
                .map_or_else(|| "none".to_owned(), |device| device.display().to_string()),
        ),
        ("position", format!("ballot {}, write {}{flushes}", status.ballot, status.write_index)),
        (
            "blocks",
            format!(
                "{} repaired, {} damaged, {} integrity failures",
                status.repaired_blocks, status.damaged_blocks, status.integrity_failures
            ),
        ),
        ("attestation", attestation.to_owned()),
        ("rollbacks", format!("{} accepted", status.rollbacks_accepted)),
    ];
    if status.own().is_some_and(|own| own.member) && status.progress < 1.0 {
        lines.push(("scrub", format!("{:.0}%", status.progress * 100.0)));
    }
    lines.extend(
        status
            .ledger_error
            .iter()
            .chain(&status.ledger_warning)
            .map(|error| ("ledger", error.clone())),
    );
    lines.extend(status.nodes.iter().map(|node| {
        ("node", format!("{}: {}", node.name, node.problem.as_deref().unwrap_or("complete")))
    }));
    lines.extend(status.catch_up.iter().map(|copy| {
        (
            "catch-up",
            format!(
                "{}: {:.0}%, last progress {:.0} s ago",
                copy.node,
                copy.progress * 100.0,
                copy.seconds_since_progress
            ),
        )
    }));
    lines
}
