//! What the record knows of the volume's snapshots.

use std::collections::BTreeMap;

use rbc_types::{Ballot, Digest, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::RecordError;

/// Past this, the repository that has waited longest for a snapshot is forgotten.
const MAX_REPOSITORIES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Snapshots {
    /// The number of the last run that has begun, in any repository.
    pub last: u64,
    /// The only run that may yet make a snapshot, besides those that have not begun.
    pub running: Option<u64>,
    /// By *place*, which is the hash of a URL.
    pub repositories: BTreeMap<Digest, Newest>,
}

/// A repository's newest snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Newest {
    pub number: u64,
    /// Of its manifest.
    pub hash: Digest,
    /// Seconds since 1970, by the host's clock.
    pub time: u64,
}

impl Newest {
    pub fn id(&self) -> SnapshotId {
        SnapshotId::of(self.hash)
    }
}

impl Snapshots {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Of all repositories.
    pub fn newest(&self) -> Option<Newest> {
        self.repositories.values().max_by_key(|newest| newest.number).copied()
    }

    /// For a run in `ballot`, after any that is `seen` in its repository. Ballots rise even if the
    /// record is lost, so a later snapshot has a higher number in any repository.
    pub fn next_number(&self, ballot: Ballot, seen: u64) -> Option<u64> {
        self.last.max(seen).max(ballot.number().checked_mul(1 << 32)?).checked_add(1)
    }

    /// The last run, if it has ended without becoming any repository's newest.
    pub fn failed(&self) -> Option<u64> {
        let has_failed =
            self.running.is_none() && self.newest().is_none_or(|it| it.number < self.last);
        Some(self.last).filter(|last| has_failed && *last > 0)
    }

    /// Gives `number` to a run that was planned on `seen`, and so ends any other.
    pub fn begin(&mut self, number: u64, seen: &Self) -> Result<(), RecordError> {
        let is_free = number > self.last || self.running == Some(number);
        if !is_free || self.repositories != seen.repositories {
            return Err(RecordError::Invalid("another snapshot has just been taken".into()));
        }
        (self.last, self.running) = (number, Some(number));
        Ok(())
    }

    pub fn abandon(&mut self, number: u64) {
        self.running.take_if(|running| *running == number);
    }

    /// Ends the run that has put `newest` into the repository at `place`, where it `replaces` another.
    pub fn conclude(
        &mut self,
        place: Digest,
        newest: Newest,
        replaces: Option<Newest>,
    ) -> Result<(), RecordError> {
        if self.repositories.get(&place) == Some(&newest) {
            return Ok(());
        } else if self.running.take() != Some(newest.number) {
            return Err(RecordError::Changed);
        }
        // Those are other URLs of this repository.
        self.repositories
            .values_mut()
            .filter(|it| Some(**it) == replaces)
            .for_each(|it| *it = newest);
        let others = self.repositories.iter().filter(|(other, _)| **other != place);
        let oldest = others.clone().min_by_key(|(_, it)| it.number).map(|(place, _)| *place);
        if let Some(oldest) = oldest.filter(|_| others.count() >= MAX_REPOSITORIES) {
            self.repositories.remove(&oldest);
        }
        self.repositories.insert(place, newest);
        Ok(())
    }
}
