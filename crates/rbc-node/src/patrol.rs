//! Keeps an eye on the disk between scrubs, whether or not anything else uses it.

use std::sync::Arc;
use std::time::Duration;

use crate::Node;

const SPOT_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECKS_PER_WRITE: u64 = 10;

impl Node {
    pub(crate) async fn check_spots(self: Arc<Self>) {
        for nth in (1..).take_while(|_| !self.is_stopped()) {
            self.runtime.sleep(SPOT_CHECK_INTERVAL).await;
            if self.can_scrub() && self.state.lock().scrubs.is_current() {
                let size = self.register.record().blocks.unwrap_or_default();
                if self.store.spot_check(size).await == Ok(false) {
                    tracing::trace!(mark = "spot-check-finds-damage");
                } else if nth % CHECKS_PER_WRITE == 0 {
                    self.store.try_writing().await.ok();
                }
            } else {
                self.store.try_disk().await;
            }
        }
    }

    /// Says that the disk hangs, if a request of that `age` means so, or that it has been deleted.
    pub(crate) fn disk_stall(&self, age: Duration) -> Option<String> {
        let (disk, seconds) = (&self.settings.disk, age.as_secs());
        (age > self.stall_limit())
            .then(|| format!("the disk {disk} hangs: a request has waited for {seconds} s"))
            .or_else(|| self.surroundings.lock().disk_error.clone())
    }

    pub(crate) async fn log_disk_stalls(self: Arc<Self>) {
        let mut was_stalled = false;
        loop {
            self.runtime.sleep(SPOT_CHECK_INTERVAL).await;
            let stall = self.disk_stall(self.store.health().request_age);
            match (std::mem::replace(&mut was_stalled, stall.is_some()), stall) {
                (false, Some(stall)) => tracing::error!(event = "disk_stalled", "{stall}"),
                (true, None) => tracing::info!("the disk {} answers again", self.settings.disk),
                _ => {}
            }
        }
    }
}
