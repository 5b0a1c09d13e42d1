//! Checks a history for block device crash consistency (section 4 of the Rollbaccine paper).
//!
//! A history is a list of eras, one for each device. Within an era each block must be linearizable.
//! An era starts from the block's last durable value in the one before, or a later one, and from
//! nothing else: so what a recovery showed stays, and what it dropped is gone. A consent lets one
//! era start from the position that it names instead, which excuses only the writes after that.
//!
//! Eras may overlap in time. A replaced primary can go on serving reads within its own era, but a
//! flush that it completes binds the next.

use std::collections::{BTreeMap, BTreeSet};

/// What a block contains. Zero is what every block starts with.
pub(crate) type Value = u64;

/// One device, from its opening until it fails.
#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Era {
    /// What it may start from.
    pub(crate) origins: Vec<Origin>,
    operations: Vec<Operation>,
    clock: u64,
    /// When the last flush that completed began.
    flushed: u64,
}

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) enum Origin {
    Empty,
    /// A crash of the era with this number.
    Crash(usize),
    /// That era as it was at this write index, or at any later moment.
    Rollback(usize, u64),
}

/// When a request was made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Moment(u64);

#[derive(Clone, Debug, Hash)]
struct Operation {
    block: u64,
    value: Value,
    kind: Kind,
    began: u64,
    /// `None` for a write that failed or was cut off, which may still have happened.
    ended: Option<u64>,
    /// The device's write index when it ended.
    index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Kind {
    Read,
    Write {
        fua: bool,
    },
    /// A write that its client gave up. It has happened by then, or never does.
    Cancelled,
    /// A read that is durable, as a flush has followed it.
    Snapshot,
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
        self.operations.push(Operation { block, value, kind, began, ended: None, index: u64::MAX });
    }

    pub(crate) fn wrote(&mut self, Moment(began): Moment, index: u64, is_cancelled: bool) {
        let Moment(now) = self.begin();
        for own in self.operations.iter_mut().filter(|operation| operation.began == began) {
            (own.ended, own.index) = (Some(now), index);
            if is_cancelled {
                own.kind = Kind::Cancelled;
            }
        }
    }

    pub(crate) fn read(&mut self, Moment(began): Moment, block: u64, value: Value, index: u64) {
        let ended = Some(self.begin().0);
        self.operations.push(Operation { block, value, kind: Kind::Read, began, ended, index });
    }

    /// Notes that a snapshot of the write at `index` has these values in these blocks. It is a read
    /// between the last request that ended before that write and the first that ended after it.
    pub(crate) fn snapshot(&mut self, index: u64, values: &[(u64, Value)]) {
        let requests = || self.operations.iter().filter(|it| it.kind != Kind::Snapshot);
        let before = requests().filter(|it| it.index < index).filter_map(|it| it.ended).max();
        let after = requests().filter(|it| it.index > index).filter_map(|it| it.ended).min();
        let (began, ended) = (before.unwrap_or(0), after.or(Some(self.clock + 1)));
        let read =
            |&(block, value)| Operation { block, value, kind: Kind::Snapshot, began, ended, index };
        // Each read beside the others doubles the search, and an idle volume has many that are alike.
        let alike =
            self.operations.iter().filter(|it| it.kind == Kind::Snapshot && it.began == began);
        let known = BTreeSet::from_iter(alike.map(|it| (it.block, it.value, it.ended)));
        let reads =
            values.iter().filter(|(block, value)| !known.contains(&(*block, *value, ended)));
        self.operations.extend(reads.map(read));
    }

    pub(crate) fn flushed(&mut self, Moment(began): Moment) {
        self.flushed = self.flushed.max(began);
    }

    /// What a crash can leave in `block`, which was one of `initial`; or with `held`, a rollback to
    /// that index. The error is a read that no order explains, and what it could have returned.
    fn outcomes(
        &self,
        block: u64,
        initial: &BTreeSet<Value>,
        held: Option<u64>,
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
            let extended = self.extend(orders, &unfinished, held);
            unfinished.remove(&id);
            let possible = extended.keys().map(|(value, _)| *value).collect();
            orders = Orders::new();
            for ((value, mut placed), left) in extended {
                if placed.remove(&id) || self.operations[id].kind == Kind::Cancelled {
                    orders.entry((value, placed)).or_default().extend(left);
                }
            }
            if orders.is_empty() {
                return Err((self.operations[id].value, possible));
            }
        }
        Ok(self.extend(orders, &unfinished, held).into_values().flatten().collect())
    }

    /// Adds every way of placing more of the `unfinished` operations.
    fn extend(
        &self,
        mut orders: Orders,
        unfinished: &BTreeSet<usize>,
        held: Option<u64>,
    ) -> Orders {
        for count in 0..unfinished.len() {
            let shortest = orders.iter().filter(|((_, placed), _)| placed.len() == count);
            let shortest: Vec<_> =
                shortest.map(|(key, left)| (key.clone(), left.clone())).collect();
            for ((current, placed), left) in shortest {
                for &id in unfinished.difference(&placed) {
                    let operation = &self.operations[id];
                    let is_read = matches!(operation.kind, Kind::Read | Kind::Snapshot);
                    if is_read && operation.value != current {
                        continue;
                    }
                    let placed = placed.iter().copied().chain([id]).collect();
                    let after = orders.entry((operation.value, placed)).or_default();
                    after.insert(operation.value);
                    if !held
                        .map_or_else(|| self.is_durable(operation), |held| operation.index <= held)
                    {
                        after.extend(&left);
                    }
                }
            }
        }
        orders
    }

    fn is_durable(&self, operation: &Operation) -> bool {
        let is_fua = matches!(operation.kind, Kind::Write { fua: true } | Kind::Snapshot);
        operation.ended.is_some_and(|ended| is_fua || ended < self.flushed)
    }
}

/// Fails unless an honest disk could have given `history`.
pub(crate) fn check(history: &[Era]) -> Result<(), Violation> {
    let operations = || history.iter().flat_map(|era| &era.operations);
    for block in operations().map(|operation| operation.block).collect::<BTreeSet<_>>() {
        let mut known = vec![None; history.len()];
        for era in 0..history.len() {
            values(history, block, era, &mut known)?;
        }
    }
    Ok(())
}

/// What `block` may have been as `era` began, and what a crash of it may leave.
fn values(
    history: &[Era],
    block: u64,
    era: usize,
    known: &mut [Option<[BTreeSet<Value>; 2]>],
) -> Result<[BTreeSet<Value>; 2], Violation> {
    if let Some(values) = &known[era] {
        return Ok(values.clone());
    }
    let outcomes = |era: usize, initial: &BTreeSet<Value>, held| {
        let outcomes = history[era].outcomes(block, initial, held);
        outcomes.map_err(|(found, possible)| Violation { era, block, found, possible })
    };
    let mut initial = BTreeSet::new();
    for origin in &history[era].origins {
        initial.extend(match *origin {
            Origin::Empty => [0].into(),
            Origin::Crash(earlier) => values(history, block, earlier, known)?[1].clone(),
            Origin::Rollback(earlier, held) => {
                outcomes(earlier, &values(history, block, earlier, known)?[0], Some(held))?
            }
        });
    }
    let left = outcomes(era, &initial, None)?;
    Ok(known[era].insert([initial, left]).clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a history of one block. `w1` writes 1, `u1` does so with FUA, `c1` gives up doing so,
    /// `r1` reads 1 and `f` flushes. `(w1` only begins, and `w1)` ends it. A write's value is its
    /// index. `|` is a crash, and `!1` a consent to go back to index 1 of the first era.
    fn holds(text: &str) -> bool {
        let (mut history, mut begun) = (vec![era_from(Origin::Empty)], BTreeMap::new());
        let mut index = 0;
        for word in text.split_whitespace() {
            let name = word.trim_matches(['(', ')']);
            let (verb, value) = (&name[..1], name[1..].parse().unwrap_or(0));
            if verb == "|" || verb == "!" {
                let crash = Origin::Crash(history.len() - 1);
                history.push(era_from(if verb == "|" {
                    crash
                } else {
                    Origin::Rollback(0, value)
                }));
                continue;
            }
            let era = history.last_mut().unwrap();
            if !word.ends_with(')') {
                begun.insert(name, era.begin());
                if ["w", "u", "c"].contains(&verb) {
                    index = value.max(index);
                    era.writing(begun[name], 0, value, verb == "u");
                }
            }
            match verb {
                _ if word.starts_with('(') => {}
                "r" => era.read(begun[name], 0, value, index),
                "f" => era.flushed(begun[name]),
                _ => era.wrote(begun[name], index, verb == "c"),
            }
        }
        check(&history).is_ok()
    }

    fn era_from(origin: Origin) -> Era {
        Era { origins: vec![origin], ..Era::default() }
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
            "u1 u2 !1 r1",
            "u1 | u2 !1 r1",
            "w1 c2 r1 f | r1",
            "w1 c2 r2",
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
            ("consent to a value from nowhere", "u1 !0 r2"),
            ("consent that lasts", "u1 !0 r0 | r1"),
            ("a loss from before the consented position", "u1 u2 u3 !2 r1"),
            ("a write that a consent dropped with its era", "u1 | u2 !1 r2"),
            ("a cancelled write that happens late", "c1 r0 r1"),
        ] {
            assert!(!holds(history), "{fault}");
        }
    }

    #[test]
    fn a_late_flush_on_a_replaced_primary_binds_its_successor() {
        let (mut old, mut new) = (era_from(Origin::Empty), era_from(Origin::Crash(0)));
        let (write, read) = (old.begin(), new.begin());
        new.read(read, 5, 0, 0);
        old.writing(write, 5, 1, false);
        old.wrote(write, 1, false);
        assert_eq!(check(&[old.clone(), new.clone()]), Ok(()));
        let flush = old.begin();
        old.flushed(flush);
        let violation = Violation { era: 1, block: 5, found: 0, possible: [1].into() };
        assert_eq!(check(&[old, new]), Err(violation));
    }
}
