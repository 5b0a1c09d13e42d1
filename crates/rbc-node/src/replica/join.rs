//! What a node does to its own disk for a ballot or a catch-up.

use std::pin::pin;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use rbc_recovery::{Audit, Blocked, Configuration, NodeEntry, Reconfigure, Settle, Way};
use rbc_store::{PageRequest, Source, StoreError, Unreachable};
use rbc_types::{BLOCK_BYTES, Ballot, Blocks, Digest, Reach, Throttle};

use super::{Job, Replica};
use crate::context::Context;
use crate::peers::PeerSource;
use crate::scrubber::Scrubber;
use crate::{CatchUp, PeerError};

#[derive(Clone)]
pub(crate) struct Joiner {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    scrubber: Arc<Scrubber>,
}

/// The source of a tree comparison. It fails once the ballot is over, which ends the comparison.
struct Supplier<'a> {
    joiner: &'a Joiner,
    ballot: Ballot,
    source: PeerSource,
    is_this_node: bool,
    throttle: Throttle,
}

impl Joiner {
    pub(crate) fn new(cx: &Arc<Context>, replica: &Arc<Replica>, scrubber: &Arc<Scrubber>) -> Self {
        Self { cx: cx.clone(), replica: replica.clone(), scrubber: scrubber.clone() }
    }

    /// As the source, puts the designated state on the disk.
    pub(crate) async fn settle(self, request: Settle) -> Result<(Reach, Digest), PeerError> {
        let (store, _job) = (&self.cx.store, self.replica.job().await);
        self.replica.check(request.ballot)?;
        if !self.replica.report().is_at(request.position) {
            return Err(PeerError::refused("it no longer has the designated state"));
        }
        let root = store.settle(request.floor).await?;
        if request.check_tree {
            store.check_top(request.size).await?;
        }
        tracing::debug!(step = "prepared");
        match store.standing().within(request.position.ballot) {
            Some(reach) if reach.whole >= request.floor => Ok((reach, root)),
            _ => Err(PeerError::refused("it has dropped writes that are needed")),
        }
    }

    /// Reaches the designated state, and takes the opening batch.
    pub(crate) async fn join(self, request: Reconfigure) -> Result<(), PeerError> {
        let Reconfigure { ballot, size, parent, .. } = request;
        let (replica, store, job) = (&self.replica, &self.cx.store, self.replica.job().await);
        replica.check(ballot)?;
        // A repeated request would take this copy back to the start of the ballot.
        if replica.acceptor().follows(ballot).is_ok() {
            tracing::trace!(mark = "joined-already");
            return Err(PeerError::refused("it has already joined this ballot"));
        }
        if store.capacity() < size {
            return Err(PeerError::refused("its disk is too small"));
        }
        if replica.report().is_live_member(request.active.as_ref()) {
            self.replay_batches(&job, &request).await?;
        }
        match request.way(&replica.report()) {
            None => return Err(PeerError::refused("it has not followed this primary")),
            Some(Way::Followed) => {}
            Some(Way::Verify(root)) if store.settle(parent.whole).await == Ok(root) => {}
            Some(Way::Verify(root) | Way::Copy(root)) => {
                let supplier = Supplier::new(&self, ballot, &request.source);
                self.begin_copy(&job, &supplier, request.active.as_ref(), size, root).await?;
                store.copy_exactly(&supplier, size, root, parent, ballot).await?;
                tracing::debug!(step = "copied");
            }
        }
        let sequence = replica.open(&job, ballot, parent)?;
        self.on_store(ballot, store.hold(sequence)).await?;
        tracing::debug!(step = "opened");
        Ok(())
    }

    /// One round of a catch-up, as its target.
    pub(crate) async fn copy_round(self, request: CatchUp) -> Result<(), PeerError> {
        let (CatchUp { active, size, root, .. }, job) = (&request, self.replica.job().await);
        if self.replica.is_astray(active.ballot()) {
            tracing::trace!(mark = "astray-copy-is-kept");
            return Err(PeerError::Astray);
        }
        let supplier = Supplier::new(&self, active.ballot(), &request.source);
        supplier.throttle.set(request.bytes_per_second);
        self.begin_copy(&job, &supplier, Some(active), *size, *root).await?;
        self.cx.store.copy_roughly(&supplier, *size, *root).await?;
        tracing::debug!(step = "copied-round");
        Ok(())
    }

    /// As a node that a ballot passes over, shows the source any damage where their copies differ.
    pub(crate) async fn audit(&self, request: Audit) -> Result<(), PeerError> {
        let _job = self.replica.job().await;
        let supplier = Supplier::new(self, request.ballot, &request.source);
        Ok(self.cx.store.audit(&supplier, request.size, request.root).await?)
    }

    /// Waits for the store, unless `ballot` ends first or the store is stuck for good. A step that
    /// went on waiting would keep out the next ballot, a catch-up and an orderly stop.
    async fn on_store(
        &self,
        ballot: Ballot,
        work: impl Future<Output = Result<(), StoreError>>,
    ) -> Result<(), PeerError> {
        let (mut work, store) = (pin!(work), &self.cx.store);
        loop {
            if let Some(done) = self.cx.limit(self.cx.timeouts.tick, &mut work).await {
                return Ok(done?);
            }
            let goes_on = self.replica.check(ballot);
            goes_on.inspect_err(|_| tracing::trace!(mark = "join-ends-while-waiting"))?;
            store.can_follow()?;
            let health = store.health();
            // Only a serving primary has a way to end such a stall.
            if health.is_full && health.awaits_page && self.replica.volume().is_none() {
                tracing::trace!(mark = "join-gives-up-on-a-page");
                return Err(StoreError::PageMissing.into());
            }
            // No news of the primary's checkpoints comes during a ballot.
            if health.is_full {
                store.keep_checkpoint(None);
            }
        }
    }

    async fn replay_batches(&self, job: &Job<'_>, request: &Reconfigure) -> Result<(), PeerError> {
        let (cx, goal) = (&self.cx, request.parent.position);
        let source = cx.peers.get(&request.source);
        while let Some(Reach { position, .. }) = cx.store.standing().within(goal.ballot)
            && position.index < goal.index
        {
            let batches = cx.call(cx.timeouts.call, source.batches(position.index)).await?;
            let batches: Vec<_> =
                batches.iter().map(|it| it.verify(&cx.keys)).collect::<Result<_, _>>()?;
            // The last primary had given up on this node, so the source has not kept what it lacks.
            if batches.first().is_none_or(|first| first.header().previous != position) {
                return Err(PeerError::refused(Blocked::NewerElsewhere(
                    request.source.name.clone(),
                )));
            }
            for batch in batches {
                self.on_store(request.ballot, cx.store.room(1)).await?;
                self.replica.replay(job, request.ballot, batch)?;
            }
        }
        Ok(())
    }

    /// Gives up this copy, unless a recovery may still need it (R10), or the supplier cannot read
    /// what would replace it (R16).
    async fn begin_copy(
        &self,
        job: &Job<'_>,
        supplier: &Supplier<'_>,
        active: Option<&Configuration>,
        size: u64,
        root: Digest,
    ) -> Result<(), PeerError> {
        if supplier.is_this_node || self.replica.report().is_protected(active) {
            return Err(PeerError::refused("its disk has a different state that still counts"));
        }
        self.cx.store.reset_progress();
        let audit = self.cx.store.audit(supplier, size, root);
        self.replica.forget(job, supplier.ballot, audit).await?;
        self.scrubber.invalidate();
        Ok(())
    }
}

impl<'a> Supplier<'a> {
    fn new(joiner: &'a Joiner, ballot: Ballot, node: &NodeEntry) -> Self {
        let cx = &joiner.cx;
        let source = PeerSource::new(cx.peers.get(node), &cx.runtime, cx.timeouts);
        let is_this_node = node.name == cx.me.name;
        Self { joiner, ballot, source, is_this_node, throttle: Throttle::default() }
    }

    fn pace<'s>(&'s self, runs: &[Blocks]) -> impl Future<Output = ()> + use<'s, 'a> {
        let blocks: u64 = runs.iter().map(|run| run.end - run.start).sum();
        self.throttle.admit(&*self.joiner.cx.runtime, blocks * BLOCK_BYTES)
    }

    async fn fetch<T>(
        &self,
        call: impl Future<Output = Result<T, Unreachable>>,
    ) -> Result<T, Unreachable> {
        let Joiner { cx, replica, .. } = self.joiner;
        tokio::select! {
            biased;
            refusal = cx.changed.wait_for(|| replica.check(self.ballot).err()) => Err(Unreachable(refusal.to_string())),
            answer = call => answer.inspect(|_| replica.note_fetch()),
        }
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
