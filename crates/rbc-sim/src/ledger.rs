//! An honest ledger behind the network, which loses its replies and delivers appends late.

use std::sync::Arc;

use async_trait::async_trait;
use rbc_ledger::{Ledger, LedgerError};
use rbc_recovery::Record;
use rbc_types::Mutex;

use crate::network::Route;

/// Every entry of one label. Clones are the same ledger.
#[derive(Clone, Default)]
pub struct SimLedger(Arc<Mutex<Vec<Vec<u8>>>>);

/// The ledger as one process reaches it.
pub(crate) struct Remote(pub(crate) SimLedger, pub(crate) Route);

impl SimLedger {
    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }

    /// The records from the one that was the latest when the ledger had `len` entries.
    pub(crate) fn records_since(&self, len: usize) -> Vec<Record> {
        // The JSON lies between the format version and the MAC.
        let parse = |entry: &Vec<u8>| serde_json::from_slice(&entry[8..entry.len() - 32]);
        let records: Result<_, _> = self.0.lock()[len - 1..].iter().map(parse).collect();
        records.expect("only nodes write entries")
    }

    pub(crate) fn record(&self) -> Record {
        self.records_since(self.len()).remove(0)
    }
}

#[async_trait]
impl Ledger for SimLedger {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.append(label, entry, 1).await
    }

    async fn append(&self, _: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        let mut entries = self.0.lock();
        if entries.len() as u64 + 1 != index {
            return Err(LedgerError::Conflict);
        }
        entries.push(entry.to_vec());
        Ok(())
    }

    async fn read_latest(&self, _: &str, _: [u8; 16]) -> Result<(u64, Vec<u8>), LedgerError> {
        let entries = self.0.lock();
        Ok((entries.len() as u64, entries.last().ok_or(LedgerError::NotFound)?.clone()))
    }
}

impl Remote {
    async fn call<T>(
        &self,
        request: impl Future<Output = Result<T, LedgerError>>,
    ) -> Result<T, LedgerError> {
        let carry = async |back| {
            self.1.process.step().await;
            self.1.carry(back).await.map_err(|error| LedgerError::Unavailable(error.to_string()))
        };
        carry(false).await?;
        let reply = request.await;
        carry(true).await?;
        reply
    }
}

#[async_trait]
impl Ledger for Remote {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.call(self.0.create(label, entry)).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        let Some(delay) = self.1.wires.lock().fault() else {
            return self.call(self.0.append(label, entry, index)).await;
        };
        let (ledger, label, entry) = (self.0.clone(), label.to_owned(), entry.to_vec());
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            ledger.append(&label, &entry, index).await
        });
        Err(LedgerError::Unavailable("the append is still on its way".into()))
    }

    async fn read_latest(
        &self,
        label: &str,
        nonce: [u8; 16],
    ) -> Result<(u64, Vec<u8>), LedgerError> {
        self.call(self.0.read_latest(label, nonce)).await
    }
}
