//! What it costs to reach other nodes: round trips follow what differs, and a silent node costs little.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::time::{Instant, sleep};

use super::*;

const ROUND_TRIP: Duration = Duration::from_millis(200);
const TEBIBYTE: u64 = 1 << 28;

/// Another node behind a long link, which counts the requests.
struct Far(Other, Duration, AtomicU64);

impl Far {
    async fn reach(&self) -> &Other {
        self.2.fetch_add(1, Ordering::Relaxed);
        sleep(self.1).await;
        &self.0
    }
}

#[async_trait]
impl Source for Far {
    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, Unreachable> {
        self.reach().await.page(request).await
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, Unreachable> {
        self.reach().await.blocks(runs).await
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, Unreachable> {
        self.reach().await.verify(runs).await
    }
}

/// A copy that has missed a write to each of `blocks` audits its source, and then catches up. Returns
/// the requests, and how many round trips' time they took.
async fn catch_up(size: u64, blocks: &[u64], moving: bool) -> (u64, u32) {
    let [disk, other_disk] = [(); 2].map(|()| SimDisk::new(LAYOUT.disk_blocks(size)));
    let mut source = Driver::start(&disk, 1, WriteIndex(0)).await;
    let mut root = Digest::default();
    for byte in [1, 2] {
        other_disk.restore(disk.image());
        for some in blocks.chunks(20) {
            some.iter().for_each(|&block| source.write(block..block + 1, byte));
            root = source.checkpoint().await;
        }
    }
    let target = Driver::open(&other_disk, 2).await.store;
    let (far, began) = (Far(Other(source.store.clone()), ROUND_TRIP, 0.into()), Instant::now());
    target.audit(&far, size, root).await.unwrap();
    match moving {
        true => target.copy_roughly(&far, size, root).await.unwrap(),
        false => target
            .copy_exactly(&far, size, root, source.store.standing().head, Default::default())
            .await
            .unwrap(),
    }
    assert_eq!(target.health().copied_blocks, blocks.len() as u64);
    assert_eq!(target.last_checkpoint().1, root);
    (far.2.into_inner(), began.elapsed().div_duration_f64(ROUND_TRIP) as u32)
}

#[test]
fn one_missed_block_costs_the_same_requests_whatever_the_size() {
    for (size, moving) in
        [1 << 10, SIZE, 15 * TEBIBYTE].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        // Five pages and the block, for the audit and for the copy.
        assert_eq!(simulate(catch_up(size, &[size - 1], moving)).0, 12, "{size} blocks");
    }
}

#[test]
fn scattered_blocks_share_their_round_trips() {
    let blocks = Vec::from_iter((0..200).map(|nth| nth * (TEBIBYTE / 200)));
    let (requests, round_trips) = simulate(catch_up(TEBIBYTE, &blocks, false));
    assert!(requests > 1400 && round_trips < 100, "{requests} in {round_trips} round trips");
}

#[test]
fn a_silent_node_does_not_hold_up_a_repair_from_another() {
    simulate(async {
        let (disk, other_disk) = (blank_disk(), blank_disk());
        let mut source = Driver::start(&other_disk, 1, WriteIndex(0)).await;
        source.write(0..1, 1);
        source.checkpoint().await;
        disk.restore(other_disk.image());
        let slots = LAYOUT.slots(PageId::new(0, 0).unwrap());
        corrupt(&disk, [LAYOUT.data(0), slots, slots + 1]);
        let driver = Driver::start(&disk, 2, WriteIndex(0)).await;
        let at = |delay| Arc::new(Far(Other(source.store.clone()), delay, 0.into()));
        let (spared, began) = (at(Duration::ZERO), Instant::now());
        driver.store.set_sources(vec![
            at(Duration::from_secs(600)),
            at(Duration::ZERO),
            spared.clone(),
        ]);
        assert_eq!(driver.read(0).await, Ok(1));
        assert!(began.elapsed() < Duration::from_secs(1));
        assert_eq!(spared.2.load(Ordering::Relaxed), 0);
    });
}

#[test]
fn a_copy_is_not_flawed_by_pages_past_the_end_that_it_never_took() {
    simulate(async {
        let (size, former_size) = (200, 400);
        let [disk, other_disk] = [(); 2].map(|()| SimDisk::new(LAYOUT.disk_blocks(former_size)));
        let mut source = Driver::start(&disk, 1, WriteIndex(0)).await;
        [0, former_size - 1].into_iter().for_each(|block| source.write(block..block + 1, 1));
        let (root, head) = (source.checkpoint().await, source.store.standing().head);
        let target = Driver::open(&other_disk, 2).await.store;
        let other = Other(source.store.clone());
        target.copy_exactly(&other, size, root, head, Default::default()).await.unwrap();
        assert_eq!(target.check_top(size).await, Ok(()));
        assert_eq!(target.check_top(former_size).await, Err(StoreError::PageMissing));
    });
}
