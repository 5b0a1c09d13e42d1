//! Logs why clients get EIO. Every request is accounted for, and no number of them floods the log.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use rbc_types::{Mutex, Runtime};

/// A cause is logged at once. Its repeats are counted, and logged together after this long.
const GATHER: Duration = Duration::from_secs(5);

pub(crate) struct ErrorLog {
    runtime: Arc<dyn Runtime>,
    /// By cause. None names a block, so there are few.
    repeats: Arc<Mutex<BTreeMap<String, u64>>>,
}

impl ErrorLog {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self { runtime, repeats: Arc::default() }
    }

    pub(crate) fn note(&self, cause: String, block: Option<u64>) {
        match self.repeats.lock().entry(cause.clone()) {
            Entry::Occupied(mut repeats) => return *repeats.get_mut() += 1,
            Entry::Vacant(first) => first.insert(0),
        };
        let request =
            block.map_or("a request".to_owned(), |block| format!("a read of block {block}"));
        tracing::error!(event = "io_error", requests = 1, "{request} has failed with EIO: {cause}");
        let (runtime, repeats) = (self.runtime.clone(), self.repeats.clone());
        self.runtime.spawn(Box::pin(async move {
            runtime.sleep(GATHER).await;
            if let Some(requests @ 1..) = repeats.lock().remove(&cause) {
                tracing::error!(
                    event = "io_error",
                    requests,
                    "{requests} more requests have failed with EIO: {cause}"
                );
            }
        }));
    }
}
