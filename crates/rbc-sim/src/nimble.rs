//! The real Nimble as a volume's ledger: a client and a coordinator in each process, and three
//! endorsers and a store behind the network.
//!
//! An entry is decided once the store has it, since whoever reads it there finishes its append. So
//! the store passes each on to the [`SimLedger`], which the checkers go by.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use borsh::BorshDeserialize;
use rbc_crypto::Keys;
use rbc_endorser::{Entry, Hash, PublicKey, SecretKey, Voucher};
use rbc_ledger::{Backend, Ledger, LedgerError};
use rbc_nimble::{
    Answer, Candidate, Client, Coordinator, Failure, Network, Recruits, Request, Salvage, Seat,
    found,
};
use rbc_testkit::SimRuntime;
use rbc_types::{Mutex, Runtime, timeout};

use crate::SimLedger;
use crate::network::Route;

const ADDRESSES: [&str; 3] = ["x", "y", "z"];
/// As over gRPC.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// What a store holds: the latest index and entry of each label.
type Contents = BTreeMap<String, (u64, Vec<u8>)>;

/// The endorsers and the store. Clones are the same.
#[derive(Clone)]
pub(crate) struct Nimble {
    ledger: SimLedger,
    /// The process of the operator, whom no fault reaches.
    operator: Arc<SimRuntime>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    identity: Hash,
    endorsers: BTreeMap<&'static str, Seat>,
    contents: Contents,
    /// What the host answers reads from, in place of `contents`.
    stale: Option<Contents>,
    /// The identity and the store, as they were when each of the volume's entries was the latest.
    past: BTreeMap<Vec<u8>, (Hash, Contents)>,
}

/// The store and the endorsers as one process reaches them.
#[derive(Clone)]
struct Way {
    nimble: Nimble,
    /// A founding takes another store, which nothing that was sent before it can reach.
    identity: Hash,
    /// The operator needs none.
    route: Option<Route>,
}

impl Nimble {
    pub(crate) async fn new(ledger: SimLedger) -> Self {
        let nimble = Self { ledger, operator: SimRuntime::new(0), state: Arc::default() };
        nimble.found(None).await;
        nimble
    }

    /// The ledger of a process that has this `route` to it, or else the operator's.
    pub(crate) fn client(&self, keys: &Keys, route: Option<Route>) -> Arc<dyn Ledger> {
        let way = self.way(route);
        let coordinator = Arc::new(Coordinator::new(way.identity, way.clone(), way.clone()));
        let client = Client::new(way.identity, &keys.owner_seed(), coordinator);
        Arc::new(client.on(way.process().clone()))
    }

    /// Starts an instance on new endorsers: as `rbc ledger refound` does from a store that ends
    /// with `entry`, or as `rbc ledger init` does. No node may be running.
    pub(crate) async fn found(&self, entry: Option<&Vec<u8>>) {
        let old = {
            let state = &mut *self.state.lock();
            let old = entry.map(|entry| state.past[entry].clone());
            let start = |address| (address, Seat::default().on(self.operator.clone()));
            state.endorsers = ADDRESSES.map(start).into();
            state.contents = old.as_ref().map(|old| old.1.clone()).unwrap_or_default();
            (state.identity, state.stale) = (Hash::default(), None);
            old
        };
        let way = self.way(None);
        let founded = async {
            let salvage = match old {
                Some((identity, _)) => Salvage::from_backend(&*way, identity).await?,
                None => Salvage::default(),
            };
            let mut recruits =
                Recruits { candidates: Vec::new(), voucher: Voucher::Operator, warrant: None };
            for address in ADDRESSES {
                recruits.candidates.push(Candidate::at(&*way, address).await?);
            }
            let (network, key): (Arc<dyn Network>, _) =
                (way.clone(), SecretKey::from_seed(&[1; 32]));
            found(&*way, &network, &key, &recruits, salvage).await
        };
        let identity = founded.await.expect("no fault reaches the operator");
        self.state.lock().identity = identity;
    }

    /// The store answers as it did when `entry` was the latest, or before there was any.
    pub(crate) fn roll_back(&self, entry: Option<&Vec<u8>>) {
        let state = &mut *self.state.lock();
        let mut stale = state.contents.clone();
        stale.retain(|_, (_, bytes)| block_in(bytes).is_none());
        stale.extend(entry.into_iter().flat_map(|entry| state.past[entry].1.clone()));
        state.stale = Some(stale);
    }

    pub(crate) fn put_back_the_true_store(&self) {
        self.state.lock().stale = None;
    }

    fn way(&self, route: Option<Route>) -> Arc<Way> {
        Arc::new(Way { nimble: self.clone(), identity: self.state.lock().identity, route })
    }
}

/// The volume's entry in what a coordinator has stored, unless that is a roster or a segment.
fn block_in(stored: &[u8]) -> Option<Vec<u8>> {
    let (entry, block) = <(Entry, Vec<u8>)>::deserialize(&mut stored.get(1..)?).ok()?;
    let is_entry = entry.block == rbc_endorser::hash("block", &block);
    (is_entry && !block.starts_with(rbc_node::SEGMENT_PREFIX)).then_some(block)
}

impl Way {
    fn process(&self) -> &Arc<SimRuntime> {
        self.route.as_ref().map_or(&self.nimble.operator, |route| &route.process)
    }

    async fn call<T>(
        &self,
        request: impl FnOnce() -> Result<T, LedgerError>,
    ) -> Result<T, LedgerError> {
        match &self.route {
            Some(route) => route.call_ledger(async { request() }).await,
            None => request(),
        }
    }

    fn put(&self, label: &str, bytes: &[u8], index: u64) -> Result<(), LedgerError> {
        let State { identity, contents, past, .. } = &mut *self.nimble.state.lock();
        let block = block_in(bytes);
        if block.is_some() {
            self.nimble.ledger.check_room()?;
        }
        if *identity != self.identity || contents.get(label).map_or(0, |it| it.0) + 1 != index {
            return Err(LedgerError::Conflict);
        }
        contents.insert(label.to_owned(), (index, bytes.to_vec()));
        if let Some(block) = block {
            self.nimble.ledger.put(&block, index).expect("it has the store's entries");
            past.insert(block, (*identity, contents.clone()));
        }
        Ok(())
    }
}

#[async_trait]
impl Ledger for Way {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.append(label, entry, 1).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        let (way, label, entry) = (self.clone(), label.to_owned(), entry.to_vec());
        let put = move || way.put(&label, &entry, index);
        match &self.route {
            Some(route) => route.append_to_ledger(put).await,
            None => put(),
        }
    }

    async fn read_latest(&self, label: &str, _: [u8; 16]) -> Result<(u64, Vec<u8>), LedgerError> {
        self.call(|| {
            let State { contents, stale, .. } = &*self.nimble.state.lock();
            stale.as_ref().unwrap_or(contents).get(label).cloned().ok_or(LedgerError::NotFound)
        })
        .await
    }

    async fn try_append(&self, _: &str) -> Result<(), LedgerError> {
        self.call(|| self.nimble.ledger.check_room()).await
    }
}

#[async_trait]
impl Backend for Way {
    async fn labels(&self, prefix: &str) -> Result<Vec<String>, LedgerError> {
        let contents = &self.nimble.state.lock().contents;
        Ok(contents.keys().filter(|label| label.starts_with(prefix)).cloned().collect())
    }
}

#[async_trait]
impl Network for Way {
    async fn call(
        &self,
        address: &str,
        to: PublicKey,
        request: &Request,
    ) -> Result<Answer, Failure> {
        let handle = || {
            let endorsers = &mut self.nimble.state.lock().endorsers;
            let endorser = endorsers.get_mut(address).expect("a roster has only these addresses");
            Ok(endorser.handle(to, request.clone()))
        };
        match timeout(self.runtime(), CALL_TIMEOUT, self.call(handle)).await {
            Some(Ok(answer)) => answer,
            _ => Err(Failure::Unavailable("it does not answer".into())),
        }
    }

    fn runtime(&self) -> &dyn Runtime {
        &**self.process()
    }
}
