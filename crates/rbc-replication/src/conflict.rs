//! Orders overlapping operations by arrival, and lets all others run in parallel.

use rbc_types::{Blocks, RangeMap};
use slab::Slab;

/// Operations that have arrived and not finished. Each step takes logarithmic time for each
/// operation that it directly overlaps.
pub struct ConflictTree<T> {
    /// The last arrival on each block. Waiting for it implies waiting for all before it.
    newest: RangeMap<Ticket>,
    operations: Slab<Operation<T>>,
}

/// Names an operation until it finishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(usize);

struct Operation<T> {
    blocks: Blocks,
    /// Present until the operation may run.
    work: Option<T>,
    waiting_for: usize,
    successors: Vec<Ticket>,
}

impl<T> Default for ConflictTree<T> {
    fn default() -> Self {
        Self { newest: RangeMap::default(), operations: Slab::new() }
    }
}

impl<T> ConflictTree<T> {
    pub fn unfinished(&self) -> usize {
        self.operations.len()
    }

    /// Returns `work` if it may run now. Otherwise a later [`ConflictTree::finish`] does.
    pub fn admit(&mut self, blocks: Blocks, work: T) -> Option<(Ticket, T)> {
        let ticket = Ticket(self.operations.vacant_key());
        let mut waiting_for = 0;
        self.newest.displace(blocks.clone(), ticket, |earlier| {
            self.operations[earlier.0].successors.push(ticket);
            waiting_for += 1;
        });
        let mut operation =
            Operation { blocks, work: Some(work), waiting_for, successors: Vec::new() };
        let ready = operation.work.take_if(|_| waiting_for == 0);
        self.operations.insert(operation);
        ready.map(|work| (ticket, work))
    }

    /// Ends a running operation, and adds those that may now run to `ready`.
    pub fn finish(&mut self, ticket: Ticket, ready: &mut impl Extend<(Ticket, T)>) {
        let done = self.operations.remove(ticket.0);
        self.newest.remove_if(&done.blocks, |owner| *owner == ticket);
        for successor in done.successors {
            let operation = &mut self.operations[successor.0];
            operation.waiting_for -= 1;
            if operation.waiting_for == 0 {
                ready.extend(operation.work.take().map(|work| (successor, work)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rbc_types::overlap;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_operation_runs_exactly_when_no_earlier_one_overlaps_it(
            steps in prop::collection::vec((0..30u64, 1..8u64, any::<Option<usize>>()), 1..80),
        ) {
            let mut tree = ConflictTree::default();
            let mut unfinished: Vec<(usize, Blocks)> = Vec::new();
            let mut running = Vec::new();
            for (id, (start, count, finish)) in steps.into_iter().enumerate() {
                unfinished.push((id, start..start + count));
                running.extend(tree.admit(start..start + count, id));
                if let Some(choice) = finish {
                    let (ticket, done) = running.swap_remove(choice % running.len());
                    unfinished.retain(|(id, _)| *id != done);
                    tree.finish(ticket, &mut running);
                }
                for (nth, (id, blocks)) in unfinished.iter().enumerate() {
                    let free = unfinished[..nth].iter().all(|(_, earlier)| overlap(earlier, blocks).is_empty());
                    prop_assert_eq!(running.iter().any(|(_, other)| other == id), free);
                }
            }
        }
    }
}
