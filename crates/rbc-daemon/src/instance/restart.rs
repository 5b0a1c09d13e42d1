//! Both ends of a restart: leaving the device to the next process, and going on with it (R7).

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rbc_node::{Restart, Volume};
use rbc_recovery::Written;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{DEMOTE_PATIENCE, Instance, MARK_PATIENCE};
use crate::bequest::{Bequest, Heritage, KeptDevice, RestartStep, Terms};
use crate::control;
use crate::front_end::FrontEnd;
use crate::front_end::kept::{Kept, give_up};
use crate::lent::Lent;
use crate::program::last_error;

/// For the installed program to check the configuration and the ledger.
const CHECK_PATIENCE: Duration = Duration::from_secs(20);
/// A kept device fails if the volume has not opened this long after the new process has started,
/// or after twice `timeout` if that is longer.
const KEEP_PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Heir {
    kept: Option<Kept>,
    caller: UnixStream,
}

impl Instance {
    /// Where the program that a restart runs is installed.
    pub(crate) fn program(&self) -> &Path {
        &self.options.program
    }

    /// Stops the node and returns what the next process needs, or else changes nothing. The
    /// device's descriptors go after the process's `own`.
    pub(crate) async fn bequeath(&self, own: Vec<OwnedFd>) -> Result<Bequest, String> {
        let (node, started) = (self.node()?, self.started.get().expect("there is a node"));
        let terms = || Terms {
            fixed: self.fixed.clone(),
            ballot: node.record().highest_ballot(),
            addresses: self.options.metrics.iter().chain([&started.address]).cloned().collect(),
            via: self.state.lock().via.to_string(),
            hook_errors: self.hooks.last_errors(),
            device: None,
        };
        let bequest =
            |descriptors| Bequest { key: started.key.key.clone(), terms: terms(), descriptors };
        let check = bequest(Vec::new()).leave_to(self.program(), RestartStep::Check);
        run_check(check.map_err(|error| error.to_string())?).await?;

        let busy = "a switchover, a fill or the creation of its device is under way; try again";
        let gate = self.gate.clone().try_lock_owned().map_err(|_| busy)?;
        let running = "its --on-promote or --on-demote command is still running; try again";
        let hooks = self.hooks.hold().ok_or(running)?;
        let mut restart = node.begin_restart().await?;
        let patience = self.options.settings.timeout;
        let front_end = timeout(patience, self.front_end.clone().lock_owned()).await;
        let front_end = front_end.map_err(|_| "its device does not answer; see `rbc status`")?;
        if self.is_stopping() {
            return Err("it is stopping".into());
        } else if front_end.is_none() && self.hooks.is_promoted() {
            return Err("its device has just failed; try again".into());
        }
        let mut bequest = bequest(own);
        let lent = self.state.lock().lent.clone();
        if let Some((front_end, lent)) = front_end.as_ref().zip(lent) {
            let kept = keep(front_end, &lent, &mut restart, patience).await.inspect_err(|_| {
                lent.pause().end();
                front_end.resume();
            });
            let (device, descriptors) = kept?;
            restart.keep_device();
            bequest.terms.device = Some(device);
            bequest.descriptors.extend(descriptors);
        }
        tracing::info!(event = "restarting", "this process makes way for a new one");
        // Nothing may take the device away when the node stops.
        std::mem::forget((gate, hooks, front_end));
        // The flush has made the writes safe, and the next process sees for itself how this has gone.
        if !matches!(timeout(MARK_PATIENCE, node.stop()).await, Ok(Ok(()))) {
            tracing::warn!("the node could not stop in order, so it starts as after a crash");
        }
        tracing::debug!(step = "bequeathed");
        Ok(bequest)
    }

    pub(super) fn begin_as_heir(&self, Heritage { terms, caller, descriptors }: Heritage) -> Heir {
        let Terms { via, hook_errors, device, .. } = terms;
        self.hooks.inherit(device.as_ref().map(|it| it.path.clone()), hook_errors);
        via.parse().into_iter().for_each(|via| self.state.lock().via = via);
        self.state.lock().is_succeeding = device.is_some();
        Heir { kept: device.map(|device| (device, descriptors)), caller }
    }

    /// Ends the restart and answers its caller. Returns the volume of the kept device, if that works.
    pub(super) async fn succeed(&self, heir: Heir) -> Option<Arc<Volume>> {
        let Heir { kept, mut caller } = heir;
        let outcome = match kept {
            Some(kept) => self.inherit(kept).await.map(Some),
            None => Ok(self.changed.wait_for(|| self.started_node().map(|_| None)).await),
        };
        let reply = outcome.as_ref().map(|_| Value::Null).map_err(Clone::clone);
        control::send(&mut caller, reply).await.ok();
        if outcome.is_err() {
            self.hooks.demote().await.ok();
        }
        self.state.lock().is_succeeding = false;
        self.changed.notify();
        outcome.ok().flatten()
    }

    /// Waits until a device that a restart has kept works, or has been cleared away.
    pub(crate) async fn succeeded(&self) {
        self.changed.wait_until(|| !self.state.lock().is_succeeding).await;
    }

    /// Ends such a device, unless it works already.
    pub(crate) async fn abandon_device(&self, why: String) {
        self.state.lock().abandoned = Some(why);
        self.changed.notify();
        timeout(DEMOTE_PATIENCE, self.succeeded()).await.ok();
    }

    /// Serves the kept device if the volume goes on from its last write, and otherwise ends it.
    async fn inherit(&self, kept: Kept) -> Result<Arc<Volume>, String> {
        let _gate = self.gate.lock().await;
        let KeptDevice { ballot, index, .. } = kept.0;
        let sequel = async {
            let node = self.changed.wait_for(|| self.started_node()).await;
            let volume = node.sequel(Written { ballot, index, is_flushed: true }).await?;
            Ok((node, volume))
        };
        let patience = KEEP_PATIENCE.max(2 * self.options.settings.timeout);
        let opened = tokio::select! {
            opened = timeout(patience, sequel) => opened.unwrap_or_else(|_| {
                Err(format!("the volume has not opened within {patience:?}"))
            }),
            why = self.changed.wait_for(|| self.state.lock().abandoned.clone()) => Err(why),
        };
        let why = match opened {
            Ok((node, volume)) => match self.open_device(node, &volume, Some(kept)).await {
                Ok(Some(_)) => {
                    // The restart may have cut `rbc grow` short.
                    self.on_front_end(FrontEnd::resize).await;
                    return Ok(volume);
                }
                Ok(None) => "the node is stopping".to_owned(),
                Err(error) => error.to_string(),
            },
            Err(why) => {
                give_up(kept);
                why
            }
        };
        tracing::error!(event = "device_closed", "the restart could not keep the device: {why}");
        self.remove_leftovers().await;
        Err(format!(
            "the device has failed in the restart, because {why}. Every write that it had completed was flushed. Unmount it, and see `rbc status`"
        ))
    }
}

/// Pauses the device's requests and flushes. The caller resumes them.
async fn keep(
    front_end: &FrontEnd,
    lent: &Lent,
    restart: &mut Restart,
    patience: Duration,
) -> Result<Kept, String> {
    let pause = async {
        front_end.pause().await;
        lent.pause().begin().await;
    };
    let stuck = "the device's requests do not end; see `rbc status`, and whether a client is stuck";
    timeout(patience, pause).await.map_err(|_| stuck)?;
    let written = restart.flush().await?;
    let Written { ballot, index, .. } = written.ok_or("its device has just failed; try again")?;
    let kept = front_end.bequeath().map_err(|error| format!("cannot pass the device on: {error}"));
    let (path, (front_end, descriptors)) = (front_end.path().to_owned(), kept?);
    Ok((KeptDevice { ballot, index, path, front_end }, descriptors))
}

/// Fails with the program's own words.
async fn run_check(mut check: Command) -> Result<(), String> {
    let name = check.get_program().display().to_string();
    check.env_remove("NOTIFY_SOCKET").stdout(Stdio::null()).stderr(Stdio::piped());
    let child = check.process_group(0).spawn();
    let child = child.map_err(|error| format!("cannot run {name}: {error}; install it again"))?;
    let group = Pid::from_child(&child);
    let Ok(ended) = timeout(CHECK_PATIENCE, spawn_blocking(|| child.wait_with_output())).await
    else {
        kill_process_group(group, Signal::KILL).ok();
        return Err(format!("{name} has not checked the configuration within {CHECK_PATIENCE:?}"));
    };
    let output = ended.map_err(|it| it.to_string())?.map_err(|it| it.to_string())?;
    let said = String::from_utf8_lossy(&output.stderr);
    let said = last_error(&said).unwrap_or(said.trim());
    match output.status.success() {
        true => Ok(()),
        false if said.is_empty() => Err(format!("{name} has failed ({})", output.status)),
        false => Err(format!("{name} could not take its place: {said}")),
    }
}
