//! A power cut on a disk that writes only 512 bytes atomically.

use super::*;

/// Leaves the first sector of `new` on top of what the disk has at `address`.
fn tear(disk: &SimDisk, address: u64, new: &[u8]) {
    let mut image = disk.image();
    image.insert(address, [&new[..512], &image[&address][512..]].concat().into());
    disk.restore(image);
}

/// Block 0 is flushed as 1, and torn by an unflushed 2. Returns that disk, and intact ones with each version.
async fn torn_block(is_in_the_journal: bool) -> [SimDisk; 3] {
    let [disk, older, newer] = [(); 3].map(|()| blank_disk());
    let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
    driver.write(0..1, 1);
    driver.flush().await;
    if is_in_the_journal {
        // This syncs it in place, so that a replay takes it unread.
        driver.write(1..2, 1);
        let sequence = driver.cut();
        driver.store.hold(sequence).await.unwrap();
    } else {
        driver.checkpoint().await;
    }
    older.restore(disk.image());
    driver.write(0..1, 2);
    let sequence = driver.cut();
    driver.store.hold(sequence).await.unwrap();
    driver.process.kill();
    let (address, mut image) = (LAYOUT.data(0), disk.image());
    newer.restore(image.clone());
    let new = image.insert(address, older.image()[&address].clone()).unwrap();
    disk.restore(image);
    tear(&disk, address, &new);
    [disk, older, newer]
}

#[test]
fn a_torn_block_is_lost_only_if_neither_the_journal_nor_any_node_has_a_version() {
    // Whether the journal has the flushed version, which intact disk another node has, and the read.
    let table = [
        (true, None, Ok(1)),
        (false, Some(1), Ok(1)),
        (false, Some(2), Ok(2)),
        (false, None, Err(0)),
    ];
    for row @ (is_in_the_journal, other, expected) in table {
        simulate(async {
            let disks = torn_block(is_in_the_journal).await;
            let driver = Driver::open(&disks[0], 2).await;
            if let Some(other) = other {
                let other = Driver::open(&disks[other], 3).await;
                driver.store.set_sources(vec![Arc::new(Other(other.store))]);
            }
            driver.store.settle(WriteIndex(0)).await.unwrap();
            assert_eq!(driver.read(0).await, expected, "{row:?}");
        });
    }
}

#[test]
fn an_older_version_is_not_put_over_a_flushed_block_that_was_misread() {
    simulate(async {
        let [disk, _, intact] = torn_block(true).await;
        let (driver, address) = (Driver::open(&disk, 2).await, LAYOUT.data(0));
        let mut image = disk.image();
        image.insert(address, intact.image()[&address].clone());
        disk.restore(image);
        driver.store.settle(driver.store.standing().head.position.index).await.unwrap();
        assert_eq!(driver.read(0).await, Ok(2));
    });
}

#[test]
fn nothing_is_repaired_to_the_checkpoint_before_the_replay() {
    simulate(async {
        let [_, older, newer] = torn_block(false).await;
        let (other, driver) = (Driver::open(&older, 3).await, Driver::open(&newer, 2).await);
        driver.store.set_sources(vec![Arc::new(Other(other.store))]);
        let block = 0..1;
        let verified = driver.store.verify_blocks(std::slice::from_ref(&block)).await;
        assert_eq!(verified, Err(StoreError::Recovering));
        driver.store.read(block).await.ok();
        driver.store.set_sources(Vec::new());
        driver.store.settle(driver.store.standing().head.position.index).await.unwrap();
        assert_eq!(driver.read(0).await, Ok(2));
    });
}

#[test]
fn a_superblock_is_rewritten_only_while_the_other_is_current() {
    let last = LAYOUT.disk_blocks(SIZE) - 1;
    for (spoilt, current) in [(0, last), (last, 0)] {
        simulate(async {
            let disk = blank_disk();
            Driver::start(&disk, 1, WriteIndex(0)).await.process.kill();
            tear(&disk, spoilt, &[0x66; BLOCK]);
            let (driver, before, writes) =
                (Driver::open(&disk, 2).await, disk.image(), disk.writes());
            disk.slow_by(Duration::from_secs(1));
            let store = driver.store.clone();
            tokio::spawn(async move { store.try_writing().await });
            while disk.writes() == writes {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            assert!(
                disk.image()[&current] == before[&current]
                    && disk.image()[&spoilt] != before[&spoilt]
            );
        });
    }
}
