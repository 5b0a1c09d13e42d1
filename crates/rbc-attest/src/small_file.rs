//! Reading a file that the operator has named, and that may be a disk or a pipe by mistake.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};

/// How long a named pipe may be without a writer. One that has come may take its time.
const PIPE_PATIENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(20);

/// All of a file or a pipe, or an error if it has over `limit` bytes.
pub fn read_small_file(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    // A plain open would wait for ever for a pipe's writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    let is_pipe = file.metadata()?.file_type().is_fifo();
    let deadline = Instant::now() + PIPE_PATIENCE;
    loop {
        let bytes = read_at_most(&file, limit)?;
        if !is_pipe || !bytes.is_empty() {
            return Ok(bytes);
        } else if Instant::now() >= deadline {
            let seconds = PIPE_PATIENCE.as_secs();
            return Err(io::Error::new(
                ErrorKind::TimedOut,
                format!("it is a pipe, and nothing wrote to it within {seconds} s"),
            ));
        }
        std::thread::sleep(POLL);
    }
}

/// All of `source`, or an error if it has over `limit` bytes.
pub fn read_at_most(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::new(
            ErrorKind::FileTooLarge,
            format!("it is over the limit of {} KiB, so it must be something else", limit >> 10),
        ));
    }
    Ok(bytes)
}
