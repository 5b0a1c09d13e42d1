//! Views that endorsers appoint without the operator.
//!
//! The operator signs a view together with a [`Warrant`]. A member says farewell to an heir only if
//! that has as many seats, each on another machine that the warrant allows. The farewells of a
//! majority are a [`Link`], and a client follows those from the operator's view.

use std::collections::BTreeSet;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::keys::Statement;
use crate::{Hash, Mandate, PublicKey, Refusal, SecretKey, Signature, hash};

/// The most seats in all views of a lineage, so that it fits one entry of a store.
const MAX_SEATS: usize = 4800;
/// The first byte of a [`MachineProof`]. No attestation evidence begins with it.
const MACHINE_PROOF: u8 = b'M';

/// Checks evidence for a key against the bytes of a [`Warrant::Policy`], and names its chip.
pub type Judge = dyn Fn(&[u8], PublicKey, &[u8]) -> Result<Hash, String> + Send + Sync;

/// Which endorsers may ever serve, until the operator signs another view.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Warrant {
    /// Those with a [`MachineProof`].
    Machines {
        /// The machines' long-term keys.
        keys: Vec<PublicKey>,
        /// Whether one of those was in the host's reach.
        is_exposed: bool,
    },
    /// Those whose evidence passes this policy.
    Policy(Vec<u8>),
}

/// A machine's word that an endorser runs on it. Several may, so it earns one seat at most.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct MachineProof {
    /// The long-term key.
    pub machine: PublicKey,
    /// Where the machine has that.
    pub keeping: Keeping,
    signature: Signature,
}

/// Where a machine has its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Keeping {
    /// Out of the host's reach, as far as it can tell.
    Safe,
    /// Where the host can read it.
    Exposed,
    /// In the process alone. So it keeps its seat while others restart, but not through its own restart.
    Memory,
}

/// An heir, with all that its forerunners need to judge it.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Nomination {
    /// The one whose digest they have.
    pub warrant: Warrant,
    /// The heir.
    pub mandate: Mandate,
    /// For each of its members, in order.
    pub evidence: Vec<Vec<u8>>,
}

/// A farewell, without its state.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Parting {
    /// The signer's place among the old members.
    pub seat: u8,
    /// The hash of its state.
    pub state: Hash,
    /// That of its farewell.
    pub signature: Signature,
}

/// One handover to an heir.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Link {
    /// The heir's.
    pub members: Vec<PublicKey>,
    /// Those of a majority of the view before.
    pub partings: Vec<Parting>,
}

/// The way from the last view that the operator has signed to the present one.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Lineage {
    /// That view.
    pub root: Mandate,
    /// What the operator has signed with it.
    pub warrant: Warrant,
    /// Oldest first.
    pub links: Vec<Link>,
}

impl Warrant {
    /// The hash by which views name it.
    pub fn digest(&self) -> Hash {
        hash("warrant", self)
    }

    /// Fails unless each of `members` has `evidence` of a machine of its own that this allows.
    pub fn admit(
        &self,
        members: &[PublicKey],
        evidence: &[Vec<u8>],
        judge: &Judge,
    ) -> Result<(), String> {
        let mut machines = BTreeSet::new();
        for (nth, member) in members.iter().enumerate() {
            let refuse = |why: &str| format!("endorser {} of {} {why}", nth + 1, members.len());
            let evidence = evidence.get(nth).map_or(&[][..], Vec::as_slice);
            let machine = match self {
                Self::Machines { keys, is_exposed } => {
                    match MachineProof::read(evidence, *member) {
                        Some(proof) if proof.keeping == Keeping::Exposed && !is_exposed => {
                            return Err(refuse("has its machine key where the host can read it"));
                        }
                        Some(proof) if keys.contains(&proof.machine) => proof.machine.0,
                        Some(proof) if proof.keeping != Keeping::Memory => {
                            return Err(refuse("has a machine key that is not pinned"));
                        }
                        _ => return Err(refuse("runs without --machine-key")),
                    }
                }
                Self::Policy(policy) => judge(policy, *member, evidence)
                    .map_err(|why| refuse(&format!("is refused: {why}")))?,
            };
            if !machines.insert(machine) {
                return Err(refuse("shares its machine key or its chip with another"));
            }
        }
        Ok(())
    }
}

impl MachineProof {
    /// The evidence for `endorser`.
    pub fn make(machine: &SecretKey, endorser: PublicKey, keeping: Keeping) -> Vec<u8> {
        let signature = machine.sign(&Statement::Machine { endorser, keeping });
        let proof = Self { machine: machine.public(), keeping, signature };
        borsh::to_vec(&(MACHINE_PROOF, proof)).expect("it has no lists")
    }

    /// `None` unless `evidence` is a true one for `endorser`.
    pub fn read(evidence: &[u8], endorser: PublicKey) -> Option<Self> {
        let proof: Self = borsh::from_slice(evidence.strip_prefix(&[MACHINE_PROOF])?).ok()?;
        let statement = Statement::Machine { endorser, keeping: proof.keeping };
        proof.machine.has_signed(&statement, &proof.signature).then_some(proof)
    }
}

impl Nomination {
    /// Checks that a member of the view `own` may say farewell to it.
    pub(crate) fn check(&self, own: &Mandate, judge: &Judge) -> Result<(), Refusal> {
        let members = &self.mandate.view.members;
        let is_heir = own.view.ties.warrant == Some(self.warrant.digest())
            && members.len() == own.view.members.len()
            && self.mandate == own.heir(members.clone())
            && self.mandate.seems_heir_in(own.charter.identity());
        if !is_heir {
            return Err(Refusal::Unauthorized);
        }
        self.warrant.admit(members, &self.evidence, judge).map_err(Refusal::Unfit)
    }
}

impl Link {
    /// Whether a majority of `earlier` has said farewell to the heir with these members.
    pub fn leads_from(&self, earlier: &Mandate) -> bool {
        let (view, next) = (earlier.digest(), earlier.heir(self.members.clone()).digest());
        let signer = |Parting { seat, state, signature }: &Parting| {
            let member = *earlier.view.members.get(usize::from(*seat))?;
            let statement = Statement::Finalized { view, next, state: *state };
            member.has_signed(&statement, signature).then_some(member)
        };
        let partings = self.partings.iter().take(earlier.view.members.len());
        earlier.view.has_majority(partings.filter_map(signer))
    }
}

impl Lineage {
    /// Whether it can take another link.
    pub fn has_room(&self) -> bool {
        (self.links.len() + 1) * self.root.view.members.len() <= MAX_SEATS
    }

    /// The digests of its views in order, if they are all true ones of the instance `identity`.
    /// Those that are `known` to be true are not checked again.
    pub fn verify(&self, identity: Hash, known: &BTreeSet<Hash>) -> Option<Vec<Hash>> {
        let is_rooted = self.links.len() <= MAX_SEATS
            && self.root.view.ties.warrant == Some(self.warrant.digest())
            && self.root.is_of(identity);
        let mut mandate = is_rooted.then(|| self.root.clone())?;
        let mut digests = vec![mandate.digest()];
        for link in &self.links {
            let heir = mandate.heir(link.members.clone());
            let digest = heir.digest();
            (known.contains(&digest) || link.leads_from(&mandate)).then_some(())?;
            digests.push(digest);
            mandate = heir;
        }
        Some(digests)
    }
}
