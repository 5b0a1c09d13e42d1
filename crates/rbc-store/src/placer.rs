//! Writes data in place, once its journal records are durable.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, FuturesUnordered};
use rbc_replication::ConflictTree;
use rbc_types::{Blocks, Disk, Durability};

use crate::core::Core;
use crate::layout::{GROUP_DATA, span, split};
use crate::signals::Wake;
use crate::write_back::Placement;
use crate::{Sequence, StoreError};

/// Data that is safe in the journal gathers for this long, and stays out of the next flushes' way.
const PLACE_LINGER: Duration = Duration::from_millis(20);
/// The most writes in place that are under way, or waiting for one that they overlap.
const MAX_PLACING: usize = 128;
/// The same while merges lag. They then get most of the disk, and writers slow down without a stop.
const MAX_PLACING_BEHIND_MERGES: usize = 8;

struct Pending {
    sequence: Sequence,
    cost: u64,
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
    // A write goes from `waiting` into `conflicts`, and from there through `ready` to the disk.
    let mut waiting: VecDeque<(usize, Blocks, Bytes)> = VecDeque::new();
    let (mut conflicts, mut ready) = (ConflictTree::default(), Vec::new());
    let mut in_flight = FuturesUnordered::new();
    // Placements in order of arrival. The first is number `retired`.
    let mut pending: VecDeque<Pending> = VecDeque::new();
    let mut retired = 0;
    let mut unsynced_bytes = 0;
    loop {
        let lag = !waiting.is_empty() && core.lock().leaves().merges_lag(core.layout());
        let most = if lag { MAX_PLACING_BEHIND_MERGES } else { MAX_PLACING };
        while conflicts.unfinished() < most
            && let Some((number, blocks, data)) = waiting.pop_front()
        {
            ready.extend(conflicts.admit(blocks.clone(), (number, blocks, data)));
        }
        for (ticket, (number, blocks, data)) in ready.drain(..) {
            in_flight.push(async move { (ticket, number, place(core, blocks, data).await) });
        }
        tokio::select! {
            biased;
            Some((ticket, number, placed)) = in_flight.next() => {
                let Ok(()) = placed else { return };
                conflicts.finish(ticket, &mut ready);
                pending[number - retired].unfinished -= 1;
            }
            arrived = arrivals.next() => {
                let Some(Ok(placements)) = arrived else { return };
                for Placement { sequence, cost, writes } in placements {
                    let number = retired + pending.len();
                    pending.push_back(Pending { sequence, cost, unfinished: writes.len() });
                    waiting.extend(writes.into_iter().map(|(blocks, data)| (number, blocks, data)));
                }
            }
        }
        while let Some(done) = pending.pop_front_if(|first| first.unfinished == 0) {
            retired += 1;
            core.lock().write_back_mut().retire(done.sequence, done.cost);
            unsynced_bytes += done.cost;
            if unsynced_bytes >= core.layout().bytes_per_sync() {
                unsynced_bytes = 0;
                core.lock().write_back_mut().want_synced(done.sequence);
            }
        }
    }
}

async fn place(core: &Core, blocks: Blocks, data: Bytes) -> Result<(), StoreError> {
    let start = blocks.start;
    if data.is_empty() {
        // Nothing depends on what these blocks hold, so a failure costs only their space.
        core.disk().discard(core.layout().data(start), blocks.end - start).await.ok();
        return Ok(());
    }
    write_blocks(core, start, data.clone()).await?;
    core.lock().write_back_mut().evict(start, &data);
    Ok(())
}

/// Writes ciphertext at its home.
pub(crate) async fn write_blocks(core: &Core, start: u64, data: Bytes) -> Result<(), StoreError> {
    let homes = split(span(start, &data), GROUP_DATA).map(|piece| core.layout().home(&piece));
    core.write(homes, data, Durability::Cached).await
}
