//! Files that a crash leaves old or new, and that one process uses at a time.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path};

use anyhow::Context;

pub(crate) fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Returns a lock and the contents. Two processes with one state would be a fork.
pub(crate) fn take(path: &Path) -> anyhow::Result<(File, Vec<u8>)> {
    let lock = path.metadata().and_then(|_| File::create(path.with_added_extension("lock")));
    let lock = lock.with_context(|| format!("cannot use {}", path.display()))?;
    lock.try_lock().with_context(|| format!("another process is using {}", path.display()))?;
    Ok((lock, read(path)?))
}

pub(crate) fn replace(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    let write = || {
        let new = path::absolute(path)?.with_added_extension("new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&new, path)?;
        File::open(new.with_file_name("."))?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
