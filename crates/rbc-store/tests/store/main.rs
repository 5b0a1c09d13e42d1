//! The store on a simulated disk, against a plain array of blocks.

mod crashes;
mod damage;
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

fn corrupt(disk: &SimDisk, addresses: impl IntoIterator<Item = u64>) {
    let mut image = disk.image();
    image.extend(addresses.into_iter().map(|address| (address, vec![0x66; BLOCK].into())));
    disk.restore(image);
}

fn tracked() -> impl Iterator<Item = u64> {
    AREAS.into_iter().flat_map(|area| area..area + 16)
}
