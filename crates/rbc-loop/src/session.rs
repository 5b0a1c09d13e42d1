//! Goes on with a FUSE connection that another process has begun.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use fuser::{Config, Filesystem, Session, SessionACL};
use rustix::io::{DupFlags, dup3};

/// `fuse_in_header` with the opcode `FUSE_INIT`, and `fuse_init_in` for version 7.31 without flags.
fn greeting() -> [[u8; 4]; 26] {
    let mut words = [0_u32; 26];
    (words[0], words[1], words[2], words[10], words[11]) = (26 * 4, 26, 1, 7, 31);
    words.map(u32::to_ne_bytes)
}

/// fuser begins each session with the kernel's greeting, which comes only once. So it is greeted on
/// a socket, whose descriptor then becomes `connection`.
#[allow(unsafe_code)]
pub(crate) fn resume<F: Filesystem>(
    files: F,
    connection: &OwnedFd,
    config: Config,
) -> io::Result<Session<F>> {
    let (kernel, socket) = UnixDatagram::pair()?;
    kernel.send(greeting().as_flattened())?;
    let session = Session::from_fd(files, socket.into(), SessionACL::Owner, config)?;
    // SAFETY: the descriptor is open and is never closed here. The session that owns it has no
    // thread yet, and finds an open file under that number afterwards too.
    let mut sessions =
        ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(session.as_fd().as_raw_fd()) });
    dup3(connection, &mut sessions, DupFlags::CLOEXEC)?;
    Ok(session)
}
