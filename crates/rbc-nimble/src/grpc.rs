//! Endorsers over gRPC. There is no TLS: only hashes travel, and all that counts is signed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rbc_endorser::PublicKey;
use rbc_ledger::{LONGEST_PATIENCE, Line};
use rbc_types::{Mutex, root_cause, serve_connections};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::timeout;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

use crate::proto::Envelope;
use crate::proto::endorser_client::EndorserClient;
use crate::proto::endorser_server::{Endorser, EndorserServer};
use crate::{Answer, Evidence, Failure, Network, Request, Seat};

/// A call's limits, in bytes and in time. A state has 72 bytes for each ledger.
const CALL: (usize, Duration) = (64 << 10, LONGEST_PATIENCE);
const TRANSFER: (usize, Duration) = (256 << 20, Duration::from_secs(30));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a call waits for a report. It is less than any caller waits, so that each learns why.
const REPORT_PATIENCE: Duration = Duration::from_millis(1500);
/// Further transfers wait. Each counts until its answer has been sent, or its connection closed
/// for not taking that in time.
const MAX_TRANSFERS: usize = 3;
const WINDOW_BYTES: u32 = 1 << 20;
/// Further connections wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 512;
const MAX_CALLS_PER_CONNECTION: u32 = 64;
/// A connection is closed when it has made no call for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// A coordinator fails further calls to an endorser at once, while this many await its answer.
const MAX_PENDING_CALLS: usize = 4096;
/// Connections that a coordinator keeps. Past this many it starts afresh.
const MAX_LINKS: usize = 64;

/// Connects when it is used. Use it on one tokio runtime.
#[derive(Default)]
pub struct GrpcNetwork(Mutex<BTreeMap<String, Arc<Link>>>);

struct Link {
    line: Line<Channel>,
    pending: Semaphore,
}

impl GrpcNetwork {
    fn link(&self, address: &str) -> Result<Arc<Link>, String> {
        let mut links = self.0.lock();
        if let Some(link) = links.get(address) {
            return Ok(link.clone());
        }
        let endpoint = Endpoint::from_shared(format!("http://{address}"))
            .map_err(|_| "that is not HOST:PORT")?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(CONNECT_TIMEOUT)
            .keep_alive_timeout(TRANSFER.1 / 3);
        if links.len() >= MAX_LINKS {
            links.clear();
        }
        let line = Line::new(move || endpoint.connect_lazy());
        let link = Arc::new(Link { line, pending: Semaphore::new(MAX_PENDING_CALLS) });
        Ok(links.entry(address.to_owned()).or_insert(link).clone())
    }

    async fn exchange(
        &self,
        address: &str,
        to: PublicKey,
        request: &Request,
    ) -> Result<Vec<u8>, String> {
        let link = self.link(address)?;
        let _pending = link.pending.try_acquire().map_err(|_| "it is far behind")?;
        let (bytes, at_least) =
            if request.is_large() { TRANSFER } else { (CALL.0, Duration::ZERO) };
        let envelope = Envelope { to: to.0.to_vec(), body: encode(request) };
        let call = |channel| async move {
            let mut client = EndorserClient::new(channel).max_decoding_message_size(bytes);
            if request.is_large() {
                client.transfer(envelope).await
            } else {
                client.call(envelope).await
            }
        };
        let answer = link.line.call(at_least, call).await.ok_or("it does not answer")?;
        Ok(answer.map_err(|status| root_cause(&status))?.into_inner().body)
    }
}

#[async_trait]
impl Network for GrpcNetwork {
    async fn call(
        &self,
        address: &str,
        to: PublicKey,
        request: &Request,
    ) -> Result<Answer, Failure> {
        let body = self.exchange(address, to, request).await.map_err(Failure::Unavailable)?;
        let garbled = |_| Failure::Unavailable("its answer is garbled, or from a newer rbc".into());
        borsh::from_slice(&body).map_err(garbled)?
    }
}

struct Server {
    seat: Mutex<Seat>,
    evidence: Evidence,
    transfers: Arc<Semaphore>,
}

type Turn = mpsc::Sender<()>;

/// Part of an answer, which keeps its transfer's turn for as long as it is in memory.
struct Unsent {
    bytes: Bytes,
    _turn: Turn,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Serves `seat` to anyone, for ever.
pub async fn serve(listener: TcpListener, seat: Seat, evidence: Evidence) {
    let server = Arc::new(Server::new(seat, evidence));
    serve_connections(
        MAX_CONNECTIONS,
        || listener.accept(),
        |socket| server.clone().converse(socket),
    )
    .await;
}

impl Server {
    fn new(seat: Seat, evidence: Evidence) -> Self {
        Self { seat: Mutex::new(seat), evidence, transfers: Semaphore::new(MAX_TRANSFERS).into() }
    }

    async fn converse(self: Arc<Self>, socket: TcpStream) {
        socket.set_nodelay(true).ok();
        let (called, stalled) = (Notify::new(), Arc::new(Notify::new()));
        let service =
            hyper::service::service_fn(|request: hyper::Request<hyper::body::Incoming>| {
                called.notify_one();
                let is_large = request.uri().path().ends_with("/Transfer");
                let (bytes, patience) = if is_large { TRANSFER } else { CALL };
                let (server, stalled) = (self.clone(), stalled.clone());
                let service =
                    EndorserServer::from_arc(self.clone()).max_decoding_message_size(bytes);
                timeout(patience, async move {
                    let turn = if is_large { server.take_turn(stalled).await } else { None };
                    let Ok(response) = service.oneshot(request).await;
                    let hold = move |bytes| match turn.clone() {
                        Some(_turn) => Bytes::from_owner(Unsent { bytes, _turn }),
                        None => bytes,
                    };
                    response.map(|body| body.map_frame(move |frame| frame.map_data(&hold)))
                })
            });
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES);
        tokio::select! {
            _ = http.serve_connection(TokioIo::new(socket), service) => {}
            () = async { while timeout(IDLE_TIMEOUT, called.notified()).await.is_ok() {} } => {}
            () = stalled.notified() => {}
        }
    }

    /// Waits for a transfer's turn, which lasts until the result is dropped or its time is up.
    async fn take_turn(&self, stalled: Arc<Notify>) -> Option<Turn> {
        let permit = self.transfers.clone().acquire_owned().await.ok()?;
        let (turn, mut ended) = mpsc::channel(1);
        tokio::spawn(async move {
            if timeout(TRANSFER.1, ended.recv()).await.is_err() {
                stalled.notify_one();
            }
            drop(permit);
        });
        Some(turn)
    }

    async fn answer(
        &self,
        envelope: Envelope,
        is_large: bool,
    ) -> Result<tonic::Response<Envelope>, Status> {
        let to = envelope.to.try_into().ok().map(PublicKey);
        let request = borsh::from_slice::<Request>(&envelope.body).ok();
        let (to, request) =
            to.zip(request.filter(|request| request.is_large() == is_large)).ok_or_else(|| {
                Status::invalid_argument("the request is garbled, or needs a newer endorser")
            })?;
        let is_enlistment = matches!(request, Request::Enlist(_));
        let mut answer = self.seat.lock().handle(to, request);
        if let Ok(Answer::Key(key, _)) = answer {
            let late = "it is waiting for its report, which the host can delay; try again";
            let evidence = timeout(REPORT_PATIENCE, self.evidence.fetch(key)).await;
            let evidence = evidence.unwrap_or_else(|_| Err(late.into()));
            answer = evidence.map(|it| Answer::Key(key, it)).map_err(Failure::Unavailable);
        } else if is_enlistment && answer.is_ok() {
            // So that it is ready for the next replacement.
            let next = self.seat.lock().offer();
            drop(self.evidence.fetch(next));
        }
        Ok(Envelope { to: Vec::new(), body: encode(&answer) }.into())
    }
}

#[async_trait]
impl Endorser for Server {
    async fn call(
        &self,
        request: tonic::Request<Envelope>,
    ) -> Result<tonic::Response<Envelope>, Status> {
        self.answer(request.into_inner(), false).await
    }

    async fn transfer(
        &self,
        request: tonic::Request<Envelope>,
    ) -> Result<tonic::Response<Envelope>, Status> {
        self.answer(request.into_inner(), true).await
    }
}

fn encode(message: &impl borsh::BorshSerialize) -> Vec<u8> {
    borsh::to_vec(message).expect("nothing here has 2^32 items")
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_transfer_waits_until_another_ends_or_is_cut_off() {
        let server = Server::new(Seat::default(), Evidence::new(|_| Ok(None)));
        let (began, stalled) = (Instant::now(), Arc::new(Notify::new()));
        let mut turns = Vec::new();
        for _ in 0..MAX_TRANSFERS {
            turns.push(server.take_turn(stalled.clone()).await);
        }
        turns.pop();
        turns.push(server.take_turn(stalled.clone()).await);
        assert!(began.elapsed().is_zero() && stalled.notified().now_or_never().is_none());

        assert!(server.take_turn(Arc::default()).await.is_some());
        assert!(began.elapsed() >= TRANSFER.1 && stalled.notified().now_or_never().is_some());
    }
}
