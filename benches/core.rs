//! The cost of sealing, of the conflict tree and of the Merkle tree, without a real disk.

use std::collections::VecDeque;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use fastrand::Rng;
use rbc_crypto::{Cipher, Extent, Keys, VolumeKey};
use rbc_replication::{ConflictTree, Sequencer};
use rbc_store::{Layout, Options, Store};
use rbc_testkit::{SimDisk, SimRuntime, simulate};
use rbc_types::{BLOCK, Buffer, Position, VolumeId, WriteIndex};

fn keys() -> Arc<Keys> {
    Arc::new(VolumeKey::new([7; 32].into()).derive(VolumeId([1; 16])))
}

fn sealing(criterion: &mut Criterion) {
    let cipher = Cipher::new(keys(), SimRuntime::new(1));
    let mut group = criterion.benchmark_group("sealing");
    for (name, blocks) in [("4k", 1), ("1M", 256)] {
        let seal = || cipher.seal(0, Buffer::dirty(blocks).into());
        group.throughput(Throughput::Bytes((blocks * BLOCK) as u64));
        group.bench_function(format!("seal {name}"), |bencher| bencher.iter(seal));
        group.bench_function(format!("seal, copy and open {name}"), |bencher| {
            bencher.iter(|| {
                let (leaves, data) = seal();
                let extent = Extent { blocks: 0..blocks as u64, leaves, data };
                let copy = Buffer::copy_of(&extent.data);
                assert!(cipher.open(0, extent.leaves(), copy).1.is_empty());
            });
        });
    }
}

/// Each start of a node adds a salt for each thread that writes, and each salt has its own key.
fn ageing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ageing");
    for salts in [1, 4000, 16_000] {
        let seal =
            |seed| Cipher::new(keys(), SimRuntime::new(seed)).seal(0, Buffer::zeroed(1).into());
        let sealed = Vec::from_iter((0..salts).map(seal).map(|(leaves, data)| Extent {
            blocks: 0..1,
            leaves,
            data,
        }));
        let (cipher, mut rng) = (Cipher::new(keys(), SimRuntime::new(1)), Rng::with_seed(1));
        group.bench_function(format!("copy and open 4k among {salts} salts"), |bencher| {
            bencher.iter(|| {
                let extent = &sealed[rng.usize(..sealed.len())];
                assert!(
                    cipher.open(0, extent.leaves(), Buffer::copy_of(&extent.data)).1.is_empty()
                );
            });
        });
    }
}

fn conflict_tree(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("conflict tree");
    for (name, span) in [("disjoint", 1 << 30), ("overlapping", 64)] {
        group.bench_function(format!("admit and finish among 1024 {name}"), |bencher| {
            let (mut tree, mut running, mut rng) =
                (ConflictTree::default(), VecDeque::new(), Rng::with_seed(1));
            let mut blocks = || Some(rng.u64(..span)).map(|start| start..start + 8).unwrap();
            (0..1024).for_each(|_| running.extend(tree.admit(blocks(), ())));
            bencher.iter(|| {
                running.extend(tree.admit(blocks(), ()));
                let (ticket, ()) = running.pop_front().unwrap();
                tree.finish(ticket, &mut running);
            });
        });
    }
}

/// The blocks of a 16 GiB volume.
const SIZE: u64 = 1 << 22;

/// Stages a write of one block at each of `blocks`, and waits until all are in place.
async fn write(store: &Arc<Store>, sequencer: &mut Sequencer, blocks: impl Iterator<Item = u64>) {
    for block in blocks {
        let (leaves, data) = store.cipher().seal(block, Buffer::zeroed(1).into());
        let extent = Extent { blocks: block..block + 1, leaves, data };
        store.stage(&extent);
        sequencer.push(extent);
    }
    store.hold(store.append(Arc::new(sequencer.cut(&keys(), false)))).await.unwrap();
}

/// Times `measured` on a store in which 256 scattered blocks have just been written.
fn on_store(
    cache_bytes: u64,
    rounds: u64,
    measured: impl AsyncFn(&Arc<Store>, &[u64]) -> Duration,
) -> Duration {
    simulate(async {
        let (options, process) =
            (Options { cache_bytes, journal_blocks: 64, ..Options::DEFAULT }, SimRuntime::new(1));
        let disk = SimDisk::new(Layout { journal_blocks: 64 }.disk_blocks(SIZE)).attach(&process);
        let store = Store::open(disk, keys(), process, options).await.unwrap();
        store.settle(WriteIndex(0)).await.unwrap();
        let (mut sequencer, mut rng) = (Sequencer::new(Position::default()), Rng::with_seed(1));
        let blocks: Vec<_> = (0..256).map(|_| rng.u64(..SIZE)).collect();
        let mut total = Duration::ZERO;
        for _ in 0..rounds {
            write(&store, &mut sequencer, blocks.iter().copied()).await;
            total += measured(&store, &blocks).await;
        }
        total
    })
}

fn merkle_tree(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("merkle tree");
    group.throughput(Throughput::Elements(256)).sample_size(20);
    for (name, cache_bytes) in [("cached", 64 << 20), ("uncached", 4 * BLOCK as u64)] {
        let checkpoint = async |store: &Arc<Store>, _: &[u64]| {
            let began = Instant::now();
            black_box(store.settle(WriteIndex(0)).await.unwrap());
            began.elapsed()
        };
        let read = async |store: &Arc<Store>, blocks: &[u64]| {
            store.settle(WriteIndex(0)).await.unwrap();
            let began = Instant::now();
            for &block in blocks {
                // The unwritten neighbour costs a walk of the tree and nothing else.
                black_box(store.read(block ^ 1..(block ^ 1) + 1).await.unwrap());
            }
            began.elapsed()
        };
        group.bench_function(format!("checkpoint scattered leaves, {name}"), |bencher| {
            bencher.iter_custom(|rounds| on_store(cache_bytes, rounds, checkpoint))
        });
        group.bench_function(format!("look up a leaf, {name}"), |bencher| {
            bencher.iter_custom(|rounds| on_store(cache_bytes, rounds, read))
        });
    }
}

criterion_group!(benches, sealing, ageing, conflict_tree, merkle_tree);
criterion_main!(benches);
