//! What travels between a coordinator and an endorser. Add variants only at the end.

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_endorser::{
    Entry, Farewell, Hash, Label, Link, Mandate, Nomination, Nonce, Proof, PublicKey, Refusal,
    State, Vote,
};

use crate::Panel;

/// Most ask for the [`rbc_endorser::Endorser`] method of the same name.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub enum Request {
    /// Asks for a key that has no view yet. It is meant for the process, whatever keys that has.
    Bootstrap,
    /// Binds a blank endorser to a view.
    Enlist(Mandate),
    /// Gives it the tails to start from.
    Initialize(State),
    /// Has it begin to vote.
    Activate(Box<Proof>),
    /// Asks what it was activated with.
    Proof,
    /// Asks for a vote for a ledger's first entry.
    NewLedger(Entry),
    /// Asks for a vote for a later one.
    Append(Entry),
    /// Asks for a fresh vote for a ledger's tail.
    ReadLatest(Label, Nonce),
    /// The same, after offering an entry.
    AppendWithReadLatest(Entry, Nonce),
    /// Has it give up its office to this view.
    Finalize(Mandate),
    /// Asks whether it would give up its office to this heir.
    Vet(Box<Nomination>),
    /// Has it do so.
    YieldTo(Box<Nomination>),
    /// Asks for the link that leads to its view.
    Link,
    /// Says where the members of its view listen, in their order.
    Introduce(Vec<String>),
    /// Asks the process for the views in which it votes, or is about to.
    Seats,
    /// Asks the process for the highest tails that it has had in the instance with this identity.
    Tails(Hash),
}

/// The result of a [`Request`].
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub enum Answer {
    /// To a request that asks for nothing.
    Done,
    /// A key, and its attestation evidence or its machine's proof if the endorser has either.
    Key(PublicKey, Option<Vec<u8>>),
    /// `None` if it has not been activated.
    Proof(Option<Box<Proof>>),
    /// To an append or a read.
    Vote(Vote),
    /// To [`Request::Finalize`].
    Farewell(Farewell),
    /// To [`Request::Link`].
    Link(Link),
    /// To [`Request::Seats`].
    Seats(Vec<Held>),
    /// `None` if the process has never been active in that instance.
    Tails(Option<State>),
}

/// A process's seat in one view.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct Held {
    /// Its own.
    pub key: PublicKey,
    /// It has no addresses if the process was never told them.
    pub panel: Panel,
    /// Otherwise a handover to that view is under way.
    pub is_active: bool,
}

/// Why an endorser has given no [`Answer`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, BorshSerialize, BorshDeserialize)]
pub enum Failure {
    /// Its state machine does not allow the request.
    #[error("{0}")]
    Refused(#[from] Refusal),
    /// The process at that address does not have the key.
    #[error("it has restarted, and so has lost its key")]
    Restarted,
    /// It may do better another time.
    #[error("{0}")]
    Unavailable(String),
}

impl Failure {
    /// Whether that endorser will never vote again.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Restarted | Self::Refused(Refusal::Finalized))
    }

    /// Whether its process runs, and needs a handover to vote.
    pub(crate) fn needs_handover(&self) -> bool {
        self.is_final() || *self == Refusal::NotActive.into()
    }
}

impl Request {
    /// Whether it or its answer grows with the number of ledgers, or carries a view's evidence.
    pub(crate) fn is_large(&self) -> bool {
        matches!(self, Self::Initialize(_) | Self::Activate(_) | Self::Proof | Self::Finalize(_))
            || matches!(self, Self::Vet(_) | Self::YieldTo(_) | Self::Tails(_))
    }
}
