//! Checks what `rbc history` would show against every record that the ledger has taken.

use rbc_node::Chronicle;
use rbc_recovery::{Kind, Record};

use crate::world::World;

/// Returns how many disks were found to have come back older. None may be if they were all `honest`.
pub(crate) async fn check(world: &World, honest: bool) -> Result<u64, String> {
    // Such a ledger has lost events too, and a founding may number them anew.
    if world.ledger.has_lost_entries() {
        return Ok(0);
    }
    let read = Chronicle::read(&world.slot(None)).await;
    let Chronicle { events, trouble } = read.map_err(|error| error.to_string())?;
    let log = world.ledger.log();
    // Nodes may have appended since.
    let number = |record: &Record| record.history.recent.last().map(|event| event.number);
    let log = Vec::from_iter(
        log.iter().map(|it| &it.record).filter(|it| number(it) <= Some(events.len() as u64)),
    );
    let Some(last) = log.last().filter(|last| number(last) == events.last().map(|it| it.number))
    else {
        return Err(format!("events are missing: {trouble:?}"));
    };
    if let Some(other) = log
        .iter()
        .flat_map(|it| &it.history.recent)
        .find(|it| events[it.number as usize - 1] != **it)
    {
        return Err(format!("{other:?} has changed"));
    }
    let changes = |differs: fn(&Record, &Record) -> bool| {
        log.windows(2).filter(|pair| differs(pair[0], pair[1])).count()
    };
    let count = |kind| events.iter().filter(|event| event.kind == kind).count();
    for (kind, expected) in [
        (Kind::Created, 1),
        (
            Kind::Primary,
            changes(|a, b| {
                a.active.as_ref().map(|it| &it.primary) != b.active.as_ref().map(|it| &it.primary)
            }),
        ),
        (Kind::Grown, changes(|a, b| a.blocks != b.blocks)),
        (Kind::Snapshot, changes(|a, b| a.snapshots.newest() != b.snapshots.newest())),
        (Kind::Moved, last.moves.unwrap_or(0) as usize),
    ] {
        if count(kind) != expected {
            return Err(format!(
                "it has {} events of the kind {kind:?}, not {expected}",
                count(kind)
            ));
        }
    }
    let alarm = events.iter().find(|event| event.kind == Kind::RollbackDetected);
    if count(Kind::Consent) < last.rollbacks.len() {
        return Err("a consent is missing".into());
    } else if let Some(alarm) = alarm.filter(|_| honest) {
        return Err(format!("every disk was honest, and it has {alarm:?}"));
    }
    Ok(last.history.old_disks)
}
