//! The application: clients that read, write, discard and flush, and record what they saw.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rbc_node::{Node, Volume};
use rbc_types::{
    BLOCK, BLOCK_BYTES, Ballot, BlockDevice, Blocks, DeviceError, Mutex, Plaintext, Runtime, random,
};

use crate::SimRuntime;
use crate::history::{Era, Value};

/// The volume's blocks.
pub(crate) const SIZE: u64 = 16_400;
/// The blocks in use. The first three areas are busy, and straddle the edges of a leaf page and of
/// a group. The others are written only after they were read, so that no write hides their loss.
pub(crate) const AREAS: [Blocks; 5] = [0..3, 126..130, 16_382..16_386, 5..7, 16_390..16_392];
const BUSY: usize = 3;
const CLIENTS: usize = 3;
/// What a block that no client wrote is recorded as.
const GARBLED: Value = Value::MAX;

#[derive(Default)]
pub(crate) struct Observations {
    /// By the ballot that the device opened in.
    pub(crate) eras: BTreeMap<Ballot, Era>,
    pub(crate) devices: Vec<Client>,
    last_value: Value,
}

/// A user of one device.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) volume: Arc<Volume>,
    pub(crate) process: Arc<SimRuntime>,
    era: Ballot,
    seen: Arc<Mutex<Observations>>,
}

/// Puts clients on each device that `node` opens.
pub(crate) async fn use_devices(
    node: Arc<Node>,
    process: Arc<SimRuntime>,
    seen: Arc<Mutex<Observations>>,
) {
    loop {
        let volume = node.serving().await;
        let client = Client {
            era: volume.ballot(),
            volume: volume.clone(),
            process: process.clone(),
            seen: seen.clone(),
        };
        let twice = seen.lock().eras.insert(client.era, Era::default()).is_some();
        assert!(!twice, "two devices opened in ballot {}", client.era);
        seen.lock().devices.push(client.clone());
        process.spawn(Box::pin(client.start()));
        volume.failed().await;
    }
}

fn content(block: u64, value: Value) -> [u8; BLOCK] {
    let mut bytes = [0; BLOCK];
    if value != 0 {
        bytes[..8].copy_from_slice(&value.to_le_bytes());
        bytes[BLOCK - 8..].copy_from_slice(&block.to_le_bytes());
    }
    bytes
}

impl Client {
    async fn start(self) {
        let mut rng = Rng::with_seed(u64::from_le_bytes(random(&*self.process)));
        // Looking at everything pins the recovery down. Not looking tests what it does unseen.
        if rng.u8(..4) > 0 && self.read_all().await.is_ok() {
            for area in &AREAS[BUSY..] {
                self.write(area.clone(), false).await.ok();
            }
        }
        for _ in 0..CLIENTS {
            self.process.spawn(Box::pin(self.clone().work(rng.fork())));
        }
    }

    async fn work(self, mut rng: Rng) {
        loop {
            let pause = if rng.u8(..5) == 0 { rng.u64(..600) } else { rng.u64(..3) };
            self.process.sleep(Duration::from_millis(pause)).await;
            let area = &AREAS[rng.usize(..BUSY)];
            let start = rng.u64(area.clone());
            let (blocks, fua) = (start..rng.u64(start..area.end) + 1, rng.u8(..6) == 0);
            let outcome = match rng.u8(..40) {
                0 => self.zero(rng.u64(126..130)..rng.u64(16_382..16_386), fua).await,
                1..3 => self.zero(blocks, fua).await,
                3..9 => self.flush().await,
                9..20 => self.read(blocks).await,
                _ => self.write(blocks, fua).await,
            };
            if outcome == Err(DeviceError::Failed) {
                return;
            }
        }
    }

    fn note<T>(&self, change: impl FnOnce(&mut Era) -> T) -> T {
        change(self.seen.lock().eras.entry(self.era).or_default())
    }

    /// Reads every block in use, and returns the last error.
    pub(crate) async fn read_all(&self) -> Result<(), DeviceError> {
        let mut outcome = Ok(());
        for area in AREAS {
            outcome = self.read(area).await.and(outcome);
        }
        outcome
    }

    async fn read(&self, blocks: Blocks) -> Result<(), DeviceError> {
        let began = self.note(Era::begin);
        let length = (blocks.end - blocks.start) as usize * BLOCK;
        let data = self.volume.read(blocks.start * BLOCK_BYTES, length).await?;
        for (block, bytes) in blocks.zip(data.expose().chunks_exact(BLOCK)) {
            let value = u64::from_le_bytes(*bytes.first_chunk().expect("a block is longer"));
            let value = if bytes == content(block, value) { value } else { GARBLED };
            tracing::trace!("era {}: block {block} reads {value}", self.era);
            self.note(|era| era.read(began, block, value));
        }
        Ok(())
    }

    async fn write(&self, blocks: Blocks, fua: bool) -> Result<(), DeviceError> {
        let value = {
            let mut seen = self.seen.lock();
            seen.last_value += 1;
            seen.last_value
        };
        let data: Vec<_> = blocks.clone().map(|block| content(block, value)).collect();
        let data = Plaintext::copy_of(data.as_flattened());
        let write = self.volume.write(blocks.start * BLOCK_BYTES, data, fua);
        self.change(blocks, value, fua, write).await
    }

    pub(crate) async fn zero(&self, blocks: Blocks, fua: bool) -> Result<(), DeviceError> {
        let length = (blocks.end - blocks.start) * BLOCK_BYTES;
        let zero = self.volume.zero(blocks.start * BLOCK_BYTES, length, fua);
        self.change(blocks, 0, fua, zero).await
    }

    async fn change(
        &self,
        blocks: Blocks,
        value: Value,
        fua: bool,
        request: impl Future<Output = Result<(), DeviceError>>,
    ) -> Result<(), DeviceError> {
        let began = self.note(Era::begin);
        for block in AREAS.into_iter().flatten().filter(|block| blocks.contains(block)) {
            self.note(|era| era.writing(began, block, value, fua));
        }
        tracing::trace!("era {}: writing {value} to {blocks:?}", self.era);
        request.await?;
        tracing::trace!("era {}: wrote {value} to {blocks:?}, fua {fua}", self.era);
        self.note(|era| era.wrote(began));
        Ok(())
    }

    pub(crate) async fn flush(&self) -> Result<(), DeviceError> {
        let began = self.note(Era::begin);
        tracing::trace!("era {}: flushing at {began:?}", self.era);
        self.volume.flush().await?;
        tracing::trace!("era {}: flushed at {began:?}", self.era);
        self.note(|era| era.flushed(began));
        Ok(())
    }
}
