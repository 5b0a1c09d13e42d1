//! A node's process in the background, and its log.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::anyhow;

use crate::error::{CommandError, ERROR_PREFIX};
use crate::target::Target;

/// Starts `rbc serve` with the further `options`.
pub(super) fn spawn(target: &Target, disk: &Path, options: &[String]) -> io::Result<Child> {
    let log = target.run_dir.create()?.log();
    fs::rename(&log, log.with_extension("old")).ok();
    let mut serve = Command::new(std::env::current_exe()?);
    serve.arg("serve").arg(disk).arg("--config").arg(&target.config.path);
    serve.arg("--run-dir").arg(&target.run_root).args(["--node", &target.node]);
    serve.args(options);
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
pub(super) fn last_words(target: &Target, status: ExitStatus) -> anyhow::Error {
    let log = format!("\n{}", fs::read_to_string(target.run_dir.log()).unwrap_or_default());
    match (
        log.split_once(&format!("\n{ERROR_PREFIX}")),
        status.code().and_then(|code| u8::try_from(code).ok()),
    ) {
        (Some((_, message)), Some(code @ 1..)) => {
            CommandError::Relayed(message.trim_end().to_owned(), code).into()
        }
        _ => anyhow!("the node ended ({status}); see {}", target.run_dir.log().display()),
    }
}
