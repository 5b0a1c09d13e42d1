//! The evidence for a seat's blank endorser.
//!
//! The host can hold up a report for as long as it likes, so no vote ever waits for one.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use rbc_endorser::PublicKey;
use rbc_types::Mutex;

type Outcome = Result<Option<Vec<u8>>, String>;
type Fetch = Shared<BoxFuture<'static, Outcome>>;

/// Fetches the evidence for one key at a time, on a thread of its own, and keeps it.
pub struct Evidence {
    attest: Arc<dyn Fn(PublicKey) -> Outcome + Send + Sync>,
    latest: Mutex<Option<(PublicKey, Fetch)>>,
}

impl Evidence {
    /// `attest` returns the evidence for a key, if this machine has any to give. It may block.
    pub fn new(attest: impl Fn(PublicKey) -> Outcome + Send + Sync + 'static) -> Self {
        Self { attest: Arc::new(attest), latest: Mutex::default() }
    }

    /// Begins at once, and goes on if the result is dropped. A failure is tried again.
    pub fn fetch(&self, key: PublicKey) -> impl Future<Output = Outcome> + use<> {
        let mut latest = self.latest.lock();
        latest.take_if(|(own, fetch)| *own != key || matches!(fetch.peek(), Some(Err(_))));
        let begin = || {
            let attest = self.attest.clone();
            let fetch = tokio::task::spawn_blocking(move || attest(key));
            (key, fetch.map(|ended| ended.map_err(|error| error.to_string())?).boxed().shared())
        };
        latest.get_or_insert_with(begin).1.clone()
    }
}
