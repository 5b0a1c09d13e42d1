//! Clients of a volume with 512-byte sectors. Each sector of two blocks has a history of its own.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use rbc_types::{BLOCK, Blocks, DeviceError, Plaintext, SectorSize};

use crate::history::{Era, Value};
use crate::workload::{Client, GARBLED, within};

pub(crate) const SECTOR_BLOCKS: Blocks = 8..10;
const SECTOR: usize = SectorSize::Small.bytes();
const PER_BLOCK: u64 = (BLOCK / SECTOR) as u64;
const SECTORS: Range<u64> = SECTOR_BLOCKS.start * PER_BLOCK..SECTOR_BLOCKS.end * PER_BLOCK;
/// What the history adds to a sector's number, to tell it from a block's.
const KEY: u64 = 1_000_000;

/// The keys of the checked sectors in `blocks`.
pub(crate) fn keys(blocks: &Blocks) -> impl Iterator<Item = u64> {
    SECTORS.filter(|sector| blocks.contains(&(sector / PER_BLOCK))).map(|sector| KEY + sector)
}

fn content(sector: u64, value: Value) -> [u8; SECTOR] {
    let mut bytes = [0; SECTOR];
    if value != 0 {
        bytes[..8].copy_from_slice(&value.to_le_bytes());
        bytes[SECTOR - 8..].copy_from_slice(&sector.to_le_bytes());
    }
    bytes
}

/// The keys and values in `bytes`, which begin at sector `first`.
fn values(first: u64, bytes: &[u8]) -> Vec<(u64, Value)> {
    let each = (first..).zip(bytes.as_chunks::<SECTOR>().0).map(|(sector, bytes)| {
        let value = u64::from_le_bytes(*bytes.first_chunk().expect("a sector is longer"));
        (KEY + sector, if *bytes == content(sector, value) { value } else { GARBLED })
    });
    each.collect()
}

pub(crate) fn values_of_block(block: u64, bytes: &[u8; BLOCK]) -> Vec<(u64, Value)> {
    values(block * PER_BLOCK, bytes)
}

impl Client {
    pub(crate) async fn work_on_sectors(self, mut rng: Rng) {
        loop {
            self.pause(&mut rng, false).await;
            let start = rng.u64(SECTORS);
            let sectors = match rng.u8(..5) {
                0 => start - start % PER_BLOCK..(start + 1).next_multiple_of(PER_BLOCK),
                1 => start..rng.u64(start..SECTORS.end) + 1,
                _ => start..start + 1,
            };
            let patience = (rng.u8(..8) == 0).then(|| Duration::from_millis(rng.u64(..4)));
            let outcome = match rng.u8(..8) {
                0..3 => self.read_sectors(if rng.bool() { sectors } else { SECTORS }).await,
                3 => self.write_sectors(sectors, 0, rng.u8(..6) == 0, patience).await,
                _ => {
                    self.write_sectors(sectors, self.new_value(), rng.u8(..6) == 0, patience).await
                }
            };
            if outcome == Err(DeviceError::Failed) {
                return;
            }
        }
    }

    async fn read_sectors(&self, sectors: Range<u64>) -> Result<(), DeviceError> {
        let (began, length) = (self.note(Era::begin), sectors.clone().count() * SECTOR);
        let data = self.device.read(sectors.start * SECTOR as u64, length).await?;
        let index = self.volume.write_index().0;
        for (key, value) in values(sectors.start, data.expose()) {
            self.note(|era| era.read(began, key, value, index));
        }
        Ok(())
    }

    /// Zeros are a discard.
    async fn write_sectors(
        &self,
        sectors: Range<u64>,
        value: Value,
        fua: bool,
        patience: Option<Duration>,
    ) -> Result<(), DeviceError> {
        let (began, offset) = (self.note(Era::begin), sectors.start * SECTOR as u64);
        sectors.clone().for_each(|it| self.note(|era| era.writing(began, KEY + it, value, fua)));
        let data = Vec::from_iter(sectors.map(|sector| content(sector, value))).into_flattened();
        let request = match value {
            0 => self.device.zero(offset, data.len() as u64, fua),
            _ => self.device.write(offset, Plaintext::copy_of(&data), fua),
        };
        let outcome = within(patience, request).await;
        if outcome == Some(Err(DeviceError::Failed)) {
            return Err(DeviceError::Failed);
        }
        // One that meets a damaged block is over as well.
        self.has_changed(began, fua, outcome != Some(Ok(())));
        Ok(())
    }
}
