//! The paper's Algorithm 1, with retries.

use borsh::{BorshDeserialize, BorshSerialize};
use zeroize::Zeroizing;

use crate::key::{Kind, decode, encode, random};
use crate::message::{Executed, Operation, Point, Reply, Request};
use crate::{Error, Key, MAX_OPERATION_BYTES};

/// Makes one operation at a time. Apart from that operation, its state has a fixed size.
///
/// To survive its own crashes, it must be [saved](Self::save) twice for each: before the request is
/// sent, and before the outcome of [`complete`](Self::complete) is used.
pub struct Client(pub(crate) Memory);

/// An operation that the server has executed and stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Completed {
    /// What the application returned.
    pub result: Vec<u8>,
    /// The operation's place in the history, counting from 1.
    pub sequence: u64,
    /// A majority of clients has seen this history up to here, and no rival can say the same.
    pub stable: u64,
}

/// What a client, or the administrator, remembers.
#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Memory {
    id: u64,
    key: Key,
    seen: Point,
    stable: u64,
    pending: Option<Request>,
    is_alarmed: bool,
}

impl Client {
    /// Its number in the group.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Begins an operation.
    pub fn invoke(&mut self, operation: &[u8]) -> Result<(), Error> {
        if operation.len() > MAX_OPERATION_BYTES {
            return Err(Error::TooLarge);
        }
        self.0.begin(Operation::Execute(operation.to_vec()))
    }

    /// The request for the operation under way. Send one again whenever a reply may have been lost:
    /// the operation runs once.
    pub fn request(&self) -> Option<Vec<u8>> {
        self.0.request()
    }

    /// After `Replayed`, `Unreadable` or `Newer`, the operation is still under way.
    pub fn complete(&mut self, reply: &[u8]) -> Result<Completed, Error> {
        let (_, Executed { point, result }) = self.0.complete(reply)?;
        Ok(Completed { result: result?, sequence: point.sequence, stable: self.0.stable })
    }

    /// Takes the key that the group has had since a removal.
    pub fn rekey(&mut self, key: Key) {
        self.0.key = key;
    }

    /// This holds the group's key, and must never be rolled back or used twice.
    pub fn save(&self) -> Zeroizing<Vec<u8>> {
        encode(&self.0).into()
    }

    /// Goes on from what [`save`](Self::save) returned last.
    pub fn restore(saved: &[u8]) -> Result<Self, Error> {
        decode(saved).map(Self)
    }
}

impl Memory {
    pub(crate) fn new(id: u64, key: Key, seen: Point) -> Self {
        Self { id, key, seen, stable: 0, pending: None, is_alarmed: false }
    }

    pub(crate) fn begin(&mut self, operation: Operation) -> Result<(), Error> {
        if self.is_alarmed {
            return Err(Error::Forked);
        } else if self.pending.is_some() {
            return Err(Error::Busy);
        }
        self.pending =
            Some(Request { client: self.id, seen: self.seen, token: random(), operation });
        Ok(())
    }

    pub(crate) fn request(&self) -> Option<Vec<u8>> {
        self.pending.as_ref().map(|request| self.key.seal(Kind::Request, request))
    }

    pub(crate) fn complete(&mut self, reply: &[u8]) -> Result<(Operation, Executed), Error> {
        let Reply { token, stable, outcome } = self.key.open(Kind::Reply, reply)?;
        let request =
            self.pending.take_if(|request| request.token == token).ok_or(Error::Replayed)?;
        self.is_alarmed = matches!(outcome, Err(Error::Forked));
        let executed = outcome?;
        self.seen = executed.point;
        // The reply to a retry can speak of later operations, which this client has not seen.
        self.stable = self.stable.max(stable.min(self.seen.sequence));
        Ok((request.operation, executed))
    }
}
