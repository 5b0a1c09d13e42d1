//! The state machine. Its stages go one way: blank, enlisted, active, finalized.
//!
//! Invariants:
//! - It signs for one view only, and votes only while it is active.
//! - While it is active, a ledger's height never falls, and a height has one tail.
//! - Once it has said farewell, it has no key.
//!
//! Every call may be repeated, so that a coordinator can die between any two.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::keys::Statement;
use crate::ledger::MAX_LEDGERS;
use crate::{
    Entry, Farewell, Hash, Judge, Label, Link, Mandate, Nomination, Nonce, Parting, Proof,
    PublicKey, SecretKey, State, Tail, Vote, hash,
};

/// One key, and the tails that it signs for.
pub struct Endorser {
    public: PublicKey,
    stage: Stage,
}

enum Stage {
    Blank(SecretKey),
    Enlisted(Office),
    Active(Office),
    Finalized(Farewell),
}

struct Office {
    key: SecretKey,
    mandate: Mandate,
    /// The mandate's digest.
    view: Hash,
    ledgers: State,
    /// The farewells that it was activated with.
    partings: Vec<Parting>,
}

/// Why an endorser will not do what it is asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, BorshSerialize, BorshDeserialize)]
pub enum Refusal {
    /// It is blank, or only enlisted.
    #[error("it is not active yet")]
    NotActive,
    /// It has erased its key.
    #[error("it has been replaced")]
    Finalized,
    /// It is past the stage for this request, or is bound to another view.
    #[error("it has a view already")]
    Enlisted,
    /// An entry or a mandate is not authentic, or does not fit here.
    #[error("the request lacks the signature of the owner or the operator")]
    Unauthorized,
    /// The ledger has reached this height without the entry.
    #[error("it has a different entry, number {0}")]
    Taken(u64),
    /// It has no room for another ledger.
    #[error("it has {MAX_LEDGERS} ledgers, which is the most")]
    Full,
    /// A [`Proof`] has too few of the old members, or a stranger.
    #[error("the signatures are not those of a majority")]
    NoMajority,
    /// A [`Proof`] is not for the state that it was initialized with.
    #[error("the state does not follow from that of the old endorsers")]
    WrongState,
    /// A [`Nomination`] has a member that the warrant does not allow.
    #[error("{0}")]
    Unfit(String),
}

impl Endorser {
    /// `seed` must be random, and known to nothing else.
    pub fn bootstrap(seed: &[u8; 32]) -> Self {
        let key = SecretKey::from_seed(seed);
        Self { public: key.public(), stage: Stage::Blank(key) }
    }

    /// Its name in a view, which outlasts the secret key.
    pub fn public_key(&self) -> PublicKey {
        self.public
    }

    /// Whether it votes.
    pub fn is_active(&self) -> bool {
        matches!(self.stage, Stage::Active(_))
    }

    /// Binds it to a view for good. This is the first half of the paper's `initialize`. It comes
    /// before the old endorsers are finalized, so that nobody can take the new ones in between.
    pub fn enlist(&mut self, mandate: &Mandate) -> Result<(), Refusal> {
        let identity = mandate.charter.identity();
        if !(mandate.seems_heir_in(identity) || mandate.is_of(identity))
            || !mandate.view.members.contains(&self.public)
        {
            return Err(Refusal::Unauthorized);
        }
        let view = mandate.digest();
        self.advance(|stage| match stage {
            Stage::Blank(key) => Stage::Enlisted(Office {
                key,
                mandate: mandate.clone(),
                view,
                ledgers: State::new(),
                partings: Vec::new(),
            }),
            other => other,
        });
        match &self.stage {
            Stage::Enlisted(office) | Stage::Active(office) if office.view == view => Ok(()),
            _ => Err(Refusal::Enlisted),
        }
    }

    /// Takes any state, in place of any earlier one. `activate` judges it.
    pub fn initialize(&mut self, state: State) -> Result<(), Refusal> {
        let Stage::Enlisted(office) = &mut self.stage else { return Err(self.out_of_turn()) };
        office.ledgers = state;
        Ok(())
    }

    /// Begins to vote, if `proof` shows that its state has every endorsed entry.
    pub fn activate(&mut self, proof: &Proof) -> Result<(), Refusal> {
        let partings = match &self.stage {
            Stage::Active(_) => return Ok(()),
            Stage::Enlisted(office) => proof.check(&office.mandate, &office.ledgers)?,
            _ => return Err(self.out_of_turn()),
        };
        self.advance(|stage| match stage {
            Stage::Enlisted(office) => Stage::Active(Office { partings, ..office }),
            other => other,
        });
        Ok(())
    }

    /// What shows a client that its view has taken over.
    pub fn link(&self) -> Result<Link, Refusal> {
        let Office { mandate, partings, .. } = self.office()?;
        Ok(Link { members: mandate.view.members.clone(), partings: partings.clone() })
    }

    /// The tails that it signs for, or did when it said farewell.
    pub fn tails(&self) -> Option<&State> {
        match &self.stage {
            Stage::Active(office) => Some(&office.ledgers),
            Stage::Finalized(farewell) => Some(&farewell.state),
            Stage::Blank(_) | Stage::Enlisted(_) => None,
        }
    }

    /// Starts a ledger with its first entry.
    pub fn new_ledger(&mut self, entry: &Entry) -> Result<Vote, Refusal> {
        if entry.previous != Tail::default() {
            return Err(Refusal::Unauthorized);
        }
        self.append(entry)
    }

    /// Takes an entry that is its tail already, or higher. See [`Entry`] for why it may skip.
    pub fn append(&mut self, entry: &Entry) -> Result<Vote, Refusal> {
        let label = self.extend(entry)?;
        self.vote(label, None)
    }

    /// Signs a ledger's tail together with `nonce`.
    pub fn read_latest(&self, label: Label, nonce: Nonce) -> Result<Vote, Refusal> {
        self.vote(label, Some(nonce))
    }

    /// Both in one step. The read is answered even if the entry has come too late.
    pub fn append_with_read_latest(
        &mut self,
        entry: &Entry,
        nonce: Nonce,
    ) -> Result<Vote, Refusal> {
        match self.extend(entry) {
            Ok(_) | Err(Refusal::Taken(_)) => {}
            Err(refusal) => return Err(refusal),
        }
        self.read_latest(entry.label(self.office()?.mandate.charter.operator), nonce)
    }

    /// Gives up its office to the view `next`, and erases its key. Later calls, for whichever view,
    /// get the same farewell.
    pub fn finalize(&mut self, next: &Mandate) -> Result<&Farewell, Refusal> {
        if let Stage::Active(office) = &self.stage
            && !(next.is_of(office.mandate.charter.identity()) && next.follows(&office.mandate))
        {
            return Err(Refusal::Unauthorized);
        }
        self.say_farewell(next)
    }

    /// Fails if [`Endorser::yield_to`] would. It changes nothing.
    pub fn vet(&self, heir: &Nomination, judge: &Judge) -> Result<(), Refusal> {
        heir.check(&self.office()?.mandate, judge)
    }

    /// As [`Endorser::finalize`], for a view that the operator has not signed.
    pub fn yield_to(&mut self, heir: &Nomination, judge: &Judge) -> Result<&Farewell, Refusal> {
        if self.is_active() {
            self.vet(heir, judge)?;
        }
        self.say_farewell(&heir.mandate)
    }

    fn say_farewell(&mut self, next: &Mandate) -> Result<&Farewell, Refusal> {
        self.advance(|stage| match stage {
            Stage::Active(Office { key, view, ledgers, .. }) => {
                let (next, state) = (next.digest(), hash("state", &ledgers));
                let signature = key.sign(&Statement::Finalized { view, next, state });
                Stage::Finalized(Farewell { next, state: ledgers, signature })
            }
            other => other,
        });
        match &self.stage {
            Stage::Finalized(farewell) => Ok(farewell),
            _ => Err(Refusal::NotActive),
        }
    }

    fn extend(&mut self, entry: &Entry) -> Result<Label, Refusal> {
        let Stage::Active(office) = &mut self.stage else { return Err(self.out_of_turn()) };
        let (operator, identity) =
            (office.mandate.charter.operator, office.mandate.charter.identity());
        let (label, new) = (entry.label(operator), entry.tail(operator));
        match office.ledgers.get(&label) {
            Some(tail) if *tail == new => return Ok(label),
            Some(tail) if tail.height >= new.height => return Err(Refusal::Taken(tail.height)),
            None if office.ledgers.len() >= MAX_LEDGERS => return Err(Refusal::Full),
            _ if !entry.is_authentic(operator, identity) => return Err(Refusal::Unauthorized),
            _ => office.ledgers.insert(label, new),
        };
        Ok(label)
    }

    fn vote(&self, label: Label, nonce: Option<Nonce>) -> Result<Vote, Refusal> {
        let office = self.office()?;
        let tail = office.ledgers.get(&label).copied().unwrap_or_default();
        let signature = office.key.sign(&Statement::Vote { view: office.view, label, tail, nonce });
        Ok(Vote { member: self.public, tail, nonce, signature })
    }

    fn office(&self) -> Result<&Office, Refusal> {
        match &self.stage {
            Stage::Active(office) => Ok(office),
            _ => Err(self.out_of_turn()),
        }
    }

    fn out_of_turn(&self) -> Refusal {
        match self.stage {
            Stage::Blank(_) | Stage::Enlisted(_) => Refusal::NotActive,
            Stage::Active(_) => Refusal::Enlisted,
            Stage::Finalized(_) => Refusal::Finalized,
        }
    }

    fn advance(&mut self, step: impl FnOnce(Stage) -> Stage) {
        // Meanwhile it is an endorser that can sign nothing.
        let void = Farewell { next: [0; 32], state: State::new(), signature: [0; 64] };
        let stage = std::mem::replace(&mut self.stage, Stage::Finalized(void));
        self.stage = step(stage);
    }
}
