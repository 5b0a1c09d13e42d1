//! The store on a simulated disk, against a plain array of blocks.

mod distance;
mod holes;
mod queues;
mod tears;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fastrand::Rng;
use proptest::prelude::*;
use rbc_crypto::{Batch, Cipher, Extent, Keys, VolumeKey};
use rbc_replication::Sequencer;
use rbc_store::{
    Contents, Layout, Options, PageId, PageRequest, Sequence, Source, Store, StoreError,
    Unreachable, inspect,
};
use rbc_testkit::{SimDisk, SimRuntime, simulate};
use rbc_types::{
    BLOCK, Ballot, Blocks, Digest, Plaintext, Runtime, Throttle, VolumeId, WriteIndex,
};

const OPTIONS: Options =
    Options { cache_bytes: 4 * BLOCK as u64, buffer_bytes: 1 << 20, journal_blocks: 32 };
const LAYOUT: Layout = Layout { journal_blocks: OPTIONS.journal_blocks };
/// Past the first level-2 page, so that every level has siblings.
const SIZE: u64 = (1 << 21) + 1000;
/// Runs of 16 blocks that straddle the edges of pages at each level.
const AREAS: [u64; 5] = [0, 120, 16_376, (1 << 21) - 8, SIZE - 16];

fn keys(volume: u8) -> Arc<Keys> {
    Arc::new(VolumeKey::new([7; 32].into()).derive(VolumeId([volume; 16])))
}

fn blank_disk() -> SimDisk {
    SimDisk::new(LAYOUT.disk_blocks(SIZE))
}

/// A store, driven as a primary would.
struct Driver {
    process: Arc<SimRuntime>,
    store: Arc<Store>,
    cipher: Cipher,
    sequencer: Sequencer,
}

impl Driver {
    async fn open(disk: &SimDisk, seed: u64) -> Self {
        Self::open_with(disk, seed, OPTIONS).await
    }

    async fn open_with(disk: &SimDisk, seed: u64, options: Options) -> Self {
        let process = SimRuntime::new(seed);
        let store =
            Store::open(disk.attach(&process), keys(1), process.clone(), options).await.unwrap();
        let cipher = Cipher::new(keys(1), SimRuntime::new(seed));
        Self { sequencer: Sequencer::new(store.standing().head.position), cipher, process, store }
    }

    async fn start(disk: &SimDisk, seed: u64, floor: WriteIndex) -> Self {
        Self::open(disk, seed).await.begin(floor).await
    }

    /// Replays with `floor`, and begins a new ballot.
    async fn begin(mut self, floor: WriteIndex) -> Self {
        self.store.settle(floor).await.unwrap();
        let head = self.store.standing().head;
        let opening = Arc::new(Batch::opening(&keys(1), Ballot(head.position.ballot.0 + 1), head));
        self.sequencer = Sequencer::new(opening.position());
        self.store.hold(self.store.apply(opening).unwrap()).await.unwrap();
        self
    }

    /// Fills `blocks` with `byte`. Zero is a discard.
    fn write(&mut self, blocks: Blocks, byte: u8) {
        let mut extent = Extent::zeros(blocks.clone());
        if byte != 0 {
            let data =
                Plaintext::copy_of(&vec![byte; (blocks.end - blocks.start) as usize * BLOCK]);
            (extent.leaves, extent.data) = self.cipher.seal(blocks.start, data);
        }
        self.store.stage(&extent);
        self.sequencer.push(extent);
    }

    fn batch(&mut self) -> Arc<Batch> {
        Arc::new(self.sequencer.cut(&keys(1), self.store.checkpoint_is_due()))
    }

    fn cut(&mut self) -> Sequence {
        let batch = self.batch();
        self.store.append(batch)
    }

    async fn flush(&mut self) -> WriteIndex {
        let batch = self.batch();
        self.store.append_urgent(batch).hold().await.unwrap();
        self.sequencer.last()
    }

    async fn checkpoint(&mut self) -> Digest {
        self.cut();
        self.store.settle(WriteIndex(0)).await.unwrap()
    }

    /// The error is the damaged block.
    async fn read(&self, block: u64) -> Result<u8, u64> {
        let data = self.store.read(block..block + 1).await.map_err(|error| match error {
            StoreError::Damaged(block, _) => block,
            other => panic!("{other}"),
        })?;
        let data = data.expose();
        assert!(data.iter().all(|byte| *byte == data[0]));
        Ok(data[0])
    }
}

struct Other(Arc<Store>);

#[async_trait]
impl Source for Other {
    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, Unreachable> {
        Ok(self.0.serve_page(request).await.unwrap())
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, Unreachable> {
        Ok(self.0.serve_blocks(&runs).await.unwrap())
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, Unreachable> {
        Ok(self.0.verify_blocks(&runs).await.unwrap())
    }
}

fn corrupt(disk: &SimDisk, addresses: impl IntoIterator<Item = u64>) {
    let mut image = disk.image();
    image.extend(addresses.into_iter().map(|address| (address, vec![0x66; BLOCK].into())));
    disk.restore(image);
}

fn tracked() -> impl Iterator<Item = u64> {
    AREAS.into_iter().flat_map(|area| area..area + 16)
}

#[derive(Clone, Debug)]
enum Step {
    Write(Blocks, u8),
    Cut,
    Flush,
    Wait(u64),
    PowerCut,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let area = || prop::sample::select(&AREAS[..]);
    let step = prop_oneof![
        8 => (area(), 0..10u64, 1..7u64, any::<u8>()).prop_map(|(area, skip, count, byte)| Step::Write(area + skip..area + skip + count, byte)),
        1 => (area(), area()).prop_map(|(a, b)| Step::Write(a.min(b)..a.max(b) + 9, 0)),
        4 => Just(Step::Cut),
        2 => Just(Step::Flush),
        2 => (0..12u64).prop_map(Step::Wait),
        1 => Just(Step::PowerCut),
    ];
    prop::collection::vec(step, 1..120)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn one_honest_disk_is_crash_consistent(steps in steps(), seed in any::<u64>()) {
        simulate(async {
            let (disk, mut rng) = (blank_disk(), Rng::with_seed(seed));
            let mut flushed = WriteIndex(0);
            let mut driver = Driver::start(&disk, rng.u64(..), flushed).await;
            // Each block's last durable value, and those written since.
            let mut model: BTreeMap<u64, Vec<u8>> = tracked().map(|block| (block, vec![0])).collect();
            for step in steps.into_iter().chain([Step::Flush, Step::PowerCut]) {
                match step {
                    Step::Write(blocks, byte) => {
                        driver.write(blocks.clone(), byte);
                        model.range_mut(blocks.clone()).for_each(|(_, values)| values.push(byte));
                        for (block, values) in model.range(blocks.start.saturating_sub(1)..).take(3) {
                            assert_eq!(driver.read(*block).await.as_ref().ok(), values.last());
                        }
                        if driver.sequencer.is_full() {
                            driver.cut();
                        }
                    }
                    Step::Cut => drop(driver.cut()),
                    Step::Flush => {
                        flushed = driver.flush().await;
                        model.values_mut().for_each(|values| drop(values.drain(..values.len() - 1)));
                    }
                    Step::Wait(milliseconds) => tokio::time::sleep(std::time::Duration::from_millis(milliseconds)).await,
                    Step::PowerCut => {
                        driver.process.kill();
                        disk.cut_power(&mut rng);
                        driver = Driver::start(&disk, rng.u64(..), flushed).await;
                        for (block, values) in &mut model {
                            let found = driver.read(*block).await.unwrap();
                            assert!(values.contains(&found), "block {block} is {found}, not one of {values:?}");
                            *values = vec![found];
                        }
                    }
                }
            }
        });
    }

    #[test]
    fn the_root_depends_on_the_leaves_and_not_on_when_checkpoints_fell(steps in steps()) {
        simulate(async {
            let mut often = Driver::start(&blank_disk(), 1, WriteIndex(0)).await;
            // The same seed draws the same salt.
            let mut once = Driver::start(&blank_disk(), 1, WriteIndex(0)).await;
            let mut model: BTreeMap<u64, u8> = tracked().map(|block| (block, 0)).collect();
            let writes = steps.iter().filter_map(|step| if let Step::Write(blocks, byte) = step { Some((blocks, *byte)) } else { None });
            for (blocks, byte) in writes.clone() {
                once.write(blocks.clone(), byte);
                model.range_mut(blocks.clone()).for_each(|(_, value)| *value = byte);
                if once.sequencer.is_full() {
                    once.cut();
                }
            }
            for (blocks, byte) in writes {
                often.write(blocks.clone(), byte);
                often.checkpoint().await;
            }
            assert_eq!(often.checkpoint().await, once.checkpoint().await);
            for (block, byte) in model {
                assert_eq!(often.read(block).await, Ok(byte));
            }
            often.write(0..SIZE, 0);
            assert_eq!(often.checkpoint().await, Digest::default());
        });
    }
}

#[test]
fn an_unwritten_or_discarded_block_reads_as_zeros_whatever_the_host_puts_there() {
    simulate(async {
        let disk = blank_disk();
        let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        driver.write(1..3, 9);
        driver.write(2..3, 0);
        driver.checkpoint().await;
        corrupt(&disk, [0, 2].map(|block| LAYOUT.data(block)));
        let expected = [[0; BLOCK], [9; BLOCK], [0; BLOCK]].concat();
        assert_eq!(driver.store.read(0..3).await.unwrap().expose(), expected);
    });
}

#[test]
fn a_block_that_fails_verification_is_an_error_and_the_rest_stays_in_service() {
    simulate(async {
        let disk = blank_disk();
        let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        driver.write(0..2, 1);
        driver.checkpoint().await;
        let old = disk.image();
        driver.write(0..1, 2);
        driver.checkpoint().await;
        let mut image = disk.image();
        image.insert(LAYOUT.data(0), old[&LAYOUT.data(0)].clone());
        disk.restore(image);

        assert_eq!(driver.read(0).await, Err(0));
        assert_eq!(driver.read(1).await, Ok(1));
        assert_eq!(driver.store.health().damaged_blocks, 1);
        driver.write(0..1, 3);
        assert_eq!((driver.read(0).await, driver.store.health().damaged_blocks), (Ok(3), 0));
    });
}

#[test]
fn giving_up_a_page_that_no_node_has_loses_only_its_other_blocks() {
    simulate(async {
        let disk = blank_disk();
        let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        driver.write(126..130, 1);
        driver.checkpoint().await;
        driver.process.kill();
        let slots = LAYOUT.slots(PageId::new(0, 0).unwrap());
        corrupt(&disk, slots..slots + 2);

        let mut driver = Driver::start(&disk, 2, WriteIndex(0)).await;
        driver.write(126..127, 2);
        driver.cut();
        assert_eq!(driver.store.settle(WriteIndex(0)).await, Err(StoreError::PageMissing));
        assert_eq!((driver.store.is_flawed(), driver.store.blocks_at_stake(SIZE)), (true, 127));
        driver.store.waive();
        driver.checkpoint().await;
        assert_eq!(driver.read(126).await, Ok(2));
        assert_eq!(driver.read(127).await, Err(127));
        assert_eq!(driver.read(128).await, Ok(1));
        driver.store.scrub(SIZE, &Throttle::default()).await.unwrap();
        assert_eq!(driver.store.health().damaged_blocks, 127);
    });
}

/// Another node that does not answer.
struct Away;

#[async_trait]
impl Source for Away {
    async fn page(&self, _: PageRequest) -> Result<Option<Bytes>, Unreachable> {
        Err(Unreachable("gone".into()))
    }

    async fn blocks(&self, _: Vec<Blocks>) -> Result<Bytes, Unreachable> {
        Err(Unreachable("gone".into()))
    }

    async fn verify(&self, _: Vec<Blocks>) -> Result<bool, Unreachable> {
        Err(Unreachable("gone".into()))
    }
}

#[test]
fn a_read_waits_for_a_page_that_a_scrub_could_not_get() {
    simulate(async {
        let (disk, other_disk) = (blank_disk(), blank_disk());
        let mut source = Driver::start(&other_disk, 1, WriteIndex(0)).await;
        source.write(0..1, 1);
        source.checkpoint().await;
        disk.restore(other_disk.image());
        let slots = LAYOUT.slots(PageId::new(0, 0).unwrap());
        corrupt(&disk, slots..slots + 2);
        let driver = Driver::start(&disk, 2, WriteIndex(0)).await;
        driver.store.set_sources(vec![Arc::new(Away)]);
        driver.store.scrub(SIZE, &Throttle::default()).await.unwrap();
        assert_eq!(driver.store.health().damaged_blocks, 128);

        let returns = async {
            driver.process.sleep(Duration::from_millis(100)).await;
            driver.store.set_sources(vec![Arc::new(Other(source.store.clone()))]);
        };
        assert_eq!(tokio::join!(driver.read(0), returns).0, Ok(1));
    });
}

/// Another node that has nothing, and takes 10 ms to say so.
struct Slow(Arc<SimRuntime>);

#[async_trait]
impl Source for Slow {
    async fn page(&self, _: PageRequest) -> Result<Option<Bytes>, Unreachable> {
        self.0.sleep(Duration::from_millis(10)).await;
        Ok(None)
    }

    async fn blocks(&self, _: Vec<Blocks>) -> Result<Bytes, Unreachable> {
        Err(Unreachable("it is blank".into()))
    }

    async fn verify(&self, _: Vec<Blocks>) -> Result<bool, Unreachable> {
        Ok(true)
    }
}

#[test]
fn a_block_that_is_written_during_a_scrub_does_not_count_as_damaged() {
    for delay in (0..100).step_by(3) {
        simulate(async {
            let disk = blank_disk();
            let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
            driver.write(0..1, 1);
            driver.checkpoint().await;
            driver.process.kill();
            let slots = LAYOUT.slots(PageId::new(0, 0).unwrap());
            corrupt(&disk, slots..slots + 2);

            let mut driver = Driver::start(&disk, 2, WriteIndex(0)).await;
            let (store, throttle) = (driver.store.clone(), Throttle::default());
            store.set_sources(vec![Arc::new(Slow(driver.process.clone()))]);
            let write = async {
                driver.process.sleep(Duration::from_millis(delay)).await;
                driver.write(0..1, 2);
                driver.flush().await
            };
            futures::future::join(store.scrub(SIZE, &throttle), write).await.0.unwrap();
            assert_eq!(store.health().damaged_blocks, 127, "after {delay} ms");
        });
    }
}

#[test]
fn a_block_that_two_readers_fetch_is_repaired_once() {
    simulate(async {
        let (disk, other_disk) = (blank_disk(), blank_disk());
        let mut source = Driver::start(&other_disk, 1, WriteIndex(0)).await;
        source.write(0..1, 1);
        source.checkpoint().await;
        disk.restore(other_disk.image());
        corrupt(&disk, [LAYOUT.data(0)]);
        let driver = Driver::start(&disk, 2, WriteIndex(0)).await;
        driver.store.set_sources(vec![Arc::new(Other(source.store.clone()))]);
        // The first reader's answer comes long after the second's repair is in place.
        other_disk.slow_by(Duration::from_secs(1));
        let second = async {
            driver.process.sleep(Duration::from_millis(100)).await;
            other_disk.slow_by(Duration::ZERO);
            driver.read(0).await
        };
        assert_eq!(tokio::join!(driver.read(0), second), (Ok(1), Ok(1)));
        let health = driver.store.health();
        assert_eq!((health.repaired_blocks, health.integrity_failures), (1, 1));
    });
}

#[test]
fn replay_keeps_a_flushed_leaf_as_damage_and_never_falls_back_past_it() {
    for (is_flushed, expected) in [(true, Err(0)), (false, Ok(1))] {
        simulate(async {
            let disk = blank_disk();
            let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
            driver.write(0..1, 1);
            driver.checkpoint().await;
            let (before, old) = (driver.sequencer.last(), disk.image());
            driver.write(0..1, 2);
            let sequence = driver.cut();
            driver.store.hold(sequence).await.unwrap();
            driver.process.kill();
            let mut image = disk.image();
            image.insert(LAYOUT.data(0), old[&LAYOUT.data(0)].clone());
            disk.restore(image);

            let floor = if is_flushed { driver.sequencer.last() } else { before };
            assert_eq!(Driver::start(&disk, 2, floor).await.read(0).await, expected);
        });
    }
}

#[test]
fn a_write_that_replay_dropped_does_not_return_with_the_old_superblock() {
    simulate(async {
        let disk = blank_disk();
        let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        driver.checkpoint().await;
        driver.write(0..1, 2);
        let sequence = driver.cut();
        driver.store.hold(sequence).await.unwrap();
        driver.process.kill();
        let complete = disk.image();
        corrupt(&disk, [LAYOUT.data(0)]);

        let recovered = Driver::start(&disk, 2, WriteIndex(0)).await;
        assert_eq!(recovered.read(0).await, Ok(0));
        recovered.process.kill();
        let mut image = disk.image();
        image.extend(
            [0, LAYOUT.disk_blocks(SIZE) - 1, LAYOUT.data(0)]
                .map(|address| (address, complete[&address].clone())),
        );
        disk.restore(image);
        let ballot = recovered.sequencer.head().ballot;
        assert_eq!(Driver::open(&disk, 3).await.store.standing().within(ballot), None);
    });
}

#[test]
fn after_one_failed_write_the_disk_never_again_holds_anything() {
    simulate(async {
        let disk = blank_disk();
        let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        disk.fail_one_in(1);
        for _ in 0..2 {
            driver.write(0..1, 1);
            let batch = driver.batch();
            assert!(matches!(
                driver.store.append_urgent(batch).hold().await,
                Err(StoreError::Disk(_))
            ));
            disk.fail_one_in(0);
        }
        assert_eq!(driver.store.offer(), None);
    });
}

#[test]
fn a_failed_sync_is_not_made_good_by_the_next() {
    simulate(async {
        let disk = blank_disk();
        let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        driver.checkpoint().await;
        driver.write(0..1, 1);
        let sequence = driver.cut();
        // By now it is in place, in the disk's cache.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        for odds in [1, 0] {
            disk.fail_one_in(odds);
            assert!(matches!(driver.store.hold(sequence).await, Err(StoreError::Disk(_))));
        }
    });
}

#[test]
fn a_tree_comparison_copies_only_what_differs_and_a_scrub_repairs_from_the_other() {
    simulate(async {
        let (disk, other_disk) = (blank_disk(), blank_disk());
        let mut source = Driver::start(&disk, 1, WriteIndex(0)).await;
        AREAS.iter().for_each(|&area| source.write(area..area + 16, 1));
        source.checkpoint().await;
        other_disk.restore(disk.image());
        source.write(125..130, 2);
        source.write(SIZE - 16..SIZE, 0);
        let root = source.checkpoint().await;

        let target = Driver::open(&other_disk, 2).await;
        let other = Arc::new(Other(source.store.clone()));
        target.store.copy_exactly(&*other, SIZE, root, source.store.standing().head).await.unwrap();
        assert_eq!(target.store.health().copied_blocks, 5);

        other_disk.restore(BTreeMap::new());
        target.store.set_sources(vec![other]);
        target.store.scrub(SIZE, &Throttle::default()).await.unwrap();
        assert_eq!(target.store.health().repaired_blocks, 64);
        target.process.kill();
        let alone = Driver::start(&other_disk, 3, WriteIndex(0)).await;
        for block in tracked() {
            assert_eq!(alone.read(block).await, source.read(block).await);
        }
    });
}

#[test]
fn a_half_overwritten_disk_claims_no_position_after_a_restart() {
    simulate(async {
        let disk = blank_disk();
        let driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        let copied =
            driver.store.copy_exactly(&Away, SIZE, Digest([1; 32]), Default::default()).await;
        assert_eq!(copied, Err(StoreError::Source("gone".into())));
        driver.process.kill();
        disk.cut_power(&mut Rng::with_seed(0));
        assert_eq!(Driver::open(&disk, 2).await.store.offer(), None);
    });
}

#[test]
fn a_disk_is_known_by_either_superblock() {
    simulate(async {
        let (disk, last) = (blank_disk(), LAYOUT.disk_blocks(SIZE) - 1);
        let look = async |volume| {
            inspect(&*disk.attach(&SimRuntime::new(0)), &keys(volume)).await.unwrap()
        };
        assert_eq!(look(1).await, Contents::Blank);
        let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        driver.write(0..1, 5);
        driver.checkpoint().await;
        driver.process.kill();
        let intact = disk.image();
        assert_eq!(look(2).await, Contents::OtherVolume(VolumeId([1; 16])));
        for copy in [0, last] {
            disk.restore(intact.clone());
            corrupt(&disk, [copy]);
            assert_eq!(look(1).await, Contents::ThisVolume);
            let driver = Driver::start(&disk, 2, WriteIndex(0)).await;
            assert_eq!(driver.read(0).await, Ok(5));
            // Its next checkpoint would write the superblocks again.
            driver.process.kill();
        }
        corrupt(&disk, [0, last]);
        assert_eq!(look(1).await, Contents::Foreign);

        let mut newer = intact[&0].to_vec();
        newer[8] = 2;
        disk.restore([(0, newer.into())].into());
        assert_eq!(look(1).await, Contents::NewerFormat(2));
    });
}

#[test]
fn a_flush_that_is_abandoned_in_its_journal_write_holds_up_no_other() {
    simulate(async {
        let disk = blank_disk();
        let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        let mut abandoned = 0;
        for byte in 1..=20 {
            driver.write(0..1, byte);
            let batch = driver.batch();
            abandoned += u32::from(
                futures::FutureExt::now_or_never(driver.store.append_urgent(batch).hold())
                    .is_none(),
            );
            driver.write(1..2, byte);
            driver.flush().await;
        }
        assert!(abandoned > 0);
        driver.process.kill();
        disk.cut_power(&mut Rng::with_seed(1));
        let driver = Driver::start(&disk, 2, WriteIndex(0)).await;
        assert_eq!((driver.read(0).await, driver.read(1).await), (Ok(20), Ok(20)));
    });
}

#[test]
fn an_urgent_batch_that_is_dropped_instead_of_held_is_still_journaled() {
    simulate(async {
        let disk = blank_disk();
        let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        // Afterwards the store is idle, so nothing else wakes its journal writer.
        driver.checkpoint().await;
        driver.process.sleep(Duration::from_secs(1)).await;
        driver.write(0..1, 7);
        let batch = driver.batch();
        drop(driver.store.append_urgent(batch));
        driver.process.sleep(Duration::from_secs(1)).await;
        driver.process.kill();
        disk.cut_power(&mut Rng::with_seed(1));
        assert_eq!(Driver::start(&disk, 2, WriteIndex(0)).await.read(0).await, Ok(7));
    });
}
