//! The operator's commands, which make an application follow the device.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rbc_types::Mutex;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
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
    /// The process group of the promotion that runs, and whether the node is stopping.
    promoting: Mutex<(Option<Pid>, bool)>,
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
        let (promoted, is_promoted, promoting, errors) = Default::default();
        Arc::new(Self { commands, variables, promoted, is_promoted, promoting, errors })
    }

    /// Whether a promotion has begun, and its demotion has not.
    pub(crate) fn is_promoted(&self) -> bool {
        self.is_promoted.load(Ordering::Relaxed)
    }

    pub(crate) fn errors(&self) -> Vec<String> {
        self.errors.lock().iter().flatten().cloned().collect()
    }

    pub(crate) fn last_errors(&self) -> [Option<String>; 2] {
        self.errors.lock().clone()
    }

    /// No command begins until the guard is dropped. `None` if one is running.
    pub(crate) fn hold(&self) -> Option<impl Send + use<>> {
        self.promoted.clone().try_lock_owned().ok()
    }

    /// Goes on from the last process, which has promoted its `device`. Call it before all else.
    pub(crate) fn inherit(&self, device: Option<PathBuf>, errors: [Option<String>; 2]) {
        self.is_promoted.store(device.is_some(), Ordering::Relaxed);
        *self.promoted.try_lock().expect("no command has begun") = device;
        *self.errors.lock() = errors;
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

    /// Kills a promotion, so that the demotion need not wait for it, and lets no other begin.
    pub(crate) fn end_promotions(&self) {
        let (group, is_stopping) = &mut *self.promoting.lock();
        *is_stopping = true;
        group.and_then(|group| kill_process_group(group, Signal::KILL).ok());
    }

    /// `None` if a stop has ended it.
    fn run_promotion(&self, shell: &mut Command) -> io::Result<Option<ExitStatus>> {
        let mut child = match &mut *self.promoting.lock() {
            (_, true) => return Ok(None),
            (group, false) => shell.spawn().inspect(|it| *group = Some(Pid::from_child(it)))?,
        };
        // Its id is not given out again until it has been reaped.
        let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        retry_on_intr(|| waitid(WaitId::Pid(Pid::from_child(&child)), exited)).ok();
        self.promoting.lock().0 = None;
        child.wait().map(|status| Some(status).filter(|_| !self.promoting.lock().1))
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
        shell.stdin(Stdio::null()).stdout(io::stderr()).process_group(0);
        let ended = match hook {
            Hook::Promote => self.run_promotion(&mut shell).transpose(),
            Hook::Demote => Some(shell.status()),
        };
        let Some(ended) = ended else { return Ok(()) };
        let trouble = match ended {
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
