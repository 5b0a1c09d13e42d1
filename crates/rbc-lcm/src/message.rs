//! What a client and the server seal for each other.

use aws_lc_rs::digest::{SHA256, digest};
use borsh::{BorshDeserialize, BorshSerialize};
use zeroize::Zeroizing;

use crate::Error;
use crate::key::encode;

/// The administrator's number. It has a key of its own, and no vote on what is stable.
pub(crate) const ADMIN: u64 = 0;

/// Drawn for each operation, and the same in its retries.
pub(crate) type Token = [u8; 16];

/// A place in one history: the number of operations so far, and their hash chain.
#[derive(Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Point {
    pub(crate) sequence: u64,
    pub(crate) chain: [u8; 32],
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) enum Operation {
    Execute(Vec<u8>),
    Add(u64),
    /// The result is the group's next key. The server draws it, so a replay gives another.
    Remove(u64),
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Request {
    pub(crate) client: u64,
    /// Where this client's last operation has left the history.
    pub(crate) seen: Point,
    pub(crate) token: Token,
    pub(crate) operation: Operation,
}

/// An operation that has its place in the history, even if it was a change that was refused.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct Executed {
    pub(crate) point: Point,
    pub(crate) result: Result<Vec<u8>, Error>,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Reply {
    pub(crate) token: Token,
    pub(crate) stable: u64,
    pub(crate) outcome: Result<Executed, Error>,
}

impl Point {
    /// `salt` is random for each batch, so a request that runs again after a rollback gives another
    /// chain. It may well give another state: the host picks the batches, and an application need
    /// not be deterministic.
    pub(crate) fn after(self, request: &Request, salt: [u8; 16]) -> Self {
        let link = Zeroizing::new(encode(&(self, request.client, &request.operation, salt)));
        let chain = digest(&SHA256, &link).as_ref().try_into().expect("SHA-256 gives 32 bytes");
        Self { sequence: self.sequence + 1, chain }
    }
}
