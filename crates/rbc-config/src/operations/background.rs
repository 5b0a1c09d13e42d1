//! A node's process in the background, and its log.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use crate::error::CommandError;
use crate::target::Target;

const POLL: Duration = Duration::from_millis(10);

pub(super) struct Background {
    child: Child,
    /// This process's, even once another has taken the name.
    log: File,
}

impl Background {
    /// Starts `rbc serve` with the further `options`, unless another command has meanwhile.
    ///
    /// Commands take turns, each until its process has claimed the node or has ended. Otherwise one
    /// would put its own log in the place of the other's.
    pub(super) fn start(
        target: &Target,
        disk: &Path,
        options: &[String],
        patience: Duration,
    ) -> io::Result<Option<Self>> {
        let (began, run_dir) = (Instant::now(), target.run_dir.create()?);
        let turn = File::create(run_dir.path().join("starting"))?;
        while let Err(error) = turn.try_lock() {
            match error {
                TryLockError::WouldBlock if began.elapsed() < patience => sleep(POLL),
                TryLockError::WouldBlock => {
                    return Err(io::Error::other(
                        "another `rbc attach` is still starting it; see its log there",
                    ));
                }
                TryLockError::Error(error) => return Err(error),
            }
        }
        if run_dir.is_locked() {
            return Ok(None);
        }
        let mut started = Self::spawn(target, disk, options, &run_dir.log())?;
        while !run_dir.is_locked() && !started.has_ended()? && began.elapsed() < patience {
            sleep(POLL);
        }
        Ok(Some(started))
    }

    fn spawn(target: &Target, disk: &Path, options: &[String], log: &Path) -> io::Result<Self> {
        fs::rename(log, log.with_extension("old")).ok();
        let mut serve = Command::new(rbc_daemon::installed_program()?);
        serve.arg("serve").arg(disk).arg("--config").arg(&target.config.path);
        serve.arg("--run-dir").arg(&target.run_root).args(["--node", &target.node]);
        serve.args(options);
        serve.envs(target.config.key_command.iter().map(|command| ("RBC_KEY_COMMAND", command)));
        serve
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(log)?);
        let log = File::open(log)?;
        // In a process group of its own, it outlives this command and its terminal.
        Ok(Self { child: serve.process_group(0).spawn()?, log })
    }

    pub(super) fn has_ended(&mut self) -> io::Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    /// The error that it has ended with.
    pub(super) fn last_words(&mut self, target: &Target) -> anyhow::Error {
        let status = match self.child.wait() {
            Ok(status) => status,
            Err(error) => return error.into(),
        };
        let log = io::read_to_string(&self.log).unwrap_or_default();
        match (rbc_daemon::last_error(&log), status.code().and_then(|code| u8::try_from(code).ok()))
        {
            (Some(message), Some(code @ 1..)) => {
                CommandError::Relayed(message.to_owned(), code).into()
            }
            _ => anyhow!("the node ended ({status}); see {}", target.run_dir.log().display()),
        }
    }
}
