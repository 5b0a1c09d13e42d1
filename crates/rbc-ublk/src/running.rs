//! One queue's requests in progress, by tag. `FuturesUnordered` would allocate for each.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures::task::AtomicWaker;
use futures::{FutureExt, Stream};

/// Each has a bit in [`Woken`].
pub(crate) const TAGS: u16 = u64::BITS as u16;

/// Gives each future's output with its tag. It never ends.
pub(crate) struct Running<F> {
    slots: Vec<(Option<F>, Waker)>,
    /// The tags to poll next. New ones are in their order of arrival.
    due: VecDeque<u16>,
    woken: Arc<Woken>,
}

#[derive(Default)]
struct Woken {
    tags: AtomicU64,
    task: AtomicWaker,
}

struct Tag(Arc<Woken>, u16);

impl Wake for Tag {
    fn wake(self: Arc<Self>) {
        if self.0.tags.fetch_or(1 << self.1, Ordering::SeqCst) == 0 {
            self.0.task.wake();
        }
    }
}

impl<F> Running<F> {
    pub(crate) fn new() -> Self {
        let woken = Arc::<Woken>::default();
        let slots = (0..TAGS).map(|tag| (None, Arc::new(Tag(woken.clone(), tag)).into())).collect();
        Self { slots, due: VecDeque::new(), woken }
    }

    /// The kernel gives a tag out again only once it has been answered.
    pub(crate) fn push(&mut self, tag: u16, future: F) {
        self.slots[usize::from(tag)].0 = Some(future);
        self.due.push_back(tag);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.slots.iter().all(|(future, _)| future.is_none())
    }
}

impl<F: Future + Unpin> Running<F> {
    fn poll_due(&mut self) -> Option<(u16, F::Output)> {
        loop {
            let tag = self.due.pop_front()?;
            let (slot, waker) = &mut self.slots[usize::from(tag)];
            let polled = slot.as_mut().map(|it| it.poll_unpin(&mut Context::from_waker(waker)));
            if let Some(Poll::Ready(output)) = polled {
                *slot = None;
                return Some((tag, output));
            }
        }
    }
}

impl<F: Future + Unpin> Stream for Running<F> {
    type Item = (u16, F::Output);

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let finished = self.poll_due().or_else(|| {
            // Whatever is woken from here on wakes the task.
            self.woken.task.register(context.waker());
            let mut tags = self.woken.tags.swap(0, Ordering::SeqCst);
            while tags != 0 {
                self.due.push_back(tags.trailing_zeros() as u16);
                tags &= tags - 1;
            }
            self.poll_due()
        });
        finished.map_or(Poll::Pending, |finished| Poll::Ready(Some(finished)))
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use futures::channel::oneshot;

    use super::*;

    #[tokio::test]
    async fn every_request_that_another_thread_ends_comes_out_once_under_its_tag() {
        let (mut running, (hand_over, senders)) = (Running::new(), std::sync::mpsc::channel());
        let answer = |(sender, number): (oneshot::Sender<u64>, _)| sender.send(number).unwrap();
        std::thread::spawn(move || senders.into_iter().for_each(answer));
        let (mut free, mut expected) = (Vec::from_iter(0..TAGS), [0; TAGS as usize]);
        let mut numbers = 1..20_000;
        while !(numbers.is_empty() && running.is_empty()) {
            for (tag, number) in free.drain(..).zip(&mut numbers) {
                let (sender, receiver) = oneshot::channel();
                running.push(tag, receiver);
                expected[usize::from(tag)] = number;
                hand_over.send((sender, number)).unwrap();
            }
            let (tag, number) = running.next().await.unwrap();
            assert_eq!(number, Ok(std::mem::take(&mut expected[usize::from(tag)])));
            free.push(tag);
        }
    }
}
