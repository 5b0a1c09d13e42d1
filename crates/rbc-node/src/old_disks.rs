//! Noticing a disk that has come back older than its node had left it. Ballots repair such a disk
//! without asking why it lags, so this only leaves a trace for the operator.
//!
//! Members tell each other what their disks hold, and the record keeps that for those who leave. A
//! node that starts compares its disk with both. Writes that nobody else knew to be on it are missed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rbc_recovery::{Event, Held, Kind, MAX_NODES, Record};
use rbc_types::{Ballot, Mutex, WriteIndex};

use crate::context::Context;
use crate::ledger::LEDGER_INTERVAL;

/// Enough for two ballots, so that a node's next one does not wipe out what it asks for.
const MAX_SIGHTINGS: usize = 4 * MAX_NODES;
/// How often a node asks the others while some do not answer.
const MAX_ROUNDS: usize = 30;

/// What another node has said that its disk held.
#[derive(Clone, Debug)]
pub struct Sighting {
    /// `None` is the ballot's primary.
    pub node: Option<String>,
    pub ballot: Ballot,
    pub index: WriteIndex,
}

#[derive(Default)]
pub(crate) struct Sightings {
    /// Oldest first.
    others: Mutex<Vec<Sighting>>,
    is_own_unrecorded: AtomicBool,
}

impl Sightings {
    pub(crate) fn note(&self, node: Option<&str>, ballot: Ballot, index: WriteIndex) {
        let mut others = self.others.lock();
        match others.iter_mut().rfind(|it| it.ballot == ballot && it.node.as_deref() == node) {
            Some(known) => known.index = known.index.max(index),
            None => others.push(Sighting { node: node.map(str::to_owned), ballot, index }),
        }
        if others.len() > MAX_SIGHTINGS {
            others.remove(0);
        }
    }

    pub(crate) fn all(&self) -> Vec<Sighting> {
        self.others.lock().clone()
    }

    /// Whether this node's disk has come back older, and the record does not say so.
    pub(crate) fn is_own_unrecorded(&self) -> bool {
        self.is_own_unrecorded.load(Ordering::Relaxed)
    }
}

/// What the disk of node `name` has held at least, by the `record` and by `sightings` in its ballot.
pub(crate) fn held_by(name: &str, record: &Record, sightings: &[Sighting]) -> Option<Held> {
    let is_of_it = |it: &&Sighting| {
        it.ballot == record.anchor().ballot
            && it.node.as_deref().unwrap_or(record.primary_name()) == name
    };
    let seen =
        sightings.iter().filter(is_of_it).map(|it| Held { ballot: it.ballot, index: it.index });
    seen.max().max(record.held_by(name))
}

/// Call it before the node takes part in anything.
pub(crate) fn check(cx: Arc<Context>) -> impl Future<Output = ()> {
    // One that is blank has been replaced, and one that is flawed may hold more than it shows.
    let found = cx.store.offer().map(|offer| Held::from(offer.standing.head.position));
    let found = found.filter(|found| found.ballot > Ballot(0) && !cx.store.is_flawed());
    let record = cx.register.record();
    async move {
        let Some(found) = found else { return };
        // A ballot's copy takes unflushed writes away, and the process may end before the opening batch.
        let copied = Held { ballot: cx.store.copied_for().await, index: WriteIndex(0) };
        if copied > found {
            tracing::trace!(mark = "starts-between-copy-and-opening");
        }
        if let Some(left) = find_later(&cx, &record, found.max(copied)).await {
            report(&cx, &record, found, left).await;
        }
    }
}

async fn find_later(cx: &Context, record: &Record, found: Held) -> Option<Held> {
    let (name, mut silent) = (&cx.me.name, record.nodes.clone());
    silent.retain(|node| node.name != *name);
    let mut left = record.held_by(name);
    for _ in 0..MAX_ROUNDS {
        let mut answers = cx.probe(&silent, cx.timeouts.probe).await.into_iter();
        silent.retain(|_| match answers.next() {
            Some(Ok(probed)) => {
                left = left.max(held_by(name, record, &probed.condition.sightings));
                false
            }
            _ => true,
        });
        if left > Some(found) || silent.is_empty() {
            break;
        }
        cx.runtime.sleep(LEDGER_INTERVAL).await;
    }
    left.filter(|left| *left > found)
}

async fn report(cx: &Context, before: &Record, found: Held, held: Held) {
    let [found, left] =
        [found, held].map(|it| format!("write {} of ballot {}", it.index, it.ballot.number()));
    let came_back = format!("its disk came back at {found},");
    tracing::error!(
        event = "rollback_detected",
        "this node's disk is older than the node left it: it is at {found}, and had held {left}. Unless you have restored it, the host has rolled it back, or it loses synced writes"
    );
    // An earlier process may have found the same disk, and ended before it was repaired.
    let is_own = |it: &&Event| {
        it.node.as_ref() == Some(&cx.me.name)
            && matches!(it.kind, Kind::RollbackDetected | Kind::RollbackRepaired)
    };
    if !before
        .history
        .recent
        .iter()
        .rfind(is_own)
        .is_some_and(|it| it.detail.starts_with(&came_back))
    {
        cx.sightings.is_own_unrecorded.store(true, Ordering::Relaxed);
        let note = cx.note(Kind::RollbackDetected, format!("{came_back} and had held {left}"));
        let noted = cx.register.add_event(&note).await;
        cx.sightings
            .is_own_unrecorded
            .store(!noted.is_ok_and(|it| it.version >= 2), Ordering::Relaxed);
    }
    while !cx.register.record().lists(cx.me.identity) {
        cx.runtime.sleep(cx.timeouts.tick).await;
    }
    // A consent has its own event, and may have given those writes up.
    if cx.register.record().rollbacks.iter().all(|it| it.anchor.ballot < held.ballot) {
        let detail = "it is a member again, and no flushed write was lost";
        tracing::info!(event = "rollback_repaired", "this node's disk has been brought up to date");
        cx.register.add_event(&cx.note(Kind::RollbackRepaired, detail.into())).await.ok();
    }
}

/// Once all nodes have stopped, only the record can remember what their disks held.
pub(crate) async fn note_own(cx: &Context) {
    let (name, own) = (&cx.me.name, cx.store.journaled().map(Held::from));
    let change = |record: &mut Record| {
        if own.is_some_and(|own| own.ballot == record.anchor().ballot)
            && record.lists(cx.me.identity)
        {
            record.note_disks(|record, other| {
                record.history.left.get(other).copied().max(own.filter(|_| other == name))
            });
        }
        Ok(())
    };
    // A backup may not have read of its own ballot yet.
    let note = async {
        cx.register.refresh().await.ok()?;
        cx.register.update(change).await.ok()
    };
    if cx.register.trouble().is_none() {
        cx.limit(cx.timeouts.probe, note).await;
    }
}
