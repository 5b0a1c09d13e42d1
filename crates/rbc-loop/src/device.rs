//! The mount and the loop device over it.
//!
//! Other programs do the attaching. If this process held the FUSE file or the loop device open, then
//! closing them as it died would wait for an answer from itself.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fuser::Session;
use rbc_types::{BlockDevice, Pause};
use rustix::mount::{UnmountFlags, unmount};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use crate::bytes::ByteDevice;
use crate::file::VolumeFile;
use crate::program::run_program;
use crate::session;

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
    connection: OwnedFd,
    bytes: Arc<ByteDevice>,
    pause: Arc<Pause>,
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
        let sector = device.sector_size();
        let file = VolumeFile::new(file_name(owner), device, workers);
        let (has_size, config) = (file.has_size.clone(), file.config());
        let mount = |file| {
            Session::new(file, mount_point, &config).map_err(|error| {
                let place = mount_point.display();
                io::Error::new(error.kind(), format!("cannot mount FUSE at {place}: {error}"))
            })
        };
        let mut device = Self::serve(file, mount, mount_point, owner)?;
        match device.attach(&sector.to_string(), &has_size) {
            Ok(()) => Ok(device),
            Err(error) => remove_leftovers(mount_point, owner, |_| ()).and(Err(error)),
        }
    }

    /// The same with the device at `path`, whose [`LoopDevice::connection`] the last program has left.
    pub fn go_on(
        (path, connection): (PathBuf, OwnedFd),
        device: Arc<dyn BlockDevice>,
        mount_point: &Path,
        owner: u64,
        workers: Vec<Handle>,
    ) -> io::Result<Self> {
        let file = VolumeFile::new(file_name(owner), device, workers);
        file.has_size.store(true, Ordering::Relaxed);
        let config = file.config();
        let resume = |file| session::resume(file, &connection, config);
        Ok(Self { path, ..Self::serve(file, resume, mount_point, owner)? })
    }

    /// It has no path yet.
    fn serve(
        file: VolumeFile,
        session: impl FnOnce(VolumeFile) -> io::Result<Session<VolumeFile>>,
        mount_point: &Path,
        owner: u64,
    ) -> io::Result<Self> {
        let (bytes, pause) = (file.device.clone(), file.pause.clone());
        let session = session(file)?;
        let connection = session.as_fd().try_clone_to_owned()?;
        std::thread::Builder::new().name("rbc-fuse".into()).spawn(move || session.run())?;
        let (path, mount_point) = (PathBuf::new(), mount_point.into());
        Ok(Self { path, mount_point, owner, connection, bytes, pause })
    }

    /// The file is empty until the device is set up. Otherwise util-linux 2.38, which sets the
    /// sector size last, would have the kernel read a partition table in the wrong unit.
    fn attach(&mut self, sector: &str, has_size: &AtomicBool) -> io::Result<()> {
        let file = self.mount_point.join(file_name(self.owner));
        let options = ["--find", "--show", "--partscan", "--direct-io=on", "--sector-size", sector];
        self.path = run_program("losetup", &options, &file, PATIENCE)?.trim_end().into();
        // This waits for requests in progress, and there can be none yet. A container may not write there.
        let folder = Path::new("/sys/block").join(self.path.file_name().unwrap_or_default());
        fs::write(folder.join("queue/max_sectors_kb"), MAX_REQUEST_KIBIBYTES).ok();

        has_size.store(true, Ordering::Relaxed);
        self.resize()?;
        match run_program("blockdev", &["--rereadpt"], &self.path, PATIENCE) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(error),
            // It is refused if LVM has claimed the whole device already. A table that cannot be
            // read leaves the rest of the volume in service.
            _ => Ok(()),
        }
    }

    /// Answers the requests that it has taken, and leaves the others in the kernel until
    /// [`LoopDevice::resume`]. This call does not block.
    pub async fn pause(&self) {
        // A thread sees the pause only after a request. This one opens nothing, and the kernel takes it back if it is unread.
        let wake_threads = async || loop {
            let mount_point = self.mount_point.clone();
            spawn_blocking(move || rustix::fs::statfs(mount_point).ok()).await.ok();
        };
        loop {
            tokio::select! {
                biased;
                () = self.pause.begin() => {}
                () = wake_threads() => {}
            }
            if !self.bytes.has_parts() {
                return;
            }
            self.pause.end();
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn resume(&self) {
        self.pause.end();
    }

    /// FUSE's. The device fails once nobody has it open.
    pub fn connection(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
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
    // One that fails must not keep the rest.
    let removed = Vec::from_iter(removed);
    // It fails if nothing is mounted, which is the goal.
    unmount(mount_point, UnmountFlags::DETACH).ok();
    removed.into_iter().collect()
}

/// Only this much of the path is left once a service's or a container's mounts are gone.
fn file_name(owner: u64) -> String {
    format!("rbc-{owner:016x}")
}
