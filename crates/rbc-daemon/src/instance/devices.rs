//! Gives each term as primary a device of its own, but for one that a restart has kept.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rbc_node::{Node, Volume, with_sectors};
use rbc_types::Backoff;
use tokio::time::sleep;

use super::Instance;
use super::restart::Heir;
use crate::front_end::kept::Kept;
use crate::lent::Lent;
use crate::runtime::SystemRuntime;

/// A device whose creation has hung is tried again after this long, or on `rbc attach`.
const HANG_RETRY: Duration = Duration::from_secs(60);
/// How often a volume that is being filled is looked at.
const FILL_POLL: Duration = Duration::from_millis(50);

impl Instance {
    pub(super) async fn serve_devices(self: Arc<Self>, heir: Option<Heir>) {
        if let Some(heir) = heir
            && let Some(volume) = self.succeed(heir).await
        {
            self.see_out(&volume).await;
        }
        let node = self.changed.wait_for(|| self.started_node()).await;
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(5));
        loop {
            node.serving().await;
            let gate = self.gate.lock().await;
            // A new primary's record is that of its ballot, or newer.
            let Some(volume) = node.volume().filter(|_| node.record().filling.is_none()) else {
                drop(gate);
                sleep(FILL_POLL).await;
                continue;
            };
            match self.open_device(node, &volume, None).await {
                Ok(None) => return,
                Ok(Some(path)) => {
                    self.hooks.promote(path).await;
                    drop(gate);
                    self.see_out(&volume).await;
                }
                Err(error) => {
                    let has_hung = error.kind() == io::ErrorKind::TimedOut;
                    self.note_device_error(&error);
                    drop(gate);
                    tokio::select! {
                        () = backoff.wait(&*SystemRuntime::current()), if !has_hung => {}
                        () = sleep(HANG_RETRY) => {}
                        () = self.changed.wait_until(|| self.state.lock().device_error.is_none()) => {}
                    }
                }
            }
        }
    }

    /// Returns its path, or `None` if the node is stopping. The caller has the gate.
    pub(super) async fn open_device(
        &self,
        node: &Node,
        volume: &Arc<Volume>,
        kept: Option<Kept>,
    ) -> io::Result<Option<PathBuf>> {
        let mut front_end = self.front_end.lock().await;
        if self.state.lock().stopping {
            return Ok(None);
        }
        let (via, lent) = (self.state.lock().via.clone(), Lent::of(volume));
        let device = with_sectors(lent.clone(), node.record().sector_size);
        let device = self.timings.iter().fold(device, |it, timings| timings.measure(it));
        let started = match kept {
            Some(kept) => self.site.go_on(kept, device, Arc::downgrade(volume)).await?,
            None => self.site.start(&via, device, Arc::downgrade(volume)).await?,
        };
        tracing::info!(event = "serving", "serving {}", started.path().display());
        let mut state = self.state.lock();
        (state.device, state.device_error) = (Some(started.path().to_owned()), None);
        (state.fixed_size, state.lent) = (started.fixed_size(), Some(lent));
        *front_end = Some(started);
        self.changed.notify();
        Ok(state.device.clone())
    }

    fn note_device_error(&self, error: &io::Error) {
        let mut state = self.state.lock();
        let error = format!("cannot create the device ({}): {error}", state.via);
        if state.device_error.replace(error.clone()).as_ref() != Some(&error) {
            tracing::error!("{error}");
        }
        self.changed.notify();
    }

    /// Waits until the device of `volume` has failed or is withdrawn, and clears up after it.
    async fn see_out(&self, volume: &Volume) {
        tokio::select! {
            () = volume.failed() => {}
            () = self.changed.wait_until(|| self.state.lock().lent.is_none()) => {}
        }
        self.state.lock().device = None;
        self.remove_device().await;
        self.hooks.demote().await.ok();
    }
}
