//! The ballots in which a backup follows the primary of one ballot: a failover, and a switchover.

use std::time::Duration;

use futures::future::join;
use rbc_recovery::{Record, Sighted, Suspicion};
use rbc_types::Ballot;
use tokio::sync::oneshot;

use super::Supervisor;
use super::round::BallotError;
use crate::ledger::LEDGER_INTERVAL;
use crate::{Condition, PeerError, Probed};

/// The primary's request that this node take its place.
pub(super) struct Invitation {
    ballot: Ballot,
    outcome: oneshot::Sender<Result<String, String>>,
}

fn sighted(Probed { report, condition }: &Probed) -> Sighted<'_> {
    let Condition { serving, proposing, standby, spares_primary, .. } = *condition;
    Sighted {
        report,
        is_serving: serving,
        is_proposing: proposing,
        is_hindered: condition.disk_stall.is_some() || condition.ledger_error.is_some(),
        is_standby: standby,
        spares_primary,
        silence: condition.silence.map(Duration::from_millis),
    }
}

impl Supervisor {
    /// Makes one attempt to follow the primary of `ballot`, and returns that node's name.
    pub(crate) async fn succeed(&self, ballot: Ballot) -> Result<String, PeerError> {
        let (outcome, ended) = oneshot::channel();
        self.state.lock().invitation = Some(Invitation { ballot, outcome });
        self.invited.notify();
        let ended = ended.await.unwrap_or_else(|_| Err("it is busy with another ballot".into()));
        ended.map_err(PeerError::Refused)
    }

    /// Step 0 for a node that the record does not name as the primary.
    pub(super) async fn try_to_succeed(
        &self,
        invitation: Option<Invitation>,
    ) -> Result<(), BallotError> {
        let Some(Invitation { ballot, outcome }) = invitation.filter(|it| !it.outcome.is_closed())
        else {
            return self.try_to_fail_over().await;
        };
        let switched = self.switch_over(ballot).await;
        // The last primary opens the volume again once it sees that this node has given up.
        self.state.lock().is_proposing = false;
        outcome.send(switched).ok();
        Ok(())
    }

    async fn switch_over(&self, ballot: Ballot) -> Result<String, String> {
        let cx = &self.cx;
        let read = cx.limit(cx.timeouts.patience, cx.register.refresh()).await;
        read.ok_or("the ledger does not answer")?.map_err(|error| error.to_string())?;
        let record = self.replica.observe();
        if (record.anchor().ballot, record.highest_ballot()) != (ballot, ballot) {
            tracing::trace!(mark = "switchover-comes-late");
            return Err("another ballot has come first".into());
        }
        let probed = cx.probe(&record.nodes, cx.timeouts.probe).await;
        let opened = self.open_among(&record, probed.into_iter().flatten().collect()).await;
        opened.map(|()| record.primary_name().to_owned()).map_err(|error| error.to_string())
    }

    async fn try_to_fail_over(&self) -> Result<(), BallotError> {
        let (cx, replica) = (&self.cx, &self.replica);
        let is_watching = cx.settings.failover && !replica.spares_primary();
        let silence = replica.silence().filter(|it| is_watching && *it > cx.timeouts.probe);
        let is_backup = |record: &Record| {
            record.primary_name() != cx.me.name
                && replica.report().is_live_member(record.active.as_ref())
        };
        let Some(silence) = silence.filter(|_| is_backup(&cx.register.record())) else {
            return Ok(());
        };
        if silence < Suspicion::delay(cx.settings.timeout) {
            // A ballot of the primary's is a sign of life, which should be seen while it is fresh.
            self.has_steady_ledger().await;
            return Ok(());
        }
        let nodes = cx.register.record().nodes.clone();
        let (is_steady, probed) =
            join(self.has_steady_ledger(), cx.probe(&nodes, cx.timeouts.probe)).await;
        if !is_steady {
            return Err(BallotError::Held("the ledger has lately failed".into()));
        }
        let (record, probed) = (replica.observe(), Vec::from_iter(probed.into_iter().flatten()));
        let suspect = record.anchor().ballot;
        let (last_suspect, attempts) = self.state.lock().failovers;
        let suspicion = Suspicion {
            me: &cx.me,
            silence: replica.silence().unwrap_or_default(),
            rival_age: cx.now().saturating_sub(replica.rival_seen()),
            attempts: if last_suspect == suspect { attempts } else { 0 },
            timeout: cx.settings.timeout,
        };
        let sighted = Vec::from_iter(probed.iter().map(sighted));
        suspicion.judge(&record, &sighted).map_err(|why| BallotError::Held(why.to_string()))?;
        let own = probed.iter().find(|it| it.report.node == cx.me);
        if let Some(why) = own.and_then(|own| own.why_unfit(&record)) {
            return Err(BallotError::Held(why));
        }
        let proposed = replica.proposed();
        let opened = self.open_among(&record, probed).await;
        let has_proposed = u32::from(replica.proposed() != proposed);
        self.state.lock().failovers = (suspect, suspicion.attempts + has_proposed);
        opened.inspect(|()| {
            tracing::trace!(mark = "fails-over");
            tracing::warn!(
                event = "failover",
                "this node has replaced the primary {:?}, which had been silent for {:.1} s",
                record.primary_name(),
                suspicion.silence.as_secs_f64()
            );
        })
    }

    /// Reads the record, and returns whether the ledger has worked for long enough that a living
    /// primary would have dropped this node. A proposal that hangs there could not be taken back.
    async fn has_steady_ledger(&self) -> bool {
        let (cx, register, began) = (&self.cx, &self.cx.register, self.cx.now());
        let calls = join(register.refresh(), register.try_append(cx.timeouts.probe));
        let works = matches!(cx.limit(cx.timeouts.patience, calls).await, Some((Ok(_), Ok(()))));
        let (now, silence) = (cx.now(), self.replica.silence().unwrap_or_default());
        let failed = &mut self.state.lock().ledger_failed;
        // A call from before the primary's last frame says nothing of this silence.
        if !works && now <= began + silence {
            *failed = Some(now);
        }
        // The primary's own attempts may be `LEDGER_INTERVAL` apart. Before the silence it needed none.
        let needed = silence.min(LEDGER_INTERVAL + Suspicion::delay(cx.settings.timeout));
        works && failed.is_none_or(|at| now >= at + needed)
    }

    /// Opens the volume, if the nodes that were `probed` show that the ballot can finish.
    async fn open_among(&self, record: &Record, probed: Vec<Probed>) -> Result<(), BallotError> {
        let (reports, laggards) = self.check_among(record, probed)?;
        self.open(record, &reports, laggards).await
    }
}
