//! Makes the calls that one ballot's [`Proposer`] asks for.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use rbc_crypto::Batch;
use rbc_recovery::{
    Blocked, Configuration, Lag, Laggards, Member, Proposal, Proposer, Record, RecordError, Report,
    Stage,
};

use crate::context::Context;
use crate::old_disks::held_by;
use crate::replica::Replica;
use crate::{Peer, PeerError};

#[derive(Debug, thiserror::Error)]
pub(super) enum BallotError {
    #[error(transparent)]
    Blocked(#[from] Blocked),
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error("node {0:?} could not take part: {1}")]
    Node(String, PeerError),
    #[error(
        "another process under this node's name has just been serving the volume; if it is still there, stop one of the two, or replace it with `rbc attach --takeover`"
    )]
    Namesake,
    #[error("this node does not replace the primary: {0}")]
    Held(String),
    #[error("this node is stopping")]
    Stopping,
}

pub(super) struct Round<'a> {
    cx: &'a Context,
    replica: &'a Replica,
    proposer: Proposer,
}

impl<'a> Round<'a> {
    /// MatchA and MatchB, for a ballot that was decided on with the record `seen`.
    pub(super) async fn propose(
        cx: &'a Context,
        replica: &'a Replica,
        seen: &Record,
        begin: impl FnOnce(Arc<Record>) -> Proposer,
    ) -> Result<Self, BallotError> {
        let ledger = cx.register.ledger_identity().filter(|_| seen.version >= 2);
        let ballot = seen.next_ballot(replica.acceptor().promised(), ledger, cx.ballot_tag());
        replica.check(ballot).map_err(|refusal| failed(&cx.me, refusal))?;
        let (proposal, capacity) = (Proposal { ballot, by: cx.me.clone() }, cx.store.capacity());
        let propose = |record: &mut Record| {
            record.propose(&proposal, seen, capacity).map(|()| record.ledger = ledger)
        };
        let proposed = replica.claim(ballot, cx.register.update(propose)).await;
        replica.observe();
        tracing::debug!(step = "proposed");
        Ok(Self { cx, replica, proposer: begin(proposed?) })
    }

    pub(super) fn proposer(&self) -> &Proposer {
        &self.proposer
    }

    /// Returns the answers.
    pub(super) async fn fence(
        &mut self,
        present: &[Report],
        laggards: &Laggards,
    ) -> Result<Vec<Report>, BallotError> {
        let (cx, replica, ballot) = (self.cx, self.replica, self.proposer.ballot());
        let promises = present.iter().map(|report| async move {
            let peer = cx.peers.named(&report.node.name);
            let promised = cx.call(cx.timeouts.patience, peer.promise(ballot)).await;
            if let Err(PeerError::Superseded(higher)) = promised {
                replica.promise(higher).ok();
            }
            promised.ok()
        });
        let reports = Vec::from_iter(join_all(promises).await.into_iter().flatten());
        reports.iter().for_each(|report| self.proposer.promised(report.clone()));
        replica.check(ballot).map_err(|refusal| failed(&cx.me, refusal))?;
        tracing::debug!(step = "fenced");
        self.proposer.fenced(cx.now(), cx.timeouts.lease, cx.settings.predecessor, laggards)?;
        Ok(reports)
    }

    /// Has the source hold the designated state, and those that are passed over audit it.
    /// A source that lags is given up on, if it `is_dispensable` then.
    pub(super) async fn settle(
        &mut self,
        is_dispensable: impl Fn(Lag) -> bool,
    ) -> Result<(), BallotError> {
        let (cx, source) = (self.cx, self.proposer.plan().source.clone());
        let peer = cx.peers.named(&source.name);
        let settled =
            unless_lagging(cx, &*peer, peer.settle(self.proposer.settle()), is_dispensable);
        let settled = cx.call(cx.timeouts.settle, settled).await;
        self.proposer.settled(Some(settled.map_err(|error| failed(&source, error))?));
        if let Stage::Auditing { .. } = self.proposer.stage() {
            let is_flawed = self.audit(&self.proposer.plan().passed_over).await?;
            self.proposer.audited(is_flawed)?;
        }
        let (ballot, index) = (self.proposer.ballot(), self.proposer.parent().position.index);
        tracing::info!("ballot {ballot} opens from write {index} on node {:?}", source.name);
        Ok(())
    }

    /// The same for a live primary, which waits for its own disk however long that takes.
    pub(super) async fn settle_here(&mut self) {
        let settled = self.cx.peers.named(&self.cx.me.name).settle(self.proposer.settle()).await;
        self.proposer.settled(settled.ok());
    }

    /// Those who have `refused` to join are passed over after all, so they audit the source too (R16).
    /// Once the ballot is active, their states no longer count.
    pub(super) async fn pass_over(&self, refused: &[Member]) -> Result<(), BallotError> {
        if self.audit(refused).await? {
            tracing::trace!(mark = "late-audit-finds-a-flaw");
            return Err(Blocked::Flawed(self.proposer.plan().source.name.clone()).into());
        }
        Ok(())
    }

    /// Returns whether the source has turned out flawed. An auditor that cannot tell counts as absent.
    async fn audit(&self, auditors: &[Member]) -> Result<bool, BallotError> {
        let (cx, plan) = (self.cx, self.proposer.plan());
        let audits = auditors.iter().map(|node| async move {
            let peer = cx.peers.named(&node.name);
            let audit = peer.audit(self.proposer.audit(node));
            cx.call(cx.timeouts.join, unless_lagging(cx, &*peer, audit, |lag| lag == Lag::Stalled))
                .await
        });
        if join_all(audits).await.iter().all(Result::is_ok) {
            return Ok(false);
        }
        let source = cx.peers.named(&plan.source.name);
        let probed = cx.call(cx.timeouts.patience, source.probe()).await;
        Ok(probed.map_err(|error| failed(&plan.source, error))?.report.is_flawed)
    }

    /// Has this node and the backups take the opening batch. It waits for a backup that a flush
    /// would need as long as `needed`, and for any other as long as `spare`. Returns those that refuse.
    pub(super) async fn join(
        &mut self,
        needed: Duration,
        spare: Duration,
    ) -> Result<Vec<Member>, BallotError> {
        let (cx, ballot, proposer) = (self.cx, self.proposer.ballot(), &mut self.proposer);
        let ask = |backup: &Member| {
            let (peer, request) = (cx.peers.named(&backup.name), proposer.join(backup));
            let backup = backup.clone();
            async move {
                let join = unless_lagging(cx, &*peer, peer.reconfigure(request), |lag| {
                    lag == Lag::Stalled
                });
                (backup, cx.call(needed, join).await)
            }
        };
        let mut joins: FuturesUnordered<_> = proposer.backups().map(ask).collect();
        let (service, request) = (cx.peers.named(&cx.me.name), proposer.join(&cx.me));
        let mut refused = Vec::new();
        let others = async {
            while let Some(Some((backup, outcome))) =
                cx.limit(if proposer.needs_backup() { needed } else { spare }, joins.next()).await
            {
                match outcome {
                    Ok(()) => proposer.joined(&backup),
                    Err(error) => {
                        tracing::warn!("node {:?} sits out ballot {ballot}: {error}", backup.name);
                        refused.extend(matches!(error, PeerError::Refused(_)).then_some(backup));
                    }
                }
            }
        };
        let (own, ()) = futures::join!(service.reconfigure(request), others);
        own.map_err(|error| failed(&cx.me, error))?;
        proposer.joined(&cx.me);
        if !joins.is_empty() {
            tracing::warn!(
                "{} slow node(s) sit out ballot {ballot}; a longer `timeout` gives them more time",
                joins.len()
            );
        }
        tracing::debug!(step = "reconfigured");
        Ok(refused)
    }

    /// Waits until the last primary has stopped serving reads (R17). If it has to, it tells `explain` why.
    pub(super) async fn outwait_lease(
        &self,
        explain: impl FnOnce(&str),
    ) -> Result<(), BallotError> {
        let (cx, rest) = (self.cx, || self.proposer.not_before().saturating_sub(self.cx.now()));
        if rest().is_zero() {
            return Ok(());
        }
        let why =
            "the last primary is silent, so this node waits until it has stopped serving reads";
        tracing::info!("{why}");
        tracing::trace!(mark = "takeover-waits");
        explain(why);
        // A timer can end a moment before the clock gets there.
        while !rest().is_zero() {
            let ended = cx.changed.wait_for(|| self.replica.check(self.proposer.ballot()).err());
            if let Some(refusal) = cx.limit(rest(), ended).await {
                return Err(failed(&cx.me, refusal));
            }
        }
        Ok(())
    }

    pub(super) async fn activate(&self) -> Result<Configuration, BallotError> {
        let (cx, ballot) = (self.cx, self.proposer.ballot());
        let opening = Batch::opening(&cx.keys, ballot, self.proposer.parent()).position();
        let configuration =
            self.proposer.configuration(opening, cx.now()).expect("this node has joined");
        let sightings = cx.sightings.all();
        let activate = |record: &mut Record| {
            let is_out = |name: &str| configuration.members().all(|member| member.name != name);
            record.note_disks(|record, name| {
                held_by(name, record, &sightings).filter(|_| is_out(name))
            });
            record.activate(&configuration).map(|()| record.set_lease(cx.timeouts.lease))
        };
        cx.register.update(activate).await?;
        tracing::debug!(step = "activated");
        let names: Vec<_> = configuration.backups.iter().map(|backup| &backup.name).collect();
        let kind = if configuration.is_replicated() { "replicated" } else { "anchored" };
        tracing::info!(
            event = "ballot_active",
            ballot = ballot.number(),
            kind,
            "ballot {ballot} is active and {kind}, with this node as the primary and backups {names:?}"
        );
        Ok(configuration)
    }
}

/// Waits for a `call` to `peer`, unless that lags meanwhile in a way that `is_enough` to give up.
async fn unless_lagging<T>(
    cx: &Context,
    peer: &dyn Peer,
    call: impl Future<Output = Result<T, PeerError>>,
    is_enough: impl Fn(Lag) -> bool,
) -> Result<T, PeerError> {
    let began = cx.now();
    let watch = async {
        loop {
            cx.runtime.sleep(cx.timeouts.probe).await;
            let probed = cx.call(cx.timeouts.patience, peer.probe()).await;
            let stall =
                probed.map_or_else(|error| Some(error.to_string()), |it| it.condition.disk_stall);
            match stall {
                Some(stall) if is_enough(Lag::Stalled) => return stall,
                None if cx.now() >= began + cx.timeouts.patience && is_enough(Lag::Slow) => {
                    return "it is slow, so another node is tried".to_owned();
                }
                _ => {}
            }
        }
    };
    tokio::select! {
        biased;
        answer = call => answer,
        why = watch => {
            tracing::trace!(mark = "laggard-is-left");
            Err(PeerError::Unreachable(why))
        }
    }
}

fn failed(node: &Member, error: impl Into<PeerError>) -> BallotError {
    BallotError::Node(node.name.clone(), error.into())
}
