//! One connection's requests and replies. Requests run at once and are answered as they finish.

use std::io::{self, IoSlice};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};

use bytes::Buf;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, Stream, StreamExt, future, stream};
use rbc_types::{BlockDevice, MAX_REQUEST_BYTES, Pause, Plaintext};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::command::{
    DISCONNECT, NO_HOLE, READ, Request, WRITE, WRITE_ZEROES, ZEROS_BYTES, execute,
};
use crate::handshake::Terms;
use crate::server::violation;

pub(crate) const REQUEST_MAGIC: u32 = 0x2560_9513;

/// The data that one connection may have in progress. Past it, its requests wait in the socket.
const BUDGET_BYTES: usize = MAX_REQUEST_BYTES;
/// The requests that it may have in progress, since each counts for at least its share.
const MAX_REQUESTS: usize = 256;
const MIN_COST_BYTES: usize = BUDGET_BYTES / MAX_REQUESTS;
/// Replies that are ready share a system call, until they have this much data.
const GATHER_BYTES: usize = 256 << 10;

struct Reply {
    head: Vec<u8>,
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
///
/// A `pause` ends it too, between two requests and with all earlier ones answered. It then returns true.
pub(crate) async fn transmit(
    reader: impl AsyncBufRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    device: &dyn BlockDevice,
    terms: Terms,
    pause: &Pause,
) -> io::Result<bool> {
    let is_paused = &AtomicBool::new(false);
    let mut replies = replies(reader, device, terms, (pause, is_paused));
    // Requests go on while replies are written: a client may not read until it has sent all.
    let (mut ready, mut ended) = (Vec::new(), None);
    loop {
        if ready.is_empty() {
            match ended {
                Some(outcome) => return Result::map(outcome, |()| is_paused.load(Relaxed)),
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
    reader: impl AsyncBufRead + Unpin,
    device: &dyn BlockDevice,
    terms: Terms,
    (pause, is_paused): (&Pause, &AtomicBool),
) -> impl Stream<Item = io::Result<Reply>> + Unpin {
    let budget = Arc::new(Semaphore::new(BUDGET_BYTES));
    let requests = stream::try_unfold((reader, budget), move |(mut reader, budget)| async move {
        if !await_request(&mut reader, pause).await? {
            is_paused.store(true, Relaxed);
            return Ok(None);
        }
        let request = read_request(&mut reader, &budget).await?;
        io::Result::Ok(request.map(|request| (request, (reader, budget))))
    });
    let (mut requests, mut running) = (Box::pin(requests.fuse()), FuturesUnordered::new());
    stream::poll_fn(move |context| {
        while let Poll::Ready(Some(next)) = requests.poll_next_unpin(context) {
            // After an error nothing polls these, and a flush among them may be writing the journal
            // for all clients. Dropping it passes that on.
            let (request, _budget) = next.inspect_err(|_| running.clear())?;
            let reply =
                execute(request, device, terms).map(|(head, data)| Reply { head, data, _budget });
            // Left to wait its turn, it would reach the disk only after every finished read had
            // been opened, and so the disk and this thread would never work at once.
            let mut reply = Box::pin(reply);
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

/// Waits for the first byte of a request, or the end. False if a pause comes first.
async fn await_request(
    reader: &mut (impl AsyncBufRead + Unpin),
    pause: &Pause,
) -> io::Result<bool> {
    tokio::select! {
        biased;
        filled = reader.fill_buf() => filled.map(|_| !pause.is_wanted()),
        () = pause.wanted() => Ok(false),
    }
}

async fn read_request(
    reader: &mut (impl AsyncBufRead + Unpin),
    budget: &Arc<Semaphore>,
) -> io::Result<Option<(Request, OwnedSemaphorePermit)>> {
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
    let cost = match command {
        _ if moves_data => length,
        WRITE_ZEROES if flags & NO_HOLE != 0 => length.min(ZEROS_BYTES),
        _ => 0,
    };
    let cost = cost.max(MIN_COST_BYTES);
    let budget = budget.clone().acquire_many_owned(cost as u32).await.map_err(io::Error::other)?;

    let mut payload = None;
    if command == WRITE && moves_data {
        // A header alone takes no memory.
        if length > 0 && reader.fill_buf().await?.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let data = payload.insert(Plaintext::dirty(length));
        reader.read_exact(data.expose_mut()).await?;
    } else if command == WRITE {
        // Skipped, so that the connection can go on after the error.
        tokio::io::copy(&mut reader.take(length as u64), &mut tokio::io::sink()).await?;
    }
    Ok(Some((Request { flags, command, cookie, offset, length, payload }, budget)))
}

async fn write_replies(
    writer: &mut (impl AsyncWrite + Unpin),
    replies: Vec<Reply>,
) -> io::Result<()> {
    let parts = replies.iter().flat_map(|reply| {
        std::iter::once(&reply.head[..]).chain(reply.data.as_ref().map(Plaintext::expose))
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
