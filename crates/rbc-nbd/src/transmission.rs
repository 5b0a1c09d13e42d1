//! Requests and simple replies. Requests run at once and are answered as they finish.

use std::io::{self, IoSlice};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::Buf;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, Stream, StreamExt, future, stream};
use rbc_types::{BLOCK, BlockDevice, Buffer, DeviceError, MAX_REQUEST_BYTES, Plaintext};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::server::violation;

pub(crate) const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;

pub(crate) const READ: u16 = 0;
pub(crate) const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
pub(crate) const FLUSH: u16 = 3;
pub(crate) const TRIM: u16 = 4;
const WRITE_ZEROES: u16 = 6;

pub(crate) const FUA: u16 = 1 << 0;
const NO_HOLE: u16 = 1 << 1;
const FAST_ZERO: u16 = 1 << 4;

const ENOSPC: u32 = 28;

/// The data that one connection may have in progress. Past it, its requests wait in the socket.
const BUDGET_BYTES: usize = MAX_REQUEST_BYTES;
/// The requests that it may have in progress, since each counts for at least its share.
const MAX_REQUESTS: usize = 256;
const MIN_COST_BYTES: usize = BUDGET_BYTES / MAX_REQUESTS;
/// Replies that are ready share a system call, until they have this much data.
const GATHER_BYTES: usize = 256 << 10;

struct Request {
    flags: u16,
    command: u16,
    cookie: u64,
    offset: u64,
    length: usize,
    /// `None` for a write that is not in whole blocks.
    payload: Option<Plaintext>,
    budget: OwnedSemaphorePermit,
}

struct Reply {
    header: [u8; 16],
    data: Option<Plaintext>,
    _budget: OwnedSemaphorePermit,
}

impl Reply {
    fn data_bytes(&self) -> usize {
        self.data.as_ref().map_or(0, |data| data.expose().len())
    }
}

/// Runs until the client leaves. If it says so first, its requests are carried out and answered.
/// Otherwise they are abandoned, because a flush can wait for a long time.
pub(crate) async fn transmit(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    device: &dyn BlockDevice,
) -> io::Result<()> {
    let mut replies = replies(reader, device);
    // Requests go on while replies are written: a client may not read until it has sent all.
    let (mut ready, mut ended) = (Vec::new(), None);
    loop {
        if ready.is_empty() {
            match ended {
                Some(outcome) => return outcome,
                None => collect(replies.next().await, &mut ready, &mut ended),
            }
        }
        let mut bytes: usize = ready.iter().map(Reply::data_bytes).sum();
        while ended.is_none()
            && bytes < GATHER_BYTES
            && let Poll::Ready(next) = futures::poll!(replies.next())
        {
            bytes += next.iter().flatten().map(Reply::data_bytes).sum::<usize>();
            collect(next, &mut ready, &mut ended);
        }
        let mut writing = pin!(write_replies(&mut writer, std::mem::take(&mut ready)));
        loop {
            tokio::select! {
                biased;
                written = &mut writing => break written?,
                next = replies.next(), if ended.is_none() => collect(next, &mut ready, &mut ended),
            }
        }
        if bytes >= GATHER_BYTES {
            // The requests that came meanwhile go to the disk before more reads are opened.
            tokio::task::yield_now().await;
        }
    }
}

/// Carries out requests, and gives their replies in the order in which they finish.
fn replies(
    reader: impl AsyncRead + Unpin,
    device: &dyn BlockDevice,
) -> impl Stream<Item = io::Result<Reply>> + Unpin {
    let budget = Arc::new(Semaphore::new(BUDGET_BYTES));
    let requests = stream::try_unfold((reader, budget), |(mut reader, budget)| async move {
        let request = read_request(&mut reader, &budget).await?;
        io::Result::Ok(request.map(|request| (request, (reader, budget))))
    });
    let (mut requests, mut running) = (Box::pin(requests.fuse()), FuturesUnordered::new());
    stream::poll_fn(move |context| {
        while let Poll::Ready(Some(request)) = requests.poll_next_unpin(context)? {
            // Left to wait its turn, it would reach the disk only after every finished read had
            // been opened, and so the disk and this thread would never work at once.
            let mut reply = Box::pin(execute(request, device));
            running.push(match reply.poll_unpin(context) {
                Poll::Ready(reply) => future::ready(reply).left_future(),
                Poll::Pending => reply.right_future(),
            });
        }
        match ready!(running.poll_next_unpin(context)) {
            None if !requests.is_done() => Poll::Pending,
            reply => Poll::Ready(reply.map(Ok)),
        }
    })
}

fn collect(
    next: Option<io::Result<Reply>>,
    ready: &mut Vec<Reply>,
    ended: &mut Option<io::Result<()>>,
) {
    match next.transpose() {
        Ok(Some(reply)) => ready.push(reply),
        end => *ended = Some(end.map(drop)),
    }
}

async fn read_request(
    reader: &mut (impl AsyncRead + Unpin),
    budget: &Arc<Semaphore>,
) -> io::Result<Option<Request>> {
    let mut header = [0; 28];
    reader.read_exact(&mut header).await?;
    let mut header = &header[..];
    if header.get_u32() != REQUEST_MAGIC {
        return Err(violation("a request without the magic number"));
    }
    let (flags, command, cookie) = (header.get_u16(), header.get_u16(), header.get_u64());
    let (offset, length) = (header.get_u64(), header.get_u32() as usize);
    if command == DISCONNECT {
        return Ok(None);
    }
    let moves_data = matches!(command, READ | WRITE) && length <= MAX_REQUEST_BYTES;
    let cost = if moves_data { length.max(MIN_COST_BYTES) } else { MIN_COST_BYTES };
    let budget = budget.clone().acquire_many_owned(cost as u32).await.map_err(io::Error::other)?;

    let mut payload = None;
    if command == WRITE && moves_data && length.is_multiple_of(BLOCK) {
        let data = payload.insert(Plaintext::from(Buffer::dirty(length / BLOCK)));
        reader.read_exact(data.expose_mut()).await?;
    } else if command == WRITE {
        // Skipped, so that the connection can go on after the error.
        tokio::io::copy(&mut reader.take(length as u64), &mut tokio::io::sink()).await?;
    }
    Ok(Some(Request { flags, command, cookie, offset, length, payload, budget }))
}

async fn execute(request: Request, device: &dyn BlockDevice) -> Reply {
    let Request { flags, command, cookie, offset, length, payload, budget } = request;
    let allowed = if command == WRITE_ZEROES { FUA | NO_HOLE | FAST_ZERO } else { FUA };
    let fua = flags & FUA != 0;
    let result = match (command, payload) {
        _ if flags & !allowed != 0 => Err(DeviceError::Malformed),
        (READ, _) => device.read(offset, length).await.map(Some),
        (WRITE, Some(data)) => device.write(offset, data, fua).await.map(|()| None),
        (FLUSH, _) => device.flush().await.map(|()| None),
        (TRIM | WRITE_ZEROES, _) => device.zero(offset, length as u64, fua).await.map(|()| None),
        _ => Err(DeviceError::Malformed),
    };
    let error = match result {
        Ok(_) => 0,
        Err(DeviceError::OutOfRange) if matches!(command, WRITE | WRITE_ZEROES) => ENOSPC,
        Err(error) => error.errno().cast_unsigned(),
    };
    let mut header = [0; 16];
    header[..4].copy_from_slice(&REPLY_MAGIC.to_be_bytes());
    header[4..8].copy_from_slice(&error.to_be_bytes());
    header[8..].copy_from_slice(&cookie.to_be_bytes());
    Reply { header, data: result.ok().flatten(), _budget: budget }
}

async fn write_replies(
    writer: &mut (impl AsyncWrite + Unpin),
    replies: Vec<Reply>,
) -> io::Result<()> {
    let parts = replies.iter().flat_map(|reply| {
        std::iter::once(&reply.header[..]).chain(reply.data.as_ref().map(Plaintext::expose))
    });
    let mut slices: Vec<_> = parts.map(IoSlice::new).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match writer.write_vectored(rest).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut rest, written),
        }
    }
    Ok(())
}
