//! What a disk holds after a power cut or a failure of its own.

use fastrand::Rng;
use proptest::prelude::*;

use super::*;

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
fn a_half_overwritten_disk_claims_no_position_after_a_restart() {
    simulate(async {
        let disk = blank_disk();
        let driver = Driver::start(&disk, 1, WriteIndex(0)).await;
        let copied = driver
            .store
            .copy_exactly(&Away, SIZE, Digest([1; 32]), Default::default(), Default::default())
            .await;
        assert_eq!(copied, Err(StoreError::Source("gone".into())));
        driver.process.kill();
        disk.cut_power(&mut Rng::with_seed(0));
        assert_eq!(Driver::open(&disk, 2).await.store.offer(), None);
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
