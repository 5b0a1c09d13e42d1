//! A mounted file system that is unmounted whatever happens.

use std::path::PathBuf;
use std::process::Command;

use super::succeed;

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
        let _ = unmount(&[]) || unmount(&["--lazy"]);
    }
}

/// Fails unless the unmounted file system on `device` is clean.
#[track_caller]
pub(crate) fn check_file_system(kind: &str, device: &str) {
    super::sh(&format!("{} {device}", if kind == "xfs" { "xfs_repair -n" } else { "e2fsck -fn" }));
}
