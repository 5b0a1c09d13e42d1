//! What travels between a coordinator and an endorser. Add variants only at the end.

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_endorser::{
    Entry, Farewell, Label, Mandate, Nonce, Proof, PublicKey, Refusal, State, Vote,
};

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
}

/// The result of a [`Request`].
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub enum Answer {
    /// It has been enlisted, initialized or activated.
    Done,
    /// A key, and its attestation evidence if the endorser has any.
    Key(PublicKey, Option<Vec<u8>>),
    /// `None` if it has not been activated.
    Proof(Option<Box<Proof>>),
    /// To an append or a read.
    Vote(Vote),
    /// To [`Request::Finalize`].
    Farewell(Farewell),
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

impl Request {
    /// Whether it or its answer grows with the number of ledgers.
    pub(crate) fn is_large(&self) -> bool {
        matches!(self, Self::Initialize(_) | Self::Activate(_) | Self::Proof | Self::Finalize(_))
    }
}
