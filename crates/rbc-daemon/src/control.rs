//! The control socket: one line of JSON in, one line of JSON out.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;

use crate::instance::Instance;
use crate::request::{self, AnyRequest, Attach, Grow, Recover, Request, Scrubbed, Takeover};
use crate::run_dir::RunDir;
use crate::socket::with_short_path;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Asks a running node. The outer error means that it did not answer within `limit`.
pub fn call<R: Request>(
    run_dir: &RunDir,
    request: R,
    limit: Option<Duration>,
) -> io::Result<Result<R::Reply, String>> {
    let mut socket =
        with_short_path(&run_dir.control_socket(), |short| UnixStream::connect(short))?;
    socket.set_read_timeout(limit)?;
    writeln!(socket, "{}", serde_json::to_string(&request.into())?)?;
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

pub(crate) async fn serve(listener: UnixListener, instance: Arc<Instance>) {
    let converse = |socket| answer(socket, instance.clone());
    rbc_types::serve_connections(MAX_CONNECTIONS, || listener.accept(), converse).await;
}

async fn answer(mut socket: tokio::net::UnixStream, instance: Arc<Instance>) -> io::Result<()> {
    let mut line = String::new();
    let mut reader = tokio::io::BufReader::new((&mut socket).take(MAX_REQUEST_BYTES));
    tokio::time::timeout(REQUEST_TIMEOUT, reader.read_line(&mut line)).await??;
    let reply = match serde_json::from_str(&line) {
        Ok(request) => handle(&instance, request).await,
        Err(error) => Err(format!(
            "the running node does not know this request ({error}); restart it with this version of rbc"
        )),
    };
    socket.write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes()).await
}

async fn handle(instance: &Arc<Instance>, request: AnyRequest) -> Result<Value, String> {
    match request {
        AnyRequest::Status => reply::<request::Status>(instance.status().await),
        AnyRequest::Detach => instance.detach().await.and_then(reply::<request::Detach>),
        AnyRequest::Attach(it) => instance.attach(it.takeover, it.via).and_then(reply::<Attach>),
        AnyRequest::Takeover(it) => {
            instance.set_takeover(it.wanted);
            reply::<Takeover>(())
        }
        AnyRequest::Scrub => match instance.node()?.scrub().await {
            Ok(damaged) => reply::<request::Scrub>(Scrubbed(damaged)),
            Err(error) => Err(format!("cannot scrub: {error}")),
        },
        AnyRequest::Recover(Recover { token, terms }) => reply::<Recover>(match token {
            None => instance.node()?.outage(&terms).await?,
            Some(token) => instance.node()?.accept_rollback(&terms, &token).await?,
        }),
        AnyRequest::Grow(it) => reply::<Grow>(instance.grow(it.blocks).await?),
    }
}

fn reply<R: Request>(reply: R::Reply) -> Result<Value, String> {
    serde_json::to_value(reply).map_err(|error| error.to_string())
}
