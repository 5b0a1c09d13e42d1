//! `rbc status`.

use std::time::Duration;

use anyhow::ensure;
use indicatif::HumanDuration;
use rbc_config::{Config, Machine, Target};
use rbc_daemon::{Attestation, DaemonStatus, word};
use rbc_node::State;
use rbc_types::BLOCK_BYTES;
use serde::Serialize;

use crate::cli::Common;
use crate::output::{say_json, show_size, show_time};

#[derive(Serialize)]
struct Verdict<'a> {
    #[serde(flatten)]
    status: Option<&'a DaemonStatus>,
    /// Of the whole machine.
    can_reboot: bool,
    reboot_obstacles: &'a [String],
}

pub(crate) fn can_reboot(machine: &Machine, json: bool) -> anyhow::Result<()> {
    let obstacles = machine.reboot_obstacles(None)?;
    if json {
        say_json(&Verdict {
            status: None,
            can_reboot: obstacles.is_empty(),
            reboot_obstacles: &obstacles,
        })?;
    } else if obstacles.is_empty() {
        let (nodes, endorsers) = machine.count();
        say!(
            "You can reboot this machine now. It runs {nodes} node(s) and {endorsers} endorser(s)."
        );
        if nodes > 0 {
            say!("If one is a primary, its application stops too, unless you switch over first.");
            say!("If part of an etcd cluster runs here, check yourself that it can be spared.");
        }
    }
    ensure!(
        obstacles.is_empty(),
        "do NOT reboot this machine now:\n  {}\nWhat you have stopped yourself is not weighed.",
        obstacles.join("\n  ")
    );
    Ok(())
}

pub(crate) fn run(common: &Common, target: &Target, json: bool) -> anyhow::Result<()> {
    let status = target.status()?;
    let machine = Machine::look(common.run_dir.as_deref(), Some(&target.node));
    let obstacles = machine.and_then(|machine| machine.reboot_obstacles(Some(&status)));
    let obstacles = obstacles.unwrap_or_else(|error| vec![format!("{error:#}")]);
    if json {
        say_json(&Verdict {
            status: Some(&status),
            can_reboot: obstacles.is_empty(),
            reboot_obstacles: &obstacles,
        })?;
    } else {
        let own = format!("volume {:?}:", status.volume);
        let reboot = match obstacles.iter().find(|obstacle| !obstacle.starts_with(&own)) {
            Some(other) if status.node.stop_reason.is_none() || status.node.nodes.len() == 1 => {
                format!("Do NOT reboot this machine now: {other}.")
            }
            _ => can_it_reboot(&status, &target.config),
        };
        say!("{}\n{reboot}\n", is_it_protected(&status));
        for (label, text) in describe(&status) {
            say!("{label:<13} {text}");
        }
    }
    Ok(())
}

fn is_it_protected(daemon @ DaemonStatus { volume, node: status, .. }: &DaemonStatus) -> String {
    let copies = format!("{} of {}", status.live_copies(), status.nodes.len());
    let exposed = daemon.exposed_in_words();
    let protected = match &exposed {
        None => "protected".to_owned(),
        Some(what) => format!(
            "protected against faults, but NOT against the host, which can reach its {what}"
        ),
    };
    let mut line = match status.state {
        State::Protected if status.nodes.len() == 1 => format!(
            "{volume} is {protected}. It has only one copy: a rollback is detected, but cannot be repaired."
        ),
        State::Protected => {
            format!("{volume} is {protected}: {copies} copies are live and complete.")
        }
        State::Degraded if status.ledger_error.is_some() => {
            format!(
                "{volume} is NOT fully protected: its ledger is in trouble. {copies} copies are live and complete."
            )
        }
        State::Degraded | State::Syncing => {
            format!("{volume} is NOT fully protected: {copies} copies are live and complete.")
        }
        State::Waiting => format!("{volume} is NOT in service here: this node is waiting."),
        State::NeedsConsent => format!("{volume} is CLOSED, and needs your consent to reopen."),
        State::Failed if status.removed => format!("This node was removed from {volume}."),
        State::Failed => format!("This node of {volume} has FAILED."),
    };
    let unsaid = exposed.filter(|_| status.state != State::Protected);
    line.extend(unsaid.map(|what| format!(" The host can reach its {what}.")));
    line.extend(status.ledger_warning.as_ref().map(|_| " An endorser is MISSING."));
    line
}

fn can_it_reboot(
    DaemonStatus { device, node: status, .. }: &DaemonStatus,
    config: &Config,
) -> String {
    match (&status.stop_reason, device) {
        _ if status.nodes.is_empty() => "It cannot tell yet whether a reboot is safe. Ask another node.",
        _ if status.nodes.len() == 1 && status.state == State::Protected && status.has_sound_ledger() => {
            "A reboot takes the only copy offline. The volume reopens from this disk."
        }
        (Some(reason), _) => return format!("Do NOT reboot this node now: {reason}."),
        // From rbc 0.1.0.
        _ if !status.safe_to_stop || !status.has_sound_ledger() => "Do NOT reboot this node now.",
        _ if config.has_etcd_at(&status.node) => {
            "A reboot loses no data, but etcd runs here too: make sure that it keeps its majority."
        }
        (None, None) => "You can reboot this node now.",
        (None, Some(_)) => {
            "You can reboot this node now. Stop the application and unmount first: the device is away until the node is back."
        }
    }
    .to_owned()
}

fn describe(
    daemon @ DaemonStatus { volume, version, pid, disk, device, attestation, node: status, .. }: &DaemonStatus,
) -> Vec<(&'static str, String)> {
    let mut rules = vec![volume.clone()];
    rules.extend(status.size.map(|bytes| show_size(bytes / BLOCK_BYTES)));
    let small = status.sector_size.filter(|size| !size.is_block());
    rules.extend(small.map(|size| format!("{size}-byte sectors")));
    rules.extend(status.f.map(|f| format!("f = {f}")));
    rules.extend(status.commit.map(|commit| format!("commit = {}", word(commit))));
    let reason = status.reason.as_ref().map_or_else(String::new, |reason| format!(" ({reason})"));
    let flushes = if status.anchored { ", flushes anchored in the ledger" } else { "" };
    let attestation = match attestation {
        Attestation::None => "none: whoever has the key is a node",
        Attestation::Pending => "not attested yet",
        Attestation::TestRoot => "not hardware-attested: the policy trusts a test root",
        Attestation::Hardware => "by the hardware",
    };
    let mut lines = vec![
        ("volume", rules.join(", ")),
        ("state", format!("{}{reason}", word(status.state))),
        ("since", daemon.since.map_or_else(|| "unknown".to_owned(), show_time)),
        ("primary", status.primary.clone().unwrap_or_else(|| "unknown".to_owned())),
        ("safe to stop", if status.safe_to_stop { "yes" } else { "no" }.to_owned()),
        (
            "this node",
            format!(
                "{}, {}, rbc {version}, process {pid}, on {}",
                status.node,
                word(status.role),
                disk.display()
            ),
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
        (
            "rollbacks",
            format!(
                "{} accepted, {} old disks found; see `rbc history`",
                status.rollbacks_accepted, status.rollbacks_detected
            ),
        ),
    ];
    let newest = status.snapshot.zip(status.snapshot_time);
    lines.extend(newest.map(|(id, time)| ("snapshot", format!("{id}, of {}", show_time(time)))));
    let is_scrubbing = status.own().is_some_and(|own| own.member) && status.progress < 1.0;
    let running = is_scrubbing.then(|| format!("{:.0}%", status.progress * 100.0));
    let last = status.scrub_age_seconds.map(|age| {
        format!("the last full pass ended {} ago", HumanDuration(Duration::from_secs(age as u64)))
    });
    let scrub = Vec::from_iter(running.into_iter().chain(last)).join("; ");
    lines.extend((!scrub.is_empty()).then_some(("scrub", scrub)));
    lines.extend(daemon.hook_errors.iter().map(|error| ("hook", error.clone())));
    if !daemon.restart_for.is_empty() {
        let changes = daemon.restart_for.join(" and ");
        let when = match daemon.restart_for.iter().any(|it| it == "size") {
            true => "when this node is stopped and started",
            false => "when this node restarts; run `rbc restart`",
        };
        lines.push(("restart", format!("the new {changes} takes effect {when}")));
    }
    lines.extend(
        daemon.exposures.iter().map(|it| ("exposed", format!("{}: {}", word(it.what), it.detail))),
    );
    lines.extend(
        status
            .ledger_error
            .iter()
            .chain(&status.ledger_warning)
            .map(|error| ("ledger", error.clone())),
    );
    lines.extend(status.nodes.iter().map(|node| {
        let mut text = format!("{}: {}", node.name, node.problem.as_deref().unwrap_or("complete"));
        text.extend(node.standby.then_some("; it takes over if the primary dies"));
        text.extend(node.leaving.then_some("; it leaves once the others are complete"));
        let other_version = node.version.as_ref().filter(|other| *other != version);
        text.extend(other_version.map(|other| format!("; it runs rbc {other}")));
        let is_own = |what: &&String| daemon.exposures.iter().any(|it| word(it.what) == **what);
        let exposed = node.exposed.iter().filter(|what| !is_own(what));
        text.extend(exposed.map(|what| format!("; the host can reach the {what} there")));
        ("node", text)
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
