//! One node's folder in the run directory, and Unix sockets that only their owner can use.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixListener;

/// `RUN_DIR/VOLUME@NODE`, so that several nodes and volumes can share a run directory.
#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

impl RunDir {
    pub fn new(root: &Path, volume: &str, node: &str) -> Self {
        Self(root.join(format!("{volume}@{node}")))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where a node that was started in the background logs.
    pub fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    pub(crate) fn control_socket(&self) -> PathBuf {
        self.0.join("control")
    }

    /// Creates the folder, and returns it by its canonical path.
    pub fn create(&self) -> io::Result<Self> {
        self.0.parent().map(fs::create_dir_all).transpose()?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        Ok(Self(self.0.canonicalize()?))
    }

    /// Whether a process runs as this node.
    pub fn is_locked(&self) -> bool {
        let file = File::open(self.0.join("lock"));
        file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Claims this node until the file is closed. `None` if another process has.
    pub(crate) async fn lock(&self) -> io::Result<Option<File>> {
        let file = File::create(self.0.join("lock"))?;
        // A process that was just killed, or `is_locked`, may hold it for a moment.
        for _ in 0..40 {
            match file.try_lock() {
                Ok(()) => return Ok(Some(file)),
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(None)
    }
}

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
pub(crate) fn listen(path: &Path) -> io::Result<UnixListener> {
    remove_dead_socket(path)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    with_short_path(path, |short| Ok(rustix::net::bind(&socket, &SocketAddrUnix::new(short)?)?))?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    rustix::net::listen(&socket, 128)?;
    UnixListener::from_std(socket.into())
}
