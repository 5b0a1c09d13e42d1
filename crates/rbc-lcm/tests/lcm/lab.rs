//! An application that shows its whole history, and an honest way to run it.

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_lcm::{Admin, Application, Client, Completed, Error, Key, Server, found};

/// Appends each operation, and returns all of them.
#[derive(Default, BorshSerialize, BorshDeserialize)]
pub(crate) struct Log(pub(crate) Vec<u8>);

impl Application for Log {
    fn execute(&mut self, operation: &[u8]) -> Vec<u8> {
        self.0.extend(operation);
        self.0.clone()
    }
}

/// A stored state. It starts a server for each batch, so a clone is a snapshot or a fork.
#[derive(Clone)]
pub(crate) struct Host {
    pub(crate) key: Key,
    pub(crate) state: Vec<u8>,
}

pub(crate) fn start(count: usize) -> (Host, Admin, Vec<Client>) {
    let key = Key::random();
    let (state, admin, clients) = found(Log::default(), count, &key).unwrap();
    (Host { key, state }, admin, clients)
}

impl Host {
    pub(crate) fn server(&self) -> Server<Log> {
        Server::open(&self.key, &self.state).unwrap()
    }

    pub(crate) fn log(&self) -> Vec<u8> {
        self.server().into_application().0
    }

    pub(crate) fn batch(&mut self, requests: &[Vec<u8>]) -> Vec<Result<Vec<u8>, Error>> {
        let Ok(replies) = self.server().process(requests, |state| {
            self.state = state.to_vec();
            Ok::<_, std::convert::Infallible>(())
        });
        replies
    }

    pub(crate) fn answer(&mut self, request: Option<Vec<u8>>) -> Result<Vec<u8>, Error> {
        self.batch(&[request.unwrap()]).remove(0)
    }

    pub(crate) fn run(
        &mut self,
        client: &mut Client,
        operation: &[u8],
    ) -> Result<Completed, Error> {
        client.invoke(operation)?;
        client.complete(&self.answer(client.request())?)
    }

    /// Two operations of each, which is what makes earlier ones stable.
    pub(crate) fn settle(&mut self, clients: &mut [Client]) -> u64 {
        let mut round =
            || clients.iter_mut().map(|client| self.run(client, b"").unwrap().stable).max();
        round().max(round()).unwrap()
    }

    pub(crate) fn add(&mut self, admin: &mut Admin) -> Result<Client, Error> {
        admin.add()?;
        admin.complete(&self.answer(admin.request())?)?;
        Ok(admin.newcomer().unwrap())
    }

    pub(crate) fn remove(&mut self, admin: &mut Admin, id: u64) -> Result<Key, Error> {
        admin.remove(id)?;
        admin.complete(&self.answer(admin.request())?)?;
        Ok(admin.group_key().clone())
    }
}
