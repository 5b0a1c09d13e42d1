//! A backup's end of the batch stream.

use std::sync::Arc;

use futures::stream::{BoxStream, ReadyChunks};
use futures::{StreamExt, stream};
use rbc_replication::{Ack, Grant};
use rbc_types::Ballot;

use super::{Replica, Stream};
use crate::context::Context;
use crate::{Frame, PeerError};

/// Frames that have already arrived share one acknowledgement, up to this many.
const FRAMES_PER_ACK: usize = 16;

struct Following {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    stream: Stream,
    frames: ReadyChunks<BoxStream<'static, Frame>>,
    grant: Grant,
}

pub(crate) fn follow(
    cx: Arc<Context>,
    replica: Arc<Replica>,
    ballot: Ballot,
    frames: BoxStream<'static, Frame>,
) -> Result<BoxStream<'static, Result<Ack, PeerError>>, PeerError> {
    let (stream, frames) = (replica.begin_stream(ballot)?, frames.ready_chunks(FRAMES_PER_ACK));
    let answering = replica.answering.clone().try_read_owned();
    let following = Following { cx, replica, stream, frames, grant: Grant::default() };
    let acks = stream::unfold((Some(following), answering), |(following, answering)| async move {
        let mut following = following?;
        let ack = following.next_ack().await;
        let next = ack.is_ok().then_some(following);
        Some((ack, (next, answering)))
    });
    Ok(acks.boxed())
}

impl Following {
    async fn next_ack(&mut self) -> Result<Ack, PeerError> {
        let (cx, replica, stream) = (self.cx.clone(), &self.replica, self.stream);
        if self.grant.has_begun() {
            let room = self.grant.awaited_room(cx.store.buffer_bytes());
            tokio::select! {
                biased;
                frames = self.frames.next() => {
                    for frame in frames.ok_or_else(|| PeerError::Unreachable("the stream has ended".into()))? {
                        self.take(frame).await?;
                    }
                }
                () = cx.changed.wait_until(|| replica.received(stream).is_err()) => {}
                _ = cx.store.room(room.unwrap_or_default()), if room.is_some() => {}
            }
        }
        cx.store.can_follow()?;
        Ok(self.grant.acknowledge(
            self.replica.received(stream)?,
            cx.journaled(stream.ballot),
            cx.store.free_bytes(),
        ))
    }

    async fn take(&mut self, mut frame: Frame) -> Result<(), PeerError> {
        self.cx.sightings.note(None, self.stream.ballot, frame.journaled);
        let batch = frame.batch.take().map(|batch| batch.verify(&self.cx.keys)).transpose()?;
        if let Some(batch) = &batch {
            // Credit has made room already, unless repairs took it.
            self.cx.store.room(1).await?;
            self.grant.receive(batch);
        }
        self.replica.take(self.stream, batch, &frame)
    }
}
