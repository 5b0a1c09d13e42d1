//! Writes data in place, once its journal records are durable.

use std::collections::VecDeque;
use std::mem::take;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use rbc_replication::{ConflictTree, Ticket};
use rbc_types::{Blocks, Disk, Durability};

use crate::StoreError;
use crate::core::Core;
use crate::layout::{GROUP_DATA, span, split};
use crate::placement::{Placement, is_small};
use crate::scheduler::Class;
use crate::signals::Wake;

/// Data that is safe in the journal gathers for this long, so that neighbours share a write.
const PLACE_LINGER: Duration = Duration::from_millis(20);
/// The most writes in place that are under way, or waiting for one that they overlap.
const MAX_PLACING: usize = 128;
/// The same while merges lag. They then get most of the disk, and writers slow down without a stop.
const MAX_PLACING_BEHIND_MERGES: usize = 8;
/// How many writes make a burst.
const BURST: RangeInclusive<usize> = 4..=MAX_PLACING / 4;

/// One that may begin, with the number of its placement.
type Write = (Ticket, (usize, Blocks, Bytes));

struct Pending {
    placement: Placement,
    unfinished: usize,
}

async fn next_placements(core: &Core) -> Result<Vec<Placement>, StoreError> {
    core.wait(Wake::Place, |state| state.write_back().has_unplaced()).await?;
    core.linger(PLACE_LINGER, Wake::Place, |state| state.write_back().placing_is_urgent()).await?;
    Ok(core.lock().write_back_mut().take_unplaced())
}

pub(crate) async fn run(core: Arc<Core>) {
    let core = &*core;
    let mut arrivals = pin!(stream::repeat(()).then(|()| next_placements(core)));
    // Placements are joined as late as can be, so the slower the disk, the fewer the writes.
    let mut arrived = VecDeque::new();
    // A write goes from `waiting` into `conflicts`, and from there through `ready` to the disk.
    let mut waiting = Vec::new().into_iter();
    let (mut conflicts, mut ready) = (ConflictTree::default(), Vec::new());
    let mut in_flight = FuturesUnordered::new();
    // Placements in order of arrival. The first is number `retired`, and `waiting` is of the last.
    let mut pending: VecDeque<Pending> = VecDeque::new();
    let mut retired = 0;
    let mut unsynced_bytes = 0;
    loop {
        let has_more = waiting.len() > 0 || !arrived.is_empty();
        let lag = has_more && core.look().leaves().merges_lag(core.layout());
        let most = if lag { MAX_PLACING_BEHIND_MERGES } else { MAX_PLACING };
        while conflicts.unfinished() < most {
            if let Some((blocks, data)) = waiting.next() {
                let number = retired + pending.len() - 1;
                ready.extend(conflicts.admit(Blocks::clone(&blocks), (number, blocks, data)));
            } else if let Some(placement) = Placement::join(&mut arrived) {
                waiting = placement.requests().into_iter();
                pending.push_back(Pending { placement, unfinished: waiting.len() });
            } else {
                break;
            }
        }
        while let Some(burst) = take_burst(core, &mut ready) {
            in_flight.push(place_all(core, burst));
        }
        in_flight.extend(ready.drain(..).map(|write| place_all(core, vec![write])));
        while let Some(Pending { placement, .. }) = pending.pop_front_if(|it| it.unfinished == 0) {
            retired += 1;
            core.lock().write_back_mut().retire(&placement);
            unsynced_bytes += placement.cost;
            if unsynced_bytes >= core.layout().bytes_per_sync() {
                unsynced_bytes = 0;
                core.lock().write_back_mut().want_synced(placement.sequence);
            }
        }
        tokio::select! {
            biased;
            Some(first) = in_flight.next() => {
                let mut ended = Some(first);
                while let Some(placed) = ended {
                    let Ok(placed) = placed else { return };
                    for (ticket, (number, ..)) in placed {
                        conflicts.finish(ticket, &mut ready);
                        pending[number - retired].unfinished -= 1;
                    }
                    ended = in_flight.next().now_or_never().flatten();
                }
            }
            placements = arrivals.next() => {
                let Some(Ok(placements)) = placements else { return };
                arrived.extend(placements);
            }
        }
    }
}

/// The first of `ready`, if enough of them are small and nothing else wants the disk.
fn take_burst(core: &Core, ready: &mut Vec<Write>) -> Option<Vec<Write>> {
    let fits = |(_, (_, blocks, data)): &&Write| {
        is_small(blocks) && !data.is_empty() && split(blocks.clone(), GROUP_DATA).nth(1).is_none()
    };
    let count = ready.iter().take(*BURST.end()).take_while(fits).count();
    (BURST.contains(&count) && core.scheduler().is_unopposed())
        .then(|| ready.drain(..count).collect())
}

/// Places one write or a burst, and returns them without their data.
async fn place_all(core: &Core, mut writes: Vec<Write>) -> Result<Vec<Write>, StoreError> {
    if let [(_, (_, blocks, data))] = &mut writes[..] {
        place(core, blocks.clone(), take(data)).await?;
    } else {
        let home =
            |(_, (_, blocks, data)): &mut Write| (core.layout().data(blocks.start), take(data));
        let written = core.scheduler().write_burst(writes.iter_mut().map(home).collect()).await;
        written.map_err(|error| core.fail(error))?;
    }
    Ok(writes)
}

async fn place(core: &Core, blocks: Blocks, data: Bytes) -> Result<(), StoreError> {
    let start = blocks.start;
    if data.is_empty() {
        // Nothing depends on what these blocks hold, so a failure costs only their space.
        // It takes no slot, because one that lasts for seconds would hold up all background work.
        core.disk().discard(core.layout().data(start), blocks.end - start).await.ok();
        return Ok(());
    }
    write_blocks(core, start, data).await
}

/// Writes ciphertext at its home.
pub(crate) async fn write_blocks(core: &Core, start: u64, data: Bytes) -> Result<(), StoreError> {
    let homes = split(span(start, &data), GROUP_DATA).map(|piece| core.layout().home(&piece));
    core.write(Class::Background, homes, data, Durability::Cached).await
}
