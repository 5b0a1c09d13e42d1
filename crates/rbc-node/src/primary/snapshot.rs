//! Takes a snapshot while writes go on.
//!
//! Each round opens a tap, and copies what differs between a checkpoint and the repository's tree.
//! If the tap has kept every write up to a second checkpoint, those make the tree that checkpoint's,
//! which the two roots prove. Otherwise there is another round, and from the third on writers are slowed.

use std::sync::Arc;
use std::time::Duration;

use rbc_snapshot::{Facts, Objects, Repository, Run, Snapshot};
use rbc_types::{Digest, Mutex, Position};
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::tap::Tap;
use super::volume::{MIN_PACE_BYTES_PER_SECOND, Pacer};
use crate::Volume;
use crate::context::Context;

/// A tap holds twice `buffer`, up to this.
const MAX_TAP_BYTES: u64 = 64 << 20;
const MAX_ROUNDS: u32 = 30;
const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// For deleting what a failed run has stored. The next one does the rest.
const CLEAN_UP_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SnapshotOrder {
    /// The hash of the repository's URL.
    pub place: Digest,
    pub note: String,
    /// Now, in seconds since 1970.
    pub time: u64,
    pub bytes_per_second: Option<u64>,
    /// Share nothing with earlier snapshots.
    pub is_full: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SnapshotProgress {
    pub round: u32,
    /// How far that is, from 0 to 1.
    pub done: f64,
    /// The bytes per second that writers are held to.
    pub pace: Option<u64>,
}

/// However it ends, it lets go of the writers and of its number.
struct Attempt {
    job: Job,
    number: u64,
    progress: Mutex<SnapshotProgress>,
}

pub(crate) async fn take(
    cx: &Arc<Context>,
    volume: Arc<Volume>,
    objects: Arc<dyn Objects>,
    order: SnapshotOrder,
    report: impl Fn(SnapshotProgress) + Send + Sync,
) -> Result<Snapshot, String> {
    let (began, job) = (cx.now(), Job::begin(cx, volume).await?);
    // This waits for the changes of any job before.
    let record = job.record(|_| Ok(())).await?;
    if record.filling.is_some() {
        return Err("the volume is being filled; finish the restore or the import first".into());
    }
    let repository = Repository::new(objects, cx.keys.clone(), cx.runtime.clone());
    let (seen, place) = (record.snapshots.clone(), order.place);
    let plan = repository
        .plan((&seen, place), job.volume.ballot(), order.is_full)
        .await
        .map_err(explain)?;
    let (number, replaces) = (plan.number, plan.replaces);
    let attempt = Attempt { job, number, progress: Mutex::default() };
    attempt.job.record(move |record| record.snapshots.begin(number, &seen)).await?;

    let run = Run::begin(&repository, plan, order.bytes_per_second).await;
    let store = async {
        let (position, blocks, at) = attempt.converge(&run).await?;
        // Otherwise it could hold writes that a recovery drops.
        attempt.job.flush().await?;
        run.check_spots().await.map_err(explain)?;
        Ok(Facts {
            time: order.time.saturating_add(at.saturating_sub(began).as_secs()),
            note: order.note,
            blocks,
            sector_size: record.sector_size.into(),
            ballot: position.ballot.number(),
            write_index: position.index.0,
        })
    };
    let keep_reporting = async {
        loop {
            report(SnapshotProgress { done: run.progress(), ..*attempt.progress.lock() });
            cx.runtime.sleep(REPORT_INTERVAL).await;
        }
    };
    let stored = tokio::select! {
        biased;
        () = attempt.job.volume.failed() => Err(attempt.job.closed()),
        stored = store => stored,
        never = keep_reporting => never,
    };
    attempt.release_writers();
    if stored.is_err() {
        cx.limit(CLEAN_UP_PATIENCE, run.discard()).await;
    }
    let snapshot = run.publish(stored?).await.map_err(explain)?;
    let newest = snapshot.as_newest();
    attempt.job.record(move |record| record.snapshots.conclude(place, newest, replaces)).await?;
    tracing::info!(event = "snapshot", "snapshot {} is taken", newest.id());
    Ok(snapshot)
}

fn explain(error: rbc_snapshot::SnapshotError) -> String {
    use rbc_snapshot::SnapshotError::{Damaged, Gone, Hidden, WrongKey};
    match error {
        Damaged(_) | Gone(_) | Hidden(_) | WrongKey(_) => {
            format!("{error}; put back what it had, or use --full to store everything anew")
        }
        _ => error.to_string(),
    }
}

impl Attempt {
    /// Returns the position that the run's tree is of, the size there, and when that was.
    async fn converge(&self, run: &Run<'_>) -> Result<(Position, u64, Duration), String> {
        let Job { cx, volume, .. } = &self.job;
        let tap_bytes = cx.settings.backlog_bytes.saturating_mul(2).min(MAX_TAP_BYTES);
        for round in 1..=MAX_ROUNDS {
            self.progress.lock().round = round;
            let (began, added) = (cx.now(), run.added_bytes());
            volume.tap(|tap| *tap = Some(Tap::new(tap_bytes)));
            let (_, root) = self.job.checkpoint().await?;
            run.copy(&cx.store, || volume.blocks(), root).await.map_err(explain)?;
            if !volume.tap(|tap| tap.as_ref().is_some_and(Tap::has_overflowed)) {
                // Blocks that a growth adds are zeros before the size says so.
                let (blocks, at) = (volume.blocks(), cx.now());
                let (position, root) = self.job.checkpoint().await?;
                let tap = volume.tap(Option::take).filter(|_| volume.blocks() == blocks);
                if let Some(writes) = tap.and_then(|tap| tap.writes_until(position.index)) {
                    self.release_writers();
                    run.apply(writes).await.map_err(explain)?;
                    if run.root() != root {
                        return Err("what was stored is not the volume's state, so it is dropped; run `rbc scrub`, and then this again".into());
                    }
                    return Ok((position, blocks, at));
                }
            }
            tracing::trace!(mark = "snapshot-goes-round");
            if round >= 2 {
                // Half the speed of the copy, or what would have half filled the tap.
                let bytes = (run.added_bytes() - added).max(tap_bytes) / 2;
                let rate = (bytes as f64 / (cx.now() - began).as_secs_f64()) as u64;
                self.slow_writers(rate.max(MIN_PACE_BYTES_PER_SECOND.min(tap_bytes)));
            }
        }
        Err(format!(
            "writes have outrun the upload for {MAX_ROUNDS} rounds, although they were slowed; raise --rate, or use a faster store"
        ))
    }

    fn slow_writers(&self, bytes_per_second: u64) {
        tracing::trace!(mark = "snapshot-slows-writers");
        if self.progress.lock().pace.replace(bytes_per_second).is_none() {
            tracing::warn!("writes outrun the snapshot, so they are slowed until it has caught up");
        }
        self.job.volume.set_pace(Pacer::Snapshot, Some(bytes_per_second));
    }

    fn release_writers(&self) {
        drop(self.job.volume.tap(Option::take));
        self.job.volume.set_pace(Pacer::Snapshot, None);
        self.progress.lock().pace = None;
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.release_writers();
        let number = self.number;
        drop(self.job.record(move |record| {
            record.snapshots.abandon(number);
            Ok(())
        }));
    }
}
