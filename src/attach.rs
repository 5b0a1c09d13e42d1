//! `rbc attach`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::anyhow;
use rbc_config::{Attachment, CommandError, Target};
use rbc_node::Status;

use crate::cli::{AttachArgs, DiskArgs, LogFormat};
use crate::exit::{PREFIX, Relayed};
use crate::progress::Progress;

pub(crate) fn run(target: &Target, args: &AttachArgs) -> anyhow::Result<()> {
    let (disk, via) = (target.disk(args.disk.disk.as_deref())?, args.disk.via.clone());
    let wanted = Attachment { disk, via, takeover: args.takeover, wait: args.wait };
    let mut bar = Progress::start();
    let show = move |status: &Status| match status.is_copying() {
        true => bar.advance("copying", status.progress),
        false => bar.wait(status.reason.as_deref().unwrap_or("starting")),
    };
    let device =
        rbc_config::attach(target, &wanted, || spawn(target, &wanted.disk, &args.disk), show);
    let device = device.map_err(|error| match error.downcast_ref() {
        Some(CommandError::Ended(status)) => last_words(target, *status),
        _ => error,
    })?;
    Ok(io::stdout().write_all(&[device.as_os_str().as_bytes(), b"\n"].concat())?)
}

fn spawn(target: &Target, disk: &Path, args: &DiskArgs) -> io::Result<Child> {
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
    serve
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::create(log)?)
        .process_group(0)
        .spawn()
}

/// The error that the background process ended with.
fn last_words(target: &Target, status: ExitStatus) -> anyhow::Error {
    let log = format!("\n{}", fs::read_to_string(target.run_dir.log()).unwrap_or_default());
    match (
        log.split_once(&format!("\n{PREFIX}")),
        status.code().and_then(|code| u8::try_from(code).ok()),
    ) {
        (Some((_, message)), Some(code @ 1..)) => {
            Relayed(message.trim_end().to_owned(), code).into()
        }
        _ => anyhow!("the node ended ({status}); see {}", target.run_dir.log().display()),
    }
}
