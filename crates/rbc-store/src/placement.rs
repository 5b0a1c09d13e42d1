//! Ciphertext that may now be written in place, and the fewest requests that put it there.

use std::collections::VecDeque;
use std::iter::once;

use bytes::Bytes;
use rbc_types::{Blocks, Buffer, MAX_BLOCKS, RangeMap};

use crate::Sequence;
use crate::latencies::SMALL_BLOCKS;

/// Placements are joined up to this cost (2 MiB). A flush that waits for one waits for all of them.
const MAX_JOINED_COST: u64 = 2 << 20;
/// Small neighbours are copied into one write of up to this many blocks (256 KiB).
const MAX_GATHERED_BLOCKS: u64 = 64;

pub(crate) struct Placement {
    /// Every batch up to this one is placed when this and all earlier placements are.
    pub(crate) sequence: Sequence,
    /// What it counts for in the write-back buffer.
    pub(crate) cost: u64,
    /// Oldest first. Without data, it is a discard.
    pub(crate) writes: Vec<(Blocks, Bytes)>,
}

impl Placement {
    /// Takes the first few of `queue` as one.
    pub(crate) fn join(queue: &mut VecDeque<Self>) -> Option<Self> {
        let mut joined = queue.pop_front()?;
        while let Some(next) = queue.pop_front_if(|next| joined.cost + next.cost <= MAX_JOINED_COST)
        {
            (joined.sequence, joined.cost) = (next.sequence, joined.cost + next.cost);
            joined.writes.extend(next.writes);
        }
        Some(joined)
    }

    /// Requests that leave the disk as its writes would, and may run in any order.
    pub(crate) fn requests(&self) -> Vec<(Blocks, Bytes)> {
        let mut order = Vec::from_iter(self.writes.iter().map(|it| it.0.start).zip(0_usize..));
        order.sort_unstable_by_key(|(start, _)| *start);
        let (mut order, mut newest) = (order.into_iter().peekable(), Vec::new());
        let mut overlapping = Vec::new();
        while let Some((_, first)) = order.next() {
            let mut end = self.writes[first].0.end;
            while let Some((_, next)) = order.next_if(|(start, _)| *start < end) {
                end = end.max(self.writes[next].0.end);
                overlapping.push(next);
            }
            if overlapping.is_empty() {
                newest.push(self.writes[first].clone());
                continue;
            }
            overlapping.push(first);
            overlapping.sort_unstable();
            newest.extend(lay_over(overlapping.drain(..).map(|nth| &self.writes[nth])));
        }
        gather_neighbours(newest.into_iter())
    }
}

/// What is left of `writes`, which are oldest first, in ascending order.
fn lay_over<'a>(writes: impl Iterator<Item = &'a (Blocks, Bytes)>) -> Vec<(Blocks, Bytes)> {
    let mut newest = RangeMap::default();
    writes.for_each(|(blocks, data)| newest.insert(blocks.clone(), data));
    let pieces = newest.within(0..MAX_BLOCKS).map(|piece| {
        let data =
            if piece.value.is_empty() { Bytes::new() } else { piece.value.slice(piece.bytes()) };
        (piece.blocks, data)
    });
    pieces.collect()
}

/// Of writes in ascending order that do not overlap.
fn gather_neighbours(writes: impl Iterator<Item = (Blocks, Bytes)>) -> Vec<(Blocks, Bytes)> {
    let may_join = |(blocks, data): &(Blocks, Bytes)| is_small(blocks) && !data.is_empty();
    let (mut writes, mut requests, mut rest) = (writes.peekable(), Vec::new(), Vec::new());
    while let Some(first) = writes.next() {
        let mut run = first.0.clone();
        while may_join(&first)
            && let Some((blocks, data)) = writes.next_if(|next| {
                next.0.start == run.end
                    && next.0.end - run.start <= MAX_GATHERED_BLOCKS
                    && may_join(next)
            })
        {
            run.end = blocks.end;
            rest.push(data);
        }
        let data = if rest.is_empty() {
            first.1
        } else {
            gather(&run, once(first.1).chain(rest.drain(..)))
        };
        requests.push((run, data));
    }
    requests
}

pub(crate) fn is_small(blocks: &Blocks) -> bool {
    blocks.end - blocks.start <= SMALL_BLOCKS
}

fn gather(run: &Blocks, parts: impl Iterator<Item = Bytes>) -> Bytes {
    let mut buffer = Buffer::dirty((run.end - run.start) as usize);
    let mut at = 0;
    for part in parts {
        buffer[at..at + part.len()].copy_from_slice(&part);
        at += part.len();
    }
    buffer.freeze()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rbc_types::BLOCK;

    use super::*;

    /// Each block has its write's number and its own. Number zero is a discard.
    fn placement(writes: impl IntoIterator<Item = (Blocks, u8)>) -> Placement {
        let fill = |(blocks, number): (Blocks, u8)| {
            let data = blocks
                .clone()
                .filter(|_| number > 0)
                .map(|block| [number, block as u8].repeat(BLOCK / 2));
            (blocks, Vec::from_iter(data).concat().into())
        };
        Placement {
            sequence: Sequence::default(),
            cost: 0,
            writes: writes.into_iter().map(fill).collect(),
        }
    }

    fn apply(writes: &[(Blocks, Bytes)]) -> Vec<Option<&[u8]>> {
        let mut disk = vec![None; 128];
        for (blocks, data) in writes {
            let mut parts = data.chunks(BLOCK);
            blocks
                .clone()
                .for_each(|block| disk[block as usize] = Some(parts.next().unwrap_or_default()));
        }
        disk
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_requests_do_what_the_writes_do(writes in prop::collection::vec((0..100u64, 1..20u64, 0..6u8), 0..30)) {
            let placement = placement(writes.into_iter().map(|(start, count, number)| (start..start + count, number)));
            let requests = placement.requests();
            prop_assert!(requests.is_sorted_by(|(a, _), (b, _)| a.end <= b.start));
            prop_assert!(apply(&requests) == apply(&placement.writes));
        }
    }

    #[test]
    fn two_logs_that_take_turns_need_two_requests() {
        let appends = (0..40).map(|nth| nth % 2 * 100 + nth / 2).map(|block| (block..block + 1, 1));
        let requests = placement(appends).requests();
        assert_eq!(
            Vec::from_iter(requests.into_iter().map(|(blocks, _)| blocks)),
            [0..20, 100..120]
        );
    }
}
