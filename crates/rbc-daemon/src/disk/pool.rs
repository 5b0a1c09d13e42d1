//! Blocking system calls on tokio's thread pool: for kernels that forbid io_uring, and for what a
//! ring has left undone. They need no descriptor but the disk's.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rbc_types::Durability;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, ReadWriteFlags, pread, pwritev2};
use tokio::task::spawn_blocking;

use super::operation::{Operation, whole_blocks};

/// A disk that asks for another try for this long has failed.
const BUSY_PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Short counts in a row that may bring no whole block, as they do at the disk's end.
const MAX_FRUITLESS: usize = 3;
const BLKDISCARD: libc::Ioctl = libc::_IO(0x12, 119);

/// Carries out `operation`, of which `done` bytes are done already.
pub(super) async fn run(
    file: Arc<File>,
    mut operation: Operation,
    mut done: usize,
) -> io::Result<Operation> {
    let blocking = move || {
        let (bytes, mut fruitless) = (operation.bytes(), 0);
        while fruitless < MAX_FRUITLESS {
            let moved = while_busy(|| step(&file, &mut operation, done))?;
            if done + moved == bytes {
                return Ok(operation);
            }
            fruitless = if whole_blocks(moved) == 0 { fruitless + 1 } else { 0 };
            done += whole_blocks(moved);
        }
        Err(io::Error::other(format!("only {done} of {bytes} bytes were transferred")))
    };
    spawn_blocking(blocking).await?
}

pub(super) async fn discard(file: Arc<File>, offset: u64, length: u64) -> io::Result<()> {
    let blocking = move || {
        let is_device = file.metadata()?.file_type().is_block_device();
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match while_busy(|| match is_device {
            // A hole would have a device write zeros.
            true => discard_on_device(&file, [offset, length]),
            false => fallocate(&file, hole, offset, length),
        }) {
            Err(Errno::OPNOTSUPP | Errno::NOTTY | Errno::NOSYS) => Ok(()),
            outcome => Ok(outcome?),
        }
    };
    spawn_blocking(blocking).await?
}

#[allow(unsafe_code)]
fn discard_on_device(device: &File, range: [u64; 2]) -> Result<(), Errno> {
    // SAFETY: BLKDISCARD reads an offset and a length from the pointer, and keeps nothing.
    match unsafe { libc::ioctl(device.as_raw_fd(), BLKDISCARD, range.as_ptr()) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

fn step(file: &File, operation: &mut Operation, done: usize) -> Result<usize, Errno> {
    match operation {
        Operation::Read { offset, into } => pread(file, &mut into[done..], *offset + done as u64),
        Operation::Write { offset, data, durability } => {
            let flags = match durability {
                Durability::Synchronous => ReadWriteFlags::DSYNC,
                Durability::Cached => ReadWriteFlags::empty(),
            };
            pwritev2(file, &[IoSlice::new(&data[done..])], *offset + done as u64, flags)
        }
        Operation::Sync => rustix::fs::fdatasync(file).map(|()| 0),
    }
}

fn while_busy<T>(mut call: impl FnMut() -> Result<T, Errno>) -> Result<T, Errno> {
    let began = Instant::now();
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) if began.elapsed() < BUSY_PATIENCE => {
                std::thread::sleep(began.elapsed().min(LONGEST_PAUSE));
            }
            outcome => return outcome,
        }
    }
}
