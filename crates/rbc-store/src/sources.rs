//! The other nodes, asked in turn so that a slow one holds up none of the rest.

use std::sync::{Arc, RwLockReadGuard};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, FuturesUnordered};
use futures::{Stream, StreamExt};
use rbc_types::{Blocks, Runtime, RwLock, timeout};

use crate::spill::Other;
use crate::{Source, Unreachable};

/// The next node is asked too once the last has taken this long.
const HEAD_START: Duration = Duration::from_millis(100);

pub(crate) struct Sources {
    runtime: Arc<dyn Runtime>,
    nodes: RwLock<Vec<Arc<Other>>>,
}

impl Sources {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self { runtime, nodes: RwLock::default() }
    }

    pub(crate) fn set(&self, nodes: Vec<Arc<dyn Source>>) {
        *self.nodes.write() = nodes.into_iter().map(Other::new).collect();
    }

    pub(crate) fn others(&self) -> RwLockReadGuard<'_, Vec<Arc<Other>>> {
        self.nodes.read()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.others().is_empty()
    }

    /// Every node's answer, as they come. A caller that has had enough stops, and spares the rest.
    pub(crate) fn ask<F: Future>(
        &self,
        ask: impl Fn(Arc<dyn Source>) -> F,
    ) -> impl Stream<Item = F::Output> {
        let unasked =
            Vec::from_iter(self.others().iter().map(|it| ask(it.source.clone()))).into_iter();
        stream::unfold((unasked, FuturesUnordered::new()), async |(mut unasked, mut asked)| {
            let answer = loop {
                asked.extend(unasked.next());
                if unasked.len() == 0 {
                    break asked.next().await;
                } else if let Some(answer) = timeout(&*self.runtime, HEAD_START, asked.next()).await
                {
                    break answer;
                }
            };
            Some((answer?, (unasked, asked)))
        })
    }

    /// The same, for their ciphertext of `run`.
    pub(crate) fn ask_blocks(&self, run: Blocks) -> impl Stream<Item = Result<Bytes, Unreachable>> {
        self.ask(move |source| {
            let runs = vec![run.clone()];
            async move { source.blocks(runs).await }
        })
    }
}
