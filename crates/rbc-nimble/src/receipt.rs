//! What a coordinator hands a client, and what it proves.

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_endorser::{Hash, Label, MAX_MEMBERS, Mandate, Nonce, Tail, Vote};

use crate::Stored;

/// Votes of one view. They prove nothing until its mandate has been checked against an identity.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Receipt {
    /// The view.
    pub mandate: Mandate,
    /// Those of a majority, if it is true.
    pub votes: Vec<Vote>,
}

/// The answer to a read.
#[derive(Clone, Debug)]
pub struct Latest {
    /// `None` if the ledger does not exist.
    pub stored: Option<Stored>,
    /// Shows that nothing later was endorsed before the read began.
    pub fresh: Receipt,
    /// Shows that the entry is endorsed, unless `fresh` does that too.
    pub endorsed: Option<Receipt>,
}

impl Receipt {
    /// Whether a majority has had `tail`. Then no other tail of its height can ever be endorsed.
    pub(crate) fn endorses(&self, label: Label, tail: Tail) -> bool {
        self.has_majority(label, |vote| vote.tail == tail)
    }

    /// Whether a majority was at `height` or below, after `nonce` was drawn.
    pub(crate) fn bounds(&self, label: Label, height: u64, nonce: Nonce) -> bool {
        self.has_majority(label, |vote| vote.nonce == Some(nonce) && vote.tail.height <= height)
    }

    /// Both at once, for half the work.
    pub(crate) fn is_exact(&self, label: Label, tail: Tail, nonce: Nonce) -> bool {
        self.has_majority(label, |vote| vote.nonce == Some(nonce) && vote.tail == tail)
    }

    fn has_majority(&self, label: Label, counts: impl Fn(&Vote) -> bool) -> bool {
        let view: Hash = self.mandate.digest();
        let votes = self.votes.iter().take(MAX_MEMBERS);
        let votes = votes.filter(|vote| counts(vote) && vote.is_authentic(view, label));
        self.mandate.view.has_majority(votes.map(|vote| vote.member))
    }
}
