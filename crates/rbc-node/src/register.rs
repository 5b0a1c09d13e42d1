//! The volume's record in the ledger: its format, and changes whose outcome is always learned.
//!
//! An entry is the format version, the record as JSON, and an HMAC over the label, the entry's
//! index and those bytes. So the ledger can neither make up a record nor move one.

use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::{Codec, Keys};
use rbc_ledger::{Ledger, LedgerError};
use rbc_recovery::{Record, RecordError};
use rbc_types::{Backoff, Mutex, Runtime, random};

const VERSION: u64 = 1;
const CREATE_ATTEMPTS: usize = 5;

pub struct Register {
    ledger: Arc<dyn Ledger>,
    label: String,
    keys: Arc<Keys>,
    runtime: Arc<dyn Runtime>,
    /// The newest entry seen.
    latest: Mutex<(u64, Arc<Record>)>,
    /// Why the last call failed, until one succeeds.
    trouble: Mutex<Option<RegisterError>>,
    turn: tokio::sync::Mutex<()>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegisterError {
    #[error("the ledger is unavailable: {0}")]
    Unavailable(String),
    #[error("freshness cannot be proved: {0}")]
    Unproved(String),
    #[error("the ledger may or may not have taken the record: {0}")]
    Undecided(String),
    #[error("the ledger has no record of this volume; check `ledger` in the configuration")]
    NotFound,
    #[error("the ledger already has a record of a volume with this name; choose another name")]
    Exists,
    #[error(
        "the ledger's record was not written with this volume's key; check `ledger` in the configuration"
    )]
    Forged,
    #[error("the ledger's record has format version {0}, which needs a newer rbc")]
    Newer(u64),
    #[error("the ledger has gone back from entry {seen} to {now}; put back its true contents")]
    RolledBack { seen: u64, now: u64 },
    #[error(transparent)]
    Record(#[from] RecordError),
}

impl Register {
    /// Writes a new volume's first entry.
    pub async fn create(
        ledger: &dyn Ledger,
        label: &str,
        keys: &Keys,
        runtime: &dyn Runtime,
        record: &Record,
    ) -> Result<(), RegisterError> {
        record.validate()?;
        let entry = encode(keys, label, 1, record);
        match ledger.read_latest(label, random(runtime)).await {
            Err(LedgerError::NotFound) => {}
            found => return Err(found.map_or_else(Into::into, |_| RegisterError::Exists)),
        }
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        let mut trouble = String::new();
        for _ in 0..CREATE_ATTEMPTS {
            let found = match ledger.create(label, &entry).await {
                Ok(()) => return Ok(()),
                // It may have met its own earlier try (R8).
                Err(LedgerError::Conflict) => ledger.read_latest(label, random(runtime)).await,
                Err(error) => Err(error),
            };
            match found {
                Ok((_, found)) if found == entry => return Ok(()),
                Ok(_) => return Err(RegisterError::Exists),
                Err(error) => trouble = error.to_string(),
            }
            backoff.wait(runtime).await;
        }
        Err(RegisterError::Undecided(trouble))
    }

    pub async fn open(
        ledger: Arc<dyn Ledger>,
        label: &str,
        keys: Arc<Keys>,
        runtime: Arc<dyn Runtime>,
    ) -> Result<Self, RegisterError> {
        let (index, entry) = ledger.read_latest(label, random(&*runtime)).await?;
        let latest = Mutex::new((index, Arc::new(decode(&keys, label, index, &entry)?)));
        Ok(Self {
            ledger,
            label: label.to_owned(),
            keys,
            runtime,
            latest,
            trouble: Mutex::default(),
            turn: ().into(),
        })
    }

    /// The newest record seen, which may be out of date.
    pub fn record(&self) -> Arc<Record> {
        self.latest.lock().1.clone()
    }

    pub(crate) fn trouble(&self) -> Option<RegisterError> {
        self.trouble.lock().clone()
    }

    /// What an operator should mend, although the ledger still works.
    pub(crate) fn warning(&self) -> Option<String> {
        self.ledger.warning()
    }

    /// Reads the latest record.
    pub(crate) async fn refresh(&self) -> Result<Arc<Record>, RegisterError> {
        let seen = self.latest.lock().0;
        let read = async {
            let (index, entry) =
                self.ledger.read_latest(&self.label, random(&*self.runtime)).await?;
            let record = decode(&self.keys, &self.label, index, &entry)?;
            if index < seen {
                return Err(RegisterError::RolledBack { seen, now: index });
            }
            Ok(self.remember(index, record))
        };
        let result = read.await;
        self.note(result.as_ref().err());
        result
    }

    /// Applies `change` to the latest record, and returns the result once the ledger has it.
    ///
    /// An append whose outcome is unknown is repeated, byte for byte, until it is known (R8). A
    /// conflict may be with that very append, so `change` must leave its own result as it is.
    pub async fn update(
        &self,
        change: impl Fn(&mut Record) -> Result<(), RecordError> + Send,
    ) -> Result<Arc<Record>, RecordError> {
        let _turn = self.turn.lock().await;
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));
        loop {
            let (index, old) = self.latest.lock().clone();
            let mut new = Record::clone(&old);
            change(&mut new)?;
            if new == *old {
                return Ok(old);
            }
            new.validate()?;
            let entry = encode(&self.keys, &self.label, index + 1, &new);
            loop {
                match self.ledger.append(&self.label, &entry, index + 1).await {
                    Ok(()) => {
                        self.note(None);
                        self.remember(index + 1, new.clone());
                        return Ok(Arc::new(new));
                    }
                    Err(LedgerError::Conflict) => break,
                    Err(error) => self.note(Some(&error.into())),
                }
                backoff.wait(&*self.runtime).await;
            }
            while self.refresh().await.is_err() || self.latest.lock().0 == index {
                backoff.wait(&*self.runtime).await;
            }
        }
    }

    fn remember(&self, index: u64, record: Record) -> Arc<Record> {
        let mut latest = self.latest.lock();
        if index > latest.0 {
            *latest = (index, Arc::new(record));
        }
        latest.1.clone()
    }

    fn note(&self, error: Option<&RegisterError>) {
        match (std::mem::replace(&mut *self.trouble.lock(), error.cloned()), error) {
            (None, Some(error)) => tracing::warn!(event = "ledger_lost", "{error}"),
            (Some(_), None) => tracing::info!("the ledger answers again"),
            _ => {}
        }
    }
}

impl From<LedgerError> for RegisterError {
    fn from(error: LedgerError) -> Self {
        match error {
            LedgerError::Conflict => Self::Exists,
            LedgerError::NotFound => Self::NotFound,
            LedgerError::Unavailable(reason) | LedgerError::Refused(reason) => {
                Self::Unavailable(reason)
            }
            LedgerError::Unproved(reason) => Self::Unproved(reason),
        }
    }
}

fn signed_part(label: &str, index: u64, body: &[u8]) -> Vec<u8> {
    [&(label.len() as u64).to_le_bytes(), label.as_bytes(), &index.to_le_bytes(), body].concat()
}

fn encode(keys: &Keys, label: &str, index: u64, record: &Record) -> Vec<u8> {
    let mut entry = VERSION.to_le_bytes().to_vec();
    serde_json::to_writer(&mut entry, record).expect("a record has only string keys");
    keys.ledger.sign(&signed_part(label, index, &entry)).put(&mut entry);
    entry
}

fn decode(keys: &Keys, label: &str, index: u64, entry: &[u8]) -> Result<Record, RegisterError> {
    let (mut body, tag) = entry.split_last_chunk::<32>().ok_or(RegisterError::Forged)?;
    if index >= 1 << 62 || !keys.ledger.verify(&signed_part(label, index, body), tag) {
        return Err(RegisterError::Forged);
    }
    match u64::take(&mut body) {
        Some(VERSION) => {}
        Some(newer) if newer > VERSION => return Err(RegisterError::Newer(newer)),
        _ => return Err(RegisterError::Forged),
    }
    let record: Record = serde_json::from_slice(body).map_err(|_| RegisterError::Forged)?;
    record.validate()?;
    Ok(record)
}

#[cfg(test)]
mod tests {
    use rbc_crypto::VolumeKey;
    use rbc_recovery::Commit;
    use rbc_types::VolumeId;

    use super::*;

    fn sample() -> (Keys, Record) {
        let volume = VolumeId([1; 16]);
        (
            VolumeKey::new([7; 32].into()).derive(volume),
            Record::new(volume, Some(9), 0, Commit::Disk, vec!["a".into()]),
        )
    }

    #[test]
    fn an_entry_counts_only_under_its_own_label_and_index() {
        let (keys, record) = sample();
        let entry = encode(&keys, "v", 5, &record);
        assert_eq!(decode(&keys, "v", 5, &entry), Ok(record));
        assert_eq!(decode(&keys, "v", 6, &entry), Err(RegisterError::Forged));
        assert_eq!(decode(&keys, "w", 5, &entry), Err(RegisterError::Forged));
        for at in 0..entry.len() {
            let mut changed = entry.clone();
            changed[at] ^= 1;
            assert_eq!(decode(&keys, "v", 5, &changed), Err(RegisterError::Forged));
        }
    }

    #[test]
    fn a_newer_format_is_named() {
        let (keys, _) = sample();
        let mut entry = 2u64.to_le_bytes().to_vec();
        keys.ledger.sign(&signed_part("v", 1, &entry)).put(&mut entry);
        assert_eq!(decode(&keys, "v", 1, &entry), Err(RegisterError::Newer(2)));
    }
}
