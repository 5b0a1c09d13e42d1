//! The serving side.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, future};
use rbc_node::{Frame, Peer, PeerError};
use rbc_types::{Ballot, WriteIndex};
use tokio::net::TcpListener;
use tonic::{Request, Response, Status, Streaming};

use crate::proto::node_server::{Node, NodeServer};
use crate::socket::accept;
use crate::wire::{Wire, decode, to_status};
use crate::{Credentials, FRAME_BYTES, KEEPALIVE, MAX_MESSAGE_BYTES, WINDOW_BYTES, proto};

/// Calls in progress on one connection. A tree comparison has up to 128.
const MAX_CALLS: u32 = 512;

struct Service(Arc<dyn Peer>);

/// Serves `node` to every process that proves it has the volume key. A connection gets `timeout`
/// to do so, and is closed after being silent for as long.
pub async fn serve(
    listener: TcpListener,
    credentials: Credentials,
    node: Arc<dyn Peer>,
    timeout: Duration,
) {
    let connections = accept(listener, credentials.server, timeout).map(Ok::<_, Infallible>);
    let served = tonic::transport::Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(MAX_CALLS)
        // A primary takes back the reads that this node is late for, and may do so for all at once.
        .http2_max_pending_accept_reset_streams(Some(MAX_CALLS as usize))
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_keepalive_timeout(Some(timeout))
        .serve_with_incoming(
            NodeServer::new(Service(node)).max_decoding_message_size(MAX_MESSAGE_BYTES),
            connections,
        );
    if let Err(error) = served.await {
        tracing::error!("this node no longer accepts connections: {error}; restart it");
    }
}

fn argument<T: Wire<M>, M>(message: M) -> Result<T, Status> {
    decode(message).map_err(to_status)
}

fn respond<T, M>(
    result: Result<T, PeerError>,
    encode: impl FnOnce(T) -> M,
) -> Result<Response<M>, Status> {
    result.map(encode).map(Response::new).map_err(to_status)
}

#[tonic::async_trait]
impl Node for Service {
    type ReplicateStream = BoxStream<'static, Result<proto::Ack, Status>>;

    async fn probe(&self, _: Request<proto::Empty>) -> Result<Response<proto::Probed>, Status> {
        respond(self.0.probe().await, Wire::encode)
    }

    async fn promise(
        &self,
        request: Request<proto::PromiseRequest>,
    ) -> Result<Response<proto::Report>, Status> {
        respond(self.0.promise(Ballot(request.get_ref().ballot)).await, Wire::encode)
    }

    async fn prepare(
        &self,
        request: Request<proto::SettleRequest>,
    ) -> Result<Response<proto::Settled>, Status> {
        respond(self.0.settle(argument(request.into_inner())?).await, Wire::encode)
    }

    async fn reconfigure(
        &self,
        request: Request<proto::ReconfigureRequest>,
    ) -> Result<Response<proto::Empty>, Status> {
        respond(self.0.reconfigure(argument(request.into_inner())?).await, |()| proto::Empty {})
    }

    async fn catch_up(
        &self,
        request: Request<proto::CatchUpRequest>,
    ) -> Result<Response<proto::Empty>, Status> {
        respond(self.0.catch_up(argument(request.into_inner())?).await, |()| proto::Empty {})
    }

    async fn replicate(
        &self,
        request: Request<Streaming<proto::Frame>>,
    ) -> Result<Response<Self::ReplicateStream>, Status> {
        let mut frames = request.into_inner();
        let hello = frames.message().await?.and_then(|first| first.hello);
        let hello = hello
            .ok_or_else(|| Status::failed_precondition("the stream did not begin with a hello"))?;
        // A broken stream just ends: the primary resumes after what was acknowledged.
        let frames = frames.scan((), |(), frame| {
            let decoded = |frame: proto::Frame| {
                Some(Frame {
                    batch: Wire::decode(frame.batch)?,
                    released: WriteIndex(frame.released),
                    checkpoint: WriteIndex(frame.checkpoint),
                    journaled: WriteIndex(frame.journaled),
                    spare: Wire::decode(frame.spare)?,
                })
            };
            future::ready(frame.ok().and_then(decoded))
        });
        let acks =
            self.0.replicate(Ballot(hello.ballot), argument(hello.to)?, frames.boxed()).await;
        respond(acks, |acks| acks.map(|ack| ack.map(Wire::encode).map_err(to_status)).boxed())
    }

    async fn batches(
        &self,
        request: Request<proto::BatchesRequest>,
    ) -> Result<Response<proto::BatchList>, Status> {
        respond(self.0.batches(WriteIndex(request.get_ref().after)).await, |batches| {
            proto::BatchList { batches: batches.encode() }
        })
    }

    async fn page(
        &self,
        request: Request<proto::PageRequest>,
    ) -> Result<Response<proto::PageReply>, Status> {
        respond(self.0.page(argument(request.into_inner())?).await, |page| proto::PageReply {
            page,
        })
    }

    async fn blocks(
        &self,
        request: Request<proto::BlocksRequest>,
    ) -> Result<Response<proto::BlocksReply>, Status> {
        respond(self.0.blocks(argument(request.into_inner().runs)?).await, |data| {
            proto::BlocksReply { data }
        })
    }

    async fn resize(&self, _: Request<proto::Empty>) -> Result<Response<proto::Capacity>, Status> {
        respond(self.0.resize().await, |blocks| proto::Capacity { blocks })
    }

    async fn audit(
        &self,
        request: Request<proto::AuditRequest>,
    ) -> Result<Response<proto::Empty>, Status> {
        respond(self.0.audit(argument(request.into_inner())?).await, |()| proto::Empty {})
    }

    async fn verify(
        &self,
        request: Request<proto::BlocksRequest>,
    ) -> Result<Response<proto::Verified>, Status> {
        let verified = self.0.verify(argument(request.into_inner().runs)?).await;
        respond(verified, |is_intact| proto::Verified { is_intact })
    }

    async fn written(&self, _: Request<proto::Empty>) -> Result<Response<proto::Capacity>, Status> {
        respond(self.0.written().await, |blocks| proto::Capacity { blocks })
    }

    async fn consent(
        &self,
        request: Request<proto::ConsentRequest>,
    ) -> Result<Response<proto::Empty>, Status> {
        respond(self.0.consent(argument(request.into_inner())?).await, |()| proto::Empty {})
    }

    async fn hand_over(
        &self,
        request: Request<proto::HandOverRequest>,
    ) -> Result<Response<proto::Empty>, Status> {
        respond(self.0.hand_over(request.into_inner().to).await, |()| proto::Empty {})
    }

    async fn succeed(
        &self,
        request: Request<proto::Hello>,
    ) -> Result<Response<proto::Empty>, Status> {
        let proto::Hello { ballot, to } = request.into_inner();
        respond(self.0.succeed(Ballot(ballot), argument(to)?).await, |()| proto::Empty {})
    }

    async fn user(&self, _: Request<proto::Empty>) -> Result<Response<proto::UserReply>, Status> {
        respond(self.0.user().await, |user| proto::UserReply { user })
    }
}
