//! The volume's record in the ledger, and changes to it whose outcome is always learned.

use std::sync::Arc;
use std::time::Duration;

use rbc_ledger::LedgerError;
use rbc_recovery::{Commit, Fate, Note, Record, RecordError};
use rbc_types::{Backoff, Ballot, Digest, Mutex};

use crate::Slot;
use crate::slot::Entry;

pub struct Register {
    slot: Slot,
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
    #[error(
        "the volume has moved to the ledger {0}; set `ledger` to that in every configuration. If `rbc ledger move` has not finished, run it again first"
    )]
    Moved(String),
    #[error(
        "the move to this ledger has not finished; run `rbc ledger move` again, with the old ledger in the configuration. Use `rbc recover` only if that ledger is gone"
    )]
    Arriving,
    #[error("the volume has been destroyed; run `rbc destroy` here too, to put its files aside")]
    Destroyed,
    #[error(transparent)]
    Record(#[from] RecordError),
}

impl RegisterError {
    /// Whether the ledger works, but no longer has the volume's record. A founding mends that.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::NotFound | Self::Damaged | Self::RolledBack { .. } | Self::Arriving)
    }

    /// Whether this process can never use the record again.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Newer(_) | Self::UnknownFeature(_) | Self::Moved(_) | Self::Destroyed)
    }

    /// Why `record` opens nothing, if it does not.
    pub fn of_fate(record: &Record) -> Option<Self> {
        record.fate.clone().map(|fate| match fate {
            Fate::Sealed { to, .. } => Self::Moved(to),
            Fate::Arriving(_) => Self::Arriving,
            Fate::Destroyed => Self::Destroyed,
        })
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
    pub async fn open(slot: Slot) -> Result<Self, RegisterError> {
        let register = Self::without_record(slot, Vec::new());
        register.read().await.0?;
        register.troubles.lock().clear();
        Ok(register)
    }

    /// For a ledger that has lost the record. Until there is one, only `nodes` are known.
    pub fn without_record(slot: Slot, nodes: Vec<String>) -> Self {
        let record =
            Record::new(slot.keys.volume, None, nodes.len().saturating_sub(1), Commit::Disk, nodes);
        Self {
            latest: Mutex::new(Arc::new(Seen { entry: Entry::default(), record: record.into() })),
            asked: Mutex::default(),
            troubles: Mutex::new(Troubles {
                read: Some(RegisterError::NotFound),
                ..Troubles::default()
            }),
            turn: ().into(),
            slot,
        }
    }

    pub(crate) fn slot(&self) -> &Slot {
        &self.slot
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
                || troubles.tried.is_none_or(|at| self.slot.runtime.now() >= at + lately)
        };
        if !is_due {
            return Ok(());
        }
        let outcome = self.slot.ledger.try_append(&self.slot.label).await;
        let outcome = outcome.map_err(|error| RegisterError::Unwritable(error.to_string()));
        self.note(|it| {
            (it.trial, it.tried) = (outcome.clone().err(), Some(self.slot.runtime.now()));
            // An append that was given up is not repeated, and a backup may never make another.
            if outcome.is_ok() && self.turn.try_lock().is_ok() && it.append.take().is_some() {
                tracing::trace!(mark = "abandoned-append-is-forgotten");
            }
        });
        outcome
    }

    pub(crate) fn ledger_identity(&self) -> Option<Digest> {
        self.slot.identity()
    }

    /// What an operator should mend, although the ledger still works.
    pub(crate) fn warning(&self) -> Option<String> {
        self.slot.ledger.warning()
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
        let (before, asked) = (self.latest.lock().clone(), self.slot.runtime.now());
        let entry = match self.slot.entry().await {
            Ok(entry) => entry,
            Err(error) => return (Err(error), Entry::default()),
        };
        let record = self.slot.decode(&entry).and_then(|record| {
            RegisterError::of_fate(&record).map_or(Ok(()), Err)?;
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
        let asked = self.slot.runtime.now();
        let entry = self.slot.put(lost, record).await?;
        self.note(Troubles::clear);
        self.remember(Seen { entry, record: record.clone().into() }, asked);
        Ok(())
    }

    /// Adds an event that comes with no other change.
    pub(crate) async fn add_event(&self, note: &Note) -> Result<Arc<Record>, RecordError> {
        let change = |record: &mut Record| {
            record.note(note);
            Ok(())
        };
        self.update(change).await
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
            new.note_changes(&old.record, self.slot.runtime.date());
            new.validate()?;
            let Entry { index, bytes } = self.slot.encode(&old.entry, &new);
            // A later try can succeed on the strength of the first.
            let asked = self.slot.runtime.now();
            loop {
                match self
                    .slot
                    .ledger
                    .append_after(&self.slot.label, &old.entry.bytes, &bytes, index)
                    .await
                {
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
                backoff.wait(&*self.slot.runtime).await;
            }
            loop {
                match self.refresh().await {
                    Ok(_) if self.latest.lock().order() != old.order() => break,
                    Err(error) if error.is_final() => {
                        return Err(RecordError::Invalid(error.to_string()));
                    }
                    _ => backoff.wait(&*self.slot.runtime).await,
                }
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
