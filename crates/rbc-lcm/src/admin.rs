//! Founding a group, and changing who is in it.

use borsh::{BorshDeserialize, BorshSerialize};
use zeroize::Zeroizing;

use crate::client::Memory;
use crate::group::Group;
use crate::key::{decode, encode, random};
use crate::message::{ADMIN, Operation, Point};
use crate::{Application, Client, Error, Key, MAX_CLIENTS, Server};

/// Adds and removes clients. It is used and saved as a [`Client`] is, and there must be only one.
///
/// It has a key of its own, so a client that is being removed cannot read the group's next key.
pub struct Admin(State);

#[derive(BorshSerialize, BorshDeserialize)]
struct State {
    memory: Memory,
    group_key: Key,
    last_id: u64,
    /// Where the client `last_id` was added, while it is the newcomer.
    added_at: Option<Point>,
}

/// Returns the server's first state sealed with `sealing`, the administrator, and clients 1 to `count`.
pub fn found(
    application: impl Application,
    count: usize,
    sealing: &Key,
) -> Result<(Vec<u8>, Admin, Vec<Client>), Error> {
    if !(1..=MAX_CLIENTS).contains(&count) {
        return Err(Error::GroupSize);
    }
    let (admin_key, group_key, last_id) = (Key::random(), Key::random(), count as u64);
    let start = Point { sequence: 0, chain: random() };
    let group = Group::new(admin_key.clone(), group_key.clone(), start, last_id);
    let clients =
        (1..=last_id).map(|id| Client(Memory::new(id, group_key.clone(), start))).collect();
    let admin = Admin(State {
        memory: Memory::new(ADMIN, admin_key, start),
        group_key,
        last_id,
        added_at: None,
    });
    Ok((Server::seal(sealing, &group, &application), admin, clients))
}

impl Admin {
    /// Begins to add a client.
    pub fn add(&mut self) -> Result<(), Error> {
        self.0.memory.begin(Operation::Add(self.0.last_id + 1))?;
        self.0.added_at = None;
        Ok(())
    }

    /// Begins to remove a client, and to give the group a new key.
    pub fn remove(&mut self, id: u64) -> Result<(), Error> {
        self.0.memory.begin(Operation::Remove(id))
    }

    /// As [`Client::request`].
    pub fn request(&self) -> Option<Vec<u8>> {
        self.0.memory.request()
    }

    /// After `Unsettled`, `GroupSize` or `NoSuchClient`, the change is over and has had no effect.
    pub fn complete(&mut self, reply: &[u8]) -> Result<(), Error> {
        let (operation, executed) = self.0.memory.complete(reply)?;
        let result = Zeroizing::new(executed.result?);
        match operation {
            Operation::Add(id) => (self.0.last_id, self.0.added_at) = (id, Some(executed.point)),
            Operation::Remove(id) => {
                self.0.group_key = borsh::from_slice(&result).map_err(|_| Error::Unreadable)?;
                self.0.added_at.take_if(|_| id == self.0.last_id);
            }
            Operation::Execute(_) => return Err(Error::Unreadable),
        }
        Ok(())
    }

    /// The client that the last `add` has made, if it has. Save, and then hand it over securely.
    pub fn newcomer(&self) -> Option<Client> {
        Some(Client(Memory::new(self.0.last_id, self.0.group_key.clone(), self.0.added_at?)))
    }

    /// After a removal, save, and then hand this to the other clients. They get no answer without.
    pub fn group_key(&self) -> &Key {
        &self.0.group_key
    }

    /// As [`Client::save`].
    pub fn save(&self) -> Zeroizing<Vec<u8>> {
        encode(&self.0).into()
    }

    /// As [`Client::restore`].
    pub fn restore(saved: &[u8]) -> Result<Self, Error> {
        decode(saved).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::Kind;
    use crate::message::Request;

    #[derive(BorshSerialize, BorshDeserialize)]
    struct Nothing;

    impl Application for Nothing {
        fn execute(&mut self, _: &[u8]) -> Vec<u8> {
            Vec::new()
        }
    }

    #[test]
    fn the_groups_key_neither_reads_nor_makes_a_change() {
        let sealing = Key::random();
        let (state, mut admin, mut clients) = found(Nothing, 2, &sealing).unwrap();
        let key = admin.group_key().clone();
        let open = |request: Option<Vec<u8>>| key.open::<Request>(Kind::Request, &request.unwrap());
        admin.remove(1).unwrap();
        assert_eq!(open(admin.request()).err(), Some(Error::Unreadable));

        clients[0].invoke(b"").unwrap();
        let forged = [ADMIN, 1].map(|client| {
            let operation = Operation::Remove(2);
            key.seal(
                Kind::Request,
                &Request { client, operation, ..open(clients[0].request()).unwrap() },
            )
        });
        let replies =
            Server::<Nothing>::open(&sealing, &state).unwrap().process(forged, |_| Err(()));
        assert_eq!(replies, Ok(vec![Err(Error::Unreadable); 2]));
    }
}
