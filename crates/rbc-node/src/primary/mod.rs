//! One term as the primary: its device, and the tasks that last as long as that does.

pub(crate) mod catch_up;
mod departure;
mod error_log;
pub(crate) mod fill;
mod job;
pub(crate) mod lease;
mod link;
pub(crate) mod snapshot;
mod stall;
mod tap;
mod upkeep;
pub(crate) mod volume;

use std::sync::Arc;

use rbc_recovery::{Configuration, Member};
use rbc_replication::Review;
use rbc_store::StoreError;

use self::catch_up::CatchUps;
use self::volume::Volume;
use crate::context::Context;
use crate::replica::Replica;
use crate::scrubber::Scrubber;

pub(crate) struct Primary {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    volume: Arc<Volume>,
    catch_ups: Arc<CatchUps>,
}

/// The backups that a primary wants its next configuration to have.
pub(crate) struct Change {
    pub(crate) kept: Vec<Member>,
    pub(crate) caught_up: Vec<Member>,
}

impl Primary {
    pub(crate) fn start(
        cx: &Arc<Context>,
        replica: &Arc<Replica>,
        scrubber: &Arc<Scrubber>,
        volume: Arc<Volume>,
    ) -> Arc<Self> {
        cx.spawn(upkeep::write_anchors(cx.clone(), volume.clone()));
        cx.spawn(stall::end_stalls(cx.clone(), volume.clone()));
        if cx.settings.failover {
            cx.spawn(stall::give_way_if_hung(cx.clone(), volume.clone()));
        }
        cx.spawn(upkeep::upgrade_record(cx.clone(), volume.clone()));
        cx.spawn(lease::keep(cx.clone(), replica.clone(), volume.clone()));
        cx.spawn(departure::see_off_leavers(cx.clone(), scrubber.clone(), volume.clone()));
        let catch_ups = CatchUps::new(cx, &volume);
        let primary = Self { cx: cx.clone(), replica: replica.clone(), volume, catch_ups };
        primary.link_backups();
        Arc::new(primary)
    }

    pub(crate) fn volume(&self) -> &Volume {
        &self.volume
    }

    pub(crate) fn catch_ups(&self) -> &CatchUps {
        &self.catch_ups
    }

    /// Does the chores of one tick, and waits that long for a reason to run a ballot.
    pub(crate) async fn tick(&self) -> Option<Change> {
        let (cx, volume) = (&self.cx, &self.volume);
        if let Err(error @ StoreError::Disk(_)) = cx.store.can_follow() {
            volume.fail(&error.to_string());
            return None;
        }
        volume.tend();
        self.catch_ups.watch();
        let wanted = cx.changed.wait_for(|| {
            let caught_up = self.catch_ups.ready();
            Some((volume.review(!caught_up.is_empty())?, caught_up))
        });
        let (Review { kept, dropped }, caught_up) = cx.limit(cx.timeouts.tick, wanted).await?;
        for (Member { name: backup, .. }, why) in dropped {
            tracing::warn!(
                event = "backup_lost",
                backup,
                "backup {backup:?} leaves the configuration: {why}"
            );
        }
        Some(Change { kept, caught_up })
    }

    /// Goes on in a configuration that has just been activated, with the size `blocks`.
    pub(crate) fn resume(&self, configuration: Configuration, blocks: u64) {
        self.volume.resume(configuration, blocks);
        self.link_backups();
    }

    /// The ballot for `change` is over, however it went.
    pub(crate) fn conclude(&self, change: &Change) {
        self.catch_ups.conclude(&change.caught_up);
    }

    fn link_backups(&self) {
        link::start_all(&self.cx, &self.replica, &self.volume);
        self.cx.changed.notify();
    }
}
