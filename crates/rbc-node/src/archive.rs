//! The older part of a volume's history, in *segments* beside its record.
//!
//! A segment's label has its hash, and so does the next segment or the record. So the ledger can lose
//! one, but cannot change one. No ballot waits for any of this.

use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::sha256;
use rbc_ledger::LedgerError;
use rbc_recovery::{Event, Record};
use rbc_types::{Backoff, Digest, random};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::ledger::LEDGER_INTERVAL;
use crate::replica::Replica;
use crate::{MoveError, RegisterError, Slot};

/// How every segment begins. Its format's version follows.
pub const SEGMENT_PREFIX: &[u8] = b"{\"history\":";
const VERSION: u64 = 1;
/// An anchored flush writes the whole record, so the primary archives once it has this many events.
const ARCHIVE_AT: usize = 12;
/// These stay, so that a node which repeats its append finds its event there (R8).
const KEPT: usize = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A reader goes back no further.
const MAX_EVENTS: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Segment {
    history: u64,
    previous: Option<Digest>,
    events: Vec<Event>,
}

/// All that can be read of a volume's history.
pub struct Chronicle {
    /// Oldest first.
    pub events: Vec<Event>,
    /// Why earlier ones could not be read.
    pub trouble: Option<String>,
}

impl Chronicle {
    pub async fn read(slot: &Slot) -> Result<Self, RegisterError> {
        let record = slot.record().await?;
        if let Some(error @ RegisterError::Moved(_)) = RegisterError::of_fate(&record) {
            return Err(error);
        }
        let (mut events, mut next, mut trouble) =
            (record.history.recent, record.history.archive, None);
        events.reverse();
        while let Some(hash) = next.take() {
            match load(slot, hash).await {
                _ if events.len() >= MAX_EVENTS => {
                    trouble = Some(format!("there are over {MAX_EVENTS}"))
                }
                Ok(Some((_, segment))) => {
                    events.extend(segment.events.into_iter().rev());
                    next = segment.previous;
                }
                Ok(None) => {
                    trouble = Some(format!("the ledger has lost or changed {}", label(slot, hash)))
                }
                Err(error) => trouble = Some(error.to_string()),
            }
        }
        events.reverse();
        Ok(Self { events, trouble })
    }
}

/// No volume's name has a `!`.
fn label(slot: &Slot, hash: Digest) -> String {
    format!("{}!{hash}", slot.label)
}

/// `None` if it is lost or changed.
async fn load(slot: &Slot, hash: Digest) -> Result<Option<(Vec<u8>, Segment)>, RegisterError> {
    let bytes = match slot.ledger.read_latest(&label(slot, hash), random(&*slot.runtime)).await {
        Ok((_, bytes)) if sha256(&bytes) == hash => bytes,
        Ok(_) | Err(LedgerError::NotFound) => return Ok(None),
        Err(error) => return Err(error.into()),
    };
    let segment = serde_json::from_slice(&bytes).ok().filter(|it: &Segment| it.history == VERSION);
    Ok(Some((bytes, segment.ok_or(RegisterError::Newer(VERSION + 1))?)))
}

async fn save(slot: &Slot, bytes: &[u8]) -> Result<Digest, RegisterError> {
    let hash = sha256(bytes);
    match slot.ledger.create(&label(slot, hash), bytes).await {
        Err(LedgerError::Conflict) => {
            load(slot, hash).await?.map(|_| hash).ok_or(RegisterError::Damaged)
        }
        created => Ok(created.map(|()| hash)?),
    }
}

/// Copies the segments of `record` that are still there.
pub(crate) async fn copy(from: &Slot, to: &Slot, record: &Record) -> Result<(), MoveError> {
    let mut next = record.history.archive;
    while let Some(hash) = next.take() {
        match load(from, hash).await {
            Ok(Some((bytes, segment))) => match save(to, &bytes).await {
                Ok(_) | Err(RegisterError::Damaged) => next = segment.previous,
                Err(error) => return Err(MoveError::Target(error)),
            },
            // The ledger may be unable to prove anything just now.
            Err(error @ RegisterError::Unproved(_)) if from.entry().await.is_err() => {
                return Err(MoveError::Source(error));
            }
            // The volume is closed meanwhile, so it must not wait for a segment that is gone for good.
            Ok(None) | Err(RegisterError::Unproved(_)) => {
                tracing::warn!(
                    "the ledger has lost {}, so the older history stays behind",
                    label(from, hash)
                );
            }
            Err(error) => return Err(MoveError::Source(error)),
        }
    }
    Ok(())
}

pub(crate) async fn keep(cx: Arc<Context>, replica: Arc<Replica>) {
    let (mut pauses, mut has_warned) = (Backoff::new(LEDGER_INTERVAL, LONGEST_PAUSE), false);
    while !replica.is_stopped() {
        pauses.wait(&*cx.runtime).await;
        let record = cx.register.record();
        let limit = if replica.volume().is_some() { ARCHIVE_AT } else { 2 * ARCHIVE_AT };
        let is_due = record.history.recent.len() >= limit && cx.register.trouble().is_none();
        match if is_due { archive(&cx, &record).await } else { Ok(()) } {
            Ok(()) => {
                pauses.reset();
                has_warned = false;
            }
            Err(_) if std::mem::replace(&mut has_warned, true) => {}
            Err(error) => tracing::warn!(
                event = "archive_failed",
                "cannot archive the volume's history ({error}); if this lasts, older events are dropped"
            ),
        }
    }
}

async fn archive(cx: &Context, record: &Record) -> Result<(), RegisterError> {
    let (recent, previous) = (&record.history.recent, record.history.archive);
    let events = recent[..recent.len() - KEPT].to_vec();
    let last = events.last().map_or(0, |event| event.number);
    let segment = Segment { history: VERSION, previous, events };
    let bytes = serde_json::to_vec(&segment).expect("it has only string keys");
    let hash = save(cx.register.slot(), &bytes).await?;
    let change = |record: &mut Record| {
        // After a founding, the same numbers can be other events'.
        let is_same = record.history.recent.iter().any(|it| Some(it) == segment.events.last());
        if is_same {
            record.history.archived(previous, hash, last);
        }
        Ok(())
    };
    cx.register.update(change).await?;
    tracing::trace!(mark = "history-is-archived");
    Ok(())
}
