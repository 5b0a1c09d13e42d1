//! Blocking system calls on a pool of threads: for kernels that forbid io_uring, and for what a
//! ring has left undone. They need no descriptor but the disk's.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rbc_types::{BLOCK, Durability};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, ReadWriteFlags, pread, pwritev2};
use tokio::runtime::{Builder, Runtime};

use super::operation::Operation;

/// A disk that asks for another try for this long has failed.
const BUSY_PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Short counts in a row that may bring no whole block, as they do at the disk's end.
const MAX_FRUITLESS: usize = 2;
/// Further requests wait, and their callers limit how many.
const MAX_THREADS: usize = 512;
const BLKDISCARD: libc::Ioctl = libc::_IO(0x12, 119);

/// They serve every other thread, and outlive it. None ends, so that requests wait for those that
/// there are when the system refuses another.
static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut threads = Builder::new_current_thread();
    threads.thread_name("rbc-disk").max_blocking_threads(MAX_THREADS);
    threads.thread_keep_alive(Duration::MAX).build().expect("it opens nothing")
});

/// Starts the first thread.
pub(super) async fn prepare() -> io::Result<()> {
    Ok(THREADS.spawn_blocking(|| ()).await?)
}

/// Carries out `operation`, or the rest of it after a `short_count`.
pub(super) async fn run(
    file: Arc<File>,
    mut operation: Operation,
    mut short_count: Option<usize>,
) -> io::Result<Operation> {
    let blocking = move || {
        let (bytes, mut done, mut fruitless) = (operation.bytes(), 0, 0);
        while fruitless < MAX_FRUITLESS {
            let moved = match short_count.take() {
                Some(moved) => moved,
                None => while_busy(|| step(&file, &mut operation, done))?,
            };
            if done + moved == bytes {
                return Ok(operation);
            }
            fruitless = if moved < BLOCK { fruitless + 1 } else { 0 };
            // `O_DIRECT` cannot go on from within a block.
            done += moved - moved % BLOCK;
        }
        Err(io::Error::other(format!("only {done} of {bytes} bytes were transferred")))
    };
    THREADS.spawn_blocking(blocking).await?
}

pub(super) async fn discard(file: Arc<File>, offset: u64, length: u64) -> io::Result<()> {
    let blocking = move || {
        let found = file.metadata()?;
        let is_device = found.file_type().is_block_device();
        // Whoever has allocated all of a file relies on it never running out of space.
        if !is_device && found.blocks() * 512 >= found.len() {
            return Ok(());
        }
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
    THREADS.spawn_blocking(blocking).await?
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
