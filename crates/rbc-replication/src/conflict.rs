//! Orders overlapping operations by arrival, and lets all others run in parallel.

use std::collections::BTreeMap;

use rbc_types::{Blocks, RangeMap};

/// Operations that have arrived and not finished. Each step takes logarithmic time for each
/// operation that it directly overlaps.
pub struct ConflictTree<T> {
    /// The last arrival on each block. Waiting for it implies waiting for all before it.
    newest: RangeMap<Ticket>,
    operations: BTreeMap<Ticket, Operation<T>>,
    next: u64,
}

/// Names an operation until it finishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

struct Operation<T> {
    blocks: Blocks,
    /// Present until the operation may run.
    work: Option<T>,
    waiting_for: usize,
    successors: Vec<Ticket>,
}

impl<T> Default for ConflictTree<T> {
    fn default() -> Self {
        Self { newest: RangeMap::default(), operations: BTreeMap::new(), next: 0 }
    }
}

impl<T> ConflictTree<T> {
    pub fn unfinished(&self) -> usize {
        self.operations.len()
    }

    /// Returns `work` if it may run now. Otherwise a later [`ConflictTree::finish`] does.
    pub fn admit(&mut self, blocks: Blocks, work: T) -> Option<(Ticket, T)> {
        let ticket = Ticket(self.next);
        self.next += 1;
        let mut waiting_for = 0;
        for piece in self.newest.within(blocks.clone()) {
            let earlier =
                self.operations.get_mut(piece.value).expect("only live tickets own blocks");
            earlier.successors.push(ticket);
            waiting_for += 1;
        }
        self.newest.insert(blocks.clone(), ticket);
        let mut operation =
            Operation { blocks, work: Some(work), waiting_for, successors: Vec::new() };
        let ready = operation.work.take_if(|_| waiting_for == 0);
        self.operations.insert(ticket, operation);
        ready.map(|work| (ticket, work))
    }

    /// Ends a running operation, and adds those that may now run to `ready`.
    pub fn finish(&mut self, ticket: Ticket, ready: &mut impl Extend<(Ticket, T)>) {
        let done = self.operations.remove(&ticket).expect("a ticket finishes once");
        self.newest.remove_if(&done.blocks, |owner| *owner == ticket);
        for successor in done.successors {
            let operation =
                self.operations.get_mut(&successor).expect("a successor is still waiting");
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
