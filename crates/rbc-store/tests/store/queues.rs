//! A disk with few slots: who goes first, what is read together, and reads that go to another node.
//! All times are virtual.

use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::*;

/// Far above the simulator's own jitter.
const TURN: Duration = Duration::from_millis(100);
const SLOTS: usize = 4;
const ROOMY: Options = Options { cache_bytes: 8 << 20, ..OPTIONS };

fn byte(block: u64) -> u8 {
    (block % 255 + 1) as u8
}

/// A disk on which each of `blocks` has its [`byte`].
async fn filled(blocks: impl Iterator<Item = u64>) -> SimDisk {
    let disk = blank_disk();
    let mut driver = Driver::start(&disk, 1, WriteIndex(0)).await;
    for some in Vec::from_iter(blocks).chunks(100) {
        some.iter().for_each(|&block| driver.write(block..block + 1, byte(block)));
        driver.checkpoint().await;
    }
    driver.process.kill();
    disk
}

/// A store with an empty cache, on a slow copy of `disk`.
async fn rent(disk: &SimDisk, seed: u64) -> (SimDisk, Driver) {
    let rented = blank_disk();
    rented.restore(disk.image());
    let driver = Driver::open_with(&rented, seed, ROOMY).await.begin(WriteIndex(0)).await;
    driver.store.checkpoints_done().await.unwrap();
    rented.slow_by(TURN);
    rented.limit_to(SLOTS);
    (rented, driver)
}

/// Each of `clients` reads `count` of the first 128 blocks. Returns the turns that it all took.
async fn read_many(driver: &Driver, clients: u64, count: u64) -> u64 {
    let began = Instant::now();
    let client = async |number: u64| {
        for block in (0..count).map(|nth| (number * 7 + nth * 13) % 128) {
            assert_eq!(driver.read(block).await, Ok(byte(block)));
        }
    };
    join_all((0..clients).map(client)).await;
    began.elapsed().div_duration_f64(TURN) as u64
}

#[test]
fn a_page_that_is_not_cached_is_read_once_and_beside_the_data() {
    simulate(async {
        let (disk, driver) = rent(&filled(0..256).await, 2).await;
        driver.read(200).await.unwrap();
        let before = disk.reads();
        assert_eq!(read_many(&driver, 3, 1).await, 1);
        assert_eq!(disk.reads() - before, 3 + 1);
    });
}

#[test]
fn a_merge_reads_neighbouring_pages_together() {
    simulate(async {
        let blocks = || (0..32).map(|page| page * 3 * 128);
        let (disk, mut driver) = rent(&filled(blocks()).await, 2).await;
        blocks().for_each(|block| driver.write(block + 1..block + 2, 9));
        let before = disk.reads();
        driver.checkpoint().await;
        // The four pages above them, and a request for each half of the group.
        assert_eq!(disk.reads() - before, 4 + 2);
        for block in blocks() {
            assert_eq!(
                [driver.read(block).await, driver.read(block + 1).await],
                [Ok(byte(block)), Ok(9)]
            );
        }
    });
}

#[test]
fn a_client_does_not_queue_behind_writes_in_place() {
    simulate(async {
        let (_, mut driver) = rent(&filled(0..128).await, 2).await;
        read_many(&driver, 1, 2).await;
        (0..50).for_each(|nth| driver.write(1000 + 2 * nth..1001 + 2 * nth, 9));
        driver.cut();
        let turns = read_many(&driver, 1, 60).await;
        assert!(turns <= 64, "{turns} turns");
        assert_eq!(driver.store.free_bytes(), ROOMY.buffer_bytes, "the writes are in place too");
    });
}

#[test]
fn batches_share_a_journal_write_while_their_data_would_have_to_wait() {
    simulate(async {
        let options = Options { buffer_bytes: 16 << 20, journal_blocks: 4096, ..ROOMY };
        let disk = blank_disk();
        let mut driver = Driver::open_with(&disk, 1, options).await.begin(WriteIndex(0)).await;
        driver.store.checkpoints_done().await.unwrap();
        disk.slow_by(TURN);
        disk.limit_to(SLOTS);
        for batch in 0..8 {
            (0..256).map(|nth| 2 * (256 * batch + nth)).for_each(|at| driver.write(at..at + 1, 9));
            driver.cut();
        }
        sleep(10 * TURN).await;
        let before = disk.synchronous_writes();
        for block in 10_000..10_040 {
            driver.write(block..block + 1, 9);
            driver.cut();
            sleep(2 * TURN).await;
        }
        sleep(2000 * TURN).await;
        assert_eq!(disk.synchronous_writes() - before, 1);
        assert_eq!(driver.store.free_bytes(), options.buffer_bytes, "all is in place");
    });
}

/// Runs `work` while `clients` read without a pause. Returns how long it took, and their reads.
async fn under_load(driver: &Driver, clients: u64, work: impl Future) -> (Duration, u64) {
    read_many(driver, clients, 2).await;
    let (began, reads) = (Instant::now(), AtomicU64::new(0));
    let client = async |block| loop {
        driver.read(block).await.unwrap();
        reads.fetch_add(1, Ordering::Relaxed);
    };
    tokio::select! {
        biased;
        _ = join_all((0..clients).map(client)) => {}
        _ = work => {}
    }
    (began.elapsed(), reads.into_inner())
}

#[test]
fn a_scrub_leaves_a_busy_disk_to_the_clients_but_keeps_to_its_least_rate() {
    simulate(async {
        let (disk, driver) = rent(&filled(0..8192).await, 2).await;
        disk.slow_by(Duration::from_millis(2));
        disk.limit_to(1);
        let (throttle, before) = (Throttle::default(), disk.reads());
        let scrub = async { driver.store.scrub(8192, &throttle).await.unwrap() };
        let (took, reads) = under_load(&driver, 1, scrub).await;
        let own = disk.reads() - before - reads;
        // 32 MiB at 8 MiB/s, and the pages.
        assert!(reads > 3 * own && took < Duration::from_secs(6), "{reads} to {own} in {took:?}");
    });
}

#[test]
fn another_nodes_copy_gets_a_fair_share_of_a_busy_disk_and_holds_up_no_write() {
    simulate(async {
        let (_, mut driver) = rent(&filled(0..128).await, 2).await;
        driver.store.set_duty(rbc_store::Duty::Serving);
        let runs = Vec::from_iter((0..400).map(|nth| 2 * nth..2 * nth + 1));
        let other = Other(driver.store.clone());
        let copy = async || other.blocks(runs.clone()).await.map(drop).unwrap();
        let (took, _) = under_load(&driver, 4, copy()).await;
        assert!(took < 200 * TURN, "{took:?}");

        driver.write(1000..1001, 9);
        let batch = driver.batch();
        let flush = async {
            sleep(TURN).await;
            driver.store.hold(driver.store.append(batch)).await.unwrap();
        };
        let both = async {
            tokio::select! { biased; () = copy() => {}, () = flush => {} }
        };
        let (took, _) = under_load(&driver, 4, both).await;
        // The copy takes over 100.
        assert!(took < 70 * TURN, "{took:?}");
    });
}

#[test]
fn a_scrub_fills_the_cache_before_it_reads_data() {
    simulate(async {
        let (disk, driver) =
            rent(&filled((0..8).map(|page| 20_000 + 128 * page).chain([0, 2, 4])).await, 2).await;
        let throttle = Throttle::default();
        throttle.set(Some(4096));
        timeout(30 * TURN, driver.store.scrub(SIZE, &throttle)).await.ok();
        let before = disk.reads();
        assert_eq!(driver.read(20_128).await, Ok(byte(20_128)));
        assert_eq!(disk.reads() - before, 1);
    });
}

/// Another node that takes this long more, and counts the runs that it is asked for and the calls.
struct Backup(Other, Duration, AtomicU64, AtomicU64);

#[async_trait]
impl Source for Backup {
    async fn page(&self, _: PageRequest) -> Result<Option<Bytes>, Unreachable> {
        panic!("no page is lost");
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, Unreachable> {
        self.2.fetch_add(runs.len() as u64, Ordering::Relaxed);
        self.3.fetch_add(1, Ordering::Relaxed);
        sleep(self.1).await;
        self.0.blocks(runs).await
    }

    async fn verify(&self, _: Vec<Blocks>) -> Result<bool, Unreachable> {
        panic!("nothing is audited");
    }
}

/// The turns that `clients` take for 60 reads each, and how many of those the backup was asked for.
fn with_backup(clients: u64, distance: Duration, has_the_data: bool) -> (u64, u64) {
    simulate(async {
        let disk = filled(0..128).await;
        let stale = filled(1000..1001).await;
        let (_, backup) = rent(if has_the_data { &disk } else { &stale }, 3).await;
        let (_, driver) = rent(&disk, 2).await;
        read_many(&driver, 1, 1).await;
        let backup = Arc::new(Backup(Other(backup.store), distance, 0.into(), 0.into()));
        driver.store.set_sources(vec![backup.clone()]);
        let turns = read_many(&driver, clients, 60).await;
        let health = driver.store.health();
        assert_eq!(
            (health.integrity_failures, health.repaired_blocks, health.damaged_blocks),
            (0, 0, 0)
        );
        assert!(!driver.store.take_suspicion());
        (turns, backup.2.load(Ordering::Relaxed))
    })
}

/// What 32 clients take without a backup.
const ALONE: u64 = 32 * 60 / SLOTS as u64;

#[test]
fn reads_go_to_the_backup_only_while_they_would_queue() {
    assert_eq!(with_backup(2, Duration::ZERO, true).1, 0);
    let (turns, asked) = with_backup(32, TURN / 3, true);
    assert!(turns < ALONE * 6 / 10, "{turns} turns, with {asked} at the backup");
}

#[test]
fn a_read_that_is_alone_stays_here_however_the_disk_has_varied() {
    simulate(async {
        let image = filled(0..128).await;
        let ((disk, driver), (_, backup)) = (rent(&image, 2).await, rent(&image, 3).await);
        let backup = Arc::new(Backup(Other(backup.store), Duration::ZERO, 0.into(), 0.into()));
        read_many(&driver, 2, 20).await;
        driver.store.set_sources(vec![backup.clone()]);
        disk.slow_by(3 * TURN);
        read_many(&driver, 1, 40).await;
        assert_eq!(backup.2.load(Ordering::Relaxed), 0);
    });
}

#[test]
fn reads_that_spill_together_share_a_call() {
    simulate(async {
        let disk = filled(0..128).await;
        let ((_, driver), (_, backup)) = (rent(&disk, 2).await, rent(&disk, 3).await);
        let backup = Arc::new(Backup(Other(backup.store), Duration::ZERO, 0.into(), 0.into()));
        read_many(&driver, 1, 1).await;
        driver.store.set_sources(vec![backup.clone()]);
        read_many(&driver, 24, 20).await;
        let counts = || [&backup.2, &backup.3].map(|count| count.swap(0, Ordering::Relaxed));
        counts();
        read_many(&driver, 24, 1).await;
        let [runs, calls] = counts();
        assert!(runs > 4 && calls == 1, "{runs} runs in {calls} calls");
    });
}

#[test]
fn a_disk_that_keeps_up_with_the_processor_is_left_to_it() {
    simulate(async {
        let (disk, driver) = rent(&filled(0..128).await, 2).await;
        let (other_disk, backup) = rent(&filled(0..128).await, 3).await;
        let backup = Arc::new(Backup(Other(backup.store), Duration::ZERO, 0.into(), 0.into()));
        for disk in [disk, other_disk] {
            disk.slow_by(Duration::from_millis(2));
            disk.limit_to(256);
        }
        read_many(&driver, 1, 20).await;
        read_many(&driver, 1024, 4).await;
        driver.store.set_sources(vec![backup.clone()]);
        read_many(&driver, 1024, 4).await;
        let asked = backup.2.load(Ordering::Relaxed);
        assert!(asked < 10, "{asked} asked");
    });
}

#[test]
fn a_backup_that_lags_or_is_silent_is_no_damage_and_costs_little() {
    for (distance, has_the_data) in [(Duration::ZERO, false), (Duration::from_secs(3600), true)] {
        let (turns, asked) = with_backup(32, distance, has_the_data);
        assert!(
            turns < ALONE * 21 / 20 && (1..200).contains(&asked),
            "{turns} turns, {asked} asked"
        );
    }
}
