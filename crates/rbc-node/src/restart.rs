//! A restart, in which the next process of this node keeps the device (R7).
//!
//! The caller pauses the device's requests and flushes, so by One history every later primary has
//! all that was written. The next process goes on only if it is the very next one.

use std::sync::Arc;
use std::time::Duration;

use rbc_recovery::Written;
use rbc_types::BlockDevice;
use tokio::sync::OwnedMutexGuard;

use crate::ballot::Supervisor;
use crate::context::Context;
use crate::replica::Replica;
use crate::{Status, Volume, ledger};

/// While it lasts, the primary begins no snapshot or fill, and from its flush on no ballot.
pub struct Restart {
    cx: Arc<Context>,
    supervisor: Arc<Supervisor>,
    volume: Option<Arc<Volume>>,
    turns: Vec<OwnedMutexGuard<()>>,
}

impl Restart {
    /// Fails if the next process might not open the volume at once.
    pub(crate) async fn begin(
        cx: &Arc<Context>,
        replica: &Replica,
        supervisor: &Arc<Supervisor>,
        status: Status,
    ) -> Result<Self, String> {
        let health = cx.store.health();
        if let Some(trouble) = ledger::check(cx, cx.timeouts.patience).await {
            return Err(format!("{trouble}; the next process would need the ledger"));
        } else if status.stop_needs_consent {
            return Err(status.stop_reason.unwrap_or_default());
        } else if health.request_age > cx.timeouts.stall {
            return Err("its disk does not answer; see `rbc status`".into());
        }
        let (volume, supervisor) = (replica.volume(), supervisor.clone());
        let mut restart = Self { cx: cx.clone(), supervisor, volume, turns: Vec::new() };
        let Some(volume) = &restart.volume else { return Ok(restart) };
        if !replica.observe().has_node(&cx.me.name) {
            return Err("it has been removed from the volume, and could not open that again".into());
        } else if replica.report().is_flawed {
            return Err(
                "its copy is damaged, and could not open the volume; see `rbc status`".into()
            );
        }
        restart.turns.push(volume.job.clone().try_lock_owned().map_err(|_| Volume::BUSY)?);
        // Before the pause, a silent backup is dropped and the members merge.
        flush_within(cx, cx.timeouts.fetch, volume).await?;
        volume.checkpoint();
        cx.limit(cx.timeouts.call, cx.store.checkpoints_done()).await;
        Ok(restart)
    }

    /// Makes every completed write durable, and returns what stands for them. `None` from a backup.
    pub async fn flush(&mut self) -> Result<Option<Written>, String> {
        let (cx, Some(volume)) = (&self.cx, &self.volume) else { return Ok(None) };
        let turn = cx.limit(cx.timeouts.last_flush, self.supervisor.between_ballots()).await;
        self.turns
            .push(turn.ok_or("its configuration is changing; see `rbc status`, and try again")?);
        let written = Written { is_flushed: true, ..volume.written() };
        flush_within(cx, cx.timeouts.last_flush, volume).await.map(|()| Some(written))
    }

    /// Says that the stop which follows is only a pause: the device stays, and a standby is to
    /// take over if no process comes.
    pub fn keep_device(&self) {
        self.volume.iter().for_each(|volume| volume.note_bequeathed());
    }
}

pub(crate) async fn flush_within(
    cx: &Context,
    limit: Duration,
    volume: &Volume,
) -> Result<(), String> {
    let flushed = cx.limit(limit, volume.flush()).await.and_then(Result::ok);
    flushed.ok_or_else(|| "a flush has not completed; see `rbc status`".into())
}

/// Waits for the volume that goes on from `written`, or until there can be none.
pub(crate) async fn sequel(
    cx: &Context,
    replica: &Replica,
    written: Written,
) -> Result<Arc<Volume>, String> {
    let outcome = || {
        let (volume, record) = (replica.volume(), cx.register.record());
        let is_own = record.active.as_ref().is_some_and(|active| active.primary == cx.me);
        let is_next = record.anchor().ballot == written.ballot || !cx.register.has_record();
        let may_come = volume.is_none() && (is_own || is_next);
        volume.filter(|volume| volume.continues(written)).map(Ok).or_else(|| {
            let why = "another primary or a rollback has come between the two processes";
            (!may_come).then(|| Err(why.to_owned()))
        })
    };
    loop {
        // A rival's activation raises no promise, and so wakes nobody.
        if let Some(outcome) = cx.limit(cx.timeouts.tick, cx.changed.wait_for(outcome)).await {
            return outcome;
        }
    }
}
