//! Discarded blocks give their space back, and show as holes.

use tokio::time::sleep;

use super::*;

const A_WHILE: Duration = Duration::from_secs(30);

/// Those of the tracked blocks that take up space.
fn allocated(disk: &SimDisk) -> Vec<u64> {
    let image = disk.image();
    let has_data =
        |block: &u64| image.get(&LAYOUT.data(*block)).is_some_and(|it| it[..] != [0; BLOCK]);
    tracked().filter(has_data).collect()
}

async fn filled(disk: &SimDisk) -> Driver {
    let mut driver = Driver::start(disk, 1, WriteIndex(0)).await;
    AREAS.iter().for_each(|&area| driver.write(area..area + 16, 1));
    driver.checkpoint().await;
    driver
}

#[test]
fn a_discard_reaches_the_disk_once_it_is_journaled_and_spares_later_writes() {
    simulate(async {
        let disk = blank_disk();
        let mut driver = filled(&disk).await;
        driver.write(1..SIZE, 0);
        sleep(A_WHILE).await;
        assert_eq!(allocated(&disk), Vec::from_iter(tracked()));
        driver.flush().await;
        driver.write(16_380..16_381, 2);
        driver.flush().await;
        sleep(A_WHILE).await;
        assert_eq!(allocated(&disk), [0, 16_380]);
        driver.process.kill();
        disk.cut_power(&mut Rng::with_seed(1));
        let driver = Driver::start(&disk, 2, driver.sequencer.last()).await;
        for (block, byte) in [(0, 1), (1, 0), (16_380, 2), (SIZE - 1, 0)] {
            assert_eq!(driver.read(block).await, Ok(byte));
        }
    });
}

#[test]
fn a_copy_frees_what_was_discarded_while_it_was_away() {
    simulate(async {
        let (disk, other_disk) = (blank_disk(), blank_disk());
        let mut source = filled(&disk).await;
        other_disk.restore(disk.image());
        source.write(2..SIZE, 0);
        let (root, target) = (source.checkpoint().await, Driver::open(&other_disk, 2).await);
        let other = Other(source.store.clone());
        target.store.copy_roughly(&other, SIZE, root).await.unwrap();
        // Between two rounds, one of them is written again.
        source.write(120..121, 2);
        let root = source.checkpoint().await;
        target
            .store
            .copy_exactly(&other, SIZE, root, source.store.standing().head, Default::default())
            .await
            .unwrap();
        sleep(A_WHILE).await;
        assert_eq!(allocated(&other_disk), [0, 1, 120]);
        assert_eq!(target.read(120).await, Ok(2));
    });
}

#[test]
fn a_map_has_the_holes_of_the_tree_and_of_the_overlay() {
    simulate(async {
        let mut driver = filled(&blank_disk()).await;
        driver.write(4..SIZE - 1, 0);
        driver.write(1 << 20..(1 << 20) + 1, 3);
        let far = 1 << 20;
        let expected = [
            (2..4, false),
            (4..far, true),
            (far..far + 1, false),
            (far + 1..SIZE - 1, true),
            (SIZE - 1..SIZE, false),
        ];
        for is_merged in [false, true] {
            assert_eq!(driver.store.map(2..SIZE).await, expected, "merged: {is_merged}");
            driver.checkpoint().await;
        }
    });
}
