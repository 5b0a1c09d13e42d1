//! Tells systemd how the node is doing. Outside a service of `Type=notify`, it does nothing.
//!
//! Messages go from another thread, because they wait while systemd does not read.

use std::sync::Arc;
use std::time::Duration;

use rbc_node::Role;
use sd_notify::{NotifyState, notify};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::instance::Instance;
use crate::status::DaemonStatus;

const INTERVAL_WHILE_STARTING: Duration = Duration::from_millis(250);
const INTERVAL: Duration = Duration::from_secs(3);
/// Each report pushes the start's deadline this far, so only a process that hangs can miss it. A
/// restart would help no other: it would throw away a copy in progress, and perhaps the key.
const EXTENSION_MICROSECONDS: u32 = 60_000_000;

pub(crate) async fn report(instance: Arc<Instance>) {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    let mut is_ready = false;
    loop {
        let status = instance.status().await;
        let text = status.summary().replace('\n', " ");
        let was_ready = is_ready;
        is_ready = was_ready || has_started(&status);
        let progress = (!was_ready).then_some(match is_ready {
            true => NotifyState::Ready,
            false => NotifyState::ExtendTimeoutUsec(EXTENSION_MICROSECONDS),
        });
        let tell = move || {
            notify(&Vec::from_iter([NotifyState::Status(&text)].into_iter().chain(progress)))
        };
        spawn_blocking(tell).await.ok();
        sleep(if is_ready { INTERVAL } else { INTERVAL_WHILE_STARTING }).await;
    }
}

pub(crate) fn report_stopping() {
    spawn_blocking(|| notify(&[NotifyState::Stopping]));
}

fn has_started(status: &DaemonStatus) -> bool {
    let knows_its_role = status.node.primary.is_some();
    status.device.is_some() || (knows_its_role && status.node.role == Role::Backup)
}
