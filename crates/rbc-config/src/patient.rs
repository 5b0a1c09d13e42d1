//! A ledger's back end for a command, which has no loop of its own to try again in.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rbc_ledger::{Backend, Ledger, LedgerError};
use tokio::time::Instant;

/// A call that fails sooner was refused, and has not met silence.
const SILENCE: Duration = Duration::from_secs(1);
/// No further call begins after this. Each waits twice as long as the last, so three take 14 s.
const PATIENCE: Duration = Duration::from_secs(7);

/// Repeats the calls that change nothing. Only its caller can tell what has become of an append (R8).
pub(crate) struct Patient(pub(crate) Arc<dyn Backend>);

async fn persist<T, F>(call: impl Fn() -> F) -> Result<T, LedgerError>
where
    F: Future<Output = Result<T, LedgerError>>,
{
    let began = Instant::now();
    loop {
        let asked = Instant::now();
        match call().await {
            Err(LedgerError::Unavailable(_))
                if asked.elapsed() >= SILENCE && began.elapsed() < PATIENCE => {}
            answer => return answer,
        }
    }
}

#[async_trait]
impl Ledger for Patient {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.0.create(label, entry).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        self.0.append(label, entry, index).await
    }

    async fn append_after(
        &self,
        label: &str,
        previous: &[u8],
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        self.0.append_after(label, previous, entry, index).await
    }

    async fn read_latest(
        &self,
        label: &str,
        nonce: [u8; 16],
    ) -> Result<(u64, Vec<u8>), LedgerError> {
        persist(|| self.0.read_latest(label, nonce)).await
    }

    async fn try_append(&self, label: &str) -> Result<(), LedgerError> {
        persist(|| self.0.try_append(label)).await
    }
}

#[async_trait]
impl Backend for Patient {
    async fn labels(&self, prefix: &str) -> Result<Vec<String>, LedgerError> {
        persist(|| self.0.labels(prefix)).await
    }

    async fn try_conditions(&self) -> Result<(), LedgerError> {
        self.0.try_conditions().await
    }

    async fn try_compaction(&self) -> Option<String> {
        self.0.try_compaction().await
    }
}
