//! Decides when to run a ballot, and what follows from it.

mod round;
mod succession;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join, join_all, select};
use rbc_recovery::{
    Intent, Intents, Lag, Laggards, Member, Namesake, NodeEntry, Proposer, Record, Report, Rival,
    Stage, designate,
};
use rbc_types::{Backoff, Ballot, Mutex, Signal};
use tokio::sync::OwnedMutexGuard;

use self::round::{BallotError, Round};
use self::succession::Invitation;
use crate::context::Context;
use crate::primary::{Change, Primary};
use crate::replica::Replica;
use crate::scrubber::Scrubber;
use crate::{Condition, Probed};

pub(crate) struct Supervisor {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    scrubber: Arc<Scrubber>,
    intents: Mutex<Intents>,
    state: Mutex<State>,
    invited: Signal,
    /// Held while the primary changes its configuration.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Held from the activation of a ballot that opens the volume until there is a primary.
    activation: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// Of the present or last term.
    primary: Option<Arc<Primary>>,
    is_proposing: bool,
    /// The sources that its ballots have given up on, since it last opened the volume.
    slow: Laggards,
    obstacle: Option<String>,
    invitation: Option<Invitation>,
    /// The ballot that it last suspected, and how often it has proposed against that.
    failovers: (Ballot, u32),
    /// When the ledger last failed it while the primary was silent.
    ledger_failed: Option<Duration>,
}

impl Supervisor {
    pub(crate) fn new(
        cx: &Arc<Context>,
        replica: &Arc<Replica>,
        scrubber: &Arc<Scrubber>,
    ) -> Arc<Self> {
        let (cx, replica, scrubber) = (cx.clone(), replica.clone(), scrubber.clone());
        let intents = Mutex::new(Intents::new(cx.me.clone()));
        let (state, invited, turn, activation) = Default::default();
        Arc::new(Self { cx, replica, scrubber, intents, state, invited, turn, activation })
    }

    pub(crate) fn intend(&self, intent: Intent, is_held: bool) {
        self.intents.lock().set(intent, is_held);
    }

    /// Whether `record` makes the volume this node's to open. A takeover that is only asked for does not.
    pub(crate) fn is_opener(&self, record: &Record) -> bool {
        let intents = self.intents.lock();
        (intents.has_consent(record) || record.primary_name() == self.cx.me.name)
            && intents.may_propose(record, Namesake::Unknown)
    }

    /// Whether it is trying to become the primary.
    pub(crate) fn is_proposing(&self) -> bool {
        self.state.lock().is_proposing
    }

    /// Why the last ballot, or the attempt at one, did not finish.
    pub(crate) fn obstacle(&self) -> Option<String> {
        self.state.lock().obstacle.clone()
    }

    pub(crate) fn primary(&self) -> Option<Arc<Primary>> {
        self.state.lock().primary.clone().filter(|it| it.volume().failure().is_none())
    }

    /// A primary begins no ballot until the guard is dropped.
    pub(crate) async fn between_ballots(&self) -> OwnedMutexGuard<()> {
        self.turn.clone().lock_owned().await
    }

    /// Lets a node that is just becoming the primary do so, since only a primary can tell its
    /// backups that the silence to come is no death.
    pub(crate) async fn await_activation(&self) {
        if self.cx.settings.failover && self.activation.try_lock().is_err() {
            self.cx.limit(self.cx.timeouts.wind_down, self.activation.lock()).await;
        }
    }

    pub(crate) async fn run(self: Arc<Self>) {
        let (cx, started) = (&self.cx, self.cx.now());
        let mut failures = Backoff::new(cx.timeouts.first_retry, cx.timeouts.call);
        let mut probes = Backoff::new(cx.timeouts.first_probe, cx.timeouts.slow_tick);
        while !self.replica.is_stopped() {
            let invitation = self.state.lock().invitation.take();
            let outcome = match self.primary() {
                Some(primary) => self.lead(&primary).await,
                None if invitation.is_none() && self.review_intents() => {
                    self.try_to_open(started).await
                }
                None => self.try_to_succeed(invitation).await,
            };
            self.replica.observe();
            let obstacle = outcome.as_ref().err().map(ToString::to_string);
            let previous = std::mem::replace(&mut self.state.lock().obstacle, obstacle.clone());
            let is_news = obstacle != previous && !self.replica.is_stopped();
            if let Some(obstacle) = obstacle.filter(|_| is_news) {
                tracing::warn!(event = "waiting", "waiting: {obstacle}");
            }
            let pause = match outcome {
                Ok(()) if self.primary().is_some() => {
                    failures.reset();
                    continue;
                }
                Ok(())
                | Err(BallotError::Blocked(_) | BallotError::Namesake | BallotError::Held(_)) => {
                    probes.wait(&*cx.runtime)
                }
                Err(_) => failures.wait(&*cx.runtime),
            };
            let is_invited = || self.state.lock().invitation.is_some();
            select(pause, pin!(self.invited.wait_until(is_invited))).await;
        }
    }

    /// Notes whether it is proposing, and returns whether the record or the operator may want it to.
    fn review_intents(&self) -> bool {
        let (seen, intents) = (self.cx.register.record(), self.intents.lock());
        self.state.lock().is_proposing = intents.may_propose(&seen, Namesake::Unknown);
        intents.may_propose(&seen, Namesake::Gone)
    }

    /// Step 0. A ballot is proposed only if it can finish, so that waiting disturbs nobody.
    async fn try_to_open(&self, started: Duration) -> Result<(), BallotError> {
        let cx = &self.cx;
        if cx.register.refresh().await.is_err() {
            return Ok(());
        }
        let record = self.replica.observe();
        let is_hurried = cx.settings.keeps_device && cx.now() < started + cx.timeouts.gather;
        let probes = record.nodes.iter().map(|node| {
            let is_minor = is_hurried && !record.has_member(&node.name);
            let limit = if is_minor { cx.timeouts.heirs_probe } else { cx.timeouts.probe };
            async move { cx.call(limit, cx.peers.get(node).probe()).await }
        });
        let (probed, is_answering) = join(join_all(probes), self.reaches_namesake(&record)).await;
        let probed: Vec<_> = probed.into_iter().flatten().collect();
        let namesake =
            if is_answering { Namesake::Serving } else { self.namesake(&record, &probed) };
        if !self.intents.lock().may_propose(&record, namesake) {
            return if namesake == Namesake::Serving { Err(BallotError::Namesake) } else { Ok(()) };
        } else if self.must_yield(&record, &probed) {
            return Ok(());
        } else if cx.store.health().request_age > cx.timeouts.stall
            && probed.iter().any(|it| it.condition.standby && it.report.node != cx.me)
        {
            // Its ballot would hang, and keep the standby waiting.
            return Ok(());
        }
        let (reports, laggards) = self.check_among(&record, probed)?;
        let is_replacing = self.intents.lock().is_taking_over();
        let is_awaited = |node: &NodeEntry| {
            !(is_replacing && node.name == record.primary_name())
                && reports.iter().all(|report| report.node.name != node.name)
        };
        let may_wait = !cx.settings.keeps_device && cx.now() < started + cx.timeouts.gather;
        if may_wait && record.nodes.iter().any(is_awaited) {
            return Ok(());
        }
        tracing::debug!(step = "probed");
        self.open(&record, &reports, laggards).await
    }

    /// Fails unless the nodes that were `probed` show that a ballot can finish.
    fn check_among(
        &self,
        record: &Record,
        probed: Vec<Probed>,
    ) -> Result<(Vec<Report>, Laggards), BallotError> {
        let stalled = probed
            .iter()
            .filter(|it| it.condition.disk_stall.is_some() && it.report.node != self.cx.me);
        let mut laggards = self.state.lock().slow.clone();
        laggards.extend(stalled.map(|it| (it.report.node.identity, Lag::Stalled)));
        let reports = Vec::from_iter(probed.into_iter().map(|probed| probed.report));
        let own = reports.iter().find(|report| report.node == self.cx.me);
        designate(record, own.ok_or(BallotError::Stopping)?, &reports, &laggards)?;
        Ok((reports, laggards))
    }

    /// Fails if the volume, which this node might take for closed, is served under its own name.
    pub(crate) async fn check_namesake(
        &self,
        record: &Record,
        probed: &[Probed],
    ) -> Result<(), String> {
        let serves = self.namesake(record, probed) == Namesake::Serving
            || self.reaches_namesake(record).await;
        if serves { Err(BallotError::Namesake.to_string()) } else { Ok(()) }
    }

    pub(crate) fn was_replaced_by_a_namesake(&self, record: &Record) -> bool {
        self.state.lock().primary.is_some() && self.possible_namesake(record).is_some()
    }

    /// The recorded primary, if that is a process of this name and is not known to have ended.
    fn possible_namesake<'a>(&self, record: &'a Record) -> Option<&'a Member> {
        let (cx, primary) = (&self.cx, &record.active.as_ref()?.primary);
        let has_ended = cx.settings.predecessor == Some(primary.identity)
            || cx.store.marks().iter().any(|mark| mark.identity == primary.identity);
        (primary.name == cx.me.name && *primary != cx.me && !has_ended).then_some(primary)
    }

    /// Whether this node's own address leads to that process, and it serves.
    async fn reaches_namesake(&self, record: &Record) -> bool {
        let (cx, Some(primary)) = (&self.cx, self.possible_namesake(record)) else { return false };
        let probed = cx.call(cx.timeouts.probe, cx.peers.namesake().probe()).await;
        probed.is_ok_and(|it| it.report.node == *primary && it.condition.serving)
    }

    /// What its backups say of it.
    fn namesake(&self, record: &Record, probed: &[Probed]) -> Namesake {
        let is_backup = |it: &&Probed| it.report.is_live_member(record.active.as_ref());
        let silence = probed.iter().filter(is_backup).filter_map(|it| it.condition.silence).min();
        match silence
            .filter(|_| self.possible_namesake(record).is_some())
            .map(Duration::from_millis)
        {
            Some(silence) if silence < self.cx.timeouts.probe => Namesake::Serving,
            Some(silence) if silence >= self.cx.timeouts.lease => Namesake::Gone,
            _ => Namesake::Unknown,
        }
    }

    fn must_yield(&self, record: &Record, probed: &[Probed]) -> bool {
        let is_recent = self.cx.now() < self.replica.rival_seen() + self.cx.timeouts.lease;
        let probe =
            |rival: &Member| match probed.iter().find(|it| it.report.node.name == rival.name) {
                Some(Probed { report, condition }) if report.node == *rival => match condition {
                    // It would go on proposing for as long as its disk hangs.
                    Condition { proposing: true, disk_stall: Some(_), .. } => Rival::Silent,
                    _ => Rival::Running { is_proposing: condition.proposing },
                },
                Some(_) => Rival::Restarted,
                None => Rival::Silent,
            };
        self.intents.lock().must_yield(record, is_recent, probe)
    }

    /// Makes this node the primary. `seen` is the record, and `present` are the nodes, with which
    /// a probe showed that the ballot can finish.
    async fn open(
        &self,
        seen: &Record,
        present: &[Report],
        laggards: Laggards,
    ) -> Result<(), BallotError> {
        let (cx, replica) = (&self.cx, &self.replica);
        self.state.lock().is_proposing = true;
        let mut round = Round::propose(cx, replica, seen, Proposer::opening).await?;
        let reports = round.fence(present, &laggards).await?;
        let (record, source) =
            (round.proposer().record().clone(), round.proposer().plan().source.clone());
        // The next ballot would find another source, if this one were known to lag.
        let is_dispensable = |lag| {
            let mut laggards = laggards.clone();
            let own = reports.iter().find(|report| report.node == cx.me && source != cx.me);
            let is_new = laggards.insert(source.identity, lag) != Some(lag);
            let plan = own.and_then(|own| designate(&record, own, &reports, &laggards).ok());
            let has_other = is_new && plan.is_some_and(|plan| plan.source != source);
            has_other.then(|| self.state.lock().slow.insert(source.identity, lag)).is_some()
        };
        round.settle(is_dispensable).await?;
        let refused = round.join(cx.timeouts.join, cx.timeouts.patience).await?;
        round.pass_over(&refused).await?;
        round.outwait_lease(|why| self.state.lock().obstacle = Some(why.into())).await?;
        let _activation = self.activation.lock().await;
        // Its backups would never hear that it has stopped in order.
        if cx.settings.failover && replica.is_stopped() {
            tracing::trace!(mark = "stopping-node-does-not-activate");
            return Err(BallotError::Stopping);
        }
        let configuration = round.activate().await?;

        // Otherwise a ledger that goes back to this ballot's proposal could undo what reads have shown.
        {
            let _job = replica.job().await;
            if replica.check(configuration.ballot()).is_ok() {
                cx.store.confirm_opening(configuration.anchor).await.ok();
            }
        }
        let volume =
            replica.lead(configuration, round.proposer().record(), round.proposer().parent());
        self.intents.lock().fulfil();
        let primary = Primary::start(cx, replica, &self.scrubber, volume);
        let mut state = self.state.lock();
        (state.primary, state.is_proposing, state.slow) = (Some(primary), false, Laggards::new());
        Ok(())
    }

    /// One tick as the primary.
    async fn lead(&self, primary: &Arc<Primary>) -> Result<(), BallotError> {
        let Some(change) = primary.tick().await else { return Ok(()) };
        let _turn = self.turn.lock().await;
        let reconfigured = self.reconfigure(primary, &change).await;
        primary.conclude(&change);
        reconfigured
    }

    async fn reconfigure(&self, primary: &Primary, change: &Change) -> Result<(), BallotError> {
        let (cx, seen) = (&self.cx, self.cx.register.record());
        // A primary never outbids a rival (R12).
        seen.check_lead(cx.me.identity)?;
        // Writes go on until the ledger has answered, in case it is down.
        let pause = |record| {
            let position = primary.volume().pause();
            Proposer::reconfiguring(record, position, change.kept.clone(), change.caught_up.clone())
        };
        let mut round = Round::propose(cx, &self.replica, &seen, pause).await?;
        // The opening batch may have to wait for a page that those who leave kept from being given up.
        cx.store.set_followed(!change.kept.is_empty());
        if let Stage::Settling { .. } = round.proposer().stage() {
            round.settle_here().await;
        }
        round.join(cx.timeouts.patience, cx.timeouts.spare_join).await?;
        primary.resume(round.activate().await?, round.proposer().record().size());
        Ok(())
    }
}
