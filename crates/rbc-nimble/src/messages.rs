//! What travels between a coordinator and an endorser. Add variants only at the end.

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_endorser::{
    Entry, Farewell, Label, Mandate, Nonce, Proof, PublicKey, Refusal, State, Vote,
};

#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub enum Request {
    /// Asks for a key that has no view yet. It is meant for the process, whatever keys that has.
    Bootstrap,
    Enlist(Mandate),
    Initialize(State),
    Activate(Box<Proof>),
    /// Asks what it was activated with.
    Proof,
    NewLedger(Entry),
    Append(Entry),
    ReadLatest(Label, Nonce),
    AppendWithReadLatest(Entry, Nonce),
    Finalize(Mandate),
}

#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub enum Answer {
    Done,
    /// A key, and its attestation evidence if the endorser has any.
    Key(PublicKey, Option<Vec<u8>>),
    Proof(Option<Box<Proof>>),
    Vote(Vote),
    Farewell(Farewell),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, BorshSerialize, BorshDeserialize)]
pub enum Failure {
    #[error("{0}")]
    Refused(#[from] Refusal),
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
