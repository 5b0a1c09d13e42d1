//! One queue's thread. It seals, opens and reads the disk itself, so more cores do more work.
//!
//! Every wait here polls all running requests, because a flush that has begun and is not polled
//! holds up all others.

use std::future::ready;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use libublk::helpers::IoBuf;
use libublk::io::{BufDesc, BufDescList, UblkDev, UblkIOCtx, UblkQueue, with_task_io_ring};
use libublk::{UblkError, UblkIORes, sys};
use rbc_types::{BlockDevice, DeviceError, Plaintext};
use tokio::io::{Interest, unix::AsyncFd};
use tokio::runtime::Runtime;
use tokio::time::timeout_at;

use crate::running::{Running, TAGS};

/// Requests in progress on one queue, and the largest read or write. Each has a buffer, first
/// touched when write-back reaches it, which is when memory is short. So a queue has only 8 MiB.
pub(crate) const DEPTH: u16 = TAGS;
pub(crate) const MAX_IO_BYTES: u32 = 128 << 10;
const SECTOR_BYTES: u64 = 512;

/// Takes what a queue needs of the system.
pub(crate) fn open_queue(id: u16, target: &UblkDev) -> Result<(UblkQueue<'_>, Runtime), UblkError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok((UblkQueue::new(id, target)?, runtime))
}

/// Runs until the device is stopped. A request that arrives while there is a `deadline` fails at it.
pub(crate) fn serve_queue(
    (queue, runtime): (UblkQueue<'_>, Runtime),
    target: &UblkDev,
    device: &dyn BlockDevice,
    deadline: impl Fn() -> Option<Instant>,
    farewell: fn() -> BoxFuture<'static, ()>,
) -> Result<(), UblkError> {
    let mut buffers = target.alloc_queue_io_bufs();
    let queue = queue.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))?;
    runtime.block_on(async {
        // SAFETY: libublk keeps this thread's ring in a thread-local cell that is set once, so its
        // descriptor stays open until the thread ends, after this future has.
        #[allow(unsafe_code)]
        let ring = unsafe {
            AsyncFd::register_with_interest(
                with_task_io_ring(AsRawFd::as_raw_fd),
                Interest::READABLE,
            )
        }
        .map_err(std::io::Error::from)?;
        let mut running = Running::new();
        loop {
            let mut has_flush = false;
            // Commits what has finished and takes what has arrived, without waiting.
            let arrived = queue.flush_and_wake_io_tasks(
                |user_data, completion, _| {
                    if completion.result() == sys::UBLK_IO_RES_OK.cast_signed() {
                        let tag = UblkIOCtx::user_data_to_tag(user_data) as u16;
                        let request = *queue.get_iod(tag);
                        let work = execute(device, request, &buffers[usize::from(tag)]);
                        // A flush's journal write reaches the disk only once this thread has given way.
                        let work = work.timed(has_flush, deadline());
                        has_flush |= request.op_flags & 0xFF == sys::UBLK_IO_OP_FLUSH;
                        running.push(tag, work);
                    }
                },
                0,
            );
            match arrived {
                Err(UblkError::QueueIsDown) if running.is_empty() => {
                    farewell().await;
                    return Ok(());
                }
                Ok(_) | Err(UblkError::QueueIsDown) => {}
                // A signal, such as SIGCONT, is not the end of the queue.
                Err(UblkError::IOError(error)) if error.kind() == ErrorKind::Interrupted => {
                    continue;
                }
                Err(error) => return Err(error),
            }
            if queue.is_stopping() && running.is_empty() && arrived.is_ok_and(|count| count > 0) {
                continue;
            }
            let mut finished = tokio::select! {
                biased;
                Some(finished) = running.next() => Some(finished),
                readable = ring.readable() => {
                    readable?.clear_ready();
                    None
                }
            };
            while let Some((tag, result)) = finished {
                let buffer = &mut buffers[usize::from(tag)];
                let code = match result {
                    Ok(Outcome::Read(data)) => {
                        let data = data.expose();
                        buffer.as_mut_slice()[..data.len()].copy_from_slice(data);
                        data.len() as i32
                    }
                    Ok(Outcome::Moved(bytes)) => bytes as i32,
                    Err(error) => -error.errno(),
                };
                queue.complete_io_cmd_unified(
                    tag,
                    BufDesc::Slice(buffer.as_slice()),
                    Ok(UblkIORes::Result(code)),
                )?;
                finished = running.next().now_or_never().flatten();
            }
        }
    })
}

enum Outcome {
    Read(Plaintext),
    Moved(usize),
}

fn execute<'a>(
    device: &'a dyn BlockDevice,
    request: sys::ublksrv_io_desc,
    buffer: &IoBuf<u8>,
) -> Work<'a> {
    let fua = request.op_flags & sys::UBLK_IO_F_FUA != 0;
    // A flush carries a meaningless offset, and a discard can be far larger than the buffer.
    let offset = request.start_sector.wrapping_mul(SECTOR_BYTES);
    let length = u64::from(request.nr_sectors) * SECTOR_BYTES;
    match (request.op_flags & 0xFF, buffer.as_slice().get(..length as usize)) {
        (sys::UBLK_IO_OP_READ, Some(room)) => Work::Read(device.read(offset, room.len())),
        (sys::UBLK_IO_OP_WRITE, Some(data)) => {
            Work::Other(device.write(offset, Plaintext::copy_of(data), fua), data.len())
        }
        (sys::UBLK_IO_OP_FLUSH, _) => Work::Other(device.flush(), 0),
        (sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES, _) => {
            Work::Other(device.zero(offset, length, fua), 0)
        }
        _ => Work::Other(Box::pin(ready(Err(DeviceError::Malformed))), 0),
    }
}

type Call<'a, T> = BoxFuture<'a, Result<T, DeviceError>>;

/// A call to the device. It begins when it is polled.
enum Work<'a> {
    Read(Call<'a, Plaintext>),
    /// With the bytes that it moves.
    Other(Call<'a, ()>, usize),
}

impl Work<'_> {
    /// Has it begin only once this thread has given way, if it `is_deferred`, and fail at the `deadline`.
    fn timed(self, is_deferred: bool, deadline: Option<Instant>) -> Self {
        async fn timed<T>(
            call: Call<'_, T>,
            is_deferred: bool,
            deadline: Option<Instant>,
        ) -> Result<T, DeviceError> {
            if is_deferred {
                tokio::task::yield_now().await;
            }
            match deadline {
                Some(at) => timeout_at(at.into(), call).await.unwrap_or(Err(DeviceError::Failed)),
                None => call.await,
            }
        }
        match self {
            work if !is_deferred && deadline.is_none() => work,
            Self::Read(call) => Self::Read(Box::pin(timed(call, is_deferred, deadline))),
            Self::Other(call, bytes) => {
                Self::Other(Box::pin(timed(call, is_deferred, deadline)), bytes)
            }
        }
    }
}

impl Future for Work<'_> {
    type Output = Result<Outcome, DeviceError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut *self {
            Self::Read(call) => call.poll_unpin(context).map_ok(Outcome::Read),
            Self::Other(call, bytes) => {
                call.poll_unpin(context).map_ok(|()| Outcome::Moved(*bytes))
            }
        }
    }
}
