//! The application: clients that read, write, discard and flush, and record what they saw.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use rbc_node::{Node, Volume, with_sectors};
use rbc_recovery::Written;
use rbc_testkit::{SimRuntime, mark_as_plaintext};
use rbc_types::{
    BLOCK, BLOCK_BYTES, Ballot, BlockDevice, Blocks, DeviceError, Identity, Mutex, Plaintext,
    Runtime, SectorSize, random,
};

use crate::backups::Backups;
use crate::copies::Copies;
use crate::history::{Era, Moment, Value};
use crate::lineage::Term;
use crate::sectors::{self, SECTOR_BLOCKS};
use crate::threads::Threads;

/// The volume's blocks, at first and once it has grown.
pub(crate) const SIZE: u64 = 16_400;
pub(crate) const GROWN: u64 = 16_600;
/// The blocks whose history is checked. The first three areas are busy, and straddle the edges of a
/// leaf page and of a group. The next are written only after they were read, so that no write hides
/// their loss. The last straddles two extents of a large write.
const AREAS: [Blocks; 7] =
    [0..3, 126..130, 16_382..16_386, 5..7, 16_390..16_392, 16_520..16_521, 455..457];
const BUSY: usize = 3;
const QUIET: std::ops::Range<usize> = BUSY..6;
/// Where large writes go. It is more than a batch holds.
const BULK: Blocks = 200..760;
/// More requests than a batch has extents.
const BURST: u64 = 520;
const CLIENTS: usize = 3;
/// What a block that no client wrote is recorded as.
pub(crate) const GARBLED: Value = Value::MAX;

#[derive(Default)]
pub(crate) struct Observations {
    /// In the order in which they opened, each with its era.
    pub(crate) devices: Vec<(Client, Era)>,
    pub(crate) copies: Copies,
    /// Large writes and bursts that may still be made. They are slow to simulate.
    pub(crate) heavy_requests: u8,
    /// Clients then take their time, because a long wait for the operator teaches nothing.
    pub(crate) is_waiting: bool,
    pub(crate) is_resting: bool,
    /// The clocks or the ledger have lied, or a node has had a twin, so that R17 no longer holds.
    pub(crate) may_read_stale: bool,
    /// A device that has broken R17.
    pub(crate) stale_read: Option<Ballot>,
    pub(crate) sector_size: SectorSize,
    /// If there are any, each device takes snapshots.
    pub(crate) backups: Option<Arc<Backups>>,
    /// Held by the operator's switchover.
    pub(crate) switchover: Arc<tokio::sync::Mutex<()>>,
    /// The era whose device a switchover has last taken away, and when.
    pub(crate) vacated: Option<(usize, Moment)>,
    pub(crate) switchovers: u64,
    /// The eras that a restart has ended, each with its last write.
    pub(crate) bequests: Vec<(usize, Written)>,
    /// Devices that went on from one.
    pub(crate) restarts: u64,
    last_value: Value,
}

/// A user of one device.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) volume: Arc<Volume>,
    /// The same, with the volume's sector size.
    pub(crate) device: Arc<dyn BlockDevice>,
    pub(crate) process: Arc<SimRuntime>,
    pub(crate) primary: Identity,
    opened: Ballot,
    pub(crate) era: usize,
    seen: Arc<Mutex<Observations>>,
}

/// Puts clients on each device that `node` opens.
pub(crate) async fn use_devices(
    node: Arc<Node>,
    process: Arc<SimRuntime>,
    threads: Threads,
    seen: Arc<Mutex<Observations>>,
) {
    loop {
        let volume = node.serving().await;
        let (opened, primary) = (volume.ballot(), volume.configuration().primary.identity);
        let device = with_sectors(volume.clone(), seen.lock().sector_size);
        seen.lock().check_sequel(&volume);
        let client = {
            let devices = &mut seen.lock().devices;
            let twice = devices.iter().any(|(other, _)| other.opened == opened);
            assert!(!twice, "two devices opened in ballot {opened}");
            let (volume, process, seen) = (volume.clone(), process.clone(), seen.clone());
            let era = devices.len();
            let client = Client { volume, device, process, primary, opened, era, seen };
            devices.push((client.clone(), Era::default()));
            client
        };
        let (era, backups) = (client.era, seen.lock().backups.clone());
        process.spawn(Box::pin(client.start(threads.clone())));
        if let Some(backups) = backups {
            let rng = Rng::with_seed(u64::from_le_bytes(random(&*process)));
            tokio::select! {
                biased;
                () = volume.failed() => {}
                () = backups.keep_taking((node.clone(), process.clone()), era, rng) => {}
            }
        }
        volume.failed().await;
    }
}

fn content(block: u64, value: Value) -> [u8; BLOCK] {
    let mut bytes = [0; BLOCK];
    if value != 0 {
        bytes[..8].copy_from_slice(&value.to_le_bytes());
        mark_as_plaintext(&mut bytes);
        bytes[BLOCK - 8..].copy_from_slice(&block.to_le_bytes());
    }
    bytes
}

fn value_of(block: u64, bytes: &[u8]) -> Value {
    let value = u64::from_le_bytes(*bytes.first_chunk().expect("a block is longer"));
    if bytes == content(block, value) { value } else { GARBLED }
}

/// The keys and values of what is checked of a volume with that many `blocks`.
pub(crate) fn checked_values(blocks: u64, read: impl Fn(u64) -> [u8; BLOCK]) -> Vec<(u64, Value)> {
    let whole = AREAS.into_iter().flatten().filter(|block| *block < blocks);
    let sectors = SECTOR_BLOCKS.flat_map(|block| sectors::values_of_block(block, &read(block)));
    whole.map(|block| (block, value_of(block, &read(block)))).chain(sectors).collect()
}

fn is_checked(block: &u64) -> bool {
    AREAS.iter().any(|area| area.contains(block))
}

impl Client {
    pub(crate) fn term(&self) -> Term {
        Term { primary: self.primary, ballots: self.opened..=self.volume.ballot() }
    }

    pub(crate) fn blocks(&self) -> u64 {
        self.volume.size() / BLOCK_BYTES
    }

    fn areas(&self, which: std::ops::Range<usize>) -> Vec<Blocks> {
        AREAS[which].iter().filter(|area| area.end <= self.blocks()).cloned().collect()
    }

    async fn start(self, threads: Threads) {
        let mut rng = Rng::with_seed(u64::from_le_bytes(random(&*self.process)));
        // Looking at everything pins the recovery down. Not looking tests what it does unseen.
        if rng.u8(..4) > 0 && self.read_all().await == Ok(Vec::new()) {
            for area in self.areas(QUIET) {
                self.write(area, false, None).await.ok();
            }
        }
        if rng.bool() {
            self.process.spawn(Box::pin(self.clone().keep_reading()));
        }
        for nth in 0..CLIENTS {
            // Threads meet only if they are busy.
            let is_hasty = threads.client(nth).is_some();
            let work = self.clone().work(rng.fork(), is_hasty);
            self.process.on(threads.client(nth)).spawn(Box::pin(work));
            if !self.device.sector_size().is_block() {
                self.process.spawn(Box::pin(self.clone().work_on_sectors(rng.fork())));
            }
        }
    }

    pub(crate) async fn pause(&self, rng: &mut Rng, is_hasty: bool) {
        let pause = if rng.u8(..5) == 0 && !is_hasty { rng.u64(..600) } else { rng.u64(..3) };
        let pause = if self.seen.lock().is_waiting { pause * 10 } else { pause };
        self.process.sleep(Duration::from_millis(pause)).await;
        while self.seen.lock().is_resting {
            self.process.sleep(Duration::from_millis(500)).await;
        }
    }

    pub(crate) fn new_value(&self) -> Value {
        let mut seen = self.seen.lock();
        seen.last_value += 1;
        seen.last_value
    }

    /// Goes on reading when the other clients are stuck in flushes.
    async fn keep_reading(self) {
        while self.read(AREAS[0].clone()).await != Err(DeviceError::Failed) {
            self.process.sleep(Duration::from_millis(400)).await;
        }
    }

    async fn work(self, mut rng: Rng, is_hasty: bool) {
        loop {
            self.pause(&mut rng, is_hasty).await;
            let area = &AREAS[rng.usize(..BUSY)];
            let start = rng.u64(area.clone());
            let (blocks, fua) = (start..rng.u64(start..area.end) + 1, rng.u8(..6) == 0);
            let patience = (rng.u8(..16) == 0).then(|| Duration::from_millis(rng.u64(..4)));
            let outcome = match rng.u8(..41) {
                0 => self.zero(rng.u64(126..130)..rng.u64(16_382..16_386), fua, patience).await,
                1..3 => self.zero(blocks, fua, patience).await,
                3..9 => within(patience, self.flush()).await.unwrap_or(Ok(())),
                9..20 => within(patience, self.read(blocks)).await.unwrap_or(Ok(())),
                20 if self.may_be_heavy() => match rng.bool() {
                    true => self.write(BULK.start..rng.u64(460..=BULK.end), fua, patience).await,
                    false => self.burst(rng.bool()).await,
                },
                _ => self.write(blocks, fua, patience).await,
            };
            if outcome == Err(DeviceError::Failed) {
                return;
            }
        }
    }

    fn may_be_heavy(&self) -> bool {
        let left = &mut self.seen.lock().heavy_requests;
        left.checked_sub(1).map(|fewer| *left = fewer).is_some()
    }

    /// Many separate requests at once.
    async fn burst(&self, has_data: bool) -> Result<(), DeviceError> {
        let request = async |nth: u64| {
            let blocks = BULK.end + 2 * nth..BULK.end + 2 * nth + 1;
            match has_data && nth.is_multiple_of(3) {
                true => self.write(blocks, false, None).await,
                false => self.zero(blocks, false, None).await,
            }
        };
        join_all((0..BURST).map(request)).await.into_iter().collect()
    }

    pub(crate) fn note<T>(&self, change: impl FnOnce(&mut Era) -> T) -> T {
        change(&mut self.seen.lock().devices[self.era].1)
    }

    /// Reads every block whose history is checked, and returns those that are damaged.
    pub(crate) async fn read_all(&self) -> Result<Vec<u64>, DeviceError> {
        let mut damaged = Vec::new();
        for area in self.areas(0..AREAS.len()) {
            if self.read(area.clone()).await.is_ok() {
                continue;
            }
            for block in area {
                match self.read(block..block + 1).await {
                    Err(DeviceError::Damaged) => damaged.push(block),
                    other => other?,
                }
            }
        }
        Ok(damaged)
    }

    async fn read(&self, blocks: Blocks) -> Result<(), DeviceError> {
        let began = self.note(Era::begin);
        let length = (blocks.end - blocks.start) as usize * BLOCK;
        let is_replaced = self.seen.lock().devices.iter().any(|(it, _)| it.opened > self.opened);
        let data = self.device.read(blocks.start * BLOCK_BYTES, length).await?;
        if is_replaced && !self.seen.lock().may_read_stale {
            self.seen.lock().stale_read = Some(self.opened);
        }
        let index = self.volume.write_index().0;
        for (block, bytes) in blocks.zip(data.expose().chunks_exact(BLOCK)) {
            let value = value_of(block, bytes);
            tracing::trace!("era {}: block {block} reads {value}", self.era);
            self.note(|era| era.read(began, block, value, index));
        }
        Ok(())
    }

    async fn write(
        &self,
        blocks: Blocks,
        fua: bool,
        patience: Option<Duration>,
    ) -> Result<(), DeviceError> {
        let value = self.new_value();
        let data: Vec<_> = blocks.clone().map(|block| content(block, value)).collect();
        let data = Plaintext::copy_of(data.as_flattened());
        let write = self.device.write(blocks.start * BLOCK_BYTES, data, fua);
        self.change(blocks, value, fua, within(patience, write)).await
    }

    pub(crate) async fn zero(
        &self,
        blocks: Blocks,
        fua: bool,
        patience: Option<Duration>,
    ) -> Result<(), DeviceError> {
        let length = (blocks.end - blocks.start) * BLOCK_BYTES;
        let zero = self.device.zero(blocks.start * BLOCK_BYTES, length, fua);
        self.change(blocks, 0, fua, within(patience, zero)).await
    }

    /// Grows the volume, which sets the new blocks to zeros, and then writes some.
    pub(crate) async fn grow(&self, node: &Arc<Node>) {
        let mut has_grown = false;
        let grow = async {
            has_grown = node.grow(Some(GROWN)).await.is_ok();
            has_grown.then_some(Ok(()))
        };
        self.change(self.blocks()..GROWN, 0, false, grow).await.ok();
        if has_grown && self.blocks() == GROWN {
            self.write(AREAS[QUIET.end - 1].clone(), true, None).await.ok();
        }
    }

    async fn change(
        &self,
        blocks: Blocks,
        value: Value,
        fua: bool,
        request: impl Future<Output = Option<Result<(), DeviceError>>>,
    ) -> Result<(), DeviceError> {
        if blocks.end - blocks.start == 1 && !is_checked(&blocks.start) {
            return request.await.unwrap_or(Ok(()));
        }
        let began = self.note(Era::begin);
        let sectors = sectors::keys(&blocks).filter(|_| !self.device.sector_size().is_block());
        for block in AREAS.into_iter().flatten().filter(|it| blocks.contains(it)).chain(sectors) {
            self.note(|era| era.writing(began, block, value, fua));
        }
        tracing::trace!("era {}: writing {value} to {blocks:?}", self.era);
        let is_cancelled = request.await.transpose()?.is_none();
        tracing::trace!(
            "era {}: wrote {value} to {blocks:?}, fua {fua}, cancelled {is_cancelled}",
            self.era
        );
        self.has_changed(began, fua, is_cancelled);
        Ok(())
    }

    pub(crate) fn has_changed(&self, began: Moment, fua: bool, is_cancelled: bool) {
        let index = self.volume.write_index().0;
        self.note(|era| era.wrote(began, index, is_cancelled));
        if fua && !is_cancelled {
            self.seen.lock().copies.flushed(&self.volume);
        }
    }

    pub(crate) async fn flush(&self) -> Result<(), DeviceError> {
        let began = self.note(Era::begin);
        tracing::trace!("era {}: flushing at {began:?}", self.era);
        self.volume.flush().await?;
        tracing::trace!("era {}: flushed at {began:?}", self.era);
        self.note(|era| era.flushed(began));
        self.seen.lock().copies.flushed(&self.volume);
        Ok(())
    }
}

/// `None` if the client gives up first, as one over NBD can.
pub(crate) async fn within<T>(
    patience: Option<Duration>,
    request: impl Future<Output = T>,
) -> Option<T> {
    match patience {
        Some(patience) => tokio::time::timeout(patience, request).await.ok(),
        None => Some(request.await),
    }
}
