//! The primary's streams to its backups.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use rbc_recovery::Member;
use rbc_replication::Loss;
use rbc_types::{Backoff, Ballot, Mutex, WriteIndex, timeout};

use crate::{Frame, Node, PeerError, Volume, WireBatch};

/// One backup of one configuration.
struct Link {
    node: Arc<Node>,
    volume: Arc<Volume>,
    ballot: Ballot,
    number: usize,
    backup: Member,
}

/// Flow control for one stream.
#[derive(Default)]
struct Flow {
    /// `None` until the first acknowledgement has said where to begin.
    sent: Option<WriteIndex>,
    sent_bytes: u64,
    credit: u64,
}

impl Node {
    /// Starts streaming to the backups of the volume's configuration.
    pub(crate) fn link_backups(self: &Arc<Self>, volume: &Arc<Volume>) {
        let configuration = volume.configuration();
        let ballot = configuration.ballot();
        for (number, backup) in configuration.backups.into_iter().enumerate() {
            let link = Link { node: self.clone(), volume: volume.clone(), ballot, number, backup };
            self.runtime.spawn(Box::pin(Arc::new(link).run()));
        }
    }
}

impl Link {
    async fn run(self: Arc<Self>) {
        let volume = &self.volume;
        let retired =
            volume.wait(&self.node.changed, |state| state.configuration.ballot() != self.ballot);
        let entry = || self.node.entry(&self.backup.name).address;
        let (address, name) = (entry(), &self.backup.name);
        let has_moved = || self.node.register.record().has_node(name) && entry() != address;
        tokio::select! {
            biased;
            _ = retired => {}
            () = self.node.changed.wait_until(has_moved) => self.lose("its name has gone to another address".into()),
            () = self.keep_streaming() => {}
        }
    }

    fn lose(&self, reason: String) {
        let mut state = self.volume.state.lock();
        if state.configuration.ballot() == self.ballot {
            state.quorum.lose(self.number, Loss::Left(reason));
        }
        self.volume.progress.notify();
        self.node.changed.notify();
    }

    async fn keep_streaming(self: &Arc<Self>) {
        let mut backoff = Backoff::new(Duration::from_millis(20), self.node.tick());
        loop {
            match self.stream().await {
                PeerError::Unreachable(_) => backoff.wait(&*self.node.runtime).await,
                PeerError::Superseded(ballot) => return self.node.hear_of(ballot),
                PeerError::Refused(reason) => return self.lose(reason),
            }
        }
    }

    async fn stream(self: &Arc<Self>) -> PeerError {
        let flow = Arc::new(Mutex::new(Flow::default()));
        // The stream ends with this call, whoever still holds it.
        let frames =
            stream::unfold((self.clone(), Arc::downgrade(&flow)), |(link, flow)| async move {
                let frame = link.next_frame(&*flow.upgrade()?).await;
                Some((frame, (link, flow)))
            });
        let peer = self.node.peer_named(&self.backup.name);
        let mut acks = match peer.replicate(self.ballot, self.backup.identity, frames.boxed()).await
        {
            Ok(acks) => acks,
            Err(error) => return error,
        };
        loop {
            let ack = match acks.next().await {
                Some(Ok(ack)) => ack,
                Some(Err(error)) => return error,
                None => return PeerError::Unreachable("the stream has ended".into()),
            };
            {
                let mut flow = flow.lock();
                let was_blocked = flow.sent_bytes >= flow.credit;
                flow.sent.get_or_insert(ack.index);
                flow.credit = flow.credit.max(ack.credit);
                if was_blocked {
                    self.volume.outgoing.notify();
                }
            }
            let mut state = self.volume.state.lock();
            if state.configuration.ballot() == self.ballot {
                state.quorum.acknowledge(self.number, ack.index, self.node.runtime.now());
                self.volume.release(&mut state);
                drop(state);
                self.volume.progress.notify();
            }
        }
    }

    /// The next batch that there is credit for or, after a tick without one, an empty frame.
    async fn next_frame(&self, flow: &Mutex<Flow>) -> Frame {
        let next_batch = self.volume.outgoing.wait_for(|| {
            let mut flow = flow.lock();
            let sent = flow.sent.filter(|_| flow.sent_bytes < flow.credit)?;
            let batch = self.volume.window.lock().after(sent).next().cloned()?;
            let header = batch.header();
            if header.ballot != self.ballot || header.previous.index != sent {
                return None;
            }
            (flow.sent, flow.sent_bytes) = (Some(header.last), flow.sent_bytes + batch.cost());
            Some(WireBatch::new(&batch))
        });
        let batch = timeout(&*self.node.runtime, self.node.tick(), next_batch).await;
        let state = self.volume.state.lock();
        let is_current = state.configuration.ballot() == self.ballot;
        let released = if is_current { state.quorum.released() } else { WriteIndex(0) };
        Frame { batch, released, checkpoint: self.node.store.last_checkpoint().0.index }
    }
}
