//! Lets callers that want the same thing at the same time share the work.

use std::collections::BTreeMap;
use std::sync::Arc;

use rbc_types::Mutex;
use tokio::sync::OnceCell;

/// It has an entry only while a caller waits for it.
pub(crate) struct Shared<K, V>(Mutex<BTreeMap<K, Arc<OnceCell<V>>>>);

struct Waiting<'a, K: Ord, V>(&'a Shared<K, V>, K);

impl<K, V> Default for Shared<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord + Copy, V: Clone> Shared<K, V> {
    /// The output of `work`, or of another caller's for the same `key` that is under way.
    pub(crate) async fn get(&self, key: K, work: impl Future<Output = V>) -> V {
        let cell = self.0.lock().entry(key).or_default().clone();
        let _waiting = Waiting(self, key);
        cell.get_or_init(|| work).await.clone()
    }
}

impl<K: Ord, V> Drop for Waiting<'_, K, V> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
