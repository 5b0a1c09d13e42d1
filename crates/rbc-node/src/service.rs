//! The serving side of [`Peer`].

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use rbc_recovery::{Audit, Reconfigure, Report, Settle};
use rbc_replication::Ack;
use rbc_store::{PageRequest, StoreError};
use rbc_types::{Ballot, Blocks, Digest, Identity, Reach, WriteIndex};

use crate::ballot::Supervisor;
use crate::context::Context;
use crate::handover::Handover;
use crate::replica::Replica;
use crate::replica::follow::follow;
use crate::replica::join::Joiner;
use crate::scrubber::Scrubber;
use crate::status::Monitor;
use crate::{CatchUp, Consent, Frame, Peer, PeerError, Probed, WireBatch};

pub(crate) struct Service {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    joiner: Joiner,
    supervisor: Arc<Supervisor>,
    monitor: Arc<Monitor>,
    handover: Arc<Handover>,
}

impl Service {
    pub(crate) fn new(
        cx: &Arc<Context>,
        replica: &Arc<Replica>,
        scrubber: &Arc<Scrubber>,
        supervisor: &Arc<Supervisor>,
        monitor: &Arc<Monitor>,
        handover: &Arc<Handover>,
    ) -> Self {
        let joiner = Joiner::new(cx, replica, scrubber);
        let (cx, replica, supervisor) = (cx.clone(), replica.clone(), supervisor.clone());
        Self {
            cx,
            replica,
            joiner,
            supervisor,
            monitor: monitor.clone(),
            handover: handover.clone(),
        }
    }

    /// Fails unless a request meant for process `to` has reached it.
    fn addressed(&self, to: Identity) -> Result<(), PeerError> {
        if self.cx.me.identity == to { Ok(()) } else { Err(PeerError::refused("it has restarted")) }
    }

    /// The same, and fails if this node is the primary of `ballot`: only its clients change its copy.
    fn addressed_in(&self, ballot: Ballot, to: Identity) -> Result<(), PeerError> {
        match self.replica.volume() {
            Some(volume) if volume.ballot() == ballot && self.cx.me.identity == to => {
                Err(PeerError::refused("it is the primary"))
            }
            _ => self.addressed(to),
        }
    }

    /// Every request of a ballot fences, as a promise does.
    fn admit(&self, to: Identity, ballot: Ballot) -> Result<Joiner, PeerError> {
        self.addressed_in(ballot, to)?;
        self.replica.promise(ballot)?;
        Ok(self.joiner.clone())
    }

    /// Runs `work` to its end, even if the caller goes away: it writes to the disk.
    async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, PeerError>> + Send + 'static,
    ) -> Result<T, PeerError> {
        let (done, result) = tokio::sync::oneshot::channel();
        self.cx.spawn(async move { drop(done.send(work.await)) });
        result.await.unwrap_or_else(|_| Err(PeerError::Unreachable("it has stopped".into())))
    }
}

#[async_trait]
impl Peer for Service {
    async fn probe(&self) -> Result<Probed, PeerError> {
        self.replica.check(Ballot(u64::MAX))?;
        Ok(self.monitor.probed())
    }

    async fn promise(&self, ballot: Ballot) -> Result<Report, PeerError> {
        self.replica.promise(ballot)?;
        tracing::debug!(step = "promised");
        Ok(self.replica.report())
    }

    async fn settle(&self, request: Settle) -> Result<(Reach, Digest), PeerError> {
        self.detached(self.admit(request.to, request.ballot)?.settle(request)).await
    }

    async fn reconfigure(&self, request: Reconfigure) -> Result<(), PeerError> {
        self.detached(self.admit(request.to, request.ballot)?.join(request)).await
    }

    async fn catch_up(&self, request: CatchUp) -> Result<(), PeerError> {
        self.detached(self.admit(request.to, request.active.ballot())?.copy_round(request)).await
    }

    async fn replicate(
        &self,
        ballot: Ballot,
        to: Identity,
        frames: BoxStream<'static, Frame>,
    ) -> Result<BoxStream<'static, Result<Ack, PeerError>>, PeerError> {
        self.addressed_in(ballot, to)?;
        follow(self.cx.clone(), self.replica.clone(), ballot, frames)
    }

    async fn batches(&self, after: WriteIndex) -> Result<Vec<WireBatch>, PeerError> {
        Ok(self.replica.kept_after(after))
    }

    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, PeerError> {
        // Asked before and after, because its checkpoint can move meanwhile.
        let is_between =
            || request.checkpoint.is_some_and(|at| self.replica.may_have_other_version(at));
        let was_between = is_between();
        match self.cx.store.serve_page(request).await {
            Ok(None) if was_between || is_between() => {
                Err(PeerError::Unreachable("it is at another checkpoint".into()))
            }
            Err(StoreError::OutOfRange) => Ok(None),
            served => Ok(served?),
        }
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, PeerError> {
        Ok(self.cx.store.serve_blocks(&runs).await?)
    }

    async fn resize(&self) -> Result<u64, PeerError> {
        let store = self.cx.store.clone();
        self.detached(async move { Ok(store.resize().await?) }).await
    }

    async fn audit(&self, request: Audit) -> Result<(), PeerError> {
        self.admit(request.to, request.ballot)?.audit(request).await
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, PeerError> {
        Ok(self.cx.store.verify_blocks(&runs).await?)
    }

    async fn written(&self) -> Result<u64, PeerError> {
        Ok(self.cx.store.written_end().await)
    }

    async fn consent(&self, request: Consent) -> Result<(), PeerError> {
        self.addressed(request.to)?;
        match request.rollback {
            Some(rollback) => self.replica.carry(rollback),
            None => {
                if self.replica.volume().is_none() {
                    self.cx.store.set_followed(false);
                }
                self.cx.store.waive();
            }
        }
        Ok(())
    }

    async fn hand_over(&self, to: String) -> Result<(), PeerError> {
        let handover = self.handover.clone();
        self.detached(async move { handover.run(to).await.map_err(PeerError::Refused) }).await
    }

    async fn succeed(&self, ballot: Ballot, to: Identity) -> Result<(), PeerError> {
        self.addressed_in(ballot, to)?;
        let previous = self.supervisor.succeed(ballot).await?;
        self.handover.move_in(previous).await.map_err(PeerError::Refused)
    }

    async fn user(&self) -> Result<Option<String>, PeerError> {
        let Some(tenant) = self.handover.tenant.get() else { return Ok(None) };
        Ok(tenant.user().await)
    }
}
