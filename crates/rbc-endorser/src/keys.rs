//! SHA-256 and Ed25519, over values in their Borsh encoding.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use borsh::{BorshDeserialize, BorshSerialize};

use crate::{Keeping, Label, Nonce, Tail, View};

/// A SHA-256 digest.
pub type Hash = [u8; 32];
/// An Ed25519 signature.
pub type Signature = [u8; 64];

/// The Ed25519 key of an operator, an owner, an endorser or a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct PublicKey(pub [u8; 32]);

/// The library wipes it when it is dropped.
pub struct SecretKey(Ed25519KeyPair);

/// All that is ever signed. A `view` is a mandate's digest, which covers the instance's identity.
#[derive(BorshSerialize)]
pub(crate) enum Statement<'a> {
    /// By the operator.
    Mandate {
        identity: Hash,
        view: &'a View,
    },
    /// By a ledger's owner.
    Entry {
        identity: Hash,
        tail: Hash,
    },
    /// By an endorser, as is the next.
    Vote {
        view: Hash,
        label: Label,
        tail: Tail,
        nonce: Option<Nonce>,
    },
    Finalized {
        view: Hash,
        next: Hash,
        state: Hash,
    },
    /// By a machine's long-term key.
    Machine {
        endorser: PublicKey,
        keeping: Keeping,
    },
}

/// The hash of `value`, which is of the `kind` named.
pub fn hash(kind: &str, value: &(impl BorshSerialize + ?Sized)) -> Hash {
    digest(&SHA256, &encode(kind, value)).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

fn encode(kind: &str, value: &(impl BorshSerialize + ?Sized)) -> Vec<u8> {
    borsh::to_vec(&("rbc/1 nimble", kind, value)).expect("nothing here has 2^32 items")
}

impl SecretKey {
    /// `seed` must be random and secret. The same one gives the same key.
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed"))
    }

    /// The key that checks its signatures.
    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().try_into().expect("a public key has 32 bytes"))
    }

    pub(crate) fn sign(&self, statement: &Statement) -> Signature {
        let signature = self.0.sign(&encode("statement", statement));
        signature.as_ref().try_into().expect("a signature has 64 bytes")
    }
}

impl PublicKey {
    pub(crate) fn has_signed(&self, statement: &Statement, signature: &Signature) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, &self.0);
        key.verify(&encode("statement", statement), signature).is_ok()
    }
}
