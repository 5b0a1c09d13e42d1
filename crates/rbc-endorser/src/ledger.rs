//! Ledgers as endorsers see them: hashes only.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::keys::Statement;
use crate::{Hash, PublicKey, SecretKey, Signature, hash};

/// An endorser with this many starts no more.
pub(crate) const MAX_LEDGERS: usize = 1 << 20;

/// Random bytes that a reader draws, so that no old vote can answer it.
pub type Nonce = [u8; 16];
/// Every ledger's tail.
pub type State = BTreeMap<Label, Tail>;

/// Names a ledger. It is a hash of the owner's key, so nobody else can create or extend it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct Label(pub Hash);

/// The end of a hash chain. The default is that of a ledger that does not exist.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub struct Tail {
    /// The number of entries.
    pub height: u64,
    /// Covers the label and every entry.
    pub hash: Hash,
}

/// An owner's request to extend its ledger.
///
/// An owner signs one only when it has a receipt for the tail before. So an entry proves that its
/// whole chain is endorsed, but for itself, and an endorser that lags needs only the latest.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Entry {
    /// Signs every entry of the ledger.
    pub owner: PublicKey,
    /// Tells the owner's ledgers apart.
    pub name: Hash,
    /// The tail that it extends.
    pub previous: Tail,
    /// The digest of its contents.
    pub block: Hash,
    /// The owner's, of the new tail and the instance's identity.
    pub signature: Signature,
}

/// An endorser's word that it has had a tail: after `nonce` was drawn, if there is one.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Vote {
    /// The endorser.
    pub member: PublicKey,
    /// The ledger's tail there.
    pub tail: Tail,
    /// The reader's.
    pub nonce: Option<Nonce>,
    /// Covers the view and the label too.
    pub signature: Signature,
}

impl Label {
    /// The operator's key keeps entries from counting in anyone else's instance.
    pub fn new(operator: PublicKey, owner: PublicKey, name: Hash) -> Self {
        Self(hash("label", &(operator, owner, name)))
    }
}

impl Entry {
    /// `previous` must be endorsed. The signature is for the instance `identity` alone, because a
    /// successor may start from a state in which `previous` is not.
    pub fn new(
        (operator, identity): (PublicKey, Hash),
        owner: &SecretKey,
        name: Hash,
        previous: Tail,
        block: Hash,
    ) -> Self {
        let unsigned = Self { owner: owner.public(), name, previous, block, signature: [0; 64] };
        let statement = Statement::Entry { identity, tail: unsigned.tail(operator).hash };
        Self { signature: owner.sign(&statement), ..unsigned }
    }

    /// The ledger that it extends.
    pub fn label(&self, operator: PublicKey) -> Label {
        Label::new(operator, self.owner, self.name)
    }

    /// The ledger's tail once this is appended.
    pub fn tail(&self, operator: PublicKey) -> Tail {
        let hash = hash("tail", &(self.label(operator), self.previous, self.block));
        Tail { height: self.previous.height.saturating_add(1), hash }
    }

    /// Whether its owner has signed it for the instance `identity`.
    pub fn is_authentic(&self, operator: PublicKey, identity: Hash) -> bool {
        let statement = Statement::Entry { identity, tail: self.tail(operator).hash };
        self.owner.has_signed(&statement, &self.signature)
    }
}

impl Vote {
    /// `view` is the digest of a mandate.
    pub fn is_authentic(&self, view: Hash, label: Label) -> bool {
        let statement = Statement::Vote { view, label, tail: self.tail, nonce: self.nonce };
        self.member.has_signed(&statement, &self.signature)
    }
}
