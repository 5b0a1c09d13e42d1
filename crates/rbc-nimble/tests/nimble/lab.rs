//! Endorsers and a store in memory, with a way to them that can fail.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use async_trait::async_trait;
use futures::future::BoxFuture;
use rbc_endorser::{Hash, Keeping, MachineProof, PublicKey, SecretKey, Voucher, Warrant, hash};
use rbc_ledger::{Backend, Ledger, LedgerError};
use rbc_nimble::{
    Answer, Candidate, Client, Coordinator, Failure, Network, Recruits, Request, Salvage, Seat,
    found,
};
use rbc_types::Mutex;

pub(crate) const FIRST: [&str; 3] = ["a", "b", "c"];
pub(crate) const OWNER: [u8; 32] = [2; 32];

pub(crate) type Entries = BTreeMap<String, (u64, Vec<u8>)>;
type Hook = dyn Fn() -> BoxFuture<'static, ()> + Send + Sync;

/// One coordinator's way to the store and the endorsers. Clones share those.
#[derive(Clone, Default)]
pub(crate) struct Lab {
    pub(crate) identity: Hash,
    pub(crate) entries: Arc<Mutex<Entries>>,
    pub(crate) seats: Arc<Mutex<BTreeMap<String, Seat>>>,
    /// The name of each address's machine key. Where there are none, there is no warrant.
    pub(crate) machines: Arc<Mutex<BTreeMap<String, String>>>,
    /// Endorsers that it cannot reach, and those that never answer.
    pub(crate) severed: BTreeSet<&'static str>,
    pub(crate) hung: BTreeSet<&'static str>,
    /// Contacts until its coordinator dies.
    pub(crate) fuse: Option<Arc<AtomicI64>>,
    /// Runs before each contact.
    pub(crate) hook: Option<Arc<Hook>>,
}

pub(crate) fn operator() -> SecretKey {
    SecretKey::from_seed(&[1; 32])
}

pub(crate) fn machine(name: &str) -> SecretKey {
    SecretKey::from_seed(&hash("machine", name))
}

impl Lab {
    pub(crate) async fn start_with_machine_keys() -> Self {
        let lab = Self::default();
        lab.machines.lock().extend(FIRST.map(|address| (address.into(), address.into())));
        lab.found(Salvage::default()).await
    }

    pub(crate) async fn start() -> Self {
        let lab = Self::default();
        lab.found(Salvage::default()).await
    }

    pub(crate) async fn found(&self, salvage: Salvage) -> Self {
        let (network, recruits): (Arc<dyn Network>, _) =
            (Arc::new(self.clone()), self.recruit(&FIRST).await);
        let identity = found(self, &network, &operator(), &recruits, salvage).await.unwrap();
        Self { identity, ..self.clone() }
    }

    pub(crate) async fn recruit(&self, addresses: &[&str]) -> Recruits {
        let mut candidates = Vec::new();
        for address in addresses {
            candidates.push(Candidate::at(self, address).await.unwrap());
        }
        let machines = self.machines.lock();
        let keys = addresses.iter().map(|address| Some(machine(machines.get(*address)?).public()));
        let warrant =
            keys.collect::<Option<_>>().map(|keys| Warrant::Machines { keys, is_exposed: false });
        Recruits { candidates, voucher: Voucher::Operator, warrant }
    }

    pub(crate) fn coordinator(&self) -> Coordinator {
        Coordinator::new(self.identity, Arc::new(self.clone()), Arc::new(self.clone()))
    }

    pub(crate) fn client(&self) -> Client {
        Client::new(self.identity, &OWNER, Arc::new(self.coordinator()))
    }

    pub(crate) fn without(&self, severed: &[&'static str]) -> Self {
        Self { severed: severed.iter().copied().collect(), ..self.clone() }
    }

    pub(crate) fn dying_after(&self, contacts: i64) -> Self {
        Self { fuse: Some(Arc::new(contacts.into())), ..self.clone() }
    }

    /// With a copy of the store, which goes its own way.
    pub(crate) fn forked(&self) -> Self {
        Self { entries: Arc::new(Mutex::new(self.entries.lock().clone())), ..self.clone() }
    }

    pub(crate) fn restart(&self, address: &str) {
        self.seats.lock().remove(address);
    }

    async fn contact(&self) -> Result<(), LedgerError> {
        if let Some(hook) = &self.hook {
            hook().await;
        }
        match &self.fuse {
            Some(fuse) if fuse.fetch_sub(1, Ordering::Relaxed) <= 0 => {
                Err(LedgerError::Unavailable("dead".into()))
            }
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Network for Lab {
    async fn call(
        &self,
        address: &str,
        to: PublicKey,
        request: &Request,
    ) -> Result<Answer, Failure> {
        if self.hung.contains(address) {
            std::future::pending::<()>().await;
        }
        if self.severed.contains(address) || self.contact().await.is_err() {
            return Err(Failure::Unavailable("cut off".into()));
        }
        let answer =
            self.seats.lock().entry(address.into()).or_default().handle(to, request.clone());
        match (answer, self.machines.lock().get(address)) {
            (Ok(Answer::Key(key, _)), Some(name)) => {
                Ok(Answer::Key(key, Some(MachineProof::make(&machine(name), key, Keeping::Safe))))
            }
            (answer, _) => answer,
        }
    }
}

#[async_trait]
impl Ledger for Lab {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.append(label, entry, 1).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        self.contact().await?;
        let mut entries = self.entries.lock();
        if entries.get(label).map_or(0, |latest| latest.0) + 1 != index {
            return Err(LedgerError::Conflict);
        }
        entries.insert(label.into(), (index, entry.into()));
        Ok(())
    }

    async fn read_latest(&self, label: &str, _: [u8; 16]) -> Result<(u64, Vec<u8>), LedgerError> {
        self.contact().await?;
        self.entries.lock().get(label).cloned().ok_or(LedgerError::NotFound)
    }

    async fn try_append(&self, _: &str) -> Result<(), LedgerError> {
        self.contact().await
    }
}

#[async_trait]
impl Backend for Lab {
    async fn labels(&self, prefix: &str) -> Result<Vec<String>, LedgerError> {
        Ok(self.entries.lock().keys().filter(|label| label.starts_with(prefix)).cloned().collect())
    }
}
