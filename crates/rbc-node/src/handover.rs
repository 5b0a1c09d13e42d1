//! A switchover, around its ballot.
//!
//! The primary takes its device away and flushes, so by One history its successor has every write. It leaves
//! its volume alone, so that it can serve again if the successor does not come.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use rbc_recovery::Member;
use rbc_types::Mutex;

use crate::context::Context;
use crate::replica::Replica;
use crate::restart::flush_within;
use crate::status::copies::describe;
use crate::{PeerError, Volume, ledger};

/// There is no device until it is dropped.
pub type Vacancy = Box<dyn Send + Sync>;

/// Whatever has the primary's device.
#[async_trait]
pub trait Tenant: Send + Sync {
    /// Says how the device is in use, if it is.
    async fn user(&self) -> Option<String>;

    /// Waits until a node that has just become the primary has its device, or says why it has none.
    async fn move_in(&self) -> Result<(), String>;

    /// Takes the device away, unless that would harm a user.
    async fn vacate(&self) -> Result<Vacancy, String>;
}

pub(crate) struct Handover {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    pub(crate) tenant: OnceLock<Box<dyn Tenant>>,
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Until then it is taking the volume back, and does not send it away again.
    called_off_until: Mutex<Duration>,
}

impl Handover {
    pub(crate) fn new(cx: &Arc<Context>, replica: &Arc<Replica>) -> Arc<Self> {
        let (tenant, turn, called_off_until) = Default::default();
        Arc::new(Self { cx: cx.clone(), replica: replica.clone(), tenant, turn, called_off_until })
    }

    /// It must run to its end.
    pub(crate) async fn run(self: Arc<Self>, to: String) -> Result<(), String> {
        let cx = &self.cx;
        let turn = self.turn.clone().try_lock_owned();
        let turn = turn.map_err(|_| "another switchover is under way; see `rbc status`")?;
        let (Some(volume), Some(tenant)) = (self.replica.volume(), self.tenant.get()) else {
            return Err(format!(
                "the primary {:?} is not serving; see `rbc status`, or run `rbc attach --takeover` on node {to:?}",
                cx.me.name
            ));
        };
        if to == cx.me.name {
            return Ok(());
        }
        self.check(&to).await?;
        // The members merge meanwhile, which the ballot would otherwise wait for.
        volume.checkpoint();
        let vacancy = tenant.vacate().await?;
        // Freeing the device may have taken long.
        let successor = self.check(&to).await?;
        flush_within(cx, cx.timeouts.fetch, &volume).await?;
        tracing::debug!(step = "vacated");
        let peer = cx.peers.named(&to);
        let call = peer.succeed(volume.ballot(), successor.identity);
        let has_reopened = || self.replica.volume().is_some_and(|it| !Arc::ptr_eq(&it, &volume));
        let outcome = tokio::select! {
            biased;
            outcome = cx.call(cx.timeouts.settle, call) => outcome,
            () = cx.changed.wait_until(has_reopened) => PeerError::silence(),
        };
        let Err(error) = outcome else {
            tracing::info!(event = "switchover", "this node has handed the volume to node {to:?}");
            return Ok(());
        };
        tracing::trace!(mark = "switchover-is-called-off");
        *self.called_off_until.lock() = cx.now() + cx.timeouts.settle;
        cx.spawn(call_off(volume, (turn, vacancy)));
        Err(format!(
            "node {to:?} does not serve the volume: {error}. No write is lost, and node {:?} is to serve again; see `rbc status`",
            cx.me.name
        ))
    }

    /// Waits for the device of a node that has just followed the primary `previous`. Without one, it
    /// gives the volume back.
    pub(crate) async fn move_in(self: &Arc<Self>, previous: String) -> Result<(), String> {
        let Some(tenant) = self.tenant.get() else { return Ok(()) };
        let moved = tenant.move_in().await;
        if moved.is_err() && self.cx.now() >= *self.called_off_until.lock() {
            let handover = self.clone();
            self.cx.spawn(async move {
                // By then that node has had this answer, and has let go.
                handover.cx.runtime.sleep(handover.cx.timeouts.tick).await;
                if let Err(error) = handover.run(previous).await {
                    tracing::error!("cannot give the volume back: {error}");
                }
            });
        }
        moved
    }

    /// The process that runs as node `to`, if it is ready.
    async fn check(&self, to: &str) -> Result<Member, String> {
        let cx = &self.cx;
        if let Some(trouble) = ledger::check(cx, cx.timeouts.patience).await {
            return Err(format!("{trouble}; a switchover needs the ledger"));
        }
        let record = self.replica.observe();
        if !record.has_node(to) {
            return Err(format!("the volume has no node {to:?}; see `rbc status`"));
        } else if record.filling.is_some() {
            return Err("a restore or an import has not finished; run that to its end first".into());
        }
        let probed = cx.call(cx.timeouts.patience, cx.peers.named(to).probe()).await;
        let leaving = record.leaving.contains(to).then(|| "it is being removed".to_owned());
        let problem = describe(&record, to, &probed).problem.or(leaving);
        let refuse = |why| {
            format!(
                "node {to:?} is not ready: {why}; try again once `rbc status` shows it as complete"
            )
        };
        let probed = probed.map_err(|error| refuse(error.to_string()))?;
        let is_old = probed.condition.version.is_empty().then(|| "it runs rbc 0.1.0".to_owned());
        match problem.or_else(|| probed.why_unfit(&record)).or(is_old) {
            Some(why) => Err(refuse(why)),
            None => Ok(probed.report.node),
        }
    }
}

/// The successor may yet propose, and would then cut the power of a device in use. It cannot once
/// there is another ballot, so only then is the device let `back`.
async fn call_off(volume: Arc<Volume>, back: impl Send) {
    volume.renew_ballot().await;
    drop(back);
}

/// Asks the primary for a switchover, from any node.
pub(crate) async fn request(cx: &Context, to: String) -> Result<(), String> {
    cx.limit(cx.timeouts.patience, cx.register.refresh()).await;
    let primary = cx.register.record().primary_name().to_owned();
    let peer = cx.peers.named(&primary);
    if let Err(error) = cx.call(cx.timeouts.patience, peer.probe()).await {
        return Err(format!(
            "the primary {primary:?} does not answer ({error}); start it, or run `rbc attach --takeover` on node {to:?}"
        ));
    }
    peer.hand_over(to).await.map_err(|error| match error {
        PeerError::Refused(why) => why,
        other => format!(
            "the primary {primary:?} has fallen silent ({other}); `rbc status` shows how far it got"
        ),
    })
}
