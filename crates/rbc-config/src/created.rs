//! New files that replace nothing, and are removed again unless all goes well.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, anyhow};

#[derive(Default)]
pub(crate) struct Created(Vec<PathBuf>);

impl Created {
    pub(crate) fn keep(mut self) {
        self.0.clear();
    }

    /// Writes the file durably.
    pub(crate) fn add(&mut self, path: &Path, mode: u32, text: &str) -> anyhow::Result<()> {
        let mut file = match OpenOptions::new().write(true).create_new(true).mode(mode).open(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return Err(anyhow!(
                    "{} already exists, and is never overwritten; choose another name, --dir or --config",
                    path.display()
                ));
            }
            opened => opened.with_context(|| format!("cannot create {}", path.display()))?,
        };
        self.0.push(path.to_owned());
        file.write_all(text.as_bytes())
            .and_then(|()| file.sync_all())
            .and_then(|()| sync_folder_of(path))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Makes a file's new name durable.
pub(crate) fn sync_folder_of(file: &Path) -> std::io::Result<()> {
    File::open(absolute(file)?.with_file_name(""))?.sync_all()
}

impl Drop for Created {
    fn drop(&mut self) {
        for path in &self.0 {
            fs::remove_file(path).ok();
        }
    }
}
