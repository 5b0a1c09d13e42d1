//! Retiring a volume. Its disks and its key stay, since snapshots open only with that.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use rbc_node::RegisterError;

use super::stopped::require_stopped;
use crate::access::Access;
use crate::blocking::block_on;
use crate::config::Config;
use crate::created::sync_folder_of;
use crate::key;
use crate::places::installed_configurations;

/// Goes on only if the operator will `confirm`. Returns where the volume's files are now.
pub fn destroy(
    config: &Config,
    force: bool,
    confirm: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<Vec<PathBuf>> {
    let (access, keys) = (Access::read(config)?, key::require(config)?.keys);
    let check = || {
        block_on(async {
            let record = access.slot(keys.clone())?.record().await.context("nothing was destroyed. If the record is gone, or the name is in use again, only move this volume's files aside")?;
            match RegisterError::of_fate(&record) {
                None => require_stopped(config, &keys, &record, force).await,
                Some(RegisterError::Destroyed) => Ok(()),
                Some(error) => Err(error.into()),
            }
        })
    };
    check()?;
    confirm()?;
    // The question may have waited for long.
    check()?;
    block_on(async { Ok(access.slot(keys.clone())?.destroy().await?) })?;

    let key_of = |config: &Config| config.key_file.as_ref().map(|file| config.resolve(file));
    let others = installed_configurations().into_iter().filter(|path| *path != config.path);
    let mut others = others.filter_map(|path| Config::find(Some(&path), None).ok());
    let in_the_way = config.path.with_file_name(format!("{}.key", config.name));
    let key = key_of(config).filter(|key| *key == in_the_way && key.exists());
    let key = key.filter(|key| !others.any(|other| key_of(&other).as_ref() == Some(key)));
    let put_aside = |path: PathBuf| {
        let aside = path.with_added_extension(format!("destroyed-{}", config.pin().volume));
        let renamed = fs::rename(&path, &aside).and_then(|()| sync_folder_of(&path));
        renamed.map(|()| aside).with_context(|| {
            format!(
                "the volume is destroyed, but {} cannot be renamed; move it yourself",
                path.display()
            )
        })
    };
    [config.path.clone()].into_iter().chain(key).map(put_aside).collect()
}
