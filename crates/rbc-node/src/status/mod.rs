//! Works out what a node says of itself to other nodes, and of the volume to an operator.

pub(crate) mod copies;
mod findings;
pub(crate) mod shown;
mod stopping;
mod verdict;

use std::sync::Arc;
use std::time::Duration;

use rbc_recovery::{Blocked, RECORD_VERSION, Record};
use rbc_types::{BLOCK_BYTES, Mutex};

use self::copies::{describe, is_astray, is_served, needs_consent};
use self::findings::Findings;
use crate::ballot::Supervisor;
use crate::consent::founding::REMEDY_IN_SERVICE;
use crate::context::Context;
use crate::replica::Replica;
use crate::scrubber::Scrubber;
use crate::{
    CatchUpStatus, Condition, PeerError, Probed, RegisterError, Role, State, Status, VERSION,
    ledger,
};

/// How long a status waits for the ledger and for each node.
const PATIENCE: Duration = Duration::from_millis(700);
const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Monitor {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    scrubber: Arc<Scrubber>,
    supervisor: Arc<Supervisor>,
    surroundings: Mutex<Surroundings>,
}

/// What only the program around a node knows, and other nodes should show too.
#[derive(Clone, Debug, Default)]
pub struct Surroundings {
    pub exposed: Vec<String>,
    pub device_error: Option<String>,
    /// Why it could make no device.
    pub front_end_error: Option<String>,
    /// Why the disk will not be there at the next start.
    pub disk_error: Option<String>,
}

impl Monitor {
    pub(crate) fn new(
        cx: &Arc<Context>,
        replica: &Arc<Replica>,
        scrubber: &Arc<Scrubber>,
        supervisor: &Arc<Supervisor>,
    ) -> Arc<Self> {
        let (cx, replica, scrubber) = (cx.clone(), replica.clone(), scrubber.clone());
        let (supervisor, surroundings) = (supervisor.clone(), Mutex::default());
        Arc::new(Self { cx, replica, scrubber, supervisor, surroundings })
    }

    pub(crate) fn set_surroundings(&self, surroundings: Surroundings) {
        *self.surroundings.lock() = surroundings;
    }

    pub(crate) fn probed(&self) -> Probed {
        let (cx, report, health) = (&self.cx, self.replica.report(), self.cx.store.health());
        let Surroundings { exposed, device_error, front_end_error, .. } =
            self.surroundings.lock().clone();
        let serving = self.replica.volume().is_some();
        let (record, spares_primary) = (cx.register.record(), self.replica.spares_primary());
        let size = record.blocks.unwrap_or(report.capacity);
        let condition = Condition {
            serving,
            proposing: self.supervisor.is_proposing(),
            scrubbed: self.scrubber.is_current(),
            read_error: health.read_error.map(|error| error.to_string()),
            damaged_blocks: health.damaged_blocks,
            fetches: self.replica.fetches(),
            progress: health.progress,
            record_version: RECORD_VERSION,
            version: VERSION.to_owned(),
            disk_stall: self.disk_stall(health.request_age),
            ledger_error: ledger::trouble(cx).map(|error| error.to_string()),
            silence: self.replica.silence().map(|silence| silence.as_millis() as u64),
            sightings: cx.sightings.all(),
            exposed,
            device_error: device_error.filter(|_| serving),
            blocks_at_stake: if report.is_flawed { cx.store.blocks_at_stake(size) } else { 0 },
            standby: false,
            spares_primary,
            front_end_error,
        };
        let mut own = Probed { report, condition };
        own.condition.standby = cx.settings.failover
            && !spares_primary
            && record.primary_name() != cx.me.name
            && own.why_unfit(&record).is_none();
        own
    }

    pub(crate) async fn status(&self) -> Status {
        let (cx, findings) = (&self.cx, self.look_around().await);
        let (state, reason) = verdict::judge(&findings);
        let stop_needs_consent = stopping::would_need_consent(&findings);
        let stop_reason =
            stopping::reason(&findings, stop_needs_consent, cx.settings.block_on_backup_loss);
        let Findings { record, health, is_open, is_lost, .. } = findings;
        let (volume, has_record) = (self.replica.volume(), cx.register.has_record());
        let is_primary = volume.is_some() || (has_record && self.supervisor.is_opener(&record));
        let own = self
            .replica
            .copying()
            .map(|moved| CatchUpStatus::new(&cx.me.name, (health.progress, moved), cx.now()));
        let others = self.supervisor.primary().map(|primary| primary.catch_ups().status());
        Status {
            node: cx.me.name.clone(),
            role: if is_primary { Role::Primary } else { Role::Backup },
            state,
            reason,
            ballot: record.anchor().ballot.number(),
            write_index: volume.as_ref().map_or_else(
                || cx.store.standing().head.position.index,
                |volume| volume.write_index(),
            ),
            primary: has_record.then(|| record.primary_name().to_owned()),
            size: volume.map(|it| it.blocks()).or(record.blocks).map(|blocks| blocks * BLOCK_BYTES),
            sector_size: has_record.then_some(record.sector_size),
            filling: record.filling.is_some(),
            snapshot: record.snapshots.newest().map(|newest| newest.id()),
            snapshot_time: record.snapshots.newest().map(|newest| newest.time),
            f: has_record.then_some(record.f),
            commit: has_record.then_some(record.commit),
            anchored: record.active.as_ref().is_some_and(|active| !active.is_replicated()),
            unproved: findings
                .blocked
                .is_some_and(|blocked| !matches!(blocked, Blocked::Flawed(_)))
                || (!is_open && (is_lost || findings.is_ledger_unproved)),
            integrity_failures: health.integrity_failures,
            repaired_blocks: health.repaired_blocks,
            damaged_blocks: health.damaged_blocks,
            copied_blocks: health.copied_blocks,
            rollbacks_accepted: record.rollbacks.len(),
            rollbacks_detected: record.history.old_disks
                + u64::from(cx.sightings.is_own_unrecorded()),
            safe_to_stop: stop_reason.is_none(),
            stop_reason,
            stop_needs_consent,
            removed: state == State::Failed && !record.has_node(&cx.me.name),
            record_lost: is_lost,
            scrub_age_seconds: self.scrubber.age().map(|age| age.as_secs_f64()),
            disk_request_age_seconds: health.request_age.as_secs_f64(),
            flush_wait_seconds: cx.flush_waits.seconds(cx.now()),
            progress: health.progress,
            ledger_error: findings.ledger_error,
            record_version: has_record.then_some(record.version),
            ledger_warning: findings.ledger_warning,
            catch_up: own.into_iter().chain(others.into_iter().flatten()).collect(),
            nodes: findings.nodes,
        }
    }

    pub(crate) async fn log_disk_stalls(self: Arc<Self>) {
        let mut was_stalled = false;
        loop {
            self.cx.runtime.sleep(STALL_CHECK_INTERVAL).await;
            let stall = self.disk_stall(self.cx.store.health().request_age);
            match (std::mem::replace(&mut was_stalled, stall.is_some()), stall) {
                (false, Some(stall)) => tracing::error!(event = "disk_stalled", "{stall}"),
                (true, None) => tracing::info!("the disk {} answers again", self.cx.settings.disk),
                _ => {}
            }
        }
    }

    /// Says that the disk hangs, if a request of that `age` means so, or that it has been deleted.
    fn disk_stall(&self, age: Duration) -> Option<String> {
        let (disk, seconds) = (&self.cx.settings.disk, age.as_secs());
        (age > self.cx.timeouts.stall)
            .then(|| format!("the disk {disk} hangs: a request has waited for {seconds} s"))
            .or_else(|| self.surroundings.lock().disk_error.clone())
    }

    async fn look_around(&self) -> Findings {
        let cx = &self.cx;
        let trouble = ledger::check(cx, PATIENCE).await;
        let record = self.replica.observe();
        let probed = cx.probe(&record.nodes, PATIENCE).await;
        let (mut nodes, mut has_astray) = (Vec::new(), false);
        for (entry, probed) in record.nodes.iter().zip(&probed) {
            let mut node = describe(&record, &entry.name, probed);
            let mut is_kept = probed.as_ref().is_ok_and(|it| is_astray(&record, &it.report));
            if let Some(primary) = self.supervisor.primary() {
                node.lag_bytes = primary.volume().lag_bytes(&node.name);
                // Only the primary knows why a node that answers does not catch up.
                let error = primary.catch_ups().error(&node.name);
                if let Some(error) = error.filter(|_| !node.member && probed.is_ok()) {
                    is_kept = error == PeerError::Astray;
                    node.problem = Some(format!("it does not catch up: {error}"));
                }
            }
            has_astray |= is_kept;
            nodes.push(node);
        }
        let probed: Vec<_> = probed.into_iter().flatten().collect();
        let is_open = self.replica.volume().is_some() || is_served(&record, &probed);
        let is_ahead = !record.has_node(&cx.me.name) && self.replica.report().is_ahead_of(&record);
        let mut blocked = is_ahead
            .then(|| Blocked::RecordBehind(cx.me.name.clone()))
            .or_else(|| needs_consent(&record, &probed))
            .filter(|_| !is_open);
        let mut obstacle = self.supervisor.obstacle();
        if blocked.is_some()
            && let Err(namesake) = self.supervisor.check_namesake(&record, &probed).await
        {
            (blocked, obstacle) = (None, Some(namesake));
        }
        // The reports may be of a ballot that began after the record was read.
        if blocked.is_some() {
            let latest = cx.limit(PATIENCE, cx.register.refresh()).await;
            let ballots = |record: &Record| (record.anchor().ballot, record.highest_ballot());
            let latest = latest.and_then(Result::ok).map(|latest| ballots(&latest));
            blocked.take_if(|_| latest != Some(ballots(&record)));
        }
        let is_lost = trouble.as_ref().is_some_and(RegisterError::is_loss);
        let is_open = is_open || (is_lost && probed.iter().any(|node| node.condition.serving));
        let ledger_error = trouble.as_ref().map(|error| match (is_lost, is_open) {
            (true, true) => format!(
                "THE VOLUME'S RECORD IS GONE: {error}. Flushes go on only until a node is lost; {REMEDY_IN_SERVICE}. If only this node says so, restart it"
            ),
            (true, false) => format!("{error}; put back the ledger's true contents, or run `rbc recover`"),
            (false, _) => error.to_string(),
        });
        // It is the primary that would need the ledger if this node stopped.
        let primary = probed.iter().find(|it| it.condition.serving && it.report.node != cx.me);
        let ledger_error = ledger_error.or_else(|| {
            let Probed { report, condition } = primary?;
            Some(format!(
                "on the primary {:?}, {}",
                report.node.name,
                condition.ledger_error.as_ref()?
            ))
        });
        Findings {
            record,
            nodes,
            probed,
            is_open,
            blocked,
            has_astray,
            ledger_error,
            ledger_warning: cx.register.warning(),
            is_lost,
            is_ledger_unproved: matches!(trouble, Some(RegisterError::Unproved(_))),
            own: self.probed(),
            health: cx.store.health(),
            is_copying: self.replica.copying().is_some(),
            reads_wait: self.replica.volume().is_some_and(|it| !it.may_read_at(cx.now())),
            obstacle,
        }
    }
}
