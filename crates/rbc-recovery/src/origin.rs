//! Which writes of earlier devices a device still has (R7).

use rbc_types::{Ballot, Reach, WriteIndex};

use crate::{Record, Rollback};

/// The writes of one device, up to an index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Written {
    pub ballot: Ballot,
    pub index: WriteIndex,
    pub is_flushed: bool,
}

/// What a device opened from.
pub struct Origin {
    parent: Reach,
    opened: Ballot,
    rollbacks: Vec<Rollback>,
}

impl Origin {
    pub fn new(record: &Record, parent: Reach, opened: Ballot) -> Self {
        Self { parent, opened, rollbacks: record.rollbacks.clone() }
    }

    /// False also if it cannot tell, as for unflushed writes from before the parent's ballot.
    pub fn has_kept(&self, Written { ballot, index, is_flushed }: Written) -> bool {
        let undoes = |it: &Rollback| {
            it.anchor.ballot >= ballot && (it.position.ballot, it.held) < (ballot, index)
        };
        if ballot >= self.opened || ballot == Ballot(0) {
            true
        } else if ballot == self.parent.position.ballot {
            index <= self.parent.whole
        } else {
            is_flushed && ballot < self.parent.position.ballot && !self.rollbacks.iter().any(undoes)
        }
    }
}

#[cfg(test)]
mod tests {
    use rbc_types::Position;

    use super::*;

    fn at(ballot: u64, index: u64) -> Position {
        Position { ballot: Ballot(ballot), index: WriteIndex(index), ..Position::default() }
    }

    #[test]
    fn only_writes_that_are_certain_to_be_there_count_as_kept() {
        let origin = Origin {
            parent: Reach { position: at(5, 60), whole: WriteIndex(50) },
            opened: Ballot(7),
            rollbacks: vec![Rollback {
                anchor: at(2, 10),
                position: at(2, 20),
                held: WriteIndex(20),
            }],
        };
        for (ballot, index, is_flushed, is_kept) in [
            (0, 0, false, true),
            (2, 20, true, true),
            (2, 21, true, false),
            (3, 30, true, true),
            (3, 30, false, false),
            (5, 50, false, true),
            (5, 51, true, false),
            (6, 40, true, false),
            (7, 99, false, true),
        ] {
            let written = Written { ballot: Ballot(ballot), index: WriteIndex(index), is_flushed };
            assert_eq!(origin.has_kept(written), is_kept, "{written:?}");
        }
    }
}
