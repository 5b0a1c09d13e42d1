//! `/dev/rbc/NAME`, which leads to a volume's kernel device.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use rbc_types::{Mutex, VolumeId};

const LINKS: &str = "/dev/rbc";

pub(crate) struct Link {
    path: PathBuf,
    volume: VolumeId,
    /// A hidden file beside the link, with the id of the volume that has the name. Those that serve
    /// that volume hold a shared lock on it.
    claim_path: PathBuf,
    claim: Mutex<Option<File>>,
}

impl Link {
    pub(crate) fn new(name: &str, volume: VolumeId) -> Self {
        let [path, claim_path] = [name, &format!(".{name}")].map(|it| Path::new(LINKS).join(it));
        Self { path, volume, claim_path, claim: Mutex::default() }
    }

    pub(crate) fn point_at(&self, device: &Path) {
        let pointed = self.claim().and_then(|()| {
            // After a restart it is right already, and must not be away for a moment.
            if self.path.read_link().is_ok_and(|target| target == device) {
                return Ok(());
            }
            fs::remove_file(&self.path).ok();
            std::os::unix::fs::symlink(device, &self.path)
        });
        match pointed {
            Ok(()) => announce(device),
            Err(error) => tracing::warn!(
                "cannot create the link {}: {error}; use {} instead",
                self.path.display(),
                device.display()
            ),
        }
    }

    fn claim(&self) -> io::Result<()> {
        fs::create_dir_all(LINKS)?;
        let mut options = File::options();
        let mut file =
            options.read(true).write(true).create(true).truncate(false).open(&self.claim_path)?;
        let (own, mut holder) = (self.volume.to_string(), String::new());
        let is_free = file.try_lock().is_ok();
        if is_free {
            file.write_all(own.as_bytes())?;
        }
        file.lock_shared()?;
        if !is_free && file.read_to_string(&mut holder).map(|_| holder != own)? {
            return Err(io::Error::other("another volume of that name has it"));
        }
        *self.claim.lock() = Some(file);
        Ok(())
    }

    /// Another node on this machine may have taken the link over.
    pub(crate) fn remove(&self, device: &Path) {
        if self.path.read_link().is_ok_and(|target| target == device) {
            fs::remove_file(&self.path).ok();
            announce(device);
        }
        self.claim.lock().take();
        if let Ok(claim) = File::open(&self.claim_path)
            && claim.try_lock().is_ok()
        {
            fs::remove_file(&self.claim_path).ok();
        }
    }
}

/// Has udev look at the links again. Its rule tells systemd, which mounts no device unannounced.
pub(crate) fn announce(device: &Path) {
    let disk = Path::new("/sys/block").join(device.file_name().unwrap_or_default());
    let inside = fs::read_dir(&disk).into_iter().flatten().flatten().map(|entry| entry.path());
    let partitions = inside.filter(|folder| folder.join("partition").exists());
    for folder in std::iter::once(disk).chain(partitions) {
        // The device may be gone, and a container may not write there.
        fs::write(folder.join("uevent"), "change").ok();
    }
}
