//! Checks a history for block device crash consistency (section 4 of the Rollbaccine paper).
//!
//! A history is a list of eras, one for each device, in the order of their ballots. Within an era
//! each block must be linearizable. The next era starts from the block's last durable value or a
//! later one, and from nothing else: so what a recovery showed stays, and what it dropped is gone.
//!
//! Eras may overlap in time. A replaced primary can go on serving reads within its own era, but a
//! flush that it completes binds the next.

use std::collections::{BTreeMap, BTreeSet};

/// What a block contains. Zero is what every block starts with.
pub(crate) type Value = u64;

/// One device, from its opening until it fails.
#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Era {
    /// The operator accepted a rollback before it, so it may start from any earlier value.
    pub(crate) consented: bool,
    operations: Vec<Operation>,
    clock: u64,
    /// When the last flush that completed began.
    flushed: u64,
}

/// When a request was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment(u64);

#[derive(Clone, Debug, Hash)]
struct Operation {
    block: u64,
    value: Value,
    kind: Kind,
    began: u64,
    /// `None` for a write that failed or was cut off, which may still have happened.
    ended: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Kind {
    Read,
    Write { fua: bool },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("in era {era}, block {block} read as {found}, but could only be one of {possible:?}")]
pub struct Violation {
    pub era: usize,
    pub block: u64,
    pub found: Value,
    pub possible: BTreeSet<Value>,
}

/// The orders that are still possible. Each is its current value and the unfinished operations
/// that it has placed, with the values that a crash could leave.
type Orders = BTreeMap<(Value, BTreeSet<usize>), BTreeSet<Value>>;

impl Era {
    /// Call it before making a request.
    pub(crate) fn begin(&mut self) -> Moment {
        self.clock += 1;
        Moment(self.clock)
    }

    /// Notes a write of one of the blocks of the request that `began`, before it is made.
    pub(crate) fn writing(&mut self, Moment(began): Moment, block: u64, value: Value, fua: bool) {
        let kind = Kind::Write { fua };
        self.operations.push(Operation { block, value, kind, began, ended: None });
    }

    pub(crate) fn wrote(&mut self, Moment(began): Moment) {
        let Moment(now) = self.begin();
        let own = self.operations.iter_mut().filter(|operation| operation.began == began);
        own.for_each(|operation| operation.ended = Some(now));
    }

    pub(crate) fn read(&mut self, Moment(began): Moment, block: u64, value: Value) {
        let ended = Some(self.begin().0);
        self.operations.push(Operation { block, value, kind: Kind::Read, began, ended });
    }

    pub(crate) fn flushed(&mut self, Moment(began): Moment) {
        self.flushed = self.flushed.max(began);
    }

    /// What a crash can leave in `block`, which was one of `initial`. The error is a read that no
    /// order explains, and what it could have returned.
    fn outcomes(
        &self,
        block: u64,
        initial: &BTreeSet<Value>,
    ) -> Result<BTreeSet<Value>, (Value, BTreeSet<Value>)> {
        let own = self.operations.iter().enumerate().filter(|(_, other)| other.block == block);
        let mut events: Vec<_> = own
            .flat_map(|(id, operation)| [Some(operation.began), operation.ended].map(|at| (at, id)))
            .filter(|(at, _)| at.is_some())
            .collect();
        events.sort_unstable();

        let mut orders: Orders =
            initial.iter().map(|&value| ((value, BTreeSet::new()), [value].into())).collect();
        let mut unfinished = BTreeSet::new();
        for (_, id) in events {
            if unfinished.insert(id) {
                continue;
            }
            let extended = self.extend(orders, &unfinished);
            unfinished.remove(&id);
            let possible = extended.keys().map(|(value, _)| *value).collect();
            orders = extended
                .into_iter()
                .filter_map(|((value, mut placed), left)| {
                    placed.remove(&id).then_some(((value, placed), left))
                })
                .collect();
            if orders.is_empty() {
                return Err((self.operations[id].value, possible));
            }
        }
        Ok(self.extend(orders, &unfinished).into_values().flatten().collect())
    }

    /// Adds every way of placing more of the `unfinished` operations.
    fn extend(&self, mut orders: Orders, unfinished: &BTreeSet<usize>) -> Orders {
        for count in 0..unfinished.len() {
            let shortest = orders.iter().filter(|((_, placed), _)| placed.len() == count);
            let shortest: Vec<_> =
                shortest.map(|(key, left)| (key.clone(), left.clone())).collect();
            for ((current, placed), left) in shortest {
                for &id in unfinished.difference(&placed) {
                    let operation = &self.operations[id];
                    if operation.kind == Kind::Read && operation.value != current {
                        continue;
                    }
                    let placed = placed.iter().copied().chain([id]).collect();
                    let after = orders.entry((operation.value, placed)).or_default();
                    after.insert(operation.value);
                    if !self.is_durable(operation) {
                        after.extend(&left);
                    }
                }
            }
        }
        orders
    }

    fn is_durable(&self, operation: &Operation) -> bool {
        let is_fua = operation.kind == Kind::Write { fua: true };
        operation.ended.is_some_and(|ended| is_fua || ended < self.flushed)
    }
}

/// Fails unless an honest disk could have given `history`.
pub(crate) fn check(history: &[Era]) -> Result<(), Violation> {
    let operations = || history.iter().flat_map(|era| &era.operations);
    for block in operations().map(|operation| operation.block).collect::<BTreeSet<_>>() {
        let (mut initial, mut ever) = (BTreeSet::from([0]), BTreeSet::from([0]));
        for (number, era) in history.iter().enumerate() {
            initial = era
                .outcomes(block, if era.consented { &ever } else { &initial })
                .map_err(|(found, possible)| Violation { era: number, block, found, possible })?;
            let own = era.operations.iter().filter(|operation| operation.block == block);
            ever.extend(own.map(|operation| operation.value));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a history of one block. `w1` writes 1, `u1` does so with FUA, `r1` reads 1 and `f`
    /// flushes. `(w1` only begins, and `w1)` ends it. `|` is a crash, and `!` one with consent.
    fn holds(text: &str) -> bool {
        let (mut history, mut begun) = (vec![Era::default()], BTreeMap::new());
        for word in text.split_whitespace() {
            if word == "|" || word == "!" {
                history.push(Era { consented: word == "!", ..Era::default() });
                continue;
            }
            let (era, name) = (history.last_mut().unwrap(), word.trim_matches(['(', ')']));
            let (verb, value) = (&name[..1], name[1..].parse().unwrap_or(0));
            if !word.ends_with(')') {
                begun.insert(name, era.begin());
                if verb == "w" || verb == "u" {
                    era.writing(begun[name], 0, value, verb == "u");
                }
            }
            match verb {
                _ if word.starts_with('(') => {}
                "r" => era.read(begun[name], 0, value),
                "f" => era.flushed(begun[name]),
                _ => era.wrote(begun[name]),
            }
        }
        check(&history).is_ok()
    }

    #[test]
    fn what_an_honest_disk_could_do_is_accepted() {
        for history in [
            "r0 w1 r1 w2 r2",
            "(w1 r0 r1 w1)",
            "(w1 (w2 w1) w2) r1",
            "(r1 w1 w2 r1)",
            "w1 f w2 w3 | r1",
            "w1 f w2 w3 | r2 | r2",
            "w1 r1 | r0",
            "(u1 | r0",
            "(u1 | r1",
            "w1 (f | r0",
            "(w1 (f w1) f) | r0",
            "w1 f w0 | r0",
            "w1 | | r1",
            "u1 u2 ! r1",
        ] {
            assert!(holds(history), "{history}");
        }
    }

    #[test]
    fn what_it_could_not_is_rejected() {
        for (fault, history) in [
            ("a value from nowhere", "r7"),
            ("a value from the future", "r1 w1"),
            ("a stale read", "w1 w2 r1"),
            ("a read that goes back", "(w1 r1 r0 w1)"),
            ("two orders of the same writes", "(w1 (w2 w1) w2) r1 r2"),
            ("a lost flush", "w1 f | r0"),
            ("a lost FUA write", "u1 u2 | r1"),
            ("a lost discard", "u1 w0 f | r1"),
            ("a write from before the durable one", "w1 u2 w3 | r1"),
            ("a flushed order that changes", "(w1 (w2 w1) w2) r2 f | r1"),
            ("a flush that forgets what was read", "(w1 r1 f | r0"),
            ("a recovery that is taken back", "w1 | r1 | r0"),
            ("a dropped write that returns", "w1 | r0 | r1"),
            ("a dropped write that returns without a crash", "(w1 | r0 r1"),
            ("a loss two crashes later", "u1 | | r0"),
            ("consent to a value from nowhere", "u1 ! r2"),
            ("consent that lasts", "u1 ! r0 | r1"),
        ] {
            assert!(!holds(history), "{fault}");
        }
    }

    #[test]
    fn a_late_flush_on_a_replaced_primary_binds_its_successor() {
        let (mut old, mut new) = (Era::default(), Era::default());
        let (write, read) = (old.begin(), new.begin());
        new.read(read, 5, 0);
        old.writing(write, 5, 1, false);
        old.wrote(write);
        assert_eq!(check(&[old.clone(), new.clone()]), Ok(()));
        let flush = old.begin();
        old.flushed(flush);
        let violation = Violation { era: 1, block: 5, found: 0, possible: [1].into() };
        assert_eq!(check(&[old, new]), Err(violation));
    }
}
