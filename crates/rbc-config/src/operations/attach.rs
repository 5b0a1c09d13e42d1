//! Bringing a node to serve its device.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use rbc_daemon::request::{Attach, PrimaryUser, Takeover};
use rbc_daemon::{DaemonStatus, Via};
use rbc_node::{Role, State, Status};

use super::background::Background;
use crate::access::register;
use crate::blocking::block_on;
use crate::error::CommandError;
use crate::names::same_name;
use crate::target::Target;

/// Without `--wait`, how long to go on without any progress.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

pub struct Attachment {
    /// The default is the disk of the node if that runs, and otherwise the configured one.
    pub disk: Option<PathBuf>,
    pub via: Option<Via>,
    pub takeover: bool,
    pub wait: Option<Duration>,
    /// Asked before a takeover ends a primary that is in use, with that node's name and its user.
    pub confirm: Option<fn(&str, &str) -> anyhow::Result<()>>,
    /// Further options of `rbc serve`.
    pub options: Vec<String>,
}

/// Returns the device. It starts the node unless that runs, and calls `show` with each status meanwhile.
pub fn attach(
    target: &Target,
    args: &Attachment,
    show: impl FnMut(&Status),
) -> anyhow::Result<PathBuf> {
    let started = Instant::now();
    let child = if target.run_dir.is_locked() {
        None
    } else {
        let disk = target.disk(args.disk.as_deref())?;
        if args.takeover {
            args.via.clone().unwrap_or_default().resolve().map_err(anyhow::Error::msg)?;
        } else if target.config.key_command.is_none() {
            // This needs the key, and a key command may work only once.
            check_primary(target)?;
        }
        let via = args.via.iter().map(|via| format!("--via={via}"));
        let options = Vec::from_iter(via.chain(args.options.clone()));
        let patience = args.wait.unwrap_or(DEFAULT_PATIENCE);
        Background::start(target, &disk, &options, patience).with_context(|| {
            format!("cannot start the node in {}", target.run_dir.path().display())
        })?
    };
    let device = wait_for_device(target, args, started, child, show);
    if device.is_err() && args.takeover {
        target.ask(Takeover { wanted: false }, Some(Duration::from_secs(2))).ok();
    }
    device
}

/// Refuses before anything has started. Whatever else is wrong, the node will say.
fn check_primary(target: &Target) -> anyhow::Result<()> {
    match block_on(register(&target.config)).map(|register| register.record()) {
        Ok(record)
            if record.nodes.iter().any(|node| same_name(&node.name, &target.node))
                && !same_name(record.primary_name(), &target.node) =>
        {
            Err(CommandError::NotPrimary(record.primary_name().to_owned()).into())
        }
        _ => Ok(()),
    }
}

fn wait_for_device(
    target: &Target,
    args: &Attachment,
    mut started: Instant,
    mut child: Option<Background>,
    mut show: impl FnMut(&Status),
) -> anyhow::Result<PathBuf> {
    let mut progress = (0, started);
    let takeover_wait = if args.takeover { target.config.timeout() } else { Duration::ZERO };
    let mut has_asked = false;
    loop {
        let ended = child.as_mut().map(Background::has_ended).transpose()?;
        // Another command may have started the node at the same moment.
        if let Some(child) =
            child.as_mut().filter(|_| ended == Some(true) && !target.run_dir.is_locked())
        {
            return Err(child.last_words(target));
        }
        let status = match target.status() {
            Err(error) if child.is_none() && !target.run_dir.is_locked() => {
                return Err(error.into());
            }
            Err(error @ CommandError::OtherVolume(_)) => return Err(error.into()),
            status => status,
        };
        if let Ok(status) = &status {
            args.disk.iter().try_for_each(|disk| check_disk(status, disk))?;
            show(&status.node);
            if let Some(device) = &status.device {
                args.via.iter().try_for_each(|via| check_via(status, device, via))?;
                return Ok(device.clone());
            }
            if let Some(primary) = status
                .node
                .primary
                .as_ref()
                .filter(|primary| !args.takeover && **primary != status.node.node)
                // After a consent, a backup can be about to open the volume.
                && status.node.role != Role::Primary
            {
                return Err(CommandError::NotPrimary(primary.clone()).into());
            }
            if status.node.unproved && status.node.primary.is_none() {
                return Err(give_up(status));
            }
            if let Some(primary) = status.node.primary.as_ref().filter(|_| !has_asked) {
                // A node that is too old to say is not asked about.
                if let Some(confirm) = args.confirm.filter(|_| args.takeover)
                    && let Ok(Some(user)) = target.ask(PrimaryUser, Some(DEFAULT_PATIENCE))
                {
                    confirm(primary, &user)?;
                    (started, progress.1) = (Instant::now(), Instant::now());
                }
                let request =
                    Attach { takeover: args.takeover, via: args.via.as_ref().map(Via::to_string) };
                target.ask(request, Some(DEFAULT_PATIENCE))?;
                has_asked = true;
            } else if status.device_error.is_some()
                || status.awaits_fill
                || matches!(status.node.state, State::NeedsConsent | State::Failed)
            {
                return Err(give_up(status));
            } else if has_asked && args.takeover {
                target.ask(Takeover { wanted: true }, Some(DEFAULT_PATIENCE))?;
            }
            if status.node.copied_blocks != progress.0 {
                progress = (status.node.copied_blocks, Instant::now());
            }
        }
        if args.wait.map_or_else(
            || progress.1.elapsed() >= DEFAULT_PATIENCE + takeover_wait,
            |wait| started.elapsed() >= wait,
        ) {
            return Err(give_up(&status?));
        }
        std::thread::sleep(POLL);
    }
}

fn check_disk(status: &DaemonStatus, disk: &Path) -> anyhow::Result<()> {
    if !status.runs_on(disk) {
        bail!(
            "node {:?} is already running on {}; before giving it another disk, {}",
            status.node.node,
            status.disk.display(),
            how_to_stop(status)
        );
    }
    Ok(())
}

fn check_via(status: &DaemonStatus, device: &Path, via: &Via) -> anyhow::Result<()> {
    let is_socket = device.metadata().is_ok_and(|found| found.file_type().is_socket());
    let is_a = |kind: &str| device.to_str().is_some_and(|path| path.starts_with(kind));
    let is_other = match via {
        Via::Nbd(path) => path != device && path.canonicalize().ok() != device.canonicalize().ok(),
        Via::Auto => is_socket,
        Via::Ublk => is_socket || is_a("/dev/loop"),
        Via::Loop => is_socket || is_a("/dev/ublk"),
    };
    if is_other {
        bail!(
            "node {:?} already serves {}, which is not what --via {via} asks for; leave that out or, to change it, {}",
            status.node.node,
            device.display(),
            how_to_stop(status)
        );
    }
    Ok(())
}

fn how_to_stop(status: &DaemonStatus) -> String {
    format!("run `rbc detach`, or under systemd change and restart rbc@{}", status.volume)
}

fn give_up(status: &DaemonStatus) -> anyhow::Error {
    let reason = status.node.reason.as_deref().unwrap_or("the device is not ready");
    let message = format!("{reason}. The node keeps running; `rbc detach` stops it");
    if status.node.unproved { CommandError::Unproved(message).into() } else { anyhow!(message) }
}
