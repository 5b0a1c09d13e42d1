//! The volume's record in the ledger, and changes to it whose outcome is always learned.

use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::Keys;
use rbc_ledger::{Ledger, LedgerError};
use rbc_recovery::{Commit, Record, RecordError};
use rbc_types::{Backoff, Ballot, Digest, Mutex, Runtime, random};

use crate::entry::{decode, encode};

const CREATE_ATTEMPTS: usize = 5;

pub struct Register {
    ledger: Arc<dyn Ledger>,
    label: String,
    keys: Arc<Keys>,
    runtime: Arc<dyn Runtime>,
    latest: Mutex<Arc<Seen>>,
    /// When the last call was sent whose answer is in `latest`, or older than that.
    asked: Mutex<Duration>,
    troubles: Mutex<Troubles>,
    turn: tokio::sync::Mutex<()>,
}

/// Why the last call of each kind failed. A ledger that is full still answers reads.
#[derive(Default)]
struct Troubles {
    read: Option<RegisterError>,
    append: Option<RegisterError>,
    trial: Option<RegisterError>,
    /// When the last trial ended.
    tried: Option<Duration>,
}

impl Troubles {
    fn first(&self) -> Option<RegisterError> {
        self.read.as_ref().or(self.append.as_ref()).or(self.trial.as_ref()).cloned()
    }

    fn clear(&mut self) {
        *self = Self { tried: self.tried, ..Self::default() };
    }
}

/// An entry as the ledger has it. Index zero is none.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Entry {
    index: u64,
    bytes: Vec<u8>,
}

/// The newest entry seen.
struct Seen {
    entry: Entry,
    record: Arc<Record>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegisterError {
    #[error("the ledger is unavailable: {0}")]
    Unavailable(String),
    #[error("the ledger takes no changes: {0}")]
    Unwritable(String),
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
    #[error("the ledger's record is damaged, or was not written with this volume's key")]
    Damaged,
    #[error("the ledger's record has format version {0}, which needs a newer rbc")]
    Newer(u64),
    #[error("the ledger's record uses the feature {0:?}, which needs a newer rbc")]
    UnknownFeature(String),
    #[error("the ledger has gone back from entry {seen} to {now}")]
    RolledBack { seen: u64, now: u64 },
    #[error(transparent)]
    Record(#[from] RecordError),
}

impl RegisterError {
    /// Whether the ledger works, but no longer has the volume's record. A founding mends that.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::NotFound | Self::Damaged | Self::RolledBack { .. })
    }
}

impl Seen {
    /// Later is greater. A founding begins at any index, but with a higher ballot.
    fn order(&self) -> (Ballot, u64) {
        (self.record.highest_ballot(), self.entry.index)
    }

    fn could_follow(&self, earlier: &Self) -> bool {
        self.entry == earlier.entry
            || (self.order() > earlier.order() && self.record.anchor() >= earlier.record.anchor())
    }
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
        match ledger.read_latest(label, random(runtime)).await {
            Err(LedgerError::NotFound) => {}
            found => return Err(found.map_or_else(Into::into, |_| RegisterError::Exists)),
        }
        let record = Record { ledger: ledger.identity().map(Digest), ..record.clone() };
        begin(ledger, label, runtime, &Entry::default(), &encode(keys, label, 1, &record)).await
    }

    pub async fn open(
        ledger: Arc<dyn Ledger>,
        label: &str,
        keys: Arc<Keys>,
        runtime: Arc<dyn Runtime>,
    ) -> Result<Self, RegisterError> {
        let register = Self::without_record(ledger, label, keys, runtime, Vec::new());
        register.read().await.0?;
        register.troubles.lock().clear();
        Ok(register)
    }

    /// For a ledger that has lost the record. Until there is one, only `nodes` are known.
    pub fn without_record(
        ledger: Arc<dyn Ledger>,
        label: &str,
        keys: Arc<Keys>,
        runtime: Arc<dyn Runtime>,
        nodes: Vec<String>,
    ) -> Self {
        let record =
            Record::new(keys.volume, None, nodes.len().saturating_sub(1), Commit::Disk, nodes);
        Self {
            latest: Mutex::new(Arc::new(Seen { entry: Entry::default(), record: record.into() })),
            asked: Mutex::default(),
            troubles: Mutex::new(Troubles {
                read: Some(RegisterError::NotFound),
                ..Troubles::default()
            }),
            turn: ().into(),
            label: label.to_owned(),
            ledger,
            keys,
            runtime,
        }
    }

    /// The newest record seen, which may be out of date.
    pub fn record(&self) -> Arc<Record> {
        self.latest.lock().record.clone()
    }

    /// Whether [`Register::record`] has come from the ledger.
    pub(crate) fn has_record(&self) -> bool {
        self.latest.lock().entry.index > 0
    }

    pub(crate) fn trouble(&self) -> Option<RegisterError> {
        self.troubles.lock().first()
    }

    /// The newest record seen, and a time at which the ledger had none newer.
    pub(crate) fn confirmed(&self) -> (Arc<Record>, Duration) {
        let asked = *self.asked.lock();
        (self.record(), asked)
    }

    /// Finds out whether the ledger would take an append, unless that was seen within `lately`.
    pub async fn try_append(&self, lately: Duration) -> Result<(), RegisterError> {
        let is_due = {
            let troubles = self.troubles.lock();
            troubles.trial.is_some()
                || troubles.tried.is_none_or(|at| self.runtime.now() >= at + lately)
        };
        if !is_due {
            return Ok(());
        }
        let outcome = self.ledger.try_append(&self.label).await;
        let outcome = outcome.map_err(|error| RegisterError::Unwritable(error.to_string()));
        self.note(|it| (it.trial, it.tried) = (outcome.clone().err(), Some(self.runtime.now())));
        outcome
    }

    pub(crate) fn ledger_identity(&self) -> Option<Digest> {
        self.ledger.identity().map(Digest)
    }

    /// What an operator should mend, although the ledger still works.
    pub(crate) fn warning(&self) -> Option<String> {
        self.ledger.warning()
    }

    /// Reads the latest record.
    pub async fn refresh(&self) -> Result<Arc<Record>, RegisterError> {
        self.look().await.0
    }

    /// The same, with the entry that a founding would replace.
    pub(crate) async fn look(&self) -> (Result<Arc<Record>, RegisterError>, Entry) {
        let (record, entry) = self.read().await;
        self.note(|troubles| troubles.read = record.clone().err());
        (record, entry)
    }

    async fn read(&self) -> (Result<Arc<Record>, RegisterError>, Entry) {
        let (before, asked) = (self.latest.lock().clone(), self.runtime.now());
        let entry = match self.ledger.read_latest(&self.label, random(&*self.runtime)).await {
            Ok((index, bytes)) => Entry { index, bytes },
            Err(error) => return (Err(error.into()), Entry::default()),
        };
        let record =
            decode(&self.keys, &self.label, entry.index, &entry.bytes).and_then(|record| {
                let seen = Seen { entry: entry.clone(), record: record.into() };
                if !seen.could_follow(&before) {
                    return Err(RegisterError::RolledBack {
                        seen: before.entry.index,
                        now: entry.index,
                    });
                }
                Ok(self.remember(seen, asked))
            });
        (record, entry)
    }

    /// Puts `record` in the place of `lost`, which [`Register::look`] has found.
    pub(crate) async fn found(&self, lost: &Entry, record: &Record) -> Result<(), RegisterError> {
        record.validate()?;
        let index = lost.index.saturating_add(1);
        let bytes = encode(&self.keys, &self.label, index, record);
        let asked = self.runtime.now();
        begin(&*self.ledger, &self.label, &*self.runtime, lost, &bytes).await?;
        self.note(Troubles::clear);
        self.remember(Seen { entry: Entry { index, bytes }, record: record.clone().into() }, asked);
        Ok(())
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
            let old = self.latest.lock().clone();
            let mut new = Record::clone(&old.record);
            change(&mut new)?;
            if new == *old.record {
                return Ok(old.record.clone());
            }
            if cfg!(debug_assertions) {
                let mut twice = new.clone();
                assert!(
                    change(&mut twice).is_err() || twice == new,
                    "a change would be made twice"
                );
            }
            new.validate()?;
            let index = old.entry.index + 1;
            let bytes = encode(&self.keys, &self.label, index, &new);
            // A later try can succeed on the strength of the first.
            let asked = self.runtime.now();
            loop {
                match self.ledger.append_after(&self.label, &old.entry.bytes, &bytes, index).await {
                    Ok(()) => {
                        let record = Arc::new(new);
                        self.note(Troubles::clear);
                        self.remember(
                            Seen { entry: Entry { index, bytes }, record: record.clone() },
                            asked,
                        );
                        return Ok(record);
                    }
                    Err(LedgerError::Conflict | LedgerError::NotFound) => {
                        break self.note(|troubles| troubles.append = None);
                    }
                    Err(error) => self.note(|troubles| troubles.append = Some(error.into())),
                }
                backoff.wait(&*self.runtime).await;
            }
            while self.refresh().await.is_err() || self.latest.lock().order() == old.order() {
                backoff.wait(&*self.runtime).await;
            }
        }
    }

    fn remember(&self, seen: Seen, asked: Duration) -> Arc<Record> {
        let mut latest = self.latest.lock();
        if seen.order() > latest.order() {
            *latest = Arc::new(seen);
        }
        let mut last = self.asked.lock();
        *last = asked.max(*last);
        latest.record.clone()
    }

    fn note(&self, change: impl FnOnce(&mut Troubles)) {
        let mut troubles = self.troubles.lock();
        let before = troubles.first();
        change(&mut troubles);
        match (before, troubles.first()) {
            (before, Some(error))
                if error.is_loss() && !before.as_ref().is_some_and(RegisterError::is_loss) =>
            {
                tracing::error!(event = "record_lost", "{error}; see `rbc status`");
            }
            (None, Some(error)) => tracing::warn!(event = "ledger_lost", "{error}"),
            (Some(_), None) => tracing::info!("the ledger answers again"),
            _ => {}
        }
    }
}

/// Writes the first `entry` of a history, on top of whatever is `there`.
async fn begin(
    ledger: &dyn Ledger,
    label: &str,
    runtime: &dyn Runtime,
    there: &Entry,
    entry: &[u8],
) -> Result<(), RegisterError> {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
    let mut trouble = String::new();
    for _ in 0..CREATE_ATTEMPTS {
        let written = match there.index {
            0 => ledger.create(label, entry).await,
            index => ledger.append_after(label, &there.bytes, entry, index.saturating_add(1)).await,
        };
        let found = match written {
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
