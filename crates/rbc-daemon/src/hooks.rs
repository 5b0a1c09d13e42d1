//! The operator's commands, which make an application follow the device.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rbc_types::Mutex;
use tokio::task::spawn_blocking;

/// Shell commands. They take turns: one demotion follows each promotion.
#[derive(Clone, Debug)]
pub struct Commands {
    /// Runs once there is a device.
    pub on_promote: Option<String>,
    /// Runs before a switchover or a stop takes the device away, or after it has failed.
    pub on_demote: Option<String>,
    /// After this long, one is killed with its process group.
    pub limit: Duration,
}

pub(crate) struct Hooks {
    commands: Commands,
    variables: [(&'static str, String); 2],
    /// The device of the last promotion, until its demotion. It is held while a command runs.
    promoted: Arc<tokio::sync::Mutex<Option<PathBuf>>>,
    is_promoted: AtomicBool,
    /// Why the last promotion and the last demotion have failed.
    errors: Mutex<[Option<String>; 2]>,
}

#[derive(Clone, Copy)]
enum Hook {
    Promote,
    Demote,
}

impl Hooks {
    pub(crate) fn new(commands: Commands, volume: &str, node: &str) -> Arc<Self> {
        let variables = [("RBC_VOLUME", volume.to_owned()), ("RBC_NODE", node.to_owned())];
        let (promoted, is_promoted, errors) = Default::default();
        Arc::new(Self { commands, variables, promoted, is_promoted, errors })
    }

    /// Whether a promotion has begun, and its demotion has not.
    pub(crate) fn is_promoted(&self) -> bool {
        self.is_promoted.load(Ordering::Relaxed)
    }

    pub(crate) fn errors(&self) -> Vec<String> {
        self.errors.lock().iter().flatten().cloned().collect()
    }

    /// Returns once the command has begun.
    pub(crate) async fn promote(self: &Arc<Self>, device: PathBuf) {
        let (hooks, mut promoted) = (self.clone(), self.promoted.clone().lock_owned().await);
        self.is_promoted.store(true, Ordering::Relaxed);
        spawn_blocking(move || hooks.run(Hook::Promote, promoted.insert(device)));
    }

    /// Returns once the command has ended. It goes on if the caller gives up.
    pub(crate) async fn demote(self: &Arc<Self>) -> Result<(), String> {
        let (hooks, mut promoted) = (self.clone(), self.promoted.clone().lock_owned().await);
        self.is_promoted.store(false, Ordering::Relaxed);
        let run = move || promoted.take().map_or(Ok(()), |device| hooks.run(Hook::Demote, &device));
        spawn_blocking(run).await.map_err(|error| error.to_string())?
    }

    fn run(&self, hook: Hook, device: &Path) -> Result<(), String> {
        let Commands { on_promote, on_demote, limit } = &self.commands;
        let (option, command) = match hook {
            Hook::Promote => ("--on-promote", on_promote),
            Hook::Demote => ("--on-demote", on_demote),
        };
        let Some(command) = command else { return Ok(()) };
        let mut shell = Command::new("timeout");
        shell.args(["--signal=KILL", &format!("{}s", limit.as_secs_f64()), "sh", "-c", command]);
        shell.envs(self.variables.clone()).env("RBC_DEVICE", device).env_remove("NOTIFY_SOCKET");
        // A pipe would stay open in whatever the command leaves running.
        let trouble = match shell.stdin(Stdio::null()).stdout(io::stderr()).status() {
            Ok(status) if status.success() => None,
            Ok(status) if status.signal() == Some(libc::SIGKILL) => {
                Some(format!("was killed; it may take {limit:?}, unless --hook-timeout gives more"))
            }
            Ok(status) => Some(format!("has failed ({status}); its output is in this node's log")),
            Err(error) => Some(format!("cannot start ({error}); it needs `timeout` and `sh`")),
        };
        let error = trouble.map(|trouble| format!("the {option} command {trouble}"));
        self.errors.lock()[hook as usize].clone_from(&error);
        error.inspect(|error| tracing::error!(event = "hook_failed", "{error}")).map_or(Ok(()), Err)
    }
}
