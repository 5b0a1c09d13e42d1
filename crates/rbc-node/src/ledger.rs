//! Every node's standing business with the ledger: watching it, trying whether it works, and mending it.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join;
use rbc_types::random;

use crate::RegisterError;
use crate::context::Context;
use crate::replica::Replica;

/// How often every node reads the ledger, which is how a primary that is cut off from its backups
/// learns that it has been replaced.
pub(crate) const LEDGER_INTERVAL: Duration = Duration::from_secs(1);
/// How often it tries whether the ledger would take an append, unless a status does.
const TRIAL_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) async fn watch(cx: Arc<Context>, replica: Arc<Replica>) {
    while !replica.is_stopped() {
        cx.runtime.sleep(LEDGER_INTERVAL).await;
        match cx.register.refresh().await {
            Ok(_) => drop(replica.observe()),
            // This process could no longer tell that it has been replaced.
            Err(error) if error.is_final() => replica.dismiss(error.to_string()),
            Err(_) => {}
        }
    }
}

pub(crate) async fn try_appends(cx: Arc<Context>, replica: Arc<Replica>) {
    while !replica.is_stopped() {
        cx.runtime.sleep(LEDGER_INTERVAL).await;
        cx.register.try_append(TRIAL_INTERVAL).await.ok();
    }
}

pub(crate) async fn mend(cx: Arc<Context>, replica: Arc<Replica>) {
    while !replica.is_stopped() {
        // Nodes that all try at once would get in each other's way.
        let [share] = random(&*cx.runtime);
        cx.runtime.sleep(LEDGER_INTERVAL + LEDGER_INTERVAL * share.into() / 128).await;
        cx.register.slot().ledger.mend().await;
    }
}

/// What is wrong with the ledger, as far as calls that end within `patience` show.
pub(crate) async fn check(cx: &Context, patience: Duration) -> Option<RegisterError> {
    let calls = join(cx.register.refresh(), cx.register.try_append(LEDGER_INTERVAL / 2));
    cx.limit(patience, calls).await;
    trouble(cx)
}

pub(crate) fn trouble(cx: &Context) -> Option<RegisterError> {
    let silence = cx.now().saturating_sub(cx.register.confirmed().1);
    let reason = || format!("it has not answered for {} s", silence.as_secs());
    let is_silent = silence > cx.timeouts.stall + LEDGER_INTERVAL;
    cx.register.trouble().or_else(|| is_silent.then(|| RegisterError::Unavailable(reason())))
}
