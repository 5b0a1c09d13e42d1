//! NBD connections that each seem to come from a new process, as an application's do after a crash.
//!
//! The server goes by the process that called `connect`, so a copy of this program does that.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, ExitCode};

use rbc_nbd::NbdClient;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::PATIENCE;

const VARIABLE: &str = "RBC_TEST_CONNECT";

pub(crate) fn connect(path: &Path) -> io::Result<NbdClient> {
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    path.metadata()?;
    let mut copy = Command::new(std::env::current_exe()?);
    match copy.env(VARIABLE, path).stdin(socket.try_clone()?).status()?.success() {
        true => NbdClient::over(UnixStream::from(socket), PATIENCE),
        false => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}

/// Connects standard input, if that is what this process was started for.
pub(crate) fn play() -> Option<ExitCode> {
    let address = SocketAddrUnix::new(std::env::var_os(VARIABLE)?).unwrap();
    Some(u8::from(rustix::net::connect(io::stdin(), &address).is_err()).into())
}
