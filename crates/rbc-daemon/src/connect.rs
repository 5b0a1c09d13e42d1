//! A command's side of the control socket.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::io::AsyncBufReadExt;

use crate::frames::{self, Incoming, Outgoing};
use crate::request::Request;
use crate::run_dir::RunDir;
use crate::socket::with_short_path;

/// Asks a running node. The outer error means that it did not answer within `limit`.
pub fn call<R: Request>(
    run_dir: &RunDir,
    request: R,
    limit: Option<Duration>,
) -> io::Result<Result<R::Reply, String>> {
    let socket = ask(run_dir, request)?;
    socket.set_read_timeout(limit)?;
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// The same for a request that frames follow.
pub(crate) async fn converse(
    run_dir: &RunDir,
    request: impl Request<Reply = ()>,
) -> io::Result<Result<(Incoming, Outgoing), String>> {
    let socket = ask(run_dir, request)?;
    socket.set_nonblocking(true)?;
    let (mut incoming, outgoing) = frames::split(socket.try_into()?);
    let mut line = String::new();
    incoming.0.read_line(&mut line).await?;
    let reply: Result<(), String> = serde_json::from_str(&line)?;
    Ok(reply.map(|()| (incoming, outgoing)))
}

fn ask(run_dir: &RunDir, request: impl Request) -> io::Result<UnixStream> {
    let mut socket =
        with_short_path(&run_dir.control_socket(), |short| UnixStream::connect(short))?;
    writeln!(socket, "{}", serde_json::to_string(&request.into())?)?;
    Ok(socket)
}
