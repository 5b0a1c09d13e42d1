//! A volume's node on this machine, and how it becomes the primary.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use rbc_daemon::request::{Attach, Request, Reserve, Status, Switchover, Takeover};
use rbc_daemon::{DaemonStatus, RunDir};
use rbc_node::State;

use crate::control::{PATIENCE, ask};

pub(super) const POLL: Duration = Duration::from_millis(500);

pub(super) struct LocalNode {
    /// The volume's name and id.
    pub(super) name: String,
    id: String,
    run_dir: RunDir,
}

impl LocalNode {
    /// A volume's `handle` is `NAME:ID`.
    pub(super) fn of(handle: &str, run_root: &Path, node: &str) -> Option<Self> {
        let (name, id) = handle.split_once(':')?;
        let name = rbc_config::parse_name(name).ok()?;
        rbc_config::parse_hex::<16>(id).ok()?;
        let run_dir = RunDir::new(run_root, &name, node);
        Some(Self { name, id: id.to_lowercase(), run_dir })
    }

    pub(super) fn ask<R: Request>(&self, request: R) -> anyhow::Result<R::Reply> {
        ask(&self.run_dir, request)
    }

    pub(super) fn status(&self) -> anyhow::Result<DaemonStatus> {
        let status = self.ask(Status)?;
        let id = status.id.context("rbc's pod here is from 0.1.0; replace it first")?.to_string();
        ensure!(id == self.id, "volume {:?} here has the id {id}, not {}", self.name, self.id);
        Ok(status)
    }

    /// Whether the device that `holder` has reserved still works.
    pub(super) fn is_reserved_by(&self, holder: &str) -> bool {
        self.run_dir.is_locked() && self.run_dir.reservation().is_some_and(|it| it == holder)
    }

    /// How the text of each of its reservations begins. An earlier volume may have had its name.
    pub(super) fn holder_prefix(&self) -> String {
        format!("a pod has the volume {}", self.id)
    }

    /// The reservation, if a driver has made it for this volume.
    pub(super) fn holder(&self) -> Option<String> {
        self.run_dir.reservation().filter(|it| it.starts_with(&self.holder_prefix()))
    }

    pub(super) fn release(&self) {
        self.holder().inspect(|_| self.run_dir.end_reservation());
    }

    /// Makes this node the primary, and returns its device, which no switchover takes until a `release`.
    pub(super) fn reserve(&self, holder: &str) -> anyhow::Result<PathBuf> {
        let (began, mut absent_since) = (Instant::now(), None);
        let reserved = loop {
            let status = self.status();
            let takeover = status.as_ref().map_or(0.0, |it| 4.0 * it.timeout_seconds);
            let step = match status {
                Ok(status) if status.node.state == State::NeedsConsent => {
                    let reason = status.node.reason.unwrap_or_default();
                    break Err(anyhow!("{reason}. Only a person can consent; see `rbc recover`"));
                }
                Ok(status) if status.device.is_some() => {
                    self.ask(Reserve { holder: holder.into() })
                }
                Ok(status) => self.call_primary(&status, &mut absent_since).and_then(|()| {
                    bail!(status.node.reason.unwrap_or_else(|| "it has no device yet".into()))
                }),
                // Another volume of that name will not turn into this one.
                Err(error) if !error.is::<std::io::Error>() => break Err(error),
                Err(error) => Err(error),
            };
            if step.is_ok() || began.elapsed().as_secs_f64() >= takeover.max(PATIENCE.as_secs_f64())
            {
                break step;
            }
            sleep(POLL);
        };
        if absent_since.is_some() {
            self.ask(Takeover { wanted: false }).ok();
        }
        reserved
    }

    /// A switchover from a primary that is there, and in the end a takeover from one that is not.
    /// Neither can consent to anything.
    fn call_primary(
        &self,
        DaemonStatus { node: status, timeout_seconds, .. }: &DaemonStatus,
        absent_since: &mut Option<Instant>,
    ) -> anyhow::Result<()> {
        let Some(primary) = status.primary.as_ref().filter(|it| **it != status.node) else {
            return Ok(());
        };
        let is_there = status.nodes.iter().any(|it| it.name == *primary && it.member);
        // A takeover that cannot begin now would strike when a broken link to a living primary heals.
        if is_there || status.unproved {
            if absent_since.take().is_some() {
                self.ask(Takeover { wanted: false })?;
            }
            ensure!(
                is_there,
                "the primary {primary:?} is out of reach, and this node may lack its last writes; see `rbc status` there"
            );
            return self.ask(Switchover { to: status.node.clone() });
        }
        // By then a primary that is restarting is back, and one that has only lost this node has dropped it.
        if absent_since.get_or_insert_with(Instant::now).elapsed().as_secs_f64()
            >= 2.0 * timeout_seconds
        {
            self.ask(Attach { takeover: true, via: None })?;
        }
        Ok(())
    }
}
