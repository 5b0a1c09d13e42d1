//! Metrics and health over plain HTTP. Anyone may ask, so everything is limited.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use rbc_node::State;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::instance::Instance;
use crate::metrics;
use crate::status::DaemonStatus;
use crate::timed::Timings;

/// Further connections wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// For the request and its answer. A connection carries one.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
/// A status asks the ledger and every node, so requests share one for this long.
const STATUS_LIFETIME: Duration = Duration::from_millis(500);

struct Endpoint {
    instance: Arc<Instance>,
    timings: Timings,
    started: SystemTime,
    latest: Mutex<Option<(Instant, DaemonStatus)>>,
}

pub(crate) async fn serve(listener: TcpListener, instance: Arc<Instance>, timings: Timings) {
    let started = SystemTime::now();
    let endpoint = Arc::new(Endpoint { instance, timings, started, latest: Mutex::default() });
    let converse = |socket| timeout(CONNECTION_TIMEOUT, endpoint.clone().converse(socket));
    rbc_types::serve_connections(MAX_CONNECTIONS, || listener.accept(), converse).await;
}

impl Endpoint {
    async fn converse(self: Arc<Self>, socket: TcpStream) {
        let this = &*self;
        let service = service_fn(|request: hyper::Request<_>| async move {
            let (code, text) = this.answer(request.uri()).await;
            let mut response = Response::new(text);
            *response.status_mut() = code;
            let kind = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
            response.headers_mut().insert(CONTENT_TYPE, kind);
            Ok::<_, Infallible>(response)
        });
        let mut server = http1::Builder::new();
        server.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
        server.serve_connection(TokioIo::new(socket), service).await.ok();
    }

    async fn answer(&self, uri: &Uri) -> (StatusCode, String) {
        let verdict = |holds| match holds {
            true => (StatusCode::OK, "yes\n".to_owned()),
            false => (StatusCode::SERVICE_UNAVAILABLE, "no; see `rbc status`\n".to_owned()),
        };
        match uri.path() {
            // A restart cures nothing else, and costs what only this process remembers.
            "/livez" => verdict(true),
            "/primary" => verdict(self.instance.is_serving()),
            "/readyz" => verdict(self.status().await.ready),
            "/healthz" => {
                let status = self.status().await.node;
                verdict(status.state == State::Protected && status.has_sound_ledger())
            }
            "/metrics" => {
                match metrics::render(&self.status().await, &self.timings, self.started) {
                    Ok(text) => (StatusCode::OK, text),
                    Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
                }
            }
            _ => (
                StatusCode::NOT_FOUND,
                "try /metrics, /healthz, /readyz, /livez or /primary\n".to_owned(),
            ),
        }
    }

    async fn status(&self) -> DaemonStatus {
        let mut latest = self.latest.lock().await;
        match &*latest {
            Some((at, status)) if at.elapsed() < STATUS_LIFETIME => status.clone(),
            _ => {
                let status = self.instance.status().await;
                latest.insert((Instant::now(), status)).1.clone()
            }
        }
    }
}
