//! An instance's identity, and the sets of endorsers that have spoken for it.

use std::collections::BTreeSet;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::keys::Statement;
use crate::{Hash, PublicKey, SecretKey, Signature, hash};

/// The most endorsers in a view.
pub const MAX_MEMBERS: usize = 9;

/// How an instance began. Its hash is the identity that clients pin.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Charter {
    /// Signs each view.
    pub operator: PublicKey,
    /// The digest of view 0.
    pub first_view: Hash,
    /// The hash of the state that it starts with.
    pub first_state: Hash,
    /// The instances that it was founded anew from, oldest first. Each is a consent to a rollback.
    pub forebears: Vec<Hash>,
}

/// The paper's configuration.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct View {
    /// Counts replacements, from 0.
    pub number: u64,
    /// The endorsers.
    pub members: Vec<PublicKey>,
    /// How far they can be trusted.
    pub voucher: Voucher,
}

/// What convinced the operator that the members' keys are those of true endorsers, in this view
/// and in all before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub enum Voucher {
    /// Only the operator's word.
    Operator,
    /// Reports under a root that is not AMD's.
    TestRoot,
    /// SEV-SNP reports.
    Hardware,
}

/// A view, with all that is needed to check it against an identity.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Mandate {
    /// The instance.
    pub charter: Charter,
    /// The endorsers that it appoints.
    pub view: View,
    /// The operator's, of both.
    pub signature: Signature,
}

impl Charter {
    /// What clients pin.
    pub fn identity(&self) -> Hash {
        hash("charter", self)
    }
}

impl View {
    /// The hash by which a charter names its first view.
    pub fn digest(&self) -> Hash {
        hash("view", self)
    }

    /// How many votes make a receipt.
    pub fn majority(&self) -> usize {
        self.members.len() / 2 + 1
    }

    /// Whether `signers` include a majority. Strangers and repeats count for nothing.
    pub fn has_majority(&self, signers: impl IntoIterator<Item = PublicKey>) -> bool {
        let members = signers.into_iter().filter(|signer| self.members.contains(signer));
        members.collect::<BTreeSet<_>>().len() >= self.majority()
    }
}

impl Mandate {
    /// Appoints `view`. `operator` must be the charter's.
    pub fn new(operator: &SecretKey, charter: Charter, view: View) -> Self {
        let statement = Statement::Mandate { identity: charter.identity(), view: &view };
        Self { signature: operator.sign(&statement), charter, view }
    }

    /// The hash by which votes and farewells name it.
    pub fn digest(&self) -> Hash {
        hash("mandate", &(self.charter.identity(), &self.view))
    }

    /// Whether the operator of the instance with this `identity` has issued it.
    pub fn is_of(&self, identity: Hash) -> bool {
        let Self { charter, view, signature } = self;
        charter.identity() == identity
            && (1..=MAX_MEMBERS).contains(&view.members.len())
            && BTreeSet::from_iter(&view.members).len() == view.members.len()
            && (view.number > 0 || view.digest() == charter.first_view)
            && charter.operator.has_signed(&Statement::Mandate { identity, view }, signature)
    }

    /// Whether it is a true mandate for the view after `earlier`'s.
    pub fn follows(&self, earlier: &Self) -> bool {
        self.is_of(earlier.charter.identity())
            && earlier.view.number.checked_add(1) == Some(self.view.number)
    }
}
