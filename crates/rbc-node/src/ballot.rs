//! The proposer: carries out one ballot, step by step.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use rbc_crypto::Batch;
use rbc_recovery::{
    Blocked, Configuration, Member, Plan, Proposal, Record, RecordError, Report, designate,
};
use rbc_types::{Ballot, Digest, Reach, random, timeout};

use crate::founding::BALLOT_MARGIN;
use crate::{Audit, Node, PeerError, Prepare, Reconfigure, Volume};

#[derive(Debug, thiserror::Error)]
pub(crate) enum BallotError {
    #[error(transparent)]
    Blocked(#[from] Blocked),
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error("node {0:?} could not take part: {1}")]
    Node(String, PeerError),
}

/// The state that a ballot opens from, and who has it.
struct Designated {
    source: Member,
    parent: Reach,
    root: Option<Digest>,
    ignores_own_mark: bool,
    /// The ballot may not be activated before this time (R17).
    not_before: Duration,
}

/// How long a ballot waits for a backup, until `f` have joined and from then on.
#[derive(Clone, Copy)]
struct Patience {
    needed: Duration,
    spare: Duration,
}

/// Writes are paused meanwhile, which a backup that no flush needs is not worth for long.
const SPARE_PATIENCE: Duration = Duration::from_millis(400);

impl Node {
    /// Makes this node the primary. `seen` is the record, and `present` are the nodes, with which
    /// a probe showed that the ballot can finish.
    pub(crate) async fn open_volume(
        self: &Arc<Self>,
        seen: &Record,
        present: &[Report],
    ) -> Result<(), BallotError> {
        let (ballot, record) = self.propose(seen).await?;

        let promises = present.iter().map(|report| async move {
            let peer = self.peer_named(&report.node.name);
            let promised = self.within(self.patience(), peer.promise(ballot)).await;
            if let Err(PeerError::Superseded(higher)) = promised {
                self.promise(higher).ok();
            }
            promised.ok()
        });
        let reports: Vec<_> = join_all(promises).await.into_iter().flatten().collect();
        self.check(ballot).map_err(|refusal| self.own(refusal.into()))?;
        tracing::debug!(step = "fenced");
        let not_before = self.end_of_old_lease(&record, &reports);
        let own = reports.iter().find(|report| report.node == self.me).ok_or(Blocked::Unusable)?;
        let plan = designate(&record, own, &reports)?;

        let request = Prepare {
            ballot,
            to: plan.source.identity,
            position: plan.position,
            floor: plan.floor,
            check_tree: plan.leaves_a_state,
        };
        let source = self.peer_named(&plan.source.name);
        let prepared = self.within(self.settings.timeout * 12, source.prepare(request)).await;
        let (parent, root) =
            prepared.map_err(|error| BallotError::Node(plan.source.name.clone(), error))?;
        self.defend(ballot, &record, &plan, root).await?;
        tracing::info!(
            "ballot {ballot} opens from write {} on node {:?}",
            parent.position.index,
            plan.source.name
        );

        let designated = Designated {
            source: plan.source,
            parent,
            root: Some(root),
            ignores_own_mark: plan.ignores_own_mark,
            not_before,
        };
        let patience = Patience { needed: self.patience() * 6, spare: self.patience() * 6 };
        let configuration =
            self.install(ballot, &record, designated, plan.backups, patience).await?;

        // Otherwise a ledger that goes back to this ballot's proposal could undo what reads have shown.
        {
            let _job = self.job.lock().await;
            if self.check(ballot).is_ok() {
                self.store.confirm_opening(configuration.anchor).await.ok();
            }
        }
        let volume = Volume::open(self, configuration, &record, parent);
        self.renew_from_ledger(&volume);
        self.window.lock().clear();
        {
            let mut state = self.state.lock();
            // A promise made since the activation found no device to fail.
            if let Err(refusal) = state.acceptor.check(ballot) {
                volume.fail(&format!("this primary was replaced as it opened: {refusal}"));
            }
            (state.volume, state.takeover) = (Some(volume.clone()), false);
        }
        self.runtime.spawn(Box::pin(self.clone().write_anchors(volume.clone())));
        self.runtime.spawn(Box::pin(self.clone().end_stalls(volume.clone())));
        self.runtime.spawn(Box::pin(self.clone().upgrade_record(volume.clone())));
        self.runtime.spawn(Box::pin(self.clone().renew_lease(volume.clone())));
        self.runtime.spawn(Box::pin(self.clone().see_off_leavers(volume.clone())));
        self.link_backups(&volume);
        self.changed.notify();
        Ok(())
    }

    /// As the live primary, moves to a configuration with the backups that it has `kept` and those
    /// that have `caught_up`.
    pub(crate) async fn reconfigure(
        self: &Arc<Self>,
        volume: &Arc<Volume>,
        kept: Vec<Member>,
        caught_up: Vec<Member>,
    ) -> Result<(), BallotError> {
        let seen = self.register.record();
        // A primary never outbids a rival (R12).
        if let Some(rival) = seen.rival_of(self.me.identity) {
            return Err(RecordError::Superseded(rival.clone()).into());
        }
        // Writes go on until the ledger has answered, in case it is down.
        let (ballot, record) = self.propose(&seen).await?;
        let position = volume.pause();
        // The opening batch may have to wait for a page that those who leave kept from being given up.
        self.store.set_followed(!kept.is_empty());
        let mut designated = Designated {
            source: self.me.clone(),
            parent: Reach::exactly(position),
            root: None,
            ignores_own_mark: false,
            not_before: Duration::ZERO,
        };
        let mut backups = kept;
        if !caught_up.is_empty() {
            let request = Prepare {
                ballot,
                to: self.me.identity,
                position,
                floor: position.index,
                check_tree: false,
            };
            // Without a root the newcomers stay out, and the ballot goes on.
            if let Ok((_, root)) = self.service().prepare(request).await {
                designated.root = Some(root);
                backups.extend(caught_up);
            }
        }
        let patience = Patience {
            needed: self.patience(),
            spare: SPARE_PATIENCE.max(self.settings.timeout / 12),
        };
        let configuration = self.install(ballot, &record, designated, backups, patience).await?;
        volume.resume(configuration, record.blocks.unwrap_or_default());
        self.link_backups(volume);
        self.changed.notify();
        Ok(())
    }

    /// Fails if the nodes that the plan passes over find that its source is damaged (R16). The
    /// next ballot then prefers one of them. One that cannot tell counts as absent.
    async fn defend(
        self: &Arc<Self>,
        ballot: Ballot,
        record: &Record,
        plan: &Plan,
        root: Digest,
    ) -> Result<(), BallotError> {
        let audits = plan.passed_over.iter().map(|node| async move {
            let (size, source) = (record.blocks.unwrap_or_default(), self.entry(&plan.source.name));
            let request = Audit { ballot, to: node.identity, size, source, root };
            self.within(self.patience() * 6, self.peer_named(&node.name).audit(request)).await
        });
        if join_all(audits).await.iter().all(Result::is_ok) {
            return Ok(());
        }
        let name = plan.source.name.clone();
        match self.within(self.patience(), self.peer_named(&name).probe()).await {
            Ok(source) if source.report.is_flawed => Err(Blocked::Flawed(name).into()),
            Ok(_) => Ok(()),
            Err(error) => Err(BallotError::Node(name, error)),
        }
    }

    pub(crate) fn ballot_after(&self, ballot: Ballot, steps: u64) -> Ballot {
        ballot.after(steps, u64::from_le_bytes(random(&*self.runtime)))
    }

    /// MatchA and MatchB.
    async fn propose(&self, seen: &Record) -> Result<(Ballot, Arc<Record>), BallotError> {
        // A founding that was not recorded can leave a promise that the ledger never gave out.
        let promised = self.state.lock().acceptor.promised();
        let ledger = self.register.ledger_identity().filter(|_| seen.version >= 2);
        let is_refounded = seen.ledger.is_some() && seen.ledger != ledger;
        let steps = if is_refounded { BALLOT_MARGIN } else { 1 };
        let ballot = self.ballot_after(seen.highest_ballot().max(promised), steps);
        self.check(ballot).map_err(|refusal| self.own(refusal.into()))?;
        let proposal = Proposal { ballot, by: self.me.clone() };
        self.state.lock().pending = Some(ballot);
        let capacity = self.store.capacity();
        let proposed = self
            .register
            .update(|record| {
                record.propose(&proposal, seen, capacity).map(|()| record.ledger = ledger)
            })
            .await;
        {
            let mut state = self.state.lock();
            state.pending = None;
            if proposed.is_ok() {
                state.proposed = ballot;
            }
        }
        self.observe(&self.register.record());
        tracing::debug!(step = "proposed");
        Ok((ballot, proposed?))
    }

    /// Has this node and `backups` take the opening batch, and activates those that did.
    async fn install(
        self: &Arc<Self>,
        ballot: Ballot,
        record: &Record,
        Designated { source, parent, root, ignores_own_mark, not_before }: Designated,
        backups: Vec<Member>,
        patience: Patience,
    ) -> Result<Configuration, BallotError> {
        let request = |to: &Member| Reconfigure {
            ballot,
            to: to.identity,
            active: record.active.clone().filter(|_| !(ignores_own_mark && *to == self.me)),
            size: record.blocks.unwrap_or_default(),
            source: self.entry(&source.name),
            parent,
            root,
        };
        let mut joins = FuturesUnordered::new();
        for backup in backups.iter().filter(|backup| record.has_node(&backup.name)) {
            let (peer, request) = (self.peer_named(&backup.name), request(backup));
            joins.push(async move {
                (backup, self.within(patience.needed, peer.reconfigure(request)).await)
            });
        }
        let mut joined = Vec::new();
        let others = async {
            let limit = |joined: usize| {
                if joined < record.next_f() { patience.needed } else { patience.spare }
            };
            while let Some(Some((backup, outcome))) =
                timeout(&*self.runtime, limit(joined.len()), joins.next()).await
            {
                match outcome {
                    Ok(()) => joined.push(backup.clone()),
                    Err(error) => {
                        tracing::warn!("node {:?} sits out ballot {ballot}: {error}", backup.name)
                    }
                }
            }
        };
        let service = self.service();
        let (own, ()) = futures::join!(service.reconfigure(request(&self.me)), others);
        own.map_err(|error| self.own(error))?;
        if !joins.is_empty() {
            tracing::warn!(
                "{} slow node(s) sit out ballot {ballot}; a longer `timeout` gives them more time",
                joins.len()
            );
        }
        tracing::debug!(step = "reconfigured");
        if let Some(rest) = not_before.checked_sub(self.runtime.now()).filter(|it| !it.is_zero()) {
            let why =
                "the last primary is silent, so this node waits until it has stopped serving reads";
            tracing::info!("{why}");
            tracing::trace!(mark = "takeover-waits");
            self.state.lock().obstacle = Some(why.into());
            let ended = self.changed.wait_for(|| self.check(ballot).err());
            if let Some(refusal) = timeout(&*self.runtime, rest, ended).await {
                return Err(self.own(refusal.into()));
            }
        }

        let configuration = Configuration {
            primary: self.me.clone(),
            backups: backups.iter().filter(|backup| joined.contains(backup)).cloned().collect(),
            f: record.next_f(),
            anchor: Batch::opening(&self.keys, ballot, parent).position(),
        };
        self.register
            .update(|record| record.activate(&configuration).map(|()| self.note_lease(record)))
            .await?;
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

    fn own(&self, error: PeerError) -> BallotError {
        BallotError::Node(self.me.name.clone(), error)
    }
}
