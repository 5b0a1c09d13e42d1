//! Mounts and loop devices that are undone whatever happens.

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_change};

use super::succeed;

/// Gives this thread, and all that it starts, mounts of their own. A test that makes a mount
/// namespace would otherwise copy the other tests' mounts, and keep them alive after their `umount`.
pub(super) fn keep_mounts_apart() {
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE).unwrap();
}

pub(crate) struct Mount(pub(crate) PathBuf);

impl Mount {
    pub(crate) fn new(device: impl AsRef<std::ffi::OsStr>, folder: PathBuf) -> Self {
        std::fs::create_dir_all(&folder).unwrap();
        succeed(Command::new("mount").arg(device).arg(&folder));
        Self(folder)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let unmount = |options: &[&str]| {
            Command::new("umount")
                .args(options)
                .arg(&self.0)
                .output()
                .is_ok_and(|output| output.status.success())
        };
        // A process that another test is starting has this one's open files until its exec.
        for _ in 0..if std::thread::panicking() { 1 } else { 100 } {
            if unmount(&[]) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        unmount(&["--lazy"]);
    }
}

/// A real block device.
pub(crate) struct LoopDisk(pub(crate) String);

impl LoopDisk {
    pub(crate) fn over(file: &Path) -> Self {
        Self(succeed(Command::new("losetup").args(["--find", "--show"]).arg(file)).trim().into())
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        Command::new("losetup").args(["--detach", &self.0]).status().ok();
    }
}

/// Fails unless the unmounted file system on `device` is clean.
#[track_caller]
pub(crate) fn check_file_system(kind: &str, device: &str) {
    super::sh(&format!("{} {device}", if kind == "xfs" { "xfs_repair -n" } else { "e2fsck -fn" }));
}

/// Those that killed nodes have left in `run_root`, which would stay until such a node started again.
pub(super) fn remove_loop_devices(run_root: &Path) {
    let Ok(run_root) = run_root.canonicalize() else { return };
    let entries = |folder: &Path| std::fs::read_dir(folder).into_iter().flatten().flatten();
    for device in entries(Path::new("/sys/block")) {
        let file = std::fs::read_to_string(device.path().join("loop/backing_file"));
        if file.is_ok_and(|it| Path::new(it.trim_end()).starts_with(&run_root)) {
            let device = Path::new("/dev").join(device.file_name());
            Command::new("losetup").arg("--detach").arg(device).status().ok();
        }
    }
    for node in entries(&run_root) {
        rustix::mount::unmount(node.path().join("mount"), rustix::mount::UnmountFlags::DETACH).ok();
    }
}
