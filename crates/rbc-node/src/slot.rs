//! A volume's place in one ledger, for what happens to a record as a whole.

use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::Keys;
use rbc_ledger::{Ledger, LedgerError};
use rbc_recovery::{Fate, Kind, Note, Record};
use rbc_types::{BLOCK_BYTES, Backoff, Digest, Runtime, random};

use crate::RegisterError;
use crate::entry::{decode, encode, is_tombstone};

const PUT_ATTEMPTS: usize = 5;

#[derive(Clone)]
pub struct Slot {
    pub ledger: Arc<dyn Ledger>,
    pub label: String,
    pub keys: Arc<Keys>,
    pub runtime: Arc<dyn Runtime>,
}

/// An entry as the ledger has it. Index zero is none.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Entry {
    pub(crate) index: u64,
    pub(crate) bytes: Vec<u8>,
}

impl Entry {
    /// Whether any volume may write its first record over it.
    pub(crate) fn is_vacant(&self) -> bool {
        self.index == 0 || is_tombstone(&self.bytes)
    }
}

impl Slot {
    /// Writes a new volume's first entry.
    pub async fn create(&self, record: &Record) -> Result<(), RegisterError> {
        let there = self.entry().await?;
        if !there.is_vacant() {
            return Err(RegisterError::Exists);
        }
        let mut record = Record { ledger: self.identity(), ..record.clone() };
        let mut detail = record.describe_nodes();
        detail.extend(record.blocks.map(|blocks| format!("; {} bytes", blocks * BLOCK_BYTES)));
        record.note(&self.note(Kind::Created, detail));
        self.put(&there, &record).await.map(drop)
    }

    /// Retires the volume for good, unless it is retired already.
    pub async fn destroy(&self) -> Result<(), RegisterError> {
        let there = self.entry().await?;
        let mut record = self.decode(&there)?;
        match RegisterError::of_fate(&record) {
            Some(RegisterError::Destroyed) => return Ok(()),
            Some(error) => return Err(error),
            None => record.set_fate(Some(Fate::Destroyed)),
        }
        record.note(&self.note(Kind::Destroyed, "the operator retired the volume".into()));
        match self.put(&there, &record).await {
            Err(RegisterError::Exists) => Err(rbc_recovery::RecordError::Invalid(
                "the record has changed meanwhile, so a node may still run; stop it".into(),
            )
            .into()),
            put => put.map(drop),
        }
    }

    /// The latest record, whatever its fate.
    pub async fn record(&self) -> Result<Record, RegisterError> {
        self.decode(&self.entry().await?)
    }

    pub(crate) async fn entry(&self) -> Result<Entry, RegisterError> {
        match self.ledger.read_latest(&self.label, random(&*self.runtime)).await {
            Ok((index, bytes)) => Ok(Entry { index, bytes }),
            Err(LedgerError::NotFound) => Ok(Entry::default()),
            Err(error) => Err(error.into()),
        }
    }

    pub(crate) fn decode(&self, entry: &Entry) -> Result<Record, RegisterError> {
        match entry.index {
            0 => Err(RegisterError::NotFound),
            index => decode(&self.keys, &self.label, index, &entry.bytes),
        }
    }

    /// `record`, as the entry that follows `previous`.
    pub(crate) fn encode(&self, previous: &Entry, record: &Record) -> Entry {
        let index = previous.index.saturating_add(1);
        Entry { index, bytes: encode(&self.keys, &self.label, index, record) }
    }

    /// Writes `record` on top of what is `there`, or fails with `Exists` if something else is by now.
    pub(crate) async fn put(&self, there: &Entry, record: &Record) -> Result<Entry, RegisterError> {
        record.validate()?;
        let (Self { ledger, label, .. }, new) = (self, self.encode(there, record));
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        let mut trouble = String::new();
        for _ in 0..PUT_ATTEMPTS {
            let written = match there.index {
                0 => ledger.create(label, &new.bytes).await,
                _ => ledger.append_after(label, &there.bytes, &new.bytes, new.index).await,
            };
            let found = match written {
                Ok(()) => return Ok(new),
                // It may have met its own earlier try (R8).
                Err(LedgerError::Conflict) => {
                    ledger.read_latest(label, random(&*self.runtime)).await
                }
                Err(error) => Err(error),
            };
            match found {
                Ok((_, found)) if found == new.bytes => return Ok(new),
                Ok(_) => return Err(RegisterError::Exists),
                Err(error) => trouble = error.to_string(),
            }
            backoff.wait(&*self.runtime).await;
        }
        Err(RegisterError::Undecided(trouble))
    }

    pub(crate) fn identity(&self) -> Option<Digest> {
        self.ledger.identity().map(Digest)
    }

    /// An event of the operator's, now.
    pub(crate) fn note(&self, kind: Kind, detail: String) -> Note {
        Note { time: self.runtime.date(), kind, node: None, detail }
    }
}
