//! The mount and the loop device over it.
//!
//! Other programs do the attaching. If this process held the FUSE file or the loop device open, then
//! closing them as it died would wait for an answer from itself.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fuser::{Config, MountOption, Session};
use rbc_types::BlockDevice;
use rustix::mount::{UnmountFlags, unmount};
use tokio::runtime::Handle;

use crate::bytes::ByteDevice;
use crate::file::VolumeFile;
use crate::program::run_program;

/// How long a program gets before it is killed.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(10));
/// A request of this size spans at most the 256 pages that FUSE passes on in one piece, even if each
/// of its blocks lies across two. So no block comes in two parts.
const MAX_REQUEST_KIBIBYTES: &str = "512";

/// A working `/dev/loopN`. Every call blocks, and needs `workers` to keep running meanwhile.
pub struct LoopDevice {
    path: PathBuf,
    mount_point: PathBuf,
    owner: u64,
}

impl LoopDevice {
    /// Mounts the volume in the folder `mount_point`, which only this node uses. `owner` marks the
    /// device as this node's, for [`remove_leftovers`].
    pub fn start(
        device: Arc<dyn BlockDevice>,
        mount_point: &Path,
        owner: u64,
        workers: Vec<Handle>,
    ) -> io::Result<Self> {
        fs::create_dir_all(mount_point)?;
        let mut config = Config::default();
        config.mount_options = vec![MountOption::FSName("rbc".into())];
        config.n_threads = Some(workers.len());
        let (has_size, sector) = (Arc::new(AtomicBool::new(false)), device.sector_size());
        let volume = VolumeFile {
            name: file_name(owner),
            device: Arc::new(ByteDevice::new(device)),
            has_size: has_size.clone(),
            workers,
            next_worker: 0.into(),
        };
        let session = Session::new(volume, mount_point, &config).map_err(|error| {
            let place = mount_point.display();
            io::Error::new(error.kind(), format!("cannot mount FUSE at {place}: {error}"))
        })?;
        std::thread::Builder::new().name("rbc-fuse".into()).spawn(move || session.run())?;

        Self::attach(mount_point, owner, &sector.to_string(), &has_size)
            .or_else(|error| remove_leftovers(mount_point, owner, |_| ()).and(Err(error)))
    }

    /// The file is empty until the device is set up. Otherwise util-linux 2.38, which sets the
    /// sector size last, would have the kernel read a partition table in the wrong unit.
    fn attach(
        mount_point: &Path,
        owner: u64,
        sector: &str,
        has_size: &AtomicBool,
    ) -> io::Result<Self> {
        let file = mount_point.join(file_name(owner));
        let options = ["--find", "--show", "--partscan", "--direct-io=on", "--sector-size", sector];
        let path = PathBuf::from(run_program("losetup", &options, &file, PATIENCE)?.trim_end());
        // This waits for requests in progress, and there can be none yet. A container may not write there.
        let folder = Path::new("/sys/block").join(path.file_name().unwrap_or_default());
        fs::write(folder.join("queue/max_sectors_kb"), MAX_REQUEST_KIBIBYTES).ok();

        has_size.store(true, Ordering::Relaxed);
        let device = Self { path, mount_point: mount_point.into(), owner };
        device.resize()?;
        match run_program("blockdev", &["--rereadpt"], &device.path, PATIENCE) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(error),
            // It is refused if LVM has claimed the whole device already. A table that cannot be
            // read leaves the rest of the volume in service.
            _ => Ok(device),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the kernel see that the volume has grown.
    pub fn resize(&self) -> io::Result<()> {
        // In Linux 6.12, for one, the loop driver takes the size that the kernel last saw.
        run_program("stat", &[], &self.mount_point.join(file_name(self.owner)), PATIENCE)?;
        run_program("losetup", &["--set-capacity"], &self.path, PATIENCE).map(drop)
    }

    /// Removes the device, at once or when its last user lets go.
    pub fn stop(self) -> io::Result<()> {
        remove_leftovers(&self.mount_point, self.owner, |_| ()).map(drop)
    }
}

/// Removes the mount at `mount_point` and the loop devices of `owner`, and returns their paths. The
/// kernel's own name for each device's file decides, so a reused number is never touched. Each
/// device is first given to `release`.
pub fn remove_leftovers(
    mount_point: &Path,
    owner: u64,
    release: impl Fn(&Path),
) -> io::Result<Vec<PathBuf>> {
    let devices = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    let own = devices.filter(|device| {
        let backing = fs::read(device.path().join("loop/backing_file")).unwrap_or_default();
        String::from_utf8_lossy(&backing).contains(&file_name(owner))
    });
    let removed = own.map(|entry| {
        let device = Path::new("/dev").join(entry.file_name());
        release(&device);
        run_program("losetup", &["--detach"], &device, PATIENCE).map(|_| device)
    });
    let removed = removed.collect();
    // It fails if nothing is mounted, which is the goal.
    unmount(mount_point, UnmountFlags::DETACH).ok();
    removed
}

/// Only this much of the path is left once a service's or a container's mounts are gone.
fn file_name(owner: u64) -> String {
    format!("rbc-{owner:016x}")
}
