//! A backup's end of the batch stream.

use std::sync::Arc;

use futures::stream::{BoxStream, ReadyChunks};
use futures::{StreamExt, stream};
use rbc_crypto::Batch;
use rbc_types::Ballot;

use crate::node::NodeState;
use crate::{Ack, Frame, Node, PeerError};

/// Frames that have already arrived share one acknowledgement, up to this many.
const FRAMES_PER_ACK: usize = 16;
/// While credit is short, each time this much more is free is worth an acknowledgement of its own,
/// or a quarter of a smaller buffer.
const CREDIT_STEP_BYTES: u64 = 2 << 20;

struct Following {
    node: Arc<Node>,
    ballot: Ballot,
    stream: u64,
    frames: ReadyChunks<BoxStream<'static, Frame>>,
    received_bytes: u64,
    /// The room that the last acknowledgement granted. `None` before the first.
    granted: Option<u64>,
}

impl Node {
    pub(crate) fn follow(
        self: &Arc<Self>,
        ballot: Ballot,
        frames: BoxStream<'static, Frame>,
    ) -> Result<BoxStream<'static, Result<Ack, PeerError>>, PeerError> {
        let stream = {
            let mut state = self.state.lock();
            state.acceptor.follows(ballot)?;
            state.stream += 1;
            state.stream
        };
        self.changed.notify();
        let frames = frames.ready_chunks(FRAMES_PER_ACK);
        let following = Following {
            node: self.clone(),
            ballot,
            stream,
            frames,
            received_bytes: 0,
            granted: None,
        };
        let acks = stream::unfold(Some(following), |following| async move {
            let mut following = following?;
            let ack = following.next_ack().await;
            let next = ack.is_ok().then_some(following);
            Some((ack, next))
        });
        Ok(acks.boxed())
    }

    /// Adds a batch to the store, and keeps it for members that may lack it. The caller holds the
    /// node's lock, so that no promise comes between its check and this.
    pub(crate) fn take_batch(
        &self,
        _locked: &NodeState,
        batch: Arc<Batch>,
    ) -> Result<(), PeerError> {
        if batch.header().opens_from.is_some() {
            return Err(PeerError::Refused("an opening batch came outside a ballot".into()));
        }
        self.store.apply(batch.clone())?;
        self.window.lock().push(batch);
        Ok(())
    }
}

impl Following {
    async fn next_ack(&mut self) -> Result<Ack, PeerError> {
        let node = self.node.clone();
        if let Some(granted) = self.granted {
            let (ballot, stream) = (self.ballot, self.stream);
            let is_short = granted < node.store.buffer_bytes() / 2;
            tokio::select! {
                biased;
                frames = self.frames.next() => {
                    for frame in frames.ok_or_else(|| PeerError::Unreachable("the stream has ended".into()))? {
                        self.take(frame).await?;
                    }
                }
                () = node.changed.wait_until(|| check(&node.state.lock(), ballot, stream).is_err()) => {}
                _ = node.store.room(granted + CREDIT_STEP_BYTES.min(node.store.buffer_bytes() / 4)), if is_short => {}
            }
        }
        node.store.can_follow()?;
        let state = node.state.lock();
        check(&state, self.ballot, self.stream)?;
        let free = node.store.free_bytes();
        self.granted = Some(free);
        Ok(Ack {
            index: node.store.standing().head.position.index,
            credit: self.received_bytes + free,
        })
    }

    async fn take(&mut self, frame: Frame) -> Result<(), PeerError> {
        let node = &self.node;
        let batch = frame.batch.map(|batch| batch.verify(&node.keys)).transpose()?;
        if batch.is_some() {
            // Credit has made room already, unless repairs took it.
            node.store.room(1).await?;
        }
        let state = node.state.lock();
        check(&state, self.ballot, self.stream)?;
        node.window.lock().release(frame.released);
        node.store.keep_checkpoint(Some(frame.checkpoint));
        let Some(batch) = batch else { return Ok(()) };
        if batch.header().ballot != self.ballot {
            return Err(PeerError::Refused("a batch of another ballot came on this stream".into()));
        }
        self.received_bytes += batch.cost();
        node.take_batch(&state, batch)
    }
}

fn check(state: &NodeState, ballot: Ballot, stream: u64) -> Result<(), PeerError> {
    state.acceptor.follows(ballot)?;
    if state.stream == stream {
        Ok(())
    } else {
        Err(PeerError::Unreachable("a newer stream has replaced this one".into()))
    }
}
