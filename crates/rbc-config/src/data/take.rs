//! Has the primary take a snapshot.

use std::time::SystemTime;

use anyhow::{Context, anyhow};
use rbc_node::{SnapshotOrder, SnapshotProgress};
use rbc_types::SnapshotId;

use super::bucket::Bucket;
use super::primary;
use crate::target::Target;

const MAX_NOTE_BYTES: usize = 1024;

pub fn parse_note(text: &str) -> Result<String, String> {
    match text.len() <= MAX_NOTE_BYTES && !text.contains(char::is_control) {
        true => Ok(text.to_owned()),
        false => Err(format!("it must be one line of at most {MAX_NOTE_BYTES} bytes")),
    }
}

/// It calls `open` only on the primary, and fills in the `order`'s place and time.
pub async fn take_snapshot(
    target: &Target,
    open: impl FnOnce() -> anyhow::Result<std::sync::Arc<Bucket>>,
    order: SnapshotOrder,
    show: impl Fn(SnapshotProgress),
) -> anyhow::Result<SnapshotId> {
    primary::status(target)?;
    let (bucket, time) = (open()?, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    let order = SnapshotOrder { place: bucket.url.place(), time, ..order };
    let taken = rbc_daemon::take_snapshot(&target.run_dir, order, &*bucket, show).await;
    let taken = taken.context("the node has ended meanwhile; see its log, and run this again")?;
    taken.map_err(|why| anyhow!("no snapshot was taken: {why}"))
}
