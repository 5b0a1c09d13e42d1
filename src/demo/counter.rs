//! The application under attack: a number that is durable after every change.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rbc_nbd::NbdClient;
use rbc_types::BLOCK;

use super::program::run_program;

#[derive(PartialEq)]
pub(super) enum Medium {
    /// A file in a file system that is mounted here.
    Ext4(PathBuf),
    /// The first block of the disk.
    Blocks,
}

pub(super) struct Counter {
    storage: Storage,
    /// After `storage`, so that the file is closed before the unmount.
    _mount: Option<Mount>,
}

enum Storage {
    File(File),
    Nbd(NbdClient),
}

struct Mount(PathBuf);

impl Counter {
    pub(super) fn create(device: &Path, medium: &Medium) -> anyhow::Result<Self> {
        if *medium != Medium::Blocks {
            run_program(Command::new("mkfs.ext4").args(["-q", "-F", "-b", "4096"]).arg(device))?;
        }
        let mut counter = Self::open(device, medium)?;
        counter.write(0)?;
        Ok(counter)
    }

    pub(super) fn open(device: &Path, medium: &Medium) -> anyhow::Result<Self> {
        let open = |path: &Path| {
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)
                .map(Storage::File)
        };
        Ok(match medium {
            Medium::Ext4(folder) => {
                fs::create_dir_all(folder)?;
                run_program(Command::new("mount").arg(device).arg(folder))?;
                let mount = Mount(folder.clone());
                Self { storage: open(&folder.join("wrong-guesses"))?, _mount: Some(mount) }
            }
            Medium::Blocks if device.metadata()?.file_type().is_socket() => Self {
                storage: Storage::Nbd(NbdClient::connect(device, Duration::from_secs(60))?),
                _mount: None,
            },
            Medium::Blocks => Self { storage: open(device)?, _mount: None },
        })
    }

    pub(super) fn read(&mut self) -> anyhow::Result<u64> {
        let mut number = [0; 8];
        match &mut self.storage {
            Storage::File(file) => file.read_exact_at(&mut number, 0)?,
            Storage::Nbd(client) => number.copy_from_slice(&client.read(0, BLOCK as u32)?[..8]),
        }
        Ok(u64::from_le_bytes(number))
    }

    pub(super) fn increment(&mut self) -> anyhow::Result<()> {
        let count = self.read()?;
        self.write(count + 1)
    }

    fn write(&mut self, count: u64) -> anyhow::Result<()> {
        let mut block = [0; BLOCK];
        block[..8].copy_from_slice(&count.to_le_bytes());
        match &mut self.storage {
            Storage::File(file) => file.write_all_at(&block, 0).and_then(|()| file.sync_all())?,
            Storage::Nbd(client) => client.write(0, &block, false).and_then(|()| client.flush())?,
        }
        Ok(())
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        run_program(Command::new("umount").arg("--lazy").arg(&self.0)).ok();
    }
}
