//! The control socket: one line of JSON in, one line of JSON out.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rbc_node::Terms;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;

use crate::RunDir;
use crate::daemon::Daemon;
use crate::socket::with_short_path;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Each says what it returns.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// [`crate::DaemonStatus`].
    Status,
    /// Nothing, once the node has stopped.
    Detach,
    /// Nothing. With `via`, a device that does not exist yet will be of that kind.
    Attach { takeover: bool, via: Option<String> },
    /// Nothing. A takeover lapses unless it is renewed, so that none outlives its `rbc attach`.
    Takeover { wanted: bool },
    /// The number of blocks that remain damaged.
    Scrub,
    /// [`rbc_node::Outage`].
    Recover {
        token: Option<String>,
        #[serde(default)]
        terms: Terms,
    },
    /// The new size in blocks, and whether the device shows it already.
    Grow { blocks: Option<u64> },
}

/// Asks a running node. The outer error means that it did not answer within `limit`.
pub fn call<T: DeserializeOwned>(
    run_dir: &RunDir,
    request: &Request,
    limit: Option<Duration>,
) -> io::Result<Result<T, String>> {
    let mut socket =
        with_short_path(&run_dir.control_socket(), |short| UnixStream::connect(short))?;
    socket.set_read_timeout(limit)?;
    writeln!(socket, "{}", serde_json::to_string(request)?)?;
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

pub(crate) async fn serve(listener: UnixListener, daemon: Arc<Daemon>) {
    let converse = |socket| answer(socket, daemon.clone());
    rbc_types::serve_connections(MAX_CONNECTIONS, || listener.accept(), converse).await;
}

async fn answer(mut socket: tokio::net::UnixStream, daemon: Arc<Daemon>) -> io::Result<()> {
    let mut line = String::new();
    let mut reader = tokio::io::BufReader::new((&mut socket).take(MAX_REQUEST_BYTES));
    tokio::time::timeout(REQUEST_TIMEOUT, reader.read_line(&mut line)).await??;
    let reply = match serde_json::from_str(&line) {
        Ok(request) => daemon.handle(request).await,
        Err(error) => Err(format!(
            "the running node does not know this request ({error}); restart it with this version of rbc"
        )),
    };
    socket.write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes()).await
}
