//! The other nodes, asked in turn so that a slow one holds up none of the rest.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, FuturesUnordered};
use futures::{Stream, StreamExt};
use rbc_types::{Mutex, Runtime, timeout};

use crate::Source;

/// The next node is asked too once the last has taken this long.
const HEAD_START: Duration = Duration::from_millis(100);

pub(crate) struct Sources {
    runtime: Arc<dyn Runtime>,
    nodes: Mutex<Vec<Arc<dyn Source>>>,
}

impl Sources {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self { runtime, nodes: Mutex::default() }
    }

    pub(crate) fn set(&self, nodes: Vec<Arc<dyn Source>>) {
        *self.nodes.lock() = nodes;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.lock().is_empty()
    }

    /// Every node's answer, as they come. A caller that has had enough stops, and spares the rest.
    pub(crate) fn ask<F: Future>(
        &self,
        ask: impl Fn(Arc<dyn Source>) -> F,
    ) -> impl Stream<Item = F::Output> {
        let unasked = Vec::from_iter(self.nodes.lock().iter().cloned().map(ask)).into_iter();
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
}
