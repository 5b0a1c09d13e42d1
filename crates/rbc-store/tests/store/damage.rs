//! Blocks and pages that the host has changed, and their repair from another node.

use super::*;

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

#[test]
fn an_audit_passes_only_once_a_page_that_the_source_has_cached_is_on_its_disk_again() {
    let test = async |seed| {
        let (disk, stale_disk) = (blank_disk(), blank_disk());
        let options = Options { cache_bytes: 1 << 20, ..OPTIONS };
        let mut source = Driver::open_with(&disk, 1, options).await.begin(WriteIndex(0)).await;
        source.write(0..1, 1);
        source.checkpoint().await;
        stale_disk.restore(disk.image());
        source.write(0..1, 2);
        let root = source.checkpoint().await;
        let slots = LAYOUT.slots(PageId::new(0, 0).unwrap());
        corrupt(&disk, slots..slots + 2);

        let stale = Driver::open(&stale_disk, 2).await.store;
        stale.audit(&Other(source.store.clone()), SIZE, root).await.unwrap();
        source.process.kill();
        disk.cut_power(&mut Rng::with_seed(seed));
        assert_eq!(Driver::start(&disk, 3, WriteIndex(0)).await.read(0).await, Ok(2));
    };
    (0..8).for_each(|seed| simulate(test(seed)));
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
        target
            .store
            .copy_exactly(&*other, SIZE, root, source.store.standing().head, Default::default())
            .await
            .unwrap();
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
