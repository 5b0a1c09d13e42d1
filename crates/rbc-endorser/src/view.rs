//! An instance's identity, and the sets of endorsers that have spoken for it.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};

use borsh::{BorshDeserialize, BorshSerialize};

use crate::keys::Statement;
use crate::{Hash, PublicKey, SecretKey, Signature, hash};

/// The most endorsers in a view.
pub const MAX_MEMBERS: usize = 9;
/// In a view's encoding, this takes the voucher's place if there are ties, and both follow it.
const TIED: u8 = 0x80;
/// What an heir has in place of the operator's signature.
const UNSIGNED: Signature = [0; 64];

/// How an instance began. Its hash is the identity that clients pin.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Charter {
    /// Signs each view that is not an heir.
    pub operator: PublicKey,
    /// The digest of view 0.
    pub first_view: Hash,
    /// The hash of the state that it starts with.
    pub first_state: Hash,
    /// The instances that it was founded anew from, oldest first. Each is a consent to a rollback.
    pub forebears: Vec<Hash>,
}

/// The paper's configuration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    /// Counts replacements, from 0.
    pub number: u64,
    /// The endorsers.
    pub members: Vec<PublicKey>,
    /// How far they can be trusted.
    pub voucher: Voucher,
    /// Empty in an instance whose endorsers have never had a warrant.
    pub ties: Ties,
}

/// What lets endorsers appoint their heirs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Ties {
    /// The digest of the only mandate that it may take over from. A new endorser cannot check a
    /// whole lineage, and without this it would take the farewells of a view that the host made up.
    pub previous: Option<Hash>,
    /// The digest of the [`Warrant`](crate::Warrant) that its heir must keep to.
    pub warrant: Option<Hash>,
}

/// What convinced the operator that the members' keys are those of true endorsers, in this view
/// and in all before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub enum Voucher {
    /// Only the operator's word.
    Operator,
    /// Evidence under a root that is neither AMD's nor Intel's.
    TestRoot,
    /// Evidence from the hardware.
    Hardware,
}

/// A view of an instance. Either the operator has signed it, or it is an *heir*, which only a
/// [`Lineage`](crate::Lineage) can show to be true.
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

impl BorshSerialize for View {
    fn serialize<W: Write>(&self, writer: &mut W) -> io::Result<()> {
        let Self { number, members, voucher, ties } = self;
        match *ties == Ties::default() {
            true => (number, members, voucher).serialize(writer),
            false => (number, members, TIED, voucher, ties).serialize(writer),
        }
    }
}

impl BorshDeserialize for View {
    fn deserialize_reader<R: Read>(reader: &mut R) -> io::Result<Self> {
        let (number, members, next) = BorshDeserialize::deserialize_reader(reader)?;
        let (voucher, ties) = match next {
            TIED => BorshDeserialize::deserialize_reader(reader)?,
            voucher => (borsh::from_slice(&[voucher])?, Ties::default()),
        };
        Ok(Self { number, members, voucher, ties })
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

    /// The next view, with these `members` and the same warrant.
    pub fn heir(&self, members: Vec<PublicKey>) -> Self {
        let ties = Ties { previous: Some(self.digest()), ..self.view.ties };
        let view = View { number: self.view.number.saturating_add(1), members, ties, ..self.view };
        Self { charter: self.charter.clone(), view, signature: UNSIGNED }
    }

    /// Whether it has the form of an heir in the instance with this `identity`. Anyone can make one.
    pub fn seems_heir_in(&self, identity: Hash) -> bool {
        let Ties { previous, warrant } = self.view.ties;
        self.signature == UNSIGNED
            && self.view.number > 0
            && previous.and(warrant).is_some()
            && self.is_well_formed(identity)
    }

    /// Whether the operator of the instance with this `identity` has issued it.
    pub fn is_of(&self, identity: Hash) -> bool {
        let Self { charter, view, signature } = self;
        self.is_well_formed(identity)
            && charter.operator.has_signed(&Statement::Mandate { identity, view }, signature)
    }

    fn is_well_formed(&self, identity: Hash) -> bool {
        let Self { charter, view, .. } = self;
        charter.identity() == identity
            && (1..=MAX_MEMBERS).contains(&view.members.len())
            && BTreeSet::from_iter(&view.members).len() == view.members.len()
            && (view.number > 0 || view.digest() == charter.first_view)
    }

    /// Whether it is meant to take over from `earlier`.
    pub(crate) fn follows(&self, earlier: &Self) -> bool {
        self.charter == earlier.charter
            && earlier.view.number.checked_add(1) == Some(self.view.number)
            && match self.view.ties.previous {
                Some(previous) => previous == earlier.digest(),
                None => earlier.is_of(self.charter.identity()),
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_without_ties_has_the_first_encoding() {
        let (members, voucher) = (vec![PublicKey([7; 32])], Voucher::Hardware);
        let plain = View { number: 3, members: members.clone(), voucher, ties: Ties::default() };
        assert_eq!(borsh::to_vec(&plain).unwrap(), borsh::to_vec(&(3u64, members, 2u8)).unwrap());
        let tied = View { ties: Ties { previous: None, warrant: Some([1; 32]) }, ..plain.clone() };
        for view in [plain, tied] {
            assert_eq!(borsh::from_slice::<View>(&borsh::to_vec(&view).unwrap()).unwrap(), view);
        }
    }
}
