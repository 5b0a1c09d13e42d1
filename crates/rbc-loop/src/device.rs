//! The mount and the loop device over it.
//!
//! Other programs do the attaching. If this process held the FUSE file or the loop device open, then
//! closing them as it died would wait for an answer from itself.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use fuser::{Config, MountOption, Session};
use rbc_types::BlockDevice;
use rustix::mount::{UnmountFlags, unmount};
use tokio::runtime::Handle;

use crate::file::VolumeFile;

/// A working `/dev/loopN`. Every call blocks, and needs `workers` to keep running meanwhile.
pub struct LoopDevice {
    path: PathBuf,
    mount_point: PathBuf,
}

impl LoopDevice {
    /// Mounts the volume on the file `mount_point`, a canonical path that only this node uses.
    pub fn start(
        device: Arc<dyn BlockDevice>,
        mount_point: &Path,
        workers: Vec<Handle>,
    ) -> io::Result<Self> {
        File::create(mount_point)?;
        let mut config = Config::default();
        config.mount_options = vec![MountOption::FSName("rbc".into())];
        config.n_threads = Some(workers.len());
        let session = Session::new(
            VolumeFile { device, workers, next_worker: 0.into() },
            mount_point,
            &config,
        )
        .map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot mount a FUSE file at {}: {error}", mount_point.display()),
            )
        })?;
        std::thread::Builder::new().name("rbc-fuse".into()).spawn(move || session.run())?;

        let options = ["--find", "--show", "--direct-io=on", "--sector-size", "4096"];
        match refresh_size(mount_point).and_then(|()| run("losetup", &options, mount_point)) {
            Ok(path) => {
                Ok(Self { path: path.trim_end().into(), mount_point: mount_point.to_owned() })
            }
            Err(error) => remove_leftovers(mount_point).and(Err(error)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the kernel see that the volume has grown.
    pub fn resize(&self) -> io::Result<()> {
        refresh_size(&self.mount_point)?;
        run("losetup", &["--set-capacity"], &self.path).map(drop)
    }

    /// Removes the device, at once or when its last user lets go.
    pub fn stop(self) -> io::Result<()> {
        remove_leftovers(&self.mount_point).map(drop)
    }
}

/// Removes the mount at `mount_point` and the loop devices over it, and returns their paths. The
/// kernel's own record of each device's file decides, so a reused number is never touched.
pub fn remove_leftovers(mount_point: &Path) -> io::Result<Vec<PathBuf>> {
    let mut removed = Vec::new();
    for entry in fs::read_dir("/sys/block").into_iter().flatten().flatten() {
        let backing = fs::read(entry.path().join("loop/backing_file")).unwrap_or_default();
        if backing.strip_suffix(b"\n") == Some(mount_point.as_os_str().as_bytes()) {
            let device = Path::new("/dev").join(entry.file_name());
            run("losetup", &["--detach"], &device)?;
            removed.push(device);
        }
    }
    // It fails if nothing is mounted, which is the goal.
    unmount(mount_point, UnmountFlags::DETACH).ok();
    Ok(removed)
}

/// In Linux 6.12, for one, the loop driver takes the size that the kernel last saw for the file.
fn refresh_size(mount_point: &Path) -> io::Result<()> {
    run("stat", &[], mount_point).map(drop)
}

fn run(program: &str, options: &[&str], path: impl AsRef<OsStr>) -> io::Result<String> {
    let output = Command::new(program).args(options).arg(path).stdin(Stdio::null()).output();
    let output = output.map_err(|error| {
        io::Error::new(error.kind(), format!("cannot run {program}: {error}; install it"))
    })?;
    if output.status.success() {
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    } else {
        Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim_end().to_owned()))
    }
}
