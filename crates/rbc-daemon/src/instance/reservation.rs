//! A user of the device that the node could not see, such as a pod that has not opened it yet.
//!
//! The reservation is a file in the run directory, so it outlives a restart. It ends with the device,
//! which is how its holder learns of that.

use std::path::PathBuf;

use super::Instance;
use crate::front_end::FrontEnd;

impl Instance {
    /// Returns the device, unless it is in use. It counts as that from now on.
    pub(crate) async fn reserve(&self, holder: &str) -> Result<PathBuf, String> {
        let busy = |_| "a switchover, a restore or a new device is under way";
        let _gate = self.gate.try_lock().map_err(busy)?;
        self.check_unused().await?;
        let device =
            Some(self.state.lock()).filter(|it| !it.stopping).and_then(|it| it.device.clone());
        let device = device.ok_or("this node has no device; see `rbc status`")?;
        self.options.run_dir.reserve(holder).map(|()| device).map_err(|it| it.to_string())
    }

    /// Says how the device is in use, if it is.
    pub(super) async fn user(&self) -> Option<String> {
        match self.options.run_dir.reservation() {
            Some(holder) => Some(format!("{holder}; stop that first")),
            None => self.on_front_end(FrontEnd::user).await.flatten(),
        }
    }
}
