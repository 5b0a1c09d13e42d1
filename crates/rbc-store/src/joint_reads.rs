//! Asks another node for the blocks of several readers with one call, which costs far more than a block.

use std::future::poll_fn;
use std::task::Poll;

use bytes::Bytes;
use futures::future::join_all;
use rbc_crypto::MAX_BATCH_BLOCKS;
use rbc_types::{BLOCK, Blocks, Mutex};
use tokio::sync::oneshot;

use crate::Source;
use crate::latencies::SMALL_BLOCKS;

/// So many small reads fit in one answer.
const MAX_JOINED: usize = (MAX_BATCH_BLOCKS / SMALL_BLOCKS) as usize;

type Reader = (Blocks, oneshot::Sender<Bytes>);

/// The readers who wait for the first of them to make the call.
#[derive(Default)]
pub(crate) struct JointReads(Mutex<Vec<Reader>>);

/// The duty to make the call. If it is dropped, no reader gets an answer.
struct Caller<'a>(Option<&'a JointReads>);

impl JointReads {
    /// What `source` has for a few `blocks`, not yet verified.
    pub(crate) async fn read(&self, source: &dyn Source, blocks: Blocks) -> Option<Bytes> {
        let (sender, answer) = oneshot::channel();
        let is_first = {
            let mut readers = self.0.lock();
            readers.push((blocks, sender));
            readers.len() == 1
        };
        if is_first {
            let mut caller = Caller(Some(self));
            give_way().await;
            let mut readers = caller.take_readers().into_iter();
            let calls = std::iter::from_fn(|| {
                let some = Vec::from_iter(readers.by_ref().take(MAX_JOINED));
                (!some.is_empty()).then(|| call(source, some))
            });
            join_all(Vec::from_iter(calls)).await;
        }
        answer.await.ok()
    }
}

impl Caller<'_> {
    fn take_readers(&mut self) -> Vec<Reader> {
        self.0.take().map(|joint| std::mem::take(&mut *joint.0.lock())).unwrap_or_default()
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.take_readers();
    }
}

async fn call(source: &dyn Source, readers: Vec<Reader>) {
    let bytes = |blocks: &Blocks| (blocks.end - blocks.start) as usize * BLOCK;
    let runs = Vec::from_iter(readers.iter().map(|(blocks, _)| blocks.clone()));
    let expected: usize = runs.iter().map(bytes).sum();
    if let Ok(mut answer) = source.blocks(runs).await
        && answer.len() == expected
    {
        for (blocks, reader) in readers {
            reader.send(answer.split_to(bytes(&blocks))).ok();
        }
    }
}

/// Lets whatever else is ready on this thread run first.
async fn give_way() {
    let mut has_given_way = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_given_way, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
