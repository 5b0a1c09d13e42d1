//! What a node does to its own disk for a ballot or a catch-up.

use std::pin::pin;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use rbc_crypto::Batch;
use rbc_recovery::{Blocked, Configuration, NodeEntry};
use rbc_store::{PageRequest, Source, StoreError, Unreachable};
use rbc_types::{BLOCK_BYTES, Ballot, Blocks, Digest, Reach, Throttle, timeout};

use crate::founding::BALLOT_MARGIN;
use crate::{Audit, CatchUp, Node, PeerError, Prepare, Reconfigure};

pub(crate) const ASTRAY: &str = "its disk has writes that the ledger's record does not know of, so it is kept. To choose between the disks, detach the primary, start it again and run `rbc recover`; to do without this one, replace it with a blank disk";

/// The source of a tree comparison. It fails once the ballot is over, which ends the comparison.
struct Supplier<'a> {
    node: &'a Node,
    ballot: Ballot,
    source: Arc<dyn Source>,
    is_this_node: bool,
    throttle: Throttle,
}

impl Node {
    /// As the designated source, puts the designated state on the disk.
    pub(crate) async fn prepare(&self, request: Prepare) -> Result<(Reach, Digest), PeerError> {
        let _job = self.job.lock().await;
        self.check(request.ballot)?;
        if !self.report().is_at(request.position) {
            return Err(PeerError::Refused("it no longer has the designated state".into()));
        }
        let root = self.store.settle(request.floor).await?;
        if request.check_tree {
            self.store.check_top().await?;
        }
        tracing::debug!(step = "prepared");
        let reach = self
            .store
            .standing()
            .within(request.position.ballot)
            .filter(|reach| reach.whole >= request.floor);
        Ok((
            reach.ok_or_else(|| {
                PeerError::Refused("it has dropped writes that are needed".into())
            })?,
            root,
        ))
    }

    /// Reaches the designated state, and takes the opening batch.
    pub(crate) async fn join(self: &Arc<Self>, request: Reconfigure) -> Result<(), PeerError> {
        let _job = self.job.lock().await;
        self.check(request.ballot)?;
        // A repeated request would take this copy back to the start of the ballot.
        if self.state.lock().acceptor.follows(request.ballot).is_ok() {
            tracing::trace!(mark = "joined-already");
            return Err(PeerError::Refused("it has already joined this ballot".into()));
        }
        if self.store.capacity() < request.size {
            return Err(PeerError::Refused("its disk is too small".into()));
        }
        if !self.reach_without_overwriting(&request).await? {
            let root = request
                .root
                .ok_or_else(|| PeerError::Refused("it has not followed this primary".into()))?;
            let supplier = self.supplier(request.ballot, &request.source);
            self.begin_copy(&supplier, request.active.as_ref(), request.size, root).await?;
            self.store.copy_exactly(&supplier, request.size, root, request.parent).await?;
            tracing::debug!(step = "copied");
        }
        let opening = Arc::new(Batch::opening(&self.keys, request.ballot, request.parent));
        let sequence = {
            let mut state = self.state.lock();
            state.acceptor.check(request.ballot)?;
            let sequence = self.store.apply(opening)?;
            state.acceptor.open(request.ballot);
            state.was_astray = false;
            state.copying = None;
            sequence
        };
        self.on_store(request.ballot, self.store.hold(sequence)).await?;
        tracing::debug!(step = "opened");
        Ok(())
    }

    /// Waits for the store, unless `ballot` ends first or the store is stuck for good. A step that
    /// went on waiting would keep out the next ballot, a catch-up and an orderly stop.
    async fn on_store(
        &self,
        ballot: Ballot,
        work: impl Future<Output = Result<(), StoreError>>,
    ) -> Result<(), PeerError> {
        let mut work = pin!(work);
        loop {
            if let Some(done) = timeout(&*self.runtime, self.tick(), &mut work).await {
                return Ok(done?);
            }
            self.check(ballot)
                .inspect_err(|_| tracing::trace!(mark = "join-ends-while-waiting"))?;
            self.store.can_follow()?;
            let health = self.store.health();
            // Only a serving primary has a way to end such a stall.
            if health.is_full && health.awaits_page && self.volume().is_none() {
                tracing::trace!(mark = "join-gives-up-on-a-page");
                return Err(StoreError::PageMissing.into());
            }
            // No news of the primary's checkpoints comes during a ballot.
            if health.is_full {
                self.store.keep_checkpoint(None);
            }
        }
    }

    /// Whether this copy is, or by replaying batches has become, the designated one.
    async fn reach_without_overwriting(
        self: &Arc<Self>,
        request: &Reconfigure,
    ) -> Result<bool, PeerError> {
        let (active, position) = (request.active.as_ref(), request.parent.position);
        let is_member = self.report().is_live_member(active);
        if is_member {
            self.replay_batches(request).await?;
        }
        let report = self.report();
        let Some(root) = request.root else { return Ok(is_member && report.is_at(position)) };
        // Missing data is better fetched now, if that is allowed, than left to the scrub.
        let has_data =
            report.supply(position.ballot).is_some_and(|(_, held)| held >= request.parent.whole);
        if !report.is_at(position) || !(has_data || report.is_protected(active)) {
            return Ok(false);
        }
        Ok(self.store.settle(request.parent.whole).await == Ok(root))
    }

    async fn replay_batches(self: &Arc<Self>, request: &Reconfigure) -> Result<(), PeerError> {
        let goal = request.parent.position;
        let source = self.peer(&request.source);
        while let Some(reach) = self.store.standing().within(goal.ballot)
            && reach.position.index < goal.index
        {
            let batches =
                self.within(self.settings.timeout, source.batches(reach.position.index)).await?;
            let batches: Vec<_> =
                batches.iter().map(|it| it.verify(&self.keys)).collect::<Result<_, _>>()?;
            // The last primary had given up on this node, so the source has not kept what it lacks.
            if batches.first().is_none_or(|first| first.header().previous != reach.position) {
                let advice = Blocked::NewerElsewhere(request.source.name.clone());
                return Err(PeerError::Refused(advice.to_string()));
            }
            for batch in batches {
                self.on_store(request.ballot, self.store.room(1)).await?;
                let state = self.state.lock();
                state.acceptor.check(request.ballot)?;
                self.take_batch(&state, batch)?;
            }
        }
        Ok(())
    }

    /// One round of a catch-up, as its target.
    pub(crate) async fn copy_round(self: &Arc<Self>, request: CatchUp) -> Result<(), PeerError> {
        let _job = self.job.lock().await;
        if self.is_astray(request.active.ballot()) {
            tracing::trace!(mark = "astray-copy-is-kept");
            return Err(PeerError::Refused(ASTRAY.into()));
        }
        let supplier = self.supplier(request.active.ballot(), &request.source);
        supplier.throttle.set(request.bytes_per_second);
        self.begin_copy(&supplier, Some(&request.active), request.size, request.root).await?;
        self.store.copy_roughly(&supplier, request.size, request.root).await?;
        tracing::debug!(step = "copied-round");
        Ok(())
    }

    /// Whether this copy is of another history than the `active` ballot's. It stays so while that
    /// history's ballots overtake its own, until a founding leaves both behind.
    fn is_astray(&self, active: Ballot) -> bool {
        let report = self.report();
        let mut state = self.state.lock();
        state.was_astray |= report.has_gone_past(active);
        state.was_astray &= active.number() < report.newest_ballot().number() + BALLOT_MARGIN;
        state.was_astray
    }

    /// As a node that a ballot passes over, shows the source any damage where their copies differ.
    pub(crate) async fn audit(self: &Arc<Self>, request: Audit) -> Result<(), PeerError> {
        let _job = self.job.lock().await;
        let supplier = self.supplier(request.ballot, &request.source);
        Ok(self.store.audit(&supplier, request.size, request.root).await?)
    }

    fn supplier(self: &Arc<Self>, ballot: Ballot, source: &NodeEntry) -> Supplier<'_> {
        let (is_this_node, source) = (source.name == self.me.name, self.source(self.peer(source)));
        Supplier { node: self, ballot, source, is_this_node, throttle: Throttle::default() }
    }

    /// Gives up this copy, unless a recovery may still need it (R10), or the supplier cannot read
    /// what would replace it (R16).
    async fn begin_copy(
        &self,
        supplier: &Supplier<'_>,
        active: Option<&Configuration>,
        size: u64,
        root: Digest,
    ) -> Result<(), PeerError> {
        if supplier.is_this_node || self.report().is_protected(active) {
            return Err(PeerError::Refused(
                "its disk has a different state that still counts".into(),
            ));
        }
        self.state.lock().copying = Some(self.runtime.now());
        self.store.reset_progress();
        let audited = self.store.audit(supplier, size, root).await;
        let mut state = self.state.lock();
        if let Err(error) = audited
            .map_err(PeerError::from)
            .and(state.acceptor.check(supplier.ballot).map_err(PeerError::from))
        {
            tracing::trace!(mark = "copy-is-kept");
            state.copying = None;
            return Err(error);
        }
        state.acceptor.forget();
        state.scrubs.invalidate();
        self.window.lock().clear();
        Ok(())
    }
}

impl<'a> Supplier<'a> {
    fn pace<'s>(&'s self, runs: &[Blocks]) -> impl Future<Output = ()> + use<'s, 'a> {
        let blocks: u64 = runs.iter().map(|run| run.end - run.start).sum();
        self.throttle.admit(&*self.node.runtime, blocks * BLOCK_BYTES)
    }

    async fn fetch<T>(
        &self,
        call: impl Future<Output = Result<T, Unreachable>>,
    ) -> Result<T, Unreachable> {
        let node = self.node;
        let answer = tokio::select! {
            biased;
            refusal = node.changed.wait_for(|| node.check(self.ballot).err()) => return Err(Unreachable(refusal.to_string())),
            answer = call => answer?,
        };
        let mut state = node.state.lock();
        state.copying = state.copying.map(|_| node.runtime.now());
        state.fetches += 1;
        Ok(answer)
    }
}

#[async_trait]
impl Source for Supplier<'_> {
    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, Unreachable> {
        self.fetch(self.source.page(request)).await
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, Unreachable> {
        self.fetch(self.pace(&runs).then(|()| self.source.blocks(runs))).await
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, Unreachable> {
        self.fetch(self.pace(&runs).then(|()| self.source.verify(runs))).await
    }
}
