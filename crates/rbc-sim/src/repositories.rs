//! A repository against a model, on trees that are larger and older than a simulated volume's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use futures::TryStreamExt;
use rbc_crypto::{Cipher, Extent, Keys, VolumeKey};
use rbc_recovery::Snapshots;
use rbc_snapshot::{Change, Facts, Repository, Run, Snapshot, SnapshotError, Verifier};
use rbc_testkit::{SimRuntime, simulate};
use rbc_types::{BLOCK, Ballot, Blocks, Digest, MAX_BLOCKS, Plaintext, VolumeId};

use crate::SimObjects;

const PLACE: Digest = Digest([1; 32]);

/// The byte that fills each written block.
type Model = BTreeMap<u64, u8>;

struct Lab {
    objects: SimObjects,
    keys: Arc<Keys>,
    runtime: Arc<SimRuntime>,
    ledger: Snapshots,
    model: Model,
}

impl Lab {
    fn new() -> Self {
        let keys = Arc::new(VolumeKey::new([7; 32].into()).derive(VolumeId([1; 16])));
        let (objects, ledger, model) = Default::default();
        Self { objects, keys, runtime: SimRuntime::new(0), ledger, model }
    }

    fn repository(&self) -> Repository {
        Repository::new(Arc::new(self.objects.clone()), self.keys.clone(), self.runtime.clone())
    }

    fn stored_bytes(&self) -> usize {
        self.objects.0.lock().values().map(|bytes| bytes.len()).sum()
    }

    /// A byte of zero is a discard.
    async fn snapshot(&mut self, writes: impl IntoIterator<Item = (Blocks, u8)>) -> Snapshot {
        let cipher = Cipher::new(self.keys.clone(), self.runtime.clone());
        let extents = Vec::from_iter(writes.into_iter().map(|(blocks, byte)| {
            if byte == 0 {
                self.model.retain(|block, _| !blocks.contains(block));
                return Extent::zeros(blocks);
            }
            self.model.extend(blocks.clone().map(|block| (block, byte)));
            let data = Plaintext::copy_of(&vec![byte; blocks.clone().count() * BLOCK]);
            let (leaves, data) = cipher.seal(blocks.start, data);
            Extent { blocks, leaves, data }
        }));
        let repository = self.repository();
        let plan = repository.plan((&self.ledger, PLACE), Ballot(1), false).await.unwrap();
        let (seen, replaces) = (self.ledger.clone(), plan.replaces);
        self.ledger.begin(plan.number, &seen).unwrap();
        let run = Run::begin(&repository, plan, None).await;
        run.apply(extents).await.unwrap();
        let snapshot = run.publish(Facts { blocks: MAX_BLOCKS, ..Facts::default() }).await.unwrap();
        self.ledger.conclude(PLACE, snapshot.as_newest(), replaces).unwrap();
        snapshot
    }

    /// Brings the `model` of snapshot `from` to `to`.
    async fn restore(&self, mut model: Model, from: Option<&Snapshot>, to: &Snapshot) -> Model {
        let repository = self.repository();
        let mut changes = repository.changes(from, to, 0).await.unwrap();
        while let Some(change) = changes.try_next().await.unwrap() {
            match change {
                Change::Zeros(blocks) => drop(model.extract_if(blocks, |_, _| true).count()),
                Change::Data(start, data) => {
                    model.extend((start..).zip(data.expose().chunks(BLOCK).map(|it| it[0])));
                }
                Change::Reached(..) => {}
            }
        }
        model
    }

    async fn prune(&self, unwanted: &[&Snapshot]) -> Result<(), SnapshotError> {
        let (repository, unwanted) = (self.repository(), unwanted.iter().map(|it| it.name()));
        let catalog = repository.catalog(Some((&self.ledger, PLACE))).await?;
        repository.prune(&self.ledger, &catalog, &BTreeSet::from_iter(unwanted)).await.map(drop)
    }
}

#[test]
fn every_snapshot_restores_alone_or_from_any_other_whatever_is_pruned() {
    simulate(async {
        let (mut lab, mut rng, mut kept) = (Lab::new(), Rng::with_seed(1), Vec::new());
        // The edges of pages on every level.
        let edges = [400, 1 << 14, 1 << 21, 1 << 28, MAX_BLOCKS - 400];
        for _ in 0..60 {
            let writes = Vec::from_iter((0..rng.usize(..30)).map(|_| {
                let start = edges[rng.usize(..edges.len())] - 200 + rng.u64(..400);
                match rng.u8(..40) {
                    0 => (start..(start + (1 << rng.u8(..30))).min(MAX_BLOCKS), 0),
                    1..5 => (start..start + rng.u64(1..200), rng.u8(..)),
                    _ => (start..start + 1, rng.u8(..)),
                }
            }));
            let snapshot = lab.snapshot(writes).await;
            kept.push((snapshot, lab.model.clone()));
            if kept.len() > 4 {
                let (gone, _) = kept.remove(rng.usize(..4));
                lab.prune(&[&gone]).await.unwrap();
            }
            let [(from, old), (to, new)] = [(); 2].map(|()| &kept[rng.usize(..kept.len())]);
            assert!(lab.restore(Model::new(), None, to).await == *new);
            assert!(lab.restore(old.clone(), Some(from), to).await == *new);
        }
        lab.prune(&Vec::from_iter(kept.iter().map(|(snapshot, _)| snapshot))).await.unwrap();
        assert!(lab.restore(Model::new(), None, &kept[kept.len() - 1].0).await == lab.model);
        assert!(lab.stored_bytes() < lab.model.len() * BLOCK * 12 / 10);
    });
}

#[test]
fn scattered_changes_cost_little_more_than_their_size_however_old_the_repository_is() {
    simulate(async {
        let (mut lab, mut rng, blocks) = (Lab::new(), Rng::with_seed(1), 32_768);
        lab.snapshot((0..blocks).step_by(256).map(|start| (start..start + 256, 1))).await;
        for round in 0..40 {
            let changed = BTreeSet::from_iter((0..blocks / 100).map(|_| rng.u64(..blocks)));
            let before = lab.stored_bytes();
            lab.snapshot(changed.iter().map(|block| (*block..block + 1, 2))).await;
            let cost = (lab.stored_bytes() - before) as f64 / (changed.len() * BLOCK) as f64;
            assert!(cost < 1.3, "round {round} has stored {cost} times the change");
        }
    });
}

#[test]
fn a_change_to_any_object_is_found_and_keeps_prune_from_removing_an_older_snapshot() {
    simulate(async {
        let mut lab = Lab::new();
        let old = lab.snapshot([(0..200, 1)]).await;
        let middle = lab.snapshot([(0..100, 2)]).await;
        lab.prune(&[&old]).await.unwrap();
        lab.snapshot([(5..6, 3)]).await;
        let verify = async || {
            let repository = lab.repository();
            let catalog = repository.catalog(Some((&lab.ledger, PLACE))).await?;
            for snapshot in &catalog.snapshots {
                Verifier::new(&repository).verify(snapshot).await?;
            }
            catalog.unreadable.first().map_or(Ok(()), |(_, error)| Err(error.clone()))
        };
        verify().await.unwrap();
        let whole = lab.objects.0.lock().clone();
        assert!(whole.keys().any(|name| name.contains('.')), "no pack is thinned");
        for (name, bytes) in &whole {
            for at in [0, 5, bytes.len() / 2, bytes.len() - 1] {
                let mut changed = bytes.to_vec();
                changed[at] ^= 1;
                lab.objects.0.lock().insert(name.clone(), changed.into());
                assert!(verify().await.is_err(), "byte {at} of {name}");
            }
            lab.objects.0.lock().remove(name);
            if !name.contains(&middle.name().id.to_string()) {
                assert!(lab.prune(&[&middle]).await.is_err(), "without {name}");
                assert_eq!(lab.objects.0.lock().len(), whole.len() - 1);
            }
            lab.objects.0.lock().clone_from(&whole);
        }
    });
}

#[test]
fn the_ledger_finds_a_hidden_snapshot_under_any_url() {
    simulate(async {
        let mut lab = Lab::new();
        lab.snapshot([(0..1, 1)]).await;
        let (earlier, old_ledger) = (lab.objects.0.lock().clone(), lab.ledger.clone());
        let newest = lab.snapshot([(0..1, 2)]).await;
        for place in [PLACE, Digest([2; 32])] {
            let catalog = lab.repository().catalog(Some((&lab.ledger, place))).await.unwrap();
            assert_eq!(catalog.proved, Some(newest.name()));
        }
        // A ledger that is behind hides nothing either.
        let catalog = lab.repository().catalog(Some((&old_ledger, PLACE))).await.unwrap();
        assert_eq!(catalog.snapshots.last(), Some(&newest));
        *lab.objects.0.lock() = earlier;
        for place in [PLACE, Digest([2; 32])] {
            let hidden = lab.repository().catalog(Some((&lab.ledger, place))).await.unwrap_err();
            assert_eq!(hidden, SnapshotError::Hidden(newest.name().id.to_string()));
        }
    });
}

#[test]
fn a_snapshot_that_one_listing_has_left_out_is_not_pruned() {
    simulate(async {
        let mut lab = Lab::new();
        let old = lab.snapshot([(0..1, 1)]).await;
        lab.snapshot([(0..1, 2)]).await;
        let (repository, whole) = (lab.repository(), lab.objects.0.lock().clone());
        lab.objects.0.lock().retain(|name, _| !name.contains(&old.name().id.to_string()));
        let catalog = repository.catalog(Some((&lab.ledger, PLACE))).await.unwrap();
        lab.objects.0.lock().clone_from(&whole);
        repository.prune(&lab.ledger, &catalog, &BTreeSet::new()).await.unwrap_err();
        assert!(*lab.objects.0.lock() == whole);
    });
}
