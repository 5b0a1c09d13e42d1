//! One ring's requests, between those who await them and the task that drives it.
//!
//! A pair of channels would do, at twice the instructions.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rbc_types::{Mutex, Signal};
use slab::Slab;

use super::operation::Operation;

/// Requests in the kernel at once. As many again may queue, and then callers wait.
pub(super) const DEPTH: usize = 256;

#[derive(Default)]
pub(super) struct Requests {
    table: Mutex<Table>,
    has_room: Signal,
}

#[derive(Default)]
struct Table {
    requests: Slab<Request>,
    unsent: VecDeque<usize>,
    in_kernel: usize,
    driver: Option<Waker>,
    /// The driver ends once nothing is awaited.
    is_leaving: bool,
    is_closed: bool,
}

struct Request {
    file: Arc<File>,
    operation: Operation,
    stage: Stage,
}

enum Stage {
    /// There is no waker before the first poll.
    Awaited(Option<Waker>),
    Abandoned,
    Done(io::Result<usize>),
}

/// Ends with the bytes that were moved. A request whose ticket is dropped still runs.
pub(super) struct Ticket<'a> {
    requests: &'a Requests,
    key: Option<usize>,
}

fn closed() -> io::Error {
    io::Error::other("this thread's io_uring has closed")
}

impl Table {
    fn has_room(&self) -> bool {
        self.unsent.len() < DEPTH || self.is_closed
    }
}

impl Requests {
    /// Gives `operation` back if too many queue.
    pub(super) fn add(
        &self,
        file: &Arc<File>,
        operation: Operation,
    ) -> Result<Ticket<'_>, Operation> {
        let mut table = self.table.lock();
        if !table.has_room() {
            return Err(operation);
        }
        let stage = if table.is_closed { Stage::Done(Err(closed())) } else { Stage::Awaited(None) };
        let key = table.requests.insert(Request { file: file.clone(), operation, stage });
        table.unsent.push_back(key);
        let driver = table.driver.take();
        drop(table);
        driver.into_iter().for_each(Waker::wake);
        Ok(Ticket { requests: self, key: Some(key) })
    }

    pub(super) async fn room(&self) {
        self.has_room.wait_until(|| self.table.lock().has_room()).await;
    }

    pub(super) fn leave(&self) {
        let mut table = self.table.lock();
        table.is_leaving = true;
        table.driver.take().into_iter().for_each(Waker::wake);
    }

    /// Gives the driver requests for the kernel, each with its key. False means that it may end.
    ///
    /// A request's file and memory stay until [`Requests::complete`] has that key, or else for ever.
    pub(super) fn poll_unsent(
        &self,
        context: &Context<'_>,
        mut send: impl FnMut(usize, &File, &mut Operation),
    ) -> Poll<bool> {
        let table = &mut *self.table.lock();
        let count = table.unsent.len().min(DEPTH - table.in_kernel);
        if count > 0 {
            if !table.has_room() {
                self.has_room.notify();
            }
            for key in table.unsent.drain(..count) {
                let Request { file, operation, .. } = &mut table.requests[key];
                send(key, file, operation);
            }
            table.in_kernel += count;
            return Poll::Ready(true);
        }
        let is_awaited = |(_, it): (_, &Request)| matches!(it.stage, Stage::Awaited(_));
        if table.is_leaving && !table.requests.iter().any(is_awaited) {
            return Poll::Ready(false);
        }
        table.driver = Some(context.waker().clone());
        Poll::Pending
    }

    /// Takes the keys and results of requests that the kernel has finished with.
    pub(super) fn complete(&self, results: impl Iterator<Item = (usize, io::Result<usize>)>) {
        let table = &mut *self.table.lock();
        for (key, moved) in results {
            table.in_kernel -= 1;
            match std::mem::replace(&mut table.requests[key].stage, Stage::Done(moved)) {
                Stage::Awaited(waker) => waker.into_iter().for_each(Waker::wake),
                _ => drop(table.requests.remove(key)),
            }
        }
    }

    /// Fails every request that is unfinished. The kernel may still use what they have, so that leaks.
    pub(super) fn close(&self) {
        let table = &mut *self.table.lock();
        table.is_closed = true;
        for (_, Request { file, operation, stage }) in &mut table.requests {
            if !matches!(stage, Stage::Done(_)) {
                std::mem::forget((file.clone(), std::mem::replace(operation, Operation::Sync)));
                if let Stage::Awaited(waker) = std::mem::replace(stage, Stage::Done(Err(closed())))
                {
                    waker.into_iter().for_each(Waker::wake);
                }
            }
        }
        self.has_room.notify();
    }
}

impl Future for Ticket<'_> {
    type Output = (io::Result<usize>, Operation);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let key = self.key.expect("a future is not polled after its end");
        let requests = &mut self.requests.table.lock().requests;
        if let Stage::Awaited(waker) = &mut requests[key].stage {
            *waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        self.key = None;
        let Request { stage: Stage::Done(moved), operation, .. } = requests.remove(key) else {
            unreachable!("only dropping its ticket abandons a request");
        };
        Poll::Ready((moved, operation))
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let mut table = self.requests.table.lock();
        match std::mem::replace(&mut table.requests[key].stage, Stage::Abandoned) {
            Stage::Done(_) => drop(table.requests.remove(key)),
            _ => table.driver.take().into_iter().for_each(Waker::wake),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn send_all(requests: &Requests) -> (Poll<bool>, Vec<usize>) {
        let mut keys = Vec::new();
        let context = Context::from_waker(Waker::noop());
        (requests.poll_unsent(&context, |key, _, _| keys.push(key)), keys)
    }

    #[test]
    fn abandoned_requests_keep_their_place_and_their_file_until_the_kernel_is_done() {
        let (requests, file) = (Requests::default(), Arc::new(tempfile::tempfile().unwrap()));
        let fill = || while requests.add(&file, Operation::Sync).is_ok() {};
        fill();
        let (_, sent) = send_all(&requests);
        fill();
        assert_eq!(send_all(&requests), (Poll::Pending, Vec::new()));
        assert_eq!(Arc::strong_count(&file), 1 + 2 * DEPTH);
        assert!(requests.room().now_or_never().is_none());

        requests.complete(sent.into_iter().map(|key| (key, Ok(0))));
        assert_eq!(Arc::strong_count(&file), 1 + DEPTH);
        assert_eq!(send_all(&requests).1.len(), DEPTH);
        assert!(requests.room().now_or_never().is_some());
    }

    #[test]
    fn the_driver_leaves_once_nothing_is_awaited_and_then_requests_fail() {
        let (requests, file) = (Requests::default(), Arc::new(tempfile::tempfile().unwrap()));
        let add = || requests.add(&file, Operation::Sync).ok().unwrap();
        let ticket = add();
        requests.leave();
        assert_eq!([send_all(&requests).0, send_all(&requests).0], [true.into(), Poll::Pending]);
        drop(ticket);
        assert_eq!(send_all(&requests).0, Poll::Ready(false));

        let early = add();
        requests.close();
        for ticket in [early, add()] {
            assert!(ticket.now_or_never().unwrap().0.is_err());
        }
    }
}
