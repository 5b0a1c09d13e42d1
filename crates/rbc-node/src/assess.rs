//! Works out a node's status afresh, from the ledger and every node.

use std::sync::Arc;
use std::time::Duration;

use rbc_recovery::{Blocked, Record, designate};
use rbc_types::{BLOCK_BYTES, timeout};

use crate::founding::REMEDY_IN_SERVICE;
use crate::join::ASTRAY;
use crate::{CatchUpStatus, Condition, FIRST_VERSION, NodeStatus, Role, State, Status};
use crate::{Node, PeerError, Probed, RegisterError};

/// How long a status waits for the ledger and for each node.
const PATIENCE: Duration = Duration::from_millis(700);

/// What one look at the ledger and the nodes has shown.
pub(crate) struct Findings {
    pub(crate) record: Arc<Record>,
    pub(crate) nodes: Vec<NodeStatus>,
    /// The nodes that answered.
    pub(crate) probed: Vec<Probed>,
    pub(crate) is_open: bool,
    /// Why the volume cannot open without the operator.
    pub(crate) blocked: Option<Blocked>,
    pub(crate) ledger_error: Option<String>,
    /// The ledger answers, but not with the record.
    pub(crate) is_lost: bool,
    is_ledger_unproved: bool,
}

impl Node {
    pub async fn status(self: &Arc<Self>) -> Status {
        let findings = self.look_around().await;
        let (state, reason) = self.judge(&findings);
        let stop_needs_consent = self.stop_needs_consent(&findings);
        let stop_reason = self.stop_reason(&findings, stop_needs_consent);
        let Findings {
            record,
            nodes,
            is_open,
            blocked,
            ledger_error,
            is_lost,
            is_ledger_unproved,
            ..
        } = findings;
        let (volume, health) = (self.volume(), self.store.health());
        let scrubbed = self.state.lock().scrubs.ended;
        // A takeover that is only asked for makes no primary.
        let is_opener = self.has_consent(&record) || record.primary_name() == self.me.name;
        let has_record = self.register.has_record();
        let is_recorded = has_record && is_opener && self.may_propose(&record);
        Status {
            node: self.me.name.clone(),
            role: if volume.is_some() || is_recorded { Role::Primary } else { Role::Backup },
            state,
            reason,
            ballot: record.anchor().ballot.number(),
            write_index: volume.map_or_else(
                || self.store.standing().head.position.index,
                |volume| volume.write_index(),
            ),
            primary: has_record.then(|| record.primary_name().to_owned()),
            size: record.blocks.map(|blocks| blocks * BLOCK_BYTES),
            f: has_record.then_some(record.f),
            commit: has_record.then_some(record.commit),
            anchored: record.active.as_ref().is_some_and(|active| !active.is_replicated()),
            unproved: blocked.is_some_and(|blocked| !matches!(blocked, Blocked::Flawed(_)))
                || (!is_open && (is_lost || is_ledger_unproved)),
            integrity_failures: health.integrity_failures,
            repaired_blocks: health.repaired_blocks,
            damaged_blocks: health.damaged_blocks,
            copied_blocks: health.copied_blocks,
            rollbacks_accepted: record.rollbacks.len(),
            safe_to_stop: stop_reason.is_none(),
            stop_reason,
            stop_needs_consent,
            removed: state == State::Failed && !record.has_node(&self.me.name),
            record_lost: is_lost,
            scrub_age_seconds: scrubbed
                .map(|at| self.runtime.now().saturating_sub(at).as_secs_f64()),
            disk_request_age_seconds: health.request_age.as_secs_f64(),
            progress: health.progress,
            ledger_error,
            record_version: has_record.then_some(record.version),
            ledger_warning: self.register.warning(),
            catch_up: self.catch_ups(),
            nodes,
        }
    }

    async fn look_around(self: &Arc<Self>) -> Findings {
        let trouble = self.check_ledger(PATIENCE).await;
        self.observe(&self.register.record());
        let record = self.register.record();
        let probed = self.probe_all(&record, PATIENCE).await;
        let mut nodes: Vec<_> = record
            .nodes
            .iter()
            .zip(&probed)
            .map(|(node, probed)| NodeStatus {
                lag_bytes: self.volume().and_then(|volume| volume.lag_bytes(&node.name)),
                ..describe(&record, &node.name, probed)
            })
            .collect();
        // Only the primary knows why a node that answers does not catch up.
        for (node, _) in
            nodes.iter_mut().zip(&probed).filter(|(node, it)| !node.member && it.is_ok())
        {
            let error =
                self.state.lock().stragglers.get(&node.name).and_then(|it| it.error.clone());
            node.problem =
                error.map(|error| format!("it does not catch up: {error}")).or(node.problem.take());
        }
        let probed: Vec<_> = probed.into_iter().flatten().collect();
        let is_open = self.volume().is_some() || is_served(&record, &probed);
        let is_ahead = !record.has_node(&self.me.name) && self.report().is_ahead_of(&record);
        let mut blocked = is_ahead
            .then(|| Blocked::RecordBehind(self.me.name.clone()))
            .or_else(|| needs_consent(&record, &probed))
            .filter(|_| !is_open);
        // The reports may be of a ballot that began after the record was read.
        if blocked.is_some() {
            let latest = timeout(&*self.runtime, PATIENCE, self.register.refresh()).await;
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
        let primary = probed.iter().find(|it| it.condition.serving && it.report.node != self.me);
        let ledger_error = ledger_error.or_else(|| {
            let Probed { report, condition } = primary?;
            Some(format!(
                "on the primary {:?}, {}",
                report.node.name,
                condition.ledger_error.as_ref()?
            ))
        });
        let is_ledger_unproved = matches!(trouble, Some(RegisterError::Unproved(_)));
        Findings {
            record,
            nodes,
            probed,
            is_open,
            blocked,
            ledger_error,
            is_lost,
            is_ledger_unproved,
        }
    }

    fn catch_ups(&self) -> Vec<CatchUpStatus> {
        let state = self.state.lock();
        let entry = |node: &str, (progress, moved): (f64, Duration), error| CatchUpStatus {
            node: node.to_owned(),
            progress,
            seconds_since_progress: self.runtime.now().saturating_sub(moved).as_secs_f64(),
            error,
        };
        let own = state
            .copying
            .map(|moved| entry(&self.me.name, (self.store.health().progress, moved), None));
        let others = state
            .stragglers
            .iter()
            .filter_map(|(name, node)| Some(entry(name, node.progress?, node.error.clone())));
        own.into_iter().chain(others).collect()
    }
}

/// Whether a member that answered serves the volume.
pub(crate) fn is_served(record: &Record, probed: &[Probed]) -> bool {
    probed
        .iter()
        .any(|node| node.condition.serving && node.report.is_live_member(record.active.as_ref()))
}

/// Why no node that answered could open the volume without the operator, if none could.
pub(crate) fn needs_consent(record: &Record, probed: &[Probed]) -> Option<Blocked> {
    let reports: Vec<_> = probed.iter().map(|node| node.report.clone()).collect();
    let blocked = designate(record, reports.first()?, &reports).err()?;
    (!matches!(blocked, Blocked::NewerElsewhere(_) | Blocked::Unusable)).then_some(blocked)
}

pub(crate) fn describe(
    record: &Record,
    name: &str,
    probed: &Result<Probed, PeerError>,
) -> NodeStatus {
    let (member, problem) = match probed {
        Err(error) => (false, Some(error.to_string())),
        Ok(node) if !node.report.fits(record) => {
            (false, Some("its disk has failed or is too small".into()))
        }
        Ok(node @ Probed { condition: Condition { disk_stall: Some(stall), .. }, .. }) => {
            (node.report.is_live_member(record.active.as_ref()), Some(stall.clone()))
        }
        Ok(node) if !node.report.is_live_member(record.active.as_ref()) => {
            let is_astray = node.report.is_ahead_of(record) && node.report.live.is_none();
            (false, Some(if is_astray { ASTRAY } else { "it is not a member yet" }.into()))
        }
        Ok(node) if node.condition.read_error.is_some() => {
            (true, node.condition.read_error.clone())
        }
        Ok(node) if node.condition.damaged_blocks > 0 => {
            (true, Some(format!("it has {} damaged blocks", node.condition.damaged_blocks)))
        }
        Ok(node) if node.report.is_flawed => {
            (true, Some("it needs a block or a tree page that it cannot read".into()))
        }
        Ok(node) => (true, (!node.condition.scrubbed).then(|| "it is scrubbing".into())),
    };
    let condition = probed.as_ref().ok().map(|node| &node.condition);
    let version = |it: &Condition| {
        if it.version.is_empty() { FIRST_VERSION.into() } else { it.version.clone() }
    };
    NodeStatus {
        name: name.to_owned(),
        member,
        complete: problem.is_none(),
        problem,
        lag_bytes: None,
        leaving: record.leaving.contains(name),
        version: condition.map(version),
        exposed: condition.map(|it| it.exposed.clone()).unwrap_or_default(),
    }
}
