//! A disk with a volatile cache, which the host can also tamper with.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fastrand::Rng;
use futures::future::OptionFuture;
use rbc_types::{BLOCK, Buffer, Disk, Durability, Mutex};
use tokio::sync::Semaphore;

use crate::{SimRuntime, assert_no_plaintext};

/// The blocks that have been written, by address.
pub type Image = BTreeMap<u64, Bytes>;

/// A disk that outlives the processes that use it. Clones are the same disk.
#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<Platter>>);

#[derive(Default)]
struct Platter {
    blocks: u64,
    durable: Image,
    /// Writes that are not durable, by address and then by their number.
    cache: BTreeMap<(u64, u64), Bytes>,
    writes: u64,
    /// One request in this many fails. Zero is none.
    failure_odds: u32,
    /// The same for reads alone.
    read_failure_odds: u32,
    /// No request ends.
    hangs: bool,
    /// Added to the time of each request.
    delay: Duration,
    /// Requests take turns for that time, if the disk has only so many slots.
    slots: Option<Arc<Semaphore>>,
    reads: u64,
    synchronous_writes: u64,
}

struct Attached {
    disk: SimDisk,
    process: Arc<SimRuntime>,
}

impl SimDisk {
    pub fn new(blocks: u64) -> Self {
        Self(Arc::new(Mutex::new(Platter { blocks, ..Platter::default() })))
    }

    /// The disk as one process sees it.
    pub fn attach(&self, process: &Arc<SimRuntime>) -> Arc<dyn Disk> {
        Arc::new(Attached { disk: self.clone(), process: process.clone() })
    }

    /// Keeps any subset of the cached writes, block by block, which tears and reorders them.
    pub fn cut_power(&self, rng: &mut Rng) {
        let mut platter = self.0.lock();
        let odds = rng.u8(..=4);
        for ((address, _), data) in std::mem::take(&mut platter.cache) {
            if rng.u8(..4) < odds {
                platter.durable.insert(address, data);
            }
        }
    }

    /// What a power cut now could leave of the cached writes, if the disk wrote only sectors atomically.
    pub fn torn(&self, rng: &mut Rng) -> Image {
        let platter = self.0.lock();
        let tear = |((address, _), new): (&(u64, u64), &Bytes)| {
            let old = platter.durable.get(address).map_or(&[0; BLOCK][..], |old| old);
            let at = rng.usize(1..BLOCK / 512) * 512;
            (*address, [&new[..at], &old[at..]].concat().into())
        };
        platter.cache.iter().map(tear).collect()
    }

    /// What a reader would see now.
    pub fn image(&self) -> Image {
        let platter = self.0.lock();
        let cached = platter.cache.iter().map(|((address, _), data)| (*address, data.clone()));
        platter.durable.clone().into_iter().chain(cached).collect()
    }

    /// Replaces the contents, as a hostile host can at any time.
    pub fn restore(&self, image: Image) {
        let mut platter = self.0.lock();
        platter.cache.clear();
        platter.durable = image;
    }

    /// Makes one request in `odds` fail. Zero ends the failures.
    pub fn fail_one_in(&self, odds: u32) {
        self.0.lock().failure_odds = odds;
    }

    pub fn fail_one_read_in(&self, odds: u32) {
        self.0.lock().read_failure_odds = odds;
    }

    pub fn hang(&self, hangs: bool) {
        self.0.lock().hangs = hangs;
    }

    pub fn enlarge(&self, blocks: u64) {
        self.0.lock().blocks = blocks;
    }

    pub fn slow_by(&self, delay: Duration) {
        self.0.lock().delay = delay;
    }

    /// Lets only `slots` requests spend the time of [`SimDisk::slow_by`] at once.
    pub fn limit_to(&self, slots: usize) {
        self.0.lock().slots = Some(Arc::new(Semaphore::new(slots)));
    }

    /// Requests to read so far.
    pub fn reads(&self) -> u64 {
        self.0.lock().reads
    }

    /// Whether no request ends, or no read succeeds.
    pub fn is_out_of_order(&self) -> [bool; 2] {
        let platter = self.0.lock();
        [platter.hangs, platter.read_failure_odds == 1]
    }

    pub fn is_blank(&self) -> bool {
        let platter = self.0.lock();
        platter.durable.is_empty() && platter.cache.is_empty()
    }

    pub fn synchronous_writes(&self) -> u64 {
        self.0.lock().synchronous_writes
    }

    /// Blocks written so far.
    pub fn writes(&self) -> u64 {
        self.0.lock().writes
    }
}

impl Platter {
    /// Makes the writes up to number `last` durable, if they lie in `addresses`.
    fn persist(&mut self, addresses: std::ops::Range<u64>, last: u64) {
        let done = self
            .cache
            .extract_if((addresses.start, 0)..(addresses.end, 0), |(_, number), _| *number <= last);
        self.durable.extend(done.map(|((address, _), data)| (address, data)));
    }
}

impl Attached {
    async fn request(&self, start: u64, count: usize) -> io::Result<()> {
        let (delay, slots) = {
            let platter = self.disk.0.lock();
            (platter.delay, platter.slots.clone())
        };
        if !delay.is_zero() {
            let _slot = OptionFuture::from(slots.map(Semaphore::acquire_owned)).await;
            tokio::time::sleep(delay).await;
        }
        while self.disk.0.lock().hangs {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.process.step().await;
        let platter = self.disk.0.lock();
        if start + count as u64 > platter.blocks {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if self.process.one_in(platter.failure_odds) {
            Err(io::Error::other("injected failure"))
        } else {
            Ok(())
        }
    }
}

#[async_trait]
impl Disk for Attached {
    fn blocks(&self) -> io::Result<u64> {
        Ok(self.disk.0.lock().blocks)
    }

    async fn read(&self, start: u64, count: usize) -> io::Result<Buffer> {
        self.disk.0.lock().reads += 1;
        self.request(start, count).await?;
        let mut buffer = Buffer::dirty(count);
        // A confidential VM would copy this to the host.
        assert_no_plaintext(&buffer);
        let platter = self.disk.0.lock();
        if self.process.one_in(platter.read_failure_odds) {
            return Err(io::Error::other("injected failure of a read"));
        }
        for (address, block) in (start..).zip(buffer.chunks_exact_mut(BLOCK)) {
            let cached = platter
                .cache
                .range((address, 0)..(address + 1, 0))
                .next_back()
                .map(|(_, data)| data);
            block.copy_from_slice(
                cached.or(platter.durable.get(&address)).map_or(&[0; BLOCK], |data| &data[..]),
            );
        }
        Ok(buffer)
    }

    async fn write(&self, start: u64, data: Bytes, durability: Durability) -> io::Result<()> {
        assert!(
            (data.as_ptr() as usize).is_multiple_of(BLOCK) && data.len().is_multiple_of(BLOCK),
            "O_DIRECT would refuse this"
        );
        assert_no_plaintext(&data);
        let count = data.len() / BLOCK;
        self.request(start, count).await?;
        let last = {
            let mut platter = self.disk.0.lock();
            for (address, block) in (start..).zip(data.chunks_exact(BLOCK)) {
                platter.writes += 1;
                let number = platter.writes;
                platter.cache.insert((address, number), Bytes::copy_from_slice(block));
            }
            platter.writes
        };
        // It can still fail, or be cut off, with the data already in the cache.
        self.request(start, count).await?;
        if durability == Durability::Synchronous {
            let mut platter = self.disk.0.lock();
            platter.synchronous_writes += 1;
            platter.persist(start..start + count as u64, last);
        }
        Ok(())
    }

    /// The blocks read as zeros at once, and a power cut can bring any of them back.
    async fn discard(&self, start: u64, count: u64) -> io::Result<()> {
        self.request(start, count as usize).await?;
        let mut platter = self.disk.0.lock();
        let cached = platter.cache.range((start, 0)..(start + count, 0)).map(|(key, _)| key.0);
        let durable = platter.durable.range(start..start + count).map(|(address, _)| *address);
        for address in Vec::from_iter(cached.chain(durable)) {
            platter.writes += 1;
            let number = platter.writes;
            platter.cache.insert((address, number), Bytes::from_static(&[0; BLOCK]));
        }
        Ok(())
    }

    async fn sync(&self) -> io::Result<()> {
        let last = self.disk.0.lock().writes;
        let synced = self.request(0, 0).await;
        let mut platter = self.disk.0.lock();
        match synced {
            Ok(()) => platter.persist(0..u64::MAX, last),
            // As in Linux, the data is gone and the next sync will not say so.
            Err(_) => platter.cache.clear(),
        }
        synced
    }
}
