//! Writes that can be checked afterwards, by hand or from a thread that keeps writing.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rbc_nbd::NbdClient;
use rbc_types::BLOCK;

use super::eventually;

/// The blocks that a model covers: the first 16 MiB.
const BLOCKS: usize = 4096;

/// For each block, the versions that it may have after a crash. Version zero is all zeros.
#[derive(Clone)]
pub(crate) struct Model {
    flushed: Vec<u64>,
    written: Vec<u64>,
    unflushed: Vec<usize>,
    rng: fastrand::Rng,
}

fn content(block: usize, version: u64) -> Vec<u8> {
    let stamp = if version == 0 {
        [0; 16]
    } else {
        (u128::from(version) << 64 | block as u128).to_be_bytes()
    };
    stamp.repeat(BLOCK / 16)
}

impl Model {
    pub(crate) fn new() -> Self {
        Self {
            flushed: vec![0; BLOCKS],
            written: vec![0; BLOCKS],
            unflushed: Vec::new(),
            rng: fastrand::Rng::with_seed(1),
        }
    }

    pub(crate) fn write(
        &mut self,
        client: &mut NbdClient,
        blocks: std::ops::Range<usize>,
    ) -> io::Result<()> {
        blocks.clone().for_each(|block| self.written[block] += 1);
        let data: Vec<_> =
            blocks.clone().map(|block| content(block, self.written[block])).collect();
        client.write((blocks.start * BLOCK) as u64, &data.concat(), false)?;
        self.unflushed.extend(blocks);
        Ok(())
    }

    pub(crate) fn flush(&mut self, client: &mut NbdClient) -> io::Result<()> {
        let covered = std::mem::take(&mut self.unflushed);
        client.flush()?;
        covered.into_iter().for_each(|block| self.flushed[block] = self.written[block]);
        Ok(())
    }

    /// Notes that `block` has been discarded.
    pub(crate) fn forget(&mut self, block: usize) {
        (self.flushed[block], self.written[block]) = (0, 0);
    }

    /// Rewrites every block, and flushes.
    pub(crate) fn fill(&mut self, client: &mut NbdClient) {
        self.unflushed.clear();
        (0..BLOCKS).step_by(256).for_each(|start| self.write(client, start..start + 256).unwrap());
        self.flush(client).unwrap();
    }

    /// A few writes at random places, and a flush.
    pub(crate) fn scatter(&mut self, client: &mut NbdClient) -> io::Result<()> {
        self.unflushed.clear();
        for _ in 0..self.rng.usize(1..5) {
            let count = if self.rng.u8(..16) == 0 { 100 } else { self.rng.usize(1..4) };
            let start = self.rng.usize(..=BLOCKS - count);
            self.write(client, start..start + count)?;
        }
        self.flush(client)
    }

    /// Fails on any block that is older than its last flush, and returns how many gave EIO.
    #[track_caller]
    pub(crate) fn check_or_error(&self, client: &mut NbdClient) -> usize {
        let mut errors = 0;
        for start in (0..BLOCKS).step_by(128) {
            let whole = client.read((start * BLOCK) as u64, 128 * BLOCK as u32);
            for block in start..start + 128 {
                let alone = || client.read((block * BLOCK) as u64, BLOCK as u32);
                match whole
                    .as_ref()
                    .map(|data| data[(block - start) * BLOCK..][..BLOCK].to_vec())
                    .or_else(|_| { alone }())
                {
                    Ok(data) => {
                        let version = u64::from_be_bytes(*data.first_chunk().unwrap());
                        let legal = self.flushed[block]..=self.written[block];
                        assert!(
                            legal.contains(&version),
                            "block {block} has version {version}, not {legal:?}"
                        );
                        assert!(data == content(block, version), "block {block} is garbled");
                    }
                    Err(error) => {
                        assert_eq!(error.raw_os_error(), Some(5), "{error}");
                        errors += 1;
                    }
                }
            }
        }
        errors
    }

    /// Every flushed write is there.
    #[track_caller]
    pub(crate) fn check(&self, client: &mut NbdClient) {
        assert_eq!(self.check_or_error(client), 0, "blocks gave EIO");
    }
}

/// Writes and flushes until it is stopped, and reconnects whenever its socket fails.
pub(crate) struct Writer {
    stop: Arc<AtomicBool>,
    rounds: Arc<Mutex<Rounds>>,
    thread: Option<JoinHandle<Model>>,
}

#[derive(Clone, Default)]
pub(crate) struct Rounds {
    /// When each round that ended in a completed flush began, and how long it took.
    pub(crate) flushes: Vec<(Instant, Duration)>,
    pub(crate) errors: usize,
}

impl Writer {
    pub(crate) fn start(socket: PathBuf, mut model: Model) -> Self {
        let (stop, rounds) =
            (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(Rounds::default())));
        let (stopped, shared) = (stop.clone(), rounds.clone());
        let thread = std::thread::spawn(move || {
            let mut connection = None;
            while !stopped.load(Ordering::Relaxed) {
                let Some(client) = &mut connection else {
                    std::thread::sleep(Duration::from_millis(10));
                    connection = super::newcomer::connect(&socket).ok();
                    continue;
                };
                let began = Instant::now();
                if model.scatter(client).is_ok() {
                    shared.lock().unwrap().flushes.push((began, began.elapsed()));
                    std::thread::sleep(Duration::from_millis(2));
                } else {
                    shared.lock().unwrap().errors += 1;
                    connection = None;
                }
            }
            model
        });
        Self { stop, rounds, thread: Some(thread) }
    }

    pub(crate) fn rounds(&self) -> Rounds {
        self.rounds.lock().unwrap().clone()
    }

    /// Waits until several more flushes have completed.
    #[track_caller]
    pub(crate) fn advances(&self) {
        let count = || self.rounds.lock().unwrap().flushes.len();
        let before = count();
        eventually("the writer's flushes complete", || (count() >= before + 10).then_some(()));
    }

    pub(crate) fn finish(mut self) -> Model {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }
}

impl Rounds {
    /// The rounds that took longer than `limit`.
    pub(crate) fn pauses(&self, limit: Duration) -> Vec<Duration> {
        self.flushes.iter().map(|(_, took)| *took).filter(|took| *took > limit).collect()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}
