//! What a snapshot and a fill have in common. A volume has one of them at a time.

use std::sync::Arc;
use std::time::Duration;

use rbc_recovery::{Record, RecordError};
use rbc_types::{BlockDevice, Digest, Position};
use tokio::sync::{OwnedMutexGuard, oneshot};

use crate::Volume;
use crate::context::Context;

/// For a job that is ending, as one does whose command has been killed.
const HANDOVER: Duration = Duration::from_secs(2);
/// For the ledger, and for a flush.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Job {
    pub(super) cx: Arc<Context>,
    pub(super) volume: Arc<Volume>,
    _turn: OwnedMutexGuard<()>,
}

fn closed(volume: &Volume) -> String {
    let why = volume.failure().unwrap_or_default();
    format!("the device has closed meanwhile ({why}); run this again on the primary")
}

/// A completed checkpoint that has every write so far, and its root.
pub(super) async fn checkpoint(
    cx: &Context,
    volume: &Volume,
) -> Result<(Position, Digest), String> {
    volume.cut_checkpoint().await.map_err(|_| closed(volume))?;
    let done = cx.store.checkpoints_done().await;
    done.map_err(|error| format!("{error}; see `rbc status`"))?;
    let checkpoint = cx.store.last_checkpoint();
    // Otherwise the store may follow another primary by now.
    volume.failure().map_or(Ok(checkpoint), |_| Err(closed(volume)))
}

impl Job {
    pub(super) async fn begin(cx: &Arc<Context>, volume: Arc<Volume>) -> Result<Self, String> {
        let turn = cx.limit(HANDOVER, volume.job.clone().lock_owned()).await;
        Ok(Self { cx: cx.clone(), volume, _turn: turn.ok_or(Volume::BUSY)? })
    }

    pub(super) fn closed(&self) -> String {
        closed(&self.volume)
    }

    pub(super) async fn checkpoint(&self) -> Result<(Position, Digest), String> {
        checkpoint(&self.cx, &self.volume).await
    }

    pub(super) async fn flush(&self) -> Result<(), String> {
        let flushed = self.cx.limit(PATIENCE, self.volume.flush()).await;
        flushed.ok_or("flushes do not complete; see `rbc status`")?.map_err(|_| self.closed())
    }

    /// Changes the record, as long as this process is the primary. Changes are made in their order,
    /// even if nobody waits for them any more (R8).
    pub(super) fn record<C>(
        &self,
        change: C,
    ) -> impl Future<Output = Result<Arc<Record>, String>> + use<C>
    where
        C: Fn(&mut Record) -> Result<(), RecordError> + Send + Sync + 'static,
    {
        let (cx, (done, outcome)) = (self.cx.clone(), oneshot::channel());
        self.cx.spawn(async move {
            let own = |record: &mut Record| record.change_for(cx.me.identity, &change);
            done.send(cx.register.update(own).await).ok();
        });
        let cx = self.cx.clone();
        async move {
            match cx.limit(PATIENCE, outcome).await {
                Some(Ok(record)) => record.map_err(|it| format!("the record is unchanged: {it}")),
                _ => {
                    Err("the ledger does not answer, and may yet take the change; see `rbc status`"
                        .into())
                }
            }
        }
    }
}
