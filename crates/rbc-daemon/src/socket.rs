//! Listeners: TCP ports, and Unix sockets that only their owner can use.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{TcpListener, UnixListener};

use crate::error::StartError;

/// Runs `work` with a short name for `path`, because a socket's address has at most 107 bytes.
pub(crate) fn with_short_path<T>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let folder = File::open(folder)?;
    work(&Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
}

/// Checks that `path` is free, or a socket that nobody listens on any more.
pub(crate) fn check_socket_path(path: &Path) -> io::Result<()> {
    match with_short_path(path, |short| Ok(short.symlink_metadata()))? {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
        Ok(found) if !found.file_type().is_socket() => {
            Err(io::Error::other("a file that is not a socket is in the way"))
        }
        Ok(_) => match with_short_path(path, |short| UnixStream::connect(short)) {
            Ok(_) => Err(io::Error::other("another process is listening there")),
            Err(_) => Ok(()),
        },
    }
}

/// Frees `path`, unless something other than a dead socket is there.
pub(crate) fn remove_dead_socket(path: &Path) -> io::Result<()> {
    check_socket_path(path)?;
    fs::remove_file(path).ok();
    Ok(())
}

/// Listens at `path`. Nobody can connect before it has mode 0600.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    remove_dead_socket(path)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    with_short_path(path, |short| Ok(rustix::net::bind(&socket, &SocketAddrUnix::new(short)?)?))?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    rustix::net::listen(&socket, 128)?;
    UnixListener::from_std(socket.into())
}

pub(crate) async fn bind(address: &str) -> Result<TcpListener, StartError> {
    TcpListener::bind(address).await.map_err(|error| StartError::Listen(address.to_owned(), error))
}
