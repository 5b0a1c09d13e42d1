//! `rbc attach`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use rbc_daemon::request::{Attach, Takeover};
use rbc_daemon::{DaemonStatus, Via};
use rbc_node::{Role, State};

use crate::block_on;
use crate::cli::{AttachArgs, DiskArgs, LogFormat};
use crate::exit::{Exit, PREFIX};
use crate::names::same_name;
use crate::progress::Progress;
use crate::target::Target;

/// Without `--wait`, how long to go on without any progress.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

pub(crate) fn run(target: &Target, args: &AttachArgs) -> anyhow::Result<()> {
    let disk = target.disk(args.disk.disk.as_deref())?;
    let child = if target.run_dir.is_locked() {
        None
    } else {
        if args.takeover {
            args.disk
                .via
                .as_ref()
                .unwrap_or(&Via::Auto)
                .resolve()
                .map_err(|error| anyhow!(error))?;
        } else if target.config.key_command.is_none() {
            // This needs the key, and a key command may work only once.
            check_primary(target)?;
        }
        Some(spawn(target, &disk, &args.disk).with_context(|| {
            format!("cannot start the node in {}", target.run_dir.path().display())
        })?)
    };
    let device = wait_for_device(target, &disk, args, child);
    if device.is_err() && args.takeover {
        target.ask(Takeover { wanted: false }, Some(Duration::from_secs(2))).ok();
    }
    Ok(std::io::stdout().write_all(&[device?.as_os_str().as_bytes(), b"\n"].concat())?)
}

/// Refuses before anything has started. Whatever else is wrong, the node will say.
fn check_primary(target: &Target) -> anyhow::Result<()> {
    match block_on(target.config.register()).map(|register| register.record()) {
        Ok(record)
            if record.nodes.iter().any(|node| same_name(&node.name, &target.node))
                && !same_name(record.primary_name(), &target.node) =>
        {
            Err(Exit::NotPrimary(record.primary_name().to_owned()).into())
        }
        _ => Ok(()),
    }
}

fn spawn(target: &Target, disk: &Path, args: &DiskArgs) -> anyhow::Result<Child> {
    let log = target.run_dir.create()?.log();
    fs::rename(&log, log.with_extension("old")).ok();
    let mut serve = Command::new(std::env::current_exe()?);
    serve.arg("serve").arg(disk).arg("--config").arg(&target.config.path);
    serve.arg("--run-dir").arg(&target.run_root).args(["--node", &target.node]);
    serve
        .args(args.via.iter().flat_map(|via| ["--via".to_owned(), via.to_string()]))
        .args(args.overwrite.then_some("--overwrite"));
    serve.arg("--log-level").arg(args.log.log_level.as_str());
    serve.args([
        "--log-format",
        if args.log.log_format == LogFormat::Json { "json" } else { "text" },
    ]);
    serve.envs(target.config.key_command.iter().map(|command| ("RBC_KEY_COMMAND", command)));
    // In a process group of its own, it outlives this command and its terminal.
    Ok(serve
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::create(log)?)
        .process_group(0)
        .spawn()?)
}

fn wait_for_device(
    target: &Target,
    disk: &Path,
    args: &AttachArgs,
    mut child: Option<Child>,
) -> anyhow::Result<PathBuf> {
    let (started, mut progress) = (Instant::now(), (0, Instant::now()));
    let takeover_wait = if args.takeover { target.config.timeout() } else { Duration::ZERO };
    let (mut has_asked, mut bar) = (false, Progress::start());
    loop {
        if let Some(status) = child.as_mut().map(Child::try_wait).transpose()?.flatten() {
            // Another `attach` may have started the node at the same moment.
            if !target.run_dir.is_locked() {
                return Err(last_words(target, status));
            }
            child = None;
        }
        let status = match target.status() {
            Err(error) if child.is_none() && !target.run_dir.is_locked() => return Err(error),
            Err(error) if error.is::<Exit>() => return Err(error),
            status => status,
        };
        if let Ok(status) = &status {
            check_disk(status, disk)?;
            match status.node.is_copying() {
                true => bar.advance("copying", status.node.progress),
                false => bar.wait(status.node.reason.as_deref().unwrap_or("starting")),
            }
            if let Some(device) = &status.device {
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
                return Err(Exit::NotPrimary(primary.clone()).into());
            }
            if status.node.unproved && status.node.primary.is_none() {
                return Err(give_up(status));
            }
            if !has_asked && status.node.primary.is_some() {
                let request = Attach {
                    takeover: args.takeover,
                    via: args.disk.via.as_ref().map(Via::to_string),
                };
                target.ask(request, Some(DEFAULT_PATIENCE))?;
                has_asked = true;
            } else if status.device_error.is_some()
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
            "node {:?} is already running on {}; run `rbc detach` before giving it another disk",
            status.node.node,
            status.disk.display()
        );
    }
    Ok(())
}

fn give_up(status: &DaemonStatus) -> anyhow::Error {
    let reason = status.node.reason.as_deref().unwrap_or("the device is not ready");
    let message = format!("{reason}. The node keeps running; `rbc detach` stops it");
    if status.node.unproved { Exit::Unproved(message).into() } else { anyhow!(message) }
}

/// The error that the background process ended with.
fn last_words(target: &Target, status: ExitStatus) -> anyhow::Error {
    let log = format!("\n{}", fs::read_to_string(target.run_dir.log()).unwrap_or_default());
    match (
        log.split_once(&format!("\n{PREFIX}")),
        status.code().and_then(|code| u8::try_from(code).ok()),
    ) {
        (Some((_, message)), Some(code @ 1..)) => {
            Exit::Node(message.trim_end().to_owned(), code).into()
        }
        _ => anyhow!("the node ended ({status}); see {}", target.run_dir.log().display()),
    }
}
