//! Snapshots among the faults: every primary takes them, and an operator prunes meanwhile.
//!
//! Each snapshot that the repository shows is read back, and goes into its era's history. Unless the
//! ledger has lost entries, none may be damaged, and none that was taken may go but by being pruned.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::TryStreamExt;
use rbc_crypto::Keys;
use rbc_node::{Node, SnapshotOrder};
use rbc_snapshot::{Change, Name, Repository, Snapshot, SnapshotError, Verifier};
use rbc_testkit::SimRuntime;
use rbc_types::{BLOCK, Digest, Mutex, Runtime};

use crate::SimLedger;
use crate::history::Value;
use crate::objects::{SimObjects, Unreliable};
use crate::workload::{checked_values, within};

const PLACE: Digest = Digest([1; 32]);

pub(crate) struct Backups {
    objects: SimObjects,
    keys: Arc<Keys>,
    ledger: SimLedger,
    /// The operator's process.
    operator: Arc<SimRuntime>,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    /// Those that a primary has called taken, until they are to be pruned.
    owed: BTreeSet<Name>,
    unwanted: BTreeSet<Name>,
    seen: BTreeMap<Name, Seen>,
    failure: Option<String>,
    has_ended: bool,
}

/// What a snapshot has in the blocks and sectors whose history is checked.
#[derive(Clone, PartialEq)]
pub(crate) struct Seen {
    pub(crate) era: usize,
    pub(crate) index: u64,
    pub(crate) values: Vec<(u64, Value)>,
}

impl Backups {
    pub(crate) fn start(keys: Arc<Keys>, ledger: SimLedger, mut rng: Rng) -> Arc<Self> {
        let (objects, books) = Default::default();
        let operator = SimRuntime::new(rng.u64(..));
        let backups = Arc::new(Self { objects, keys, ledger, operator, books });
        for _ in 0..2 {
            backups.operator.spawn(Box::pin(backups.clone().keep_pruning(rng.fork())));
        }
        backups
    }

    /// No further snapshot or prune begins by itself.
    pub(crate) fn end(&self) {
        self.books.lock().has_ended = true;
        self.operator.kill();
    }

    /// For as long as the device of that `era` works.
    pub(crate) async fn keep_taking(
        self: Arc<Self>,
        (node, process): (Arc<Node>, Arc<SimRuntime>),
        era: usize,
        mut rng: Rng,
    ) {
        while !self.books.lock().has_ended {
            let order = SnapshotOrder {
                bytes_per_second: (rng.u8(..3) == 0).then_some(40_000),
                is_full: rng.u8(..8) == 0,
                ..Self::order(era)
            };
            let patience = (rng.u8(..6) == 0).then(|| Duration::from_millis(rng.u64(..500)));
            let odds = if rng.u8(..3) == 0 { 60 } else { 0 };
            within(patience, self.take(&node, &process, order, odds)).await;
            process.sleep(Duration::from_millis(rng.u64(20..900))).await;
        }
    }

    pub(crate) fn order(era: usize) -> SnapshotOrder {
        SnapshotOrder { place: PLACE, note: era.to_string(), ..SnapshotOrder::default() }
    }

    pub(crate) async fn take(
        &self,
        node: &Node,
        process: &Arc<SimRuntime>,
        order: SnapshotOrder,
        odds: u32,
    ) -> Result<(), String> {
        let objects = Unreliable { objects: self.objects.clone(), process: process.clone(), odds };
        let taken = node.snapshot(Arc::new(objects), order, |_| ()).await;
        tracing::info!("snapshot: {:?}", taken.as_ref().map(Snapshot::name));
        let (name, mut books) = (taken?.name(), self.books.lock());
        if !books.unwanted.contains(&name) {
            books.owed.insert(name);
        }
        Ok(())
    }

    async fn keep_pruning(self: Arc<Self>, mut rng: Rng) {
        // Long waits for the operator teach nothing.
        for _ in 0..12 {
            self.operator.sleep(Duration::from_millis(rng.u64(..2500))).await;
            let patience = (rng.u8(..5) == 0).then(|| Duration::from_millis(rng.u64(..500)));
            within(patience, self.prune(&mut rng)).await;
            self.check().await;
        }
    }

    async fn prune(&self, rng: &mut Rng) -> Result<(), SnapshotError> {
        let (process, odds) = (self.operator.clone(), if rng.bool() { 60 } else { 0 });
        let objects = Arc::new(Unreliable { objects: self.objects.clone(), process, odds });
        let repository = Repository::new(objects, self.keys.clone(), self.operator.clone());
        let ledger = self.ledger.record().snapshots;
        let catalog = repository.catalog(Some((&ledger, PLACE))).await?;
        self.check().await;
        let names = catalog.snapshots.iter().map(Snapshot::name);
        let unwanted =
            BTreeSet::from_iter(names.filter(|it| !catalog.must_keep(*it) && rng.bool()));
        self.books.lock().owed.retain(|name| !unwanted.contains(name));
        self.books.lock().unwanted.extend(&unwanted);
        let pruned = repository.prune(&ledger, &catalog, &unwanted).await;
        tracing::info!("prune: {pruned:?}");
        pruned.map(drop)
    }

    /// Reads every snapshot back. The store answers at once, so nothing else happens meanwhile.
    async fn check(&self) {
        let checked = tokio::task::unconstrained(self.read_back()).await;
        if let Err(failure) = checked {
            self.books.lock().failure.get_or_insert(failure);
        }
    }

    async fn read_back(&self) -> Result<(), String> {
        let objects = Arc::new(self.objects.clone());
        let repository = Repository::new(objects, self.keys.clone(), self.operator.clone());
        let (ledger, is_sound) = (self.ledger.record().snapshots, !self.ledger.has_lost_entries());
        let catalog = repository.catalog(is_sound.then_some((&ledger, PLACE))).await;
        let catalog = catalog.map_err(|error| error.to_string())?;
        let listed = BTreeSet::from_iter(catalog.snapshots.iter().map(Snapshot::name));
        let owed = self.books.lock().owed.clone();
        if let Some(gone) = owed.difference(&listed).next().filter(|_| is_sound) {
            return Err(format!("snapshot {} has gone", gone.number));
        }
        let verifier = Verifier::new(&repository);
        for snapshot in &catalog.snapshots {
            let name = snapshot.name();
            match verifier.verify(snapshot).await {
                Err(error) if is_sound && (owed.contains(&name) || self.was_recorded(name)) => {
                    return Err(format!("snapshot {}: {error}", name.number));
                }
                Ok(()) if !self.books.lock().seen.contains_key(&name) => {
                    let seen = read(&repository, snapshot).await.map_err(|it| it.to_string())?;
                    self.books.lock().seen.insert(name, seen);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn was_recorded(&self, name: Name) -> bool {
        let newest = |it: &Arc<crate::ledger::Logged>| it.record.snapshots.newest();
        self.ledger.log().iter().filter_map(newest).any(|newest| newest.id() == name.id)
    }

    /// All that have been read back, or what is wrong with the repository.
    pub(crate) async fn conclude(&self) -> Result<Vec<Seen>, String> {
        self.end();
        self.check().await;
        let books = self.books.lock();
        books.failure.clone().map_or_else(|| Ok(books.seen.values().cloned().collect()), Err)
    }
}

async fn read(repository: &Repository, snapshot: &Snapshot) -> Result<Seen, SnapshotError> {
    let (facts, mut blocks) = (snapshot.facts(), BTreeMap::new());
    let mut changes = repository.changes(None, snapshot, 0).await?;
    while let Some(change) = changes.try_next().await? {
        if let Change::Data(start, data) = change {
            blocks.extend((start..).zip(data.expose().as_chunks::<BLOCK>().0.iter().copied()));
        }
    }
    let block = |number: u64| blocks.get(&number).copied().unwrap_or([0; BLOCK]);
    let era = facts.note.parse().expect("the note is the era");
    Ok(Seen { era, index: facts.write_index, values: checked_values(facts.blocks, block) })
}
