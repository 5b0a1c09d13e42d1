//! The trusted side: batches, and the sealed state.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::group::Group;
use crate::key::{Kind, random};
use crate::{Error, Key};

/// The state machine that clients share.
pub trait Application: BorshSerialize + BorshDeserialize {
    /// The result is kept, and stored, until that client's next operation.
    fn execute(&mut self, operation: &[u8]) -> Vec<u8>;
}

/// Run it where the host can neither read nor change its memory.
pub struct Server<A> {
    sealing: Key,
    group: Group,
    application: A,
}

impl<A: Application> Server<A> {
    /// Starts from a state that [`found`](crate::found), `process` or `migrate` has sealed.
    pub fn open(sealing: &Key, state: &[u8]) -> Result<Self, Error> {
        let (group, application) = sealing.open(Kind::State, state)?;
        Ok(Self { sealing: sealing.clone(), group, application })
    }

    /// Executes a batch, has `store` keep the state, and returns a reply for each readable request.
    ///
    /// `store` must replace the last state atomically and durably. If it fails there are no
    /// replies, and clients retry.
    pub fn process<E>(
        &mut self,
        requests: impl IntoIterator<Item: AsRef<[u8]>>,
        store: impl FnOnce(&[u8]) -> Result<(), E>,
    ) -> Result<Vec<Result<Vec<u8>, Error>>, E> {
        let Self { sealing, group, application } = self;
        let salt = random();
        let mut handle = |request: &[u8]| {
            let request = group.open(request)?;
            Ok((group.handle(&request, salt, application), request))
        };
        let handled: Vec<Result<_, Error>> =
            requests.into_iter().map(|request| handle(request.as_ref())).collect();
        // A retry counts too, since its first try may not have been stored.
        if handled.iter().any(Result::is_ok) {
            group.settle();
            store(&Self::seal(sealing, group, application))?;
        }
        let reply = |handled: Result<_, _>| {
            handled.map(|(outcome, request)| group.reply(&request, outcome))
        };
        Ok(handled.into_iter().map(reply).collect())
    }

    /// Ends this server, and returns its state sealed for the next host. Clients notice nothing.
    ///
    /// Store that in place of the last state before sending it, so that this host cannot start
    /// again by mistake.
    pub fn migrate(self, next: &Key) -> Vec<u8> {
        Self::seal(next, &self.group, &self.application)
    }

    /// Whether a client has come from another history. It then answers all with the alarm.
    pub fn is_halted(&self) -> bool {
        self.group.is_halted()
    }

    /// To inspect a halted server, and to [`found`](crate::found) a new group on what it has.
    pub fn into_application(self) -> A {
        self.application
    }

    pub(crate) fn seal(key: &Key, group: &Group, application: &A) -> Vec<u8> {
        key.seal(Kind::State, &(group, application))
    }
}
