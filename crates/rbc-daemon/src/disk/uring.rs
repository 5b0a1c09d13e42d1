//! An io_uring for each thread, so that a request begins and ends on the thread that made it.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::{Context, Poll};

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode, squeue};
use rbc_types::{Buffer, Durability, Stock};
use rustix::thread::{CapabilitySet, capabilities};
use tokio::io::{Interest, unix::AsyncFd};
use tokio::task::JoinHandle;

use super::operation::Operation;
use super::pool;
use super::requests::{DEPTH, Requests, Ticket};

struct Queue {
    requests: Requests,
    /// The ring's only registered buffer. A read into it spares the kernel from pinning its pages.
    stock: Option<Stock>,
}

struct Ring {
    ring: IoUring,
    queue: Arc<Queue>,
}

thread_local! {
    static QUEUE: RefCell<Option<(Arc<Queue>, JoinHandle<()>)>> = const { RefCell::new(None) };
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

/// Reads into memory that this thread's ring has pinned, if some is free.
pub(super) async fn read(file: &Arc<File>, offset: u64, blocks: usize) -> io::Result<Buffer> {
    let queue = this_threads_queue();
    let stock = queue.as_ref().and_then(|queue| queue.stock.as_ref());
    let into = stock.map_or_else(|| Buffer::dirty(blocks), |stock| stock.dirty(blocks));
    let done = match begin(queue.as_deref(), file, Operation::Read { offset, into }) {
        Ok(ticket) => match ticket.await {
            (Ok(moved), Operation::Read { into, .. }) if moved == into.bytes() => return Ok(into),
            ended => Box::pin(finish(file, ended)).await,
        },
        Err(read) => Box::pin(run_on(queue.as_deref(), file, read)).await,
    };
    done.map(Operation::into_buffer)
}

pub(super) async fn run(file: &Arc<File>, operation: Operation) -> io::Result<Operation> {
    run_on(this_threads_queue().as_deref(), file, operation).await
}

/// Begins all of `operations` before it awaits any.
pub(super) async fn run_all(
    file: &Arc<File>,
    operations: impl Iterator<Item = Operation>,
) -> io::Result<()> {
    let queue = this_threads_queue();
    for begun in Vec::from_iter(operations.map(|it| begin(queue.as_deref(), file, it))) {
        match begun {
            Ok(ticket) => finish(file, ticket.await).await?,
            Err(operation) => Box::pin(run_on(queue.as_deref(), file, operation)).await?,
        };
    }
    Ok(())
}

/// Gives `operation` back if it cannot begin at once.
fn begin<'a>(
    queue: Option<&'a Queue>,
    file: &Arc<File>,
    operation: Operation,
) -> Result<Ticket<'a>, Operation> {
    match queue {
        Some(queue) => queue.requests.add(file, operation),
        None => Err(operation),
    }
}

/// What a ring cannot begin or does not finish goes to the pool, and is no fault of the disk's.
async fn run_on(
    queue: Option<&Queue>,
    file: &Arc<File>,
    mut operation: Operation,
) -> io::Result<Operation> {
    let Some(Queue { requests, .. }) = queue else {
        return Box::pin(pool::run(file.clone(), operation, None)).await;
    };
    loop {
        match requests.add(file, operation) {
            Ok(ticket) => return finish(file, ticket.await).await,
            Err(refused) => operation = refused,
        }
        Box::pin(requests.room()).await;
    }
}

async fn finish(
    file: &Arc<File>,
    (moved, operation): (io::Result<usize>, Operation),
) -> io::Result<Operation> {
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

/// `None` if descriptors or memory are short.
fn this_threads_queue() -> Option<Arc<Queue>> {
    QUEUE.with_borrow_mut(|own| {
        if let Some((queue, _)) = own.as_ref().filter(|(_, driver)| !driver.is_finished()) {
            return Some(queue.clone());
        }
        let ring = IoUring::new(DEPTH as u32).ok()?;
        let queue = Arc::new(Queue { requests: Requests::default(), stock: pin_stock(&ring) });
        let ring = Ring { ring, queue: queue.clone() };
        let driver = tokio::spawn(async move {
            if let Err(error) = ring.drive().await {
                tracing::error!("io_uring has failed: {error}");
            }
        });
        Some(own.insert((queue, driver)).0.clone())
    })
}

/// Without `CAP_IPC_LOCK`, pinned memory would use up the user's limit, which rings need too.
#[allow(unsafe_code)]
fn pin_stock(ring: &IoUring) -> Option<Stock> {
    let may_pin = capabilities(None).ok()?.effective.contains(CapabilitySet::IPC_LOCK);
    let stock = may_pin.then(Stock::default)?;
    let iov_base = std::ptr::with_exposed_provenance_mut(stock.addresses().start);
    let memory = libc::iovec { iov_base, iov_len: stock.addresses().len() };
    // SAFETY: `Ring` keeps the stock, and so its memory, for as long as `ring`. The kernel touches
    // only the part that a request names.
    unsafe { ring.submitter().register_buffers(&[memory]) }.ok().map(|()| stock)
}

/// Waits for the requests that began on this thread and are now awaited on another. A thread must
/// call it before it ends, or they would fail as if the disk had.
pub(crate) async fn leave_thread() {
    if let Some((queue, driver)) = QUEUE.take() {
        queue.requests.leave();
        driver.await.ok();
    }
}

impl Ring {
    /// Runs after the tasks that made requests have yielded, so theirs share one system call.
    async fn drive(mut self) -> io::Result<()> {
        // SAFETY: `self.ring` owns the descriptor and is never replaced, and a function's locals
        // are dropped before its parameters.
        #[allow(unsafe_code)]
        let completions =
            unsafe { AsyncFd::register_with_interest(self.ring.as_raw_fd(), Interest::READABLE) }?;
        loop {
            tokio::select! {
                biased;
                goes_on = poll_fn(|context| self.push_unsent(context)) => {
                    if !goes_on {
                        return Ok(());
                    }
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
    fn push_unsent(&mut self, context: &Context<'_>) -> Poll<bool> {
        let mut submission = self.ring.submission();
        self.queue.requests.poll_unsent(context, |key, file, operation| {
            let entry = entry(file, operation, self.queue.stock.as_ref());
            let entry = entry.flags(FLAGS.get()).user_data(key as u64);
            // SAFETY: the entry points at the request's descriptor and at its heap buffer, which does
            // not move with it. `requests` owns both until `reap` has seen the completion, and `drop`
            // has it leak them if that never happens.
            unsafe { submission.push(&entry) }.expect("the queue has room for DEPTH entries");
        })
    }

    fn reap(&mut self) {
        self.queue.requests.complete(self.ring.completion().map(|completion| {
            let moved = usize::try_from(completion.result())
                .map_err(|_| io::Error::from_raw_os_error(-completion.result()));
            (completion.user_data() as usize, moved)
        }));
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.queue.requests.close();
    }
}

fn entry(file: &File, operation: &mut Operation, stock: Option<&Stock>) -> squeue::Entry {
    let fd = Fd(file.as_raw_fd());
    match operation {
        Operation::Read { offset, into } => {
            let (at, length) = (into.as_mut_ptr(), into.bytes() as u32);
            if stock.is_some_and(|stock| stock.addresses().contains(&at.addr())) {
                opcode::ReadFixed::new(fd, at, length, 0).offset(*offset).build()
            } else {
                opcode::Read::new(fd, at, length).offset(*offset).build()
            }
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
