//! Writes a snapshot as a raw image.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, absolute};

use anyhow::{Context, anyhow};
use futures::TryStreamExt;
use rbc_snapshot::{Change, Repository, Snapshot};
use rbc_types::BLOCK_BYTES;

use crate::created::sync_folder_of;
use crate::error::usage;

/// The image is sparse, and appears only when it is whole. It calls `show` with how far it is.
pub async fn export(
    (repository, snapshot): &(Repository, Snapshot),
    image: &Path,
    show: impl Fn(f64),
) -> anyhow::Result<()> {
    if image == Path::new("-") {
        return Err(usage("an image is sparse, and cannot go to standard output; name a new file"));
    }
    let stop = rbc_daemon::stop_signal()?;
    let image = absolute(image).map_err(usage)?;
    if image.symlink_metadata().is_ok_and(|found| !found.is_file() || found.len() > 0) {
        return Err(usage(format!("{} exists; remove it, or name a new file", image.display())));
    }
    let partial = image.with_added_extension("rbc-partial");
    let cannot_write = || format!("cannot write {}", partial.display());
    // Unless an export has it locked, it is from one that was killed.
    if let Ok(left) = File::open(&partial) {
        left.try_lock().map_err(|_| usage(format!("another export writes {}", image.display())))?;
        fs::remove_file(&partial).with_context(cannot_write)?;
    }
    let file = File::options().write(true).create_new(true).mode(0o600).open(&partial);
    let file = file.and_then(|file| file.lock().map(|()| file)).with_context(cannot_write)?;
    let write = async {
        let size = snapshot.facts().blocks * BLOCK_BYTES;
        file.set_len(size).with_context(cannot_write)?;
        let mut changes = repository.changes(None, snapshot, 0).await?;
        while let Some(change) = changes.try_next().await? {
            match change {
                Change::Data(start, data) => file
                    .write_all_at(data.expose(), start * BLOCK_BYTES)
                    .with_context(cannot_write)?,
                Change::Zeros(_) => {}
                Change::Reached(_, done) => show(done),
            }
        }
        let named = file.sync_all().and_then(|()| fs::rename(&partial, &image));
        named.and_then(|()| sync_folder_of(&image)).with_context(cannot_write)
    };
    let written = tokio::select! {
        written = write => written,
        () = stop => Err(anyhow!("the export was stopped, and has left nothing")),
    };
    written.inspect_err(|_| drop(fs::remove_file(&partial)))
}
