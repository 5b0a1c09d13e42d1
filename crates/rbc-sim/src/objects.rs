//! An object store in memory, and a way to it that is slow, fails and lies.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rbc_snapshot::{Objects, SnapshotError};
use rbc_testkit::SimRuntime;
use rbc_types::Mutex;

type Outcome<T> = Result<T, SnapshotError>;

/// It is honest, and answers at once.
#[derive(Clone, Default)]
pub struct SimObjects(pub Arc<Mutex<BTreeMap<String, Bytes>>>);

pub(crate) struct Unreliable {
    pub(crate) objects: SimObjects,
    /// Whose calls they are.
    pub(crate) process: Arc<SimRuntime>,
    /// Each fault strikes once in this many calls, or never if that is zero.
    pub(crate) odds: u32,
}

fn is_beneath(name: &str, folder: &str) -> bool {
    name.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
}

#[async_trait]
impl Objects for SimObjects {
    async fn put(&self, name: &str, bytes: Bytes) -> Outcome<()> {
        // A copy, because a pack has room for far more.
        self.0.lock().insert(name.to_owned(), Bytes::copy_from_slice(&bytes));
        Ok(())
    }

    async fn get(&self, name: &str, range: Range<u64>) -> Outcome<Option<Bytes>> {
        let part = |bytes: &Bytes| {
            let [start, end] = [range.start, range.end].map(|at| bytes.len().min(at as usize));
            bytes.slice(start..end)
        };
        Ok(self.0.lock().get(name).map(part))
    }

    async fn size(&self, name: &str) -> Outcome<Option<u64>> {
        Ok(self.0.lock().get(name).map(|bytes| bytes.len() as u64))
    }

    async fn list(&self, folder: &str) -> Outcome<Vec<(String, u64)>> {
        let all = self.0.lock();
        let beneath = all.iter().filter(|(name, _)| is_beneath(name, folder));
        Ok(beneath.map(|(name, bytes)| (name.clone(), bytes.len() as u64)).collect())
    }

    async fn delete(&self, name: &str) -> Outcome<()> {
        self.0.lock().remove(name);
        Ok(())
    }

    async fn clear(&self, folder: &str) -> Outcome<()> {
        self.0.lock().retain(|name, _| !is_beneath(name, folder));
        Ok(())
    }
}

impl Unreliable {
    fn strikes(&self) -> bool {
        self.process.one_in(self.odds)
    }

    /// A failure can come before `work`, or after it.
    async fn call<T>(&self, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        self.travel().await?;
        let outcome = work.await;
        self.travel().await.and(outcome)
    }

    async fn travel(&self) -> Outcome<()> {
        self.process.step().await;
        if self.process.one_in(12) {
            tokio::time::sleep(Duration::from_millis(150)).await;
        }
        if self.strikes() { Err(SnapshotError::Store("it is away".into())) } else { Ok(()) }
    }
}

#[async_trait]
impl Objects for Unreliable {
    async fn put(&self, name: &str, bytes: Bytes) -> Outcome<()> {
        if self.strikes() {
            // It lands long after it has failed.
            let (objects, name) = (self.objects.clone(), name.to_owned());
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(700)).await;
                objects.put(&name, bytes).await
            });
            return Err(SnapshotError::Store("it has timed out".into()));
        } else if self.strikes() {
            return Ok(());
        }
        let kept = if self.strikes() { bytes.len() / 2 } else { bytes.len() };
        self.call(self.objects.put(name, bytes.slice(..kept))).await
    }

    async fn get(&self, name: &str, range: Range<u64>) -> Outcome<Option<Bytes>> {
        let bytes = self.call(self.objects.get(name, range)).await?.filter(|_| !self.strikes());
        let garble = |bytes: Bytes| bytes.iter().rev().copied().collect();
        Ok(if self.strikes() { bytes.map(garble) } else { bytes })
    }

    async fn size(&self, name: &str) -> Outcome<Option<u64>> {
        self.call(self.objects.size(name)).await
    }

    async fn list(&self, folder: &str) -> Outcome<Vec<(String, u64)>> {
        self.call(self.objects.list(folder)).await
    }

    async fn delete(&self, name: &str) -> Outcome<()> {
        self.call(self.objects.delete(name)).await
    }

    async fn clear(&self, folder: &str) -> Outcome<()> {
        self.call(self.objects.clear(folder)).await
    }
}
