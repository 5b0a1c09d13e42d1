//! `rbc status`.

use rbc_daemon::{Attestation, DaemonStatus};
use rbc_types::BLOCK_BYTES;
use serde::Serialize;

use crate::say;
use crate::target::Target;
use crate::units::show_size;

pub(crate) fn run(target: &Target, json: bool) -> anyhow::Result<()> {
    let status = target.status()?;
    if json {
        say!("{}", serde_json::to_string_pretty(&status)?);
    } else {
        for (label, text) in describe(&status) {
            say!("{label:<13} {text}");
        }
    }
    Ok(())
}

/// A value's name in JSON, which is also its name for people.
pub(crate) fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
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
        (
            "safe to stop",
            if status.safe_to_stop { "yes" } else { "no: no other node has a live, complete copy" }
                .to_owned(),
        ),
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
            format!("{} repaired, {} damaged", status.repaired_blocks, status.damaged_blocks),
        ),
        ("attestation", attestation.to_owned()),
        ("rollbacks", format!("{} accepted", status.rollbacks_accepted)),
    ];
    lines.extend(status.ledger_error.iter().map(|error| ("ledger", error.clone())));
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
