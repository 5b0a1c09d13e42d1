//! The evidence on which new endorsers take over from old ones.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::keys::Statement;
use crate::{Hash, Label, Mandate, Parting, PublicKey, Refusal, Signature, State, Tail, hash};

/// An endorser's last signature, for the view whose mandate has the digest `next`.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Farewell {
    /// The only view that may take over from it.
    pub next: Hash,
    /// Its tails when it stopped voting.
    pub state: State,
    /// Covers both, and its own view.
    pub signature: Signature,
}

/// A farewell, with its state given as the ledgers in which it was `behind` the new state.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Testimony {
    /// The old endorser.
    pub member: PublicKey,
    /// Its own tails, where they differ.
    pub behind: BTreeMap<Label, Tail>,
    /// That of its [`Farewell`].
    pub signature: Signature,
}

/// What lets a view begin to vote.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Proof {
    /// The view before, and its members' farewells. A first view has none.
    pub finalized: Option<(Mandate, Vec<Testimony>)>,
}

impl Proof {
    /// Checks that `mandate`'s view may go on from `state`. Its members need not agree on one: any
    /// that passes has all that was endorsed, and the rest is as if some of them lagged.
    pub(crate) fn check(&self, mandate: &Mandate, state: &State) -> Result<Vec<Parting>, Refusal> {
        let Some((earlier, testimonies)) = &self.finalized else {
            let is_first =
                mandate.view.number == 0 && hash("state", state) == mandate.charter.first_state;
            return if is_first { Ok(Vec::new()) } else { Err(Refusal::WrongState) };
        };
        if !mandate.follows(earlier) {
            return Err(Refusal::Unauthorized);
        }
        let members = &earlier.view.members;
        if testimonies.len() > members.len()
            || !testimonies.iter().all(|testimony| members.contains(&testimony.member))
            || !earlier.view.has_majority(testimonies.iter().map(|testimony| testimony.member))
        {
            return Err(Refusal::NoMajority);
        }
        verify_state(testimonies, earlier, mandate.digest(), state)
    }
}

/// Each ledger in `state` must have the highest tail that any of these had, and that tail no rival
/// of the same height. One of them signed every receipt, so every receipt then still holds.
fn verify_state(
    testimonies: &[Testimony],
    earlier: &Mandate,
    next: Hash,
    state: &State,
) -> Result<Vec<Parting>, Refusal> {
    let (view, whole, mut partings) = (earlier.digest(), hash("state", state), Vec::new());
    for testimony in testimonies {
        // Mostly nobody lags, and then nothing is copied or hashed again.
        let mut own = None;
        for (label, tail) in &testimony.behind {
            let own = own.get_or_insert_with(|| state.clone());
            let newest =
                if tail.height == 0 { own.remove(label) } else { own.insert(*label, *tail) };
            let has_a_source = testimonies.iter().any(|other| !other.behind.contains_key(label));
            if !has_a_source || newest.is_none_or(|newest| newest.height <= tail.height) {
                return Err(Refusal::WrongState);
            }
        }
        let state = own.map_or(whole, |own| hash("state", &own));
        let statement = Statement::Finalized { view, next, state };
        if !testimony.member.has_signed(&statement, &testimony.signature) {
            return Err(Refusal::WrongState);
        }
        let seats = (0..=u8::MAX).zip(&earlier.view.members);
        let own = seats.filter(|(_, member)| **member == testimony.member);
        partings.extend(own.map(|(seat, _)| Parting {
            seat,
            state,
            signature: testimony.signature,
        }));
    }
    Ok(partings)
}
