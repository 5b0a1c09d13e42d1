//! The mount and the loop device over it.
//!
//! Other programs do the attaching. If this process held the FUSE file or the loop device open, then
//! closing them as it died would wait for an answer from itself.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fuser::{Config, MountOption, Session};
use rbc_types::BlockDevice;
use rustix::mount::{UnmountFlags, unmount};
use tokio::runtime::Handle;

use crate::file::VolumeFile;
use crate::program::run_program;

/// How long a program gets before it is killed.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(10));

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
        let volume = VolumeFile { name: file_name(owner), device, workers, next_worker: 0.into() };
        let session = Session::new(volume, mount_point, &config).map_err(|error| {
            let place = mount_point.display();
            io::Error::new(error.kind(), format!("cannot mount FUSE at {place}: {error}"))
        })?;
        std::thread::Builder::new().name("rbc-fuse".into()).spawn(move || session.run())?;

        let file = mount_point.join(file_name(owner));
        let options = ["--find", "--show", "--direct-io=on", "--sector-size", "4096"];
        match run_program("losetup", &options, &file, PATIENCE) {
            Ok(path) => {
                Ok(Self { path: path.trim_end().into(), mount_point: mount_point.into(), owner })
            }
            Err(error) => remove_leftovers(mount_point, owner).and(Err(error)),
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
        remove_leftovers(&self.mount_point, self.owner).map(drop)
    }
}

/// Removes the mount at `mount_point` and the loop devices of `owner`, and returns their paths. The
/// kernel's own name for each device's file decides, so a reused number is never touched.
pub fn remove_leftovers(mount_point: &Path, owner: u64) -> io::Result<Vec<PathBuf>> {
    let devices = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    let own = devices.filter(|device| {
        let backing = fs::read(device.path().join("loop/backing_file")).unwrap_or_default();
        String::from_utf8_lossy(&backing).contains(&file_name(owner))
    });
    let removed = own.map(|entry| {
        let device = Path::new("/dev").join(entry.file_name());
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
