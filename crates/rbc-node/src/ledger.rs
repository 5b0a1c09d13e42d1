//! A node's standing business with the ledger: watching it, and anchoring flushes.

use std::sync::Arc;
use std::time::Duration;

use crate::{Node, Volume};

/// How often every node reads the ledger, which is how a primary that is cut off from its backups
/// learns that it has been replaced.
const LEDGER_INTERVAL: Duration = Duration::from_secs(1);

impl Node {
    pub(crate) async fn watch_ledger(self: Arc<Self>) {
        while !self.is_stopped() {
            self.runtime.sleep(LEDGER_INTERVAL).await;
            if let Ok(record) = self.register.refresh().await {
                self.observe(&record);
            }
        }
    }

    /// Appends the positions that flushes wait for. Flushes that come meanwhile share the next.
    pub(crate) async fn write_anchors(self: Arc<Self>, volume: Arc<Volume>) {
        while volume
            .wait(&volume.anchor_wanted, |state| state.to_anchor.index > state.anchored)
            .await
            .is_ok()
        {
            let position = volume.state.lock().to_anchor;
            match self
                .register
                .update(|record| record.raise_anchor(self.me.identity, position))
                .await
            {
                Ok(_) => {
                    let mut state = volume.state.lock();
                    state.anchored = state.anchored.max(position.index);
                    volume.progress.notify();
                }
                Err(error) => volume.fail(&error.to_string()),
            }
        }
    }
}
