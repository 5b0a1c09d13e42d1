//! Moving a volume's record to another ledger, so that there are never two that can grant a ballot (R18).
//!
//! 1. Seal the old record, for one destination.
//! 2. Copy it there as an *arrival*, which opens nothing.
//! 3. Have the old record name that arrival. No other is made from now on, and none can open.
//! 4. Open the arrival.
//!
//! Each step follows from what the two ledgers say, so a move can be killed and run again, or twice at once.

use rbc_recovery::{Fate, Kind, Record};
use rbc_types::{Digest, random};

use crate::slot::Entry;
use crate::{RegisterError, Slot, archive};

/// The four steps, and room to lose some to a rival.
const MAX_STEPS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum MoveError {
    #[error("in the present ledger")]
    Source(#[source] RegisterError),
    #[error("in the new ledger")]
    Target(#[source] RegisterError),
    #[error("the new ledger already has a record under this volume's name")]
    Taken,
    #[error(
        "the move is done, but the new ledger has lost the record since. Put back its true contents, or put its URL into every configuration and run `rbc recover`"
    )]
    Lost,
    #[error("the record keeps changing, so a node may still run; stop it")]
    Restless,
}

/// What the destination has.
enum Found {
    Room,
    Arrival(Digest),
    /// The volume has gone on there.
    Successor,
    Other,
}

/// Returns once the volume can open in `to`, whose `url` the old record keeps.
pub async fn relocate(from: &Slot, to: &Slot, url: &str) -> Result<(), MoveError> {
    for _ in 0..MAX_STEPS {
        let source = from.entry().await.map_err(MoveError::Source)?;
        match step(from, &source, to, url).await {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(
                MoveError::Source(RegisterError::Exists) | MoveError::Target(RegisterError::Exists),
            ) => {}
            // A rival may have got further between the two reads.
            Err(MoveError::Taken) if from.entry().await.is_ok_and(|now| now != source) => {}
            Err(error) => return Err(error),
        }
    }
    Err(MoveError::Restless)
}

/// Returns whether the move is over.
async fn step(from: &Slot, source: &Entry, to: &Slot, url: &str) -> Result<bool, MoveError> {
    let mut old = from.decode(source).map_err(MoveError::Source)?;
    let named = match (&old.fate, RegisterError::of_fate(&old)) {
        (Some(Fate::Sealed { to, arrival }), _) if to == url => Some(*arrival),
        (_, Some(error)) => return Err(MoveError::Source(error)),
        (_, None) => None,
    };
    let target = to.entry().await.map_err(MoveError::Target)?;
    let copy = |fate| {
        let mut new =
            Record { moves: Some(old.moves.unwrap_or(0).saturating_add(1)), ..old.clone() };
        // Otherwise the ballots that follow a founding are still to be skipped.
        if old.ledger == from.identity() {
            new.ledger = to.identity();
        }
        new.set_fate(fate);
        new
    };
    let order = |record: &Record| (record.highest_ballot(), record.moves);
    let found = match to.decode(&target) {
        Ok(there) => match there.fate {
            Some(Fate::Arriving(name)) if there == copy(there.fate.clone()) => Found::Arrival(name),
            Some(Fate::Arriving(_)) if order(&there) <= order(&copy(None)) => Found::Room,
            _ if order(&there) > order(&old) => Found::Successor,
            Some(_) => Found::Room,
            None => Found::Other,
        },
        Err(_) if target.is_vacant() => Found::Room,
        Err(_) => Found::Other,
    };
    let seal = |arrival| Some(Fate::Sealed { to: url.to_owned(), arrival });
    let is_over = matches!((named, &found), (Some(_), Found::Successor));
    match (named, found) {
        (None, Found::Room) => {
            to.ledger.try_append(&to.label).await.map_err(|it| MoveError::Target(it.into()))?;
            old.set_fate(seal(None));
            old.note(&from.note(Kind::Moved, format!("to {url}")));
        }
        (Some(None), Found::Room) => {
            archive::copy(from, to, &old).await?;
            let arrival = copy(Some(Fate::Arriving(Digest(random(&*to.runtime)))));
            return to.put(&target, &arrival).await.map(|_| false).map_err(MoveError::Target);
        }
        (Some(None), Found::Arrival(name)) => old.set_fate(seal(Some(name))),
        (Some(Some(named)), Found::Arrival(name)) if name == named => {
            return to.put(&target, &copy(None)).await.map(|_| true).map_err(MoveError::Target);
        }
        // The operator has founded a record there.
        (Some(None), Found::Successor) => old.set_fate(seal(Some(Digest::default()))),
        (Some(Some(_)), Found::Successor) => return Ok(true),
        (Some(Some(_)), _) => return Err(MoveError::Lost),
        _ => return Err(MoveError::Taken),
    }
    from.put(source, &old).await.map(|_| is_over).map_err(MoveError::Source)
}
