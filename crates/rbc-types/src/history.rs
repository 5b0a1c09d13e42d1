//! Places in a volume's history, and what a node can claim about them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Digest, Identity};

/// The number of one attempt to activate a configuration. A higher ballot fences off every lower one. Zero is the empty
/// volume before its first primary.
///
/// Its high bits count, and its low bits are a random *tag*. A ledger that is founded anew gives
/// the same numbers out again, and the tag keeps a state of its former life from passing for a
/// present one (R15).
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Ballot(pub u64);

/// A write's place in the order that the primary chose. It keeps counting across ballots.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct WriteIndex(pub u64);

/// The end of a batch. A ballot has one chain of batches, so `index` orders its positions.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Position {
    pub ballot: Ballot,
    pub index: WriteIndex,
    pub hmac: Digest,
}

/// How far one copy of the volume goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Reach {
    pub position: Position,
    /// Every write up to here is in the copy. This is below `position` only when a replay has
    /// dropped later writes whose data had not reached the disk.
    pub whole: WriteIndex,
}

/// A copy's newest batch and, if that opened a ballot, the state that it opened from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Standing {
    pub head: Reach,
    pub parent: Option<Reach>,
}

/// The state that a node can hand to others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Offer {
    pub standing: Standing,
    /// The data of every write up to here is present. Going further costs damaged blocks.
    pub held: WriteIndex,
}

/// The last word of a process that stopped in order: it acknowledged nothing past `standing`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FinalMark {
    pub identity: Identity,
    pub standing: Standing,
}

impl Ballot {
    const TAG_BITS: u32 = 36;

    /// What people see. The ballots of rbc 0.1 have no tag.
    pub fn number(self) -> u64 {
        if self.0 >> Self::TAG_BITS == 0 { self.0 } else { self.0 >> Self::TAG_BITS }
    }

    /// Whether one history can have this ballot and, then or later, the other. Two of one number are
    /// rivals, unless rbc 0.1, which counts in the tag, went from one to the other.
    pub fn may_lead_to(self, other: Self) -> bool {
        self.number() < other.number()
            || other.0.checked_sub(self.0).is_some_and(|gap| gap < 1 << 12)
    }

    /// One whose number is higher by `steps`, or the highest of all if the numbers have run out.
    pub fn after(self, steps: u64, random: u64) -> Self {
        let untagged = (self.number() + steps).checked_mul(1 << Self::TAG_BITS);
        Self(untagged.map_or(u64::MAX, |untagged| untagged | random >> (64 - Self::TAG_BITS)))
    }
}

impl Reach {
    pub fn exactly(position: Position) -> Self {
        Self { position, whole: position.index }
    }

    pub fn is_exact(&self) -> bool {
        self.whole == self.position.index
    }
}

impl Standing {
    pub fn at(head: Reach) -> Self {
        Self { head, parent: None }
    }

    /// The head, then the parent.
    pub fn reaches(&self) -> impl Iterator<Item = Reach> + use<> {
        std::iter::once(self.head).chain(self.parent)
    }

    /// What this copy counts as while `ballot` is the active one: until its own ballot is
    /// activated, an opening batch ranks as its parent.
    pub fn within(&self, ballot: Ballot) -> Option<Reach> {
        self.reaches().find(|reach| reach.position.ballot == ballot)
    }
}

impl fmt::Display for Ballot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

impl fmt::Display for WriteIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
