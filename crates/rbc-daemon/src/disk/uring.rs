//! An io_uring for each thread, so that a request begins and ends on the thread that made it.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode, squeue};
use rbc_types::Durability;
use slab::Slab;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use super::operation::Operation;
use super::pool;

/// Requests in the kernel at once, for each thread. As many again may queue, and then callers wait.
const DEPTH: usize = 256;

struct Request {
    file: Arc<File>,
    operation: Operation,
    done: oneshot::Sender<(io::Result<usize>, Operation)>,
}

struct Ring {
    ring: IoUring,
    in_flight: Slab<Request>,
}

thread_local! {
    static QUEUE: RefCell<Option<(mpsc::Sender<Request>, JoinHandle<()>)>> = const { RefCell::new(None) };
    static FLAGS: Cell<squeue::Flags> = const { Cell::new(squeue::Flags::empty()) };
}

/// Has the kernel's own threads begin this thread's requests. That costs a wake-up each, but some
/// files, such as FUSE's, would otherwise block the submitter for as long as their disk hangs.
pub(crate) fn never_block_this_thread() {
    FLAGS.set(squeue::Flags::ASYNC);
}

/// Fails if the kernel lacks io_uring, or forbids it.
pub fn check_io_uring() -> io::Result<()> {
    IoUring::new(2).map(drop)
}

/// What the ring cannot begin or does not finish goes to the pool, and is no fault of the disk's.
pub(super) async fn run(file: &Arc<File>, operation: Operation) -> io::Result<Operation> {
    // It fails if descriptors or memory are short.
    let Ok(queue) = this_threads_queue() else {
        return Box::pin(pool::run(file.clone(), operation, None)).await;
    };
    let (done, result) = oneshot::channel();
    // `queue` lives until the result has come, and keeps the ring going meanwhile.
    let request = Request { file: file.clone(), operation, done };
    if let Err(TrySendError::Full(request)) = queue.try_send(request) {
        Box::pin(queue.send(request)).await.ok();
    }
    let (moved, operation) =
        result.await.map_err(|_| io::Error::other("this thread's io_uring has closed"))?;
    let short_count = match moved {
        Ok(moved) if moved == operation.bytes() => return Ok(operation),
        Ok(moved) => Some(moved),
        // The kernel cancels a request for which it cannot start a thread.
        Err(error) => match error.raw_os_error() {
            Some(libc::EAGAIN | libc::EINTR | libc::ECANCELED) => None,
            _ => return Err(error),
        },
    };
    Box::pin(pool::run(file.clone(), operation, short_count)).await
}

fn this_threads_queue() -> io::Result<mpsc::Sender<Request>> {
    QUEUE.with_borrow_mut(|queue| {
        if let Some((queue, _)) = queue.as_ref().filter(|(queue, _)| !queue.is_closed()) {
            return Ok(queue.clone());
        }
        let (sender, requests) = mpsc::channel(DEPTH);
        let ring = Ring { ring: IoUring::new(DEPTH as u32)?, in_flight: Slab::new() };
        let driver = tokio::spawn(async move {
            if let Err(error) = ring.drive(requests).await {
                tracing::error!("io_uring has failed: {error}");
            }
        });
        Ok(queue.insert((sender, driver)).0.clone())
    })
}

/// Waits for the requests that began on this thread and are now awaited on another. A thread must
/// call it before it ends, or they would fail as if the disk had.
pub(crate) async fn leave_thread() {
    if let Some((queue, driver)) = QUEUE.take() {
        drop(queue);
        driver.await.ok();
    }
}

impl Ring {
    /// Runs after the tasks that made requests have yielded, so theirs share one system call.
    async fn drive(mut self, mut requests: mpsc::Receiver<Request>) -> io::Result<()> {
        // SAFETY: `self.ring` owns the descriptor and is never replaced, and a function's locals
        // are dropped before its parameters.
        #[allow(unsafe_code)]
        let completions =
            unsafe { AsyncFd::register_with_interest(self.ring.as_raw_fd(), Interest::READABLE) }?;
        let mut arrived = Vec::new();
        loop {
            let room = DEPTH - self.in_flight.len();
            tokio::select! {
                biased;
                count = requests.recv_many(&mut arrived, room), if room > 0 => {
                    if count == 0 {
                        return Ok(());
                    }
                    arrived.drain(..).for_each(|request| self.push(request));
                }
                readable = completions.readable() => readable?.clear_ready(),
            }
            while !self.ring.submission().is_empty() {
                match self.ring.submit() {
                    Err(error)
                        if matches!(
                            error.kind(),
                            io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                        ) =>
                    {
                        tokio::task::yield_now().await;
                    }
                    submitted => drop(submitted?),
                }
            }
            self.reap();
        }
    }

    #[allow(unsafe_code)]
    fn push(&mut self, mut request: Request) {
        let entry = entry(&mut request).flags(FLAGS.get());
        let entry = entry.user_data(self.in_flight.insert(request) as u64);
        // SAFETY: the entry points at the request's descriptor and at its heap buffer, which does
        // not move with it. `in_flight` owns both until `reap` has seen the completion, and `drop`
        // leaks them if that never happens.
        unsafe { self.ring.submission().push(&entry) }
            .expect("the queue has room for DEPTH entries");
    }

    fn reap(&mut self) {
        for completion in self.ring.completion() {
            let key = completion.user_data() as usize;
            let Some(request) = self.in_flight.try_remove(key) else { continue };
            let moved = usize::try_from(completion.result())
                .map_err(|_| io::Error::from_raw_os_error(-completion.result()));
            request.done.send((moved, request.operation)).ok();
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        for Request { file, operation, .. } in self.in_flight.drain() {
            std::mem::forget((file, operation));
        }
    }
}

fn entry(request: &mut Request) -> squeue::Entry {
    let fd = Fd(request.file.as_raw_fd());
    match &mut request.operation {
        Operation::Read { offset, into } => {
            opcode::Read::new(fd, into.as_mut_ptr(), into.len() as u32).offset(*offset).build()
        }
        Operation::Write { offset, data, durability } => {
            let flags = if *durability == Durability::Synchronous { libc::RWF_DSYNC } else { 0 };
            opcode::Write::new(fd, data.as_ptr(), data.len() as u32)
                .offset(*offset)
                .rw_flags(flags)
                .build()
        }
        Operation::Sync => opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
    }
}
