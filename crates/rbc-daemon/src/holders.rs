//! Who else is using a disk, a device or a lock.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::mappings::{is_part_of, name_over};

/// The kernel can keep the claims of a process that has just ended, while it takes down its rings.
const LINGERING: Duration = Duration::from_secs(2);

/// Repeats `claim` while a process that has ended may be in its way. `None` if a holder remains.
pub(crate) async fn claim_when_free<T>(claim: impl Fn() -> io::Result<T>) -> io::Result<Option<T>> {
    let deadline = Instant::now() + LINGERING;
    while Instant::now() < deadline {
        match claim() {
            Err(error)
                if matches!(error.kind(), ErrorKind::ResourceBusy | ErrorKind::WouldBlock) =>
            {
                sleep(LINGERING / 40).await;
            }
            claimed => return claimed.map(Some),
        }
    }
    Ok(None)
}

/// The folders in sysfs of the loop devices that have `file` as their backing file.
pub(crate) fn loop_devices_over(file: &Path) -> Vec<fs::DirEntry> {
    let Ok(file) = file.canonicalize() else { return Vec::new() };
    let is_over = |device: &fs::DirEntry| {
        let backing = fs::read(device.path().join("loop/backing_file")).unwrap_or_default();
        backing.strip_suffix(b"\n") == Some(file.as_os_str().as_bytes())
    };
    fs::read_dir("/sys/block").into_iter().flatten().flatten().filter(is_over).collect()
}

/// Says how a block device is in use, if it is.
pub(crate) fn user_of(device: &Path) -> Option<String> {
    if let Some(name) = name_over(device) {
        return Some(format!(
            "{} is claimed by the mapped device {name}; unmount that, and deactivate it first, as with `vgchange -an`",
            device.display()
        ));
    }
    let claim = OpenOptions::new().read(true).custom_flags(libc::O_EXCL).open(device).map(drop);
    if claim.is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
        return Some(format!("{} is mounted or claimed; unmount it first", device.display()));
    }
    // By name: asking a file for its attributes could hang on someone else's dead mount.
    let has_it_open = |process: &fs::DirEntry| {
        let descriptors = fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten();
        descriptors.filter_map(|descriptor| descriptor.path().read_link().ok()).any(|target| {
            target
                .to_str()
                .and_then(|it| it.strip_prefix("/dev/"))
                .is_some_and(|name| is_part_of(name, device))
        })
    };
    let process = fs::read_dir("/proc").ok()?.flatten().find(has_it_open)?;
    let name = fs::read_to_string(process.path().join("comm")).unwrap_or_default();
    Some(format!(
        "{} is open in process {} ({}); close it first",
        device.display(),
        process.file_name().display(),
        name.trim_end()
    ))
}
