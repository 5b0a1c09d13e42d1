//! Works out a node's status afresh, from the ledger and every node.

use std::sync::Arc;
use std::time::Duration;

use rbc_recovery::{Blocked, Record, designate};
use rbc_types::{BLOCK_BYTES, timeout};

use crate::founding::REMEDY_IN_SERVICE;
use crate::join::ASTRAY;
use crate::{CatchUpStatus, NodeStatus, Role, State, Status};
use crate::{Node, PeerError, Probed, RegisterError};

/// How long a status waits for the ledger and for each node.
const PATIENCE: Duration = Duration::from_millis(700);

impl Node {
    pub async fn status(self: &Arc<Self>) -> Status {
        timeout(&*self.runtime, PATIENCE, self.register.refresh()).await;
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
        let (volume, health) = (self.volume(), self.store.health());
        let is_open = volume.is_some() || is_served(&record, &probed);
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
        let trouble = self.register.trouble();
        let is_lost = trouble.as_ref().is_some_and(RegisterError::is_loss);
        let is_open = is_open || (is_lost && probed.iter().any(|node| node.condition.serving));
        let ledger_error = trouble.as_ref().map(|error| match (is_lost, is_open) {
            (true, true) => format!(
                "THE VOLUME'S RECORD IS GONE: {error}. Flushes go on only until a node is lost; {REMEDY_IN_SERVICE}. If only this node says so, restart it"
            ),
            (true, false) => format!("{error}; put back the ledger's true contents, or run `rbc recover`"),
            (false, _) => error.to_string(),
        });
        let loss = ledger_error.clone().filter(|_| is_lost);
        let (state, reason) = self.judge(&record, &nodes, &probed, is_open, blocked.as_ref(), loss);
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
                || (!is_open && (is_lost || matches!(trouble, Some(RegisterError::Unproved(_))))),
            integrity_failures: health.integrity_failures,
            repaired_blocks: health.repaired_blocks,
            damaged_blocks: health.damaged_blocks,
            copied_blocks: health.copied_blocks,
            rollbacks_accepted: record.rollbacks.len(),
            safe_to_stop: !is_lost
                && nodes.iter().any(|node| node.complete && node.name != self.me.name),
            progress: health.progress,
            ledger_error,
            record_version: has_record.then_some(record.version),
            ledger_warning: self.register.warning(),
            catch_up: self.catch_ups(),
            nodes,
        }
    }

    fn judge(
        &self,
        record: &Record,
        nodes: &[NodeStatus],
        probed: &[Probed],
        is_open: bool,
        blocked: Option<&Blocked>,
        loss: Option<String>,
    ) -> (State, Option<String>) {
        let health = self.store.health();
        let problems: Vec<_> = nodes
            .iter()
            .filter_map(|node| Some(format!("node {:?}: {}", node.name, node.problem.as_ref()?)))
            .collect();
        let problems = problems.join("; ");
        let state = self.state.lock();
        let (verdict, reason) = if let Some(failure) = health.failure {
            (
                State::Failed,
                format!("the disk failed: {failure}; replace it and start this node again"),
            )
        } else if let Some(loss) = loss {
            (if is_open { State::Degraded } else { State::NeedsConsent }, loss)
        } else if let Some(behind @ Blocked::RecordBehind(_)) = blocked {
            (
                State::NeedsConsent,
                format!("{behind}; put back its true contents, or run `rbc recover`"),
            )
        } else if !record.has_node(&self.me.name) {
            (State::Failed, "this node was removed from the volume; stop it".to_owned())
        } else if record.blocks.is_some_and(|blocks| blocks > self.store.capacity()) {
            (State::Failed, "the disk is too small for the volume; enlarge or replace it and start this node again".to_owned())
        } else if let Some(blocked) = blocked {
            let is_absent = |name: &&str| !probed.iter().any(|node| node.report.node.name == *name);
            let members = record
                .active
                .iter()
                .flat_map(|active| active.members())
                .map(|member| member.name.as_str());
            match &members.filter(is_absent).collect::<Vec<_>>()[..] {
                [] => (
                    State::NeedsConsent,
                    format!("{blocked}; put back the true disks, or run `rbc recover`"),
                ),
                absent if let Some(removed) = absent.iter().find(|name| !record.has_node(name)) => {
                    (
                        State::Waiting,
                        format!(
                            "{blocked}; add the removed node {removed:?} again with `rbc reconfigure`, or run `rbc recover`"
                        ),
                    )
                }
                absent => {
                    (State::Waiting, format!("{blocked}; start {absent:?}, or run `rbc recover`"))
                }
            }
        } else if !is_open && state.proposing && state.copying.is_some() {
            (State::Syncing, "this node is copying what its disk lacks".to_owned())
        } else if !is_open {
            let trouble = self.register.trouble().map(|error| error.to_string());
            let waiting = || match state.proposing {
                true => "this node is opening the volume".to_owned(),
                false => format!(
                    "the primary {:?} is not serving; start it, or run `rbc attach --takeover`",
                    record.primary_name()
                ),
            };
            (State::Waiting, trouble.or_else(|| state.obstacle.clone()).unwrap_or_else(waiting))
        } else if health.awaits_page {
            let writes = if health.is_full { "writes wait" } else { "writes will soon wait" };
            let cause = health.read_error.unwrap_or("it is not on this disk".into());
            (
                State::Degraded,
                format!(
                    "{writes}, because a checkpoint needs a tree page that cannot be read ({cause}); mend the disk, start any node that is down, or see `rbc recover`"
                ),
            )
        } else if let Some(flawed) =
            probed.iter().find(|node| node.condition.serving && node.report.is_flawed)
        {
            let blocked = Blocked::Flawed(flawed.report.node.name.clone());
            (
                State::Degraded,
                format!(
                    "{blocked}, so no other copy is overwritten with it; start any node that is down, or see `rbc recover`"
                ),
            )
        } else if let Some(error) = health.read_error {
            (State::Degraded, format!("{error}; if `rbc scrub` fails too, replace the disk"))
        } else if problems.is_empty() && record.highest_ballot() > record.anchor().ballot {
            (State::Syncing, "a ballot is changing the configuration".to_owned())
        } else if problems.is_empty() {
            return (State::Protected, None);
        } else {
            let mends = |node: &Probed| {
                node.condition.damaged_blocks == 0
                    && node.condition.read_error.is_none()
                    && node.report.fits(record)
            };
            let all_mending = probed.len() == nodes.len() && probed.iter().all(mends);
            let is_stranger = nodes.iter().any(|node| node.name == self.me.name && !node.member);
            let is_syncing = (all_mending || is_stranger) && !problems.contains(ASTRAY);
            (if is_syncing { State::Syncing } else { State::Degraded }, problems)
        };
        (verdict, Some(reason))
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

fn describe(record: &Record, name: &str, probed: &Result<Probed, PeerError>) -> NodeStatus {
    let (member, problem) = match probed {
        Err(error) => (false, Some(error.to_string())),
        Ok(node) if !node.report.fits(record) => {
            (false, Some("its disk has failed or is too small".into()))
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
        Ok(node) => (true, (!node.condition.scrubbed).then(|| "it is scrubbing".into())),
    };
    NodeStatus {
        name: name.to_owned(),
        member,
        complete: problem.is_none(),
        problem,
        lag_bytes: None,
    }
}
