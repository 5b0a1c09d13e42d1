//! The serving side of [`Peer`].

use std::cmp::Ordering;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use rbc_recovery::Report;
use rbc_store::{PageRequest, StoreError};
use rbc_types::{Ballot, Blocks, Digest, Identity, Position, Reach, WriteIndex};

use crate::peer::addressed;
use crate::{
    Ack, Audit, CatchUp, Consent, Frame, Node, Peer, PeerError, Prepare, Probed, Reconfigure,
    WireBatch,
};

/// An answer to [`Peer::batches`] stops once it has passed this cost, or that of a quarter of the buffer.
const MAX_REPLAY_BYTES: u64 = 1 << 20;

pub(crate) struct Service(pub(crate) Arc<Node>);

impl Node {
    /// Whether this node's lack of a page of the checkpoint `wanted` is no sign that the page's
    /// blocks are lost: it has yet to write that checkpoint, or is a backup that has gone on.
    fn may_have_other_version(&self, wanted: Position) -> bool {
        let health = self.store.health();
        if self.store.can_follow().is_err() || (health.awaits_page && health.read_error.is_none()) {
            return false;
        }
        let (is_backup, state) = (self.volume().is_none(), self.state.lock());
        let follows = |ballot| state.acceptor.follows(ballot).is_ok();
        let has_taken =
            state.acceptor.has_opened() && self.store.standing().head.position >= wanted;
        match self.store.last_checkpoint().0.cmp(&wanted) {
            Ordering::Less => has_taken || follows(wanted.ballot),
            Ordering::Equal => false,
            Ordering::Greater => is_backup && follows(state.acceptor.promised()),
        }
    }
}

impl Service {
    /// Runs `work` to its end, even if the caller goes away: it writes to the disk.
    async fn detached<T, F>(&self, work: impl FnOnce(Arc<Node>) -> F) -> Result<T, PeerError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, PeerError>> + Send + 'static,
    {
        let (done, result) = tokio::sync::oneshot::channel();
        let work = work(self.0.clone());
        self.0.runtime.spawn(Box::pin(async move { drop(done.send(work.await)) }));
        result.await.unwrap_or_else(|_| Err(PeerError::Unreachable("it has stopped".into())))
    }
}

#[async_trait]
impl Peer for Service {
    async fn probe(&self) -> Result<Probed, PeerError> {
        self.0.check(Ballot(u64::MAX))?;
        Ok(self.0.probed())
    }

    async fn promise(&self, ballot: Ballot) -> Result<Report, PeerError> {
        self.0.promise(ballot)?;
        tracing::debug!(step = "promised");
        Ok(self.0.report())
    }

    async fn prepare(&self, request: Prepare) -> Result<(Reach, Digest), PeerError> {
        addressed(&self.0.me, request.to)?;
        self.0.promise(request.ballot)?;
        self.detached(|node| async move { node.prepare(request).await }).await
    }

    async fn reconfigure(&self, request: Reconfigure) -> Result<(), PeerError> {
        addressed(&self.0.me, request.to)?;
        self.0.promise(request.ballot)?;
        self.detached(|node| async move { node.join(request).await }).await
    }

    async fn catch_up(&self, request: CatchUp) -> Result<(), PeerError> {
        addressed(&self.0.me, request.to)?;
        self.0.promise(request.active.ballot())?;
        self.detached(|node| async move { node.copy_round(request).await }).await
    }

    async fn replicate(
        &self,
        ballot: Ballot,
        to: Identity,
        frames: BoxStream<'static, Frame>,
    ) -> Result<BoxStream<'static, Result<Ack, PeerError>>, PeerError> {
        addressed(&self.0.me, to)?;
        self.0.follow(ballot, frames)
    }

    async fn batches(&self, after: WriteIndex) -> Result<Vec<WireBatch>, PeerError> {
        let mut bytes = 0;
        let window = self.0.window.lock();
        let batches = window.after(after).take_while(|batch| {
            bytes += batch.cost();
            bytes - batch.cost() < MAX_REPLAY_BYTES.min(self.0.settings.backlog_bytes / 4)
        });
        Ok(batches.map(|batch| WireBatch::new(batch)).collect())
    }

    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, PeerError> {
        let node = &self.0;
        // Asked before and after, because its checkpoint can move meanwhile.
        let is_between = || request.checkpoint.is_some_and(|at| node.may_have_other_version(at));
        let was_between = is_between();
        match node.store.serve_page(request).await {
            Ok(None) if was_between || is_between() => {
                Err(PeerError::Unreachable("it is at another checkpoint".into()))
            }
            Err(StoreError::OutOfRange) => Ok(None),
            served => Ok(served?),
        }
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, PeerError> {
        Ok(self.0.store.serve_blocks(&runs).await?)
    }

    async fn resize(&self) -> Result<u64, PeerError> {
        self.detached(|node| async move { Ok(node.store.resize().await?) }).await
    }

    async fn audit(&self, request: Audit) -> Result<(), PeerError> {
        addressed(&self.0.me, request.to)?;
        self.0.promise(request.ballot)?;
        self.0.audit(request).await
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, PeerError> {
        Ok(self.0.store.verify_blocks(&runs).await?)
    }

    async fn written(&self) -> Result<u64, PeerError> {
        Ok(self.0.store.written_end().await)
    }

    async fn consent(&self, request: Consent) -> Result<(), PeerError> {
        addressed(&self.0.me, request.to)?;
        match request.rollback {
            Some(rollback) => self.0.state.lock().consent = Some(rollback),
            None => {
                if self.0.volume().is_none() {
                    self.0.store.set_followed(false);
                }
                self.0.store.waive();
            }
        }
        Ok(())
    }
}
