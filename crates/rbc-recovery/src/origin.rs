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
    /// The ballot that was active before it, unless the operator's consent has ended that.
    follows: Option<Ballot>,
}

impl Origin {
    /// `record` is from before the ballot `opened` was activated.
    pub fn new(record: &Record, parent: Reach, opened: Ballot) -> Self {
        let follows = record.consent().is_none().then(|| record.anchor().ballot);
        Self { parent, opened, rollbacks: record.rollbacks.clone(), follows }
    }

    /// Whether it has all of a device whose last write was `last`, and no other primary has come between.
    pub fn continues(&self, last: Written) -> bool {
        self.follows == Some(last.ballot)
            && self.parent.position.ballot == last.ballot
            && self.parent.whole >= last.index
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
    fn a_device_goes_on_only_from_the_last_ballot_with_all_its_writes() {
        let last = Written { ballot: Ballot(5), index: WriteIndex(50), is_flushed: true };
        for (follows, ballot, whole, continues) in [
            (Some(5), 5, 50, true),
            (Some(5), 5, 49, false),
            (Some(6), 6, 60, false),
            (Some(6), 5, 50, false),
            (None, 5, 50, false),
        ] {
            let parent = Reach { position: at(ballot, 60), whole: WriteIndex(whole) };
            let follows = follows.map(Ballot);
            let origin = Origin { parent, opened: Ballot(7), rollbacks: Vec::new(), follows };
            assert_eq!(origin.continues(last), continues, "{follows:?}, {parent:?}");
        }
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
            follows: Some(Ballot(5)),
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
