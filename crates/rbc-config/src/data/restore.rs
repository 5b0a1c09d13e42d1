//! Fills a new volume from a snapshot, or brings it forward from an earlier one.

use anyhow::bail;
use futures::channel::mpsc;
use futures::future::try_join;
use futures::{SinkExt, StreamExt, TryStreamExt};
use rbc_recovery::Filling;
use rbc_snapshot::{Name, Repository, Snapshot, SnapshotError};
use rbc_types::{BLOCK_BYTES, SnapshotId};

use super::fill::{Session, Watcher, check_size, unfinished};
use super::library::Library;
use super::primary;
use crate::error::usage;
use crate::target::Target;

/// With `more`, the volume stays closed.
pub async fn restore(
    target: &Target,
    library: &Library,
    (repository, snapshot): &(Repository, Snapshot),
    more: bool,
    watcher: &dyn Watcher,
) -> anyhow::Result<()> {
    let (status, facts, volume) = (primary::status(target)?, snapshot.facts(), repository.volume());
    if target.config.pin().volume == volume {
        return Err(usage(
            "a snapshot is never restored into its own volume; create a new one with `rbc init`, and name that with --config",
        ));
    } else if u32::from(status.sector_size.unwrap_or_default()) != facts.sector_size {
        return Err(usage(format!(
            "the snapshot has sectors of {0} bytes, and this volume has not; create one with `rbc init --sector-size {0}`",
            facts.sector_size
        )));
    }
    check_size(&status, facts.blocks * BLOCK_BYTES)?;
    let names = Name::list(&*library.bucket, Some(volume)).await?;
    let mut session = Session::begin(target, watcher).await?;
    if session.state.base.is_some() && session.state.source != Some(volume) {
        bail!(
            "the volume holds a snapshot of another volume, so it is left as it is; fill a new one from `rbc init`"
        );
    }
    let fill = async {
        let base = resume(&mut session, repository, &names, snapshot).await?;
        bring(&mut session, repository, base.as_ref(), snapshot).await
    };
    fill.await.map_err(unfinished)?;
    if more { Ok(()) } else { session.open_volume(target).await }
}

/// Finishes an earlier restore of another snapshot than `wanted`. It returns the snapshot that the
/// volume then starts from, or resets the session's state if the repository no longer has that.
async fn resume(
    session: &mut Session<'_>,
    repository: &Repository,
    names: &[Name],
    wanted: &Snapshot,
) -> anyhow::Result<Option<Snapshot>> {
    let find = async |id: SnapshotId| match names.iter().find(|name| name.id == id) {
        Some(name) => anyhow::Ok(repository.snapshot(*name).await?),
        None => Err(SnapshotError::Gone(id.to_string()).into()),
    };
    let Filling { base, goal, .. } = session.state;
    let resumed: anyhow::Result<_> = async {
        let base = if let Some(id) = base { Some(find(id).await?) } else { None };
        let Some(goal) = goal.filter(|goal| *goal != wanted.name().id) else { return Ok(base) };
        let goal = find(goal).await?;
        bring(session, repository, base.as_ref(), &goal).await.map(|()| Some(goal))
    }
    .await;
    match resumed.as_ref().map_err(anyhow::Error::downcast_ref) {
        Err(Some(why @ (SnapshotError::Damaged(_) | SnapshotError::Gone(_)))) => {
            let news = format!(
                "The last restore cannot be continued ({why}), so this one writes everything."
            );
            session.watcher.tell(&news);
            session.state = Filling::default();
            Ok(None)
        }
        _ => resumed,
    }
}

/// Makes the volume, which starts from `base`, equal to `goal`.
async fn bring(
    session: &mut Session<'_>,
    repository: &Repository,
    base: Option<&Snapshot>,
    goal: &Snapshot,
) -> anyhow::Result<()> {
    let (source, id) = (Some(repository.volume()), Some(goal.name().id));
    let done = if session.state.goal == id { session.state.done } else { 0 };
    let mut changes = repository.changes(base, goal, done).await?;
    let base = base.map(|base| base.name().id);
    session.start(Filling { source, base, goal: id, done, ..Filling::default() }).await?;
    // The store is read while the node writes.
    let (mut sender, mut receiver) = mpsc::channel(2);
    let read = async move {
        while let Some(change) = changes.try_next().await? {
            sender.send(change).await?;
        }
        anyhow::Ok(())
    };
    let write = async {
        while let Some(change) = receiver.next().await {
            session.apply(change).await?;
        }
        Ok(())
    };
    try_join(read, write).await?;
    session.state = Filling { source, base: id, ..Filling::default() };
    session.note().await
}
