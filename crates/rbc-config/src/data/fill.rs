//! What a restore and an import have in common: a closed volume, and notes of how far they are.

use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use rbc_daemon::{Filler, Found};
use rbc_node::Status;
use rbc_recovery::Filling;
use rbc_snapshot::Change;
use rbc_types::BLOCK_BYTES;

use crate::error::usage;
use crate::target::Target;

/// A crash costs about this much work.
const NOTE_INTERVAL: Duration = Duration::from_secs(2);
const DEVICE_PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);
const STILL_CLOSED: &str = "The volume stays closed; run this again to go on from where it was";

/// What a fill tells its user.
pub trait Watcher {
    /// How far it is, from 0 to 1.
    fn advance(&self, done: f64);

    fn tell(&self, news: &str);
}

pub(super) struct Session<'a> {
    pub(super) filler: Filler,
    pub(super) watcher: &'a dyn Watcher,
    blocks: u64,
    /// What the record says, or will at the next note.
    pub(super) state: Filling,
    is_blank: bool,
    noted: Instant,
}

/// Refuses a volume that has no room for `bytes`.
pub(super) fn check_size(status: &Status, bytes: u64) -> anyhow::Result<()> {
    match status.size.filter(|size| *size < bytes) {
        None => Ok(()),
        Some(size) => Err(usage(format!(
            "the volume has {size} bytes, and this needs {}; run `rbc grow`, or create a larger one",
            bytes.next_multiple_of(BLOCK_BYTES)
        ))),
    }
}

/// For an error after the volume has been closed.
pub(super) fn unfinished(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{error:#}. {STILL_CLOSED}")
}

impl<'a> Session<'a> {
    pub(super) async fn begin(target: &Target, watcher: &'a dyn Watcher) -> anyhow::Result<Self> {
        let (filler, Found { blocks, earlier }) =
            Filler::begin(&target.run_dir).await.map_err(anyhow::Error::msg)?;
        let (state, is_blank) = (earlier.unwrap_or_default(), earlier.is_none());
        Ok(Self { filler, watcher, blocks, state, is_blank, noted: Instant::now() })
    }

    /// Records `state`, and makes the blocks that it says nothing of zeros.
    pub(super) async fn start(&mut self, state: Filling) -> anyhow::Result<()> {
        self.state = state;
        self.note().await?;
        if state.done > 0 {
            self.watcher.tell(&format!("Going on from byte {}.", state.done * BLOCK_BYTES));
        }
        if !std::mem::take(&mut self.is_blank) && state.base.is_none() {
            self.filler.zero(state.done..self.blocks).await.map_err(anyhow::Error::msg)?;
        }
        Ok(())
    }

    pub(super) async fn apply(&mut self, change: Change) -> anyhow::Result<()> {
        match change {
            Change::Data(start, data) => self.filler.write(start, &data).await,
            Change::Zeros(_) if self.state.base.is_none() => Ok(()),
            Change::Zeros(blocks) => self.filler.zero(blocks).await,
            Change::Reached(block, done) => {
                self.state.done = block;
                self.watcher.advance(done);
                return if self.noted.elapsed() < NOTE_INTERVAL {
                    Ok(())
                } else {
                    self.note().await
                };
            }
        }
        .map_err(anyhow::Error::msg)
    }

    pub(super) async fn note(&mut self) -> anyhow::Result<()> {
        self.filler.note(Some(self.state)).await.map_err(anyhow::Error::msg)?;
        self.noted = Instant::now();
        Ok(())
    }

    /// Returns once the volume has its device.
    pub(super) async fn open_volume(mut self, target: &Target) -> anyhow::Result<()> {
        self.filler.note(None).await.map_err(|why| {
            anyhow!("{why}. If `rbc status` shows that the volume is still closed, run this again")
        })?;
        let began = Instant::now();
        loop {
            let status = target.status()?;
            if status.device.is_some() {
                return Ok(());
            } else if status.device_error.is_some() || began.elapsed() > DEVICE_PATIENCE {
                let why = status.node.reason.unwrap_or_default();
                bail!("the volume is filled, but has no device: {why}");
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
