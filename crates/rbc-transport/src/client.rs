//! The calling side.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, stream};
use hyper_util::rt::TokioIo;
use rbc_node::{CatchUp, Consent, Frame, Network, Peer, PeerError, Probed, Timeouts, WireBatch};
use rbc_recovery::{Audit, NodeEntry, Reconfigure, Report, Settle};
use rbc_replication::Ack;
use rbc_store::PageRequest;
use rbc_types::{Ballot, Blocks, Digest, Identity, Reach, WriteIndex};
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

use crate::proto::node_client::NodeClient;
use crate::socket::connect;
use crate::tls::server_name;
use crate::wire::{Wire, decode, from_status};
use crate::{Credentials, FRAME_BYTES, KEEPALIVE, MAX_MESSAGE_BYTES, WINDOW_BYTES, proto};

pub struct GrpcNetwork {
    credentials: Credentials,
    addresses: BTreeMap<String, String>,
    timeout: Duration,
    /// Connections run here, whichever thread makes a call.
    runtime: tokio::runtime::Handle,
}

struct GrpcPeer(NodeClient<Channel>);

impl GrpcNetwork {
    /// `addresses` are `HOST:PORT` by node name. A connection that is silent for `timeout` is
    /// closed. Call this on the runtime that should carry the traffic.
    pub fn new(
        credentials: Credentials,
        addresses: BTreeMap<String, String>,
        timeout: Duration,
    ) -> Self {
        Self { credentials, addresses, timeout, runtime: tokio::runtime::Handle::current() }
    }
}

impl Network for GrpcNetwork {
    fn peer(&self, node: &NodeEntry) -> Arc<dyn Peer> {
        let address = node.locate(&self.addresses).cloned();
        // The record keeps nothing of a removed node, so a file from its time can pass for a newer one.
        let recorded = node.address.clone().filter(|it| Some(it) != address.as_ref());
        let (tls, name, limit) = (
            self.credentials.client.clone(),
            server_name(&node.name),
            Timeouts::new(self.timeout).probe,
        );
        let connector = tower::service_fn(move |_| {
            let (address, tls, name) = (address.clone(), tls.clone(), name.clone());
            let recorded = recorded.clone();
            async move {
                if let Some(recorded) = recorded
                    && let Ok(stream) =
                        connect(tls.clone(), name.clone(), &recorded, limit / 2).await
                {
                    return Ok(TokioIo::new(stream));
                }
                let address = address
                    .ok_or_else(|| io::Error::other("the configuration has no address for it"))?;
                let connected = connect(tls, name, &address, limit).await;
                connected.map(TokioIo::new).map_err(|error| {
                    io::Error::other(format!("cannot connect to {address}: {error}"))
                })
            }
        });
        let _entered = self.runtime.enter();
        let channel = Endpoint::from_static("http://rbc")
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(self.timeout)
            .keep_alive_while_idle(true)
            .connect_with_connector_lazy(connector);
        Arc::new(GrpcPeer(NodeClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)))
    }
}

fn reply<M>(response: Result<tonic::Response<M>, tonic::Status>) -> Result<M, PeerError> {
    response.map(tonic::Response::into_inner).map_err(from_status)
}

/// A function of its own, because inside `async fn` the compiler cannot prove the call `Send`.
fn open_stream(
    client: &mut NodeClient<Channel>,
    frames: impl Stream<Item = proto::Frame> + Send + 'static,
) -> BoxFuture<'_, Result<tonic::Response<tonic::Streaming<proto::Ack>>, tonic::Status>> {
    Box::pin(client.replicate(frames))
}

#[async_trait]
impl Peer for GrpcPeer {
    async fn probe(&self) -> Result<Probed, PeerError> {
        decode(reply(self.0.clone().probe(proto::Empty {}).await)?)
    }

    async fn promise(&self, ballot: Ballot) -> Result<Report, PeerError> {
        decode(reply(self.0.clone().promise(proto::PromiseRequest { ballot: ballot.0 }).await)?)
    }

    async fn settle(&self, request: Settle) -> Result<(Reach, Digest), PeerError> {
        decode(reply(self.0.clone().prepare(request.encode()).await)?)
    }

    async fn reconfigure(&self, request: Reconfigure) -> Result<(), PeerError> {
        reply(self.0.clone().reconfigure(request.encode()).await).map(drop)
    }

    async fn catch_up(&self, request: CatchUp) -> Result<(), PeerError> {
        reply(self.0.clone().catch_up(request.encode()).await).map(drop)
    }

    async fn replicate(
        &self,
        ballot: Ballot,
        to: Identity,
        frames: BoxStream<'static, Frame>,
    ) -> Result<BoxStream<'static, Result<Ack, PeerError>>, PeerError> {
        let hello = proto::Frame {
            hello: Some(proto::Hello { ballot: ballot.0, to: to.encode() }),
            ..Default::default()
        };
        let frames = frames.map(|frame| proto::Frame {
            hello: None,
            batch: frame.batch.encode(),
            released: frame.released.0,
            checkpoint: frame.checkpoint.0,
            journaled: frame.journaled.0,
            spare: frame.spare.encode(),
        });
        let (mut client, frames) = (self.0.clone(), stream::iter([hello]).chain(frames));
        let acks = reply(open_stream(&mut client, frames).await)?;
        Ok(acks.map(|ack| decode(ack.map_err(from_status)?)).boxed())
    }

    async fn batches(&self, after: WriteIndex) -> Result<Vec<WireBatch>, PeerError> {
        decode(
            reply(self.0.clone().batches(proto::BatchesRequest { after: after.0 }).await)?.batches,
        )
    }

    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, PeerError> {
        Ok(reply(self.0.clone().page(request.encode()).await)?.page)
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, PeerError> {
        Ok(reply(self.0.clone().blocks(proto::BlocksRequest { runs: runs.encode() }).await)?.data)
    }

    async fn resize(&self) -> Result<u64, PeerError> {
        Ok(reply(self.0.clone().resize(proto::Empty {}).await)?.blocks)
    }

    async fn audit(&self, request: Audit) -> Result<(), PeerError> {
        reply(self.0.clone().audit(request.encode()).await).map(drop)
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, PeerError> {
        match self.0.clone().verify(proto::BlocksRequest { runs: runs.encode() }).await {
            // An upgraded node has to rejoin a primary that is not upgraded yet.
            Err(status) if status.code() == Code::Unimplemented => Ok(true),
            response => Ok(reply(response)?.is_intact),
        }
    }

    async fn written(&self) -> Result<u64, PeerError> {
        Ok(reply(self.0.clone().written(proto::Empty {}).await)?.blocks)
    }

    async fn consent(&self, request: Consent) -> Result<(), PeerError> {
        reply(self.0.clone().consent(request.encode()).await).map(drop)
    }

    async fn hand_over(&self, to: String) -> Result<(), PeerError> {
        reply(self.0.clone().hand_over(proto::HandOverRequest { to }).await).map(drop)
    }

    async fn succeed(&self, ballot: Ballot, to: Identity) -> Result<(), PeerError> {
        let request = proto::Hello { ballot: ballot.0, to: to.encode() };
        reply(self.0.clone().succeed(request).await).map(drop)
    }

    async fn user(&self) -> Result<Option<String>, PeerError> {
        Ok(reply(self.0.clone().user(proto::Empty {}).await)?.user)
    }
}
