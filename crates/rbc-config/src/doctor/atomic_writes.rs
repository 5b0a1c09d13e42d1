//! Whether a disk promises to write a block whole or not at all, as R3 assumes.
//!
//! The attributes are those of the kernel's `Documentation/ABI/stable/sysfs-block`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rbc_types::BLOCK_BYTES;
use rustix::fs::{major, minor, statvfs};

use super::finding::{Finding, Verdict};

const CHECK: &str = "torn writes";
/// The unit of a partition's `start`, whatever the device's sectors are.
const SECTOR_BYTES: u64 = 512;
/// The name of a loop device's file can have come to mean one that is on that very device.
const MAX_LAYERS: usize = 16;

/// `None` if there is no such disk, which another check says.
pub(super) fn check(disk: &Path) -> Option<Finding> {
    disk.exists().then(|| match of_path(disk, 0) {
        Ok(()) => Verdict::Ok.on(CHECK, format!("what {} lies on promises to write 4 KiB atomically", disk.display())),
        Err(why) => Verdict::Warning.on(
            CHECK,
            format!(
                "{why}, so a power cut may tear a 4 KiB block, which gives EIO if no other copy has it; keep a backup node on other power, or use an aligned disk with physical sectors of 4096 bytes"
            ),
        ),
    })
}

fn of_path(path: &Path, depth: usize) -> Result<(), String> {
    let unknown = || format!("rbc cannot tell which device {} lies on", path.display());
    let found = path.metadata().map_err(|_| unknown())?;
    let is_device = found.file_type().is_block_device();
    if !is_device && statvfs(path).is_ok_and(|system| system.f_frsize < BLOCK_BYTES) {
        return Err(format!("the file system of {} has smaller blocks", path.display()));
    }
    let number = if is_device { found.rdev() } else { found.dev() };
    let device = PathBuf::from(format!("/sys/dev/block/{}:{}", major(number), minor(number)));
    if device.exists() { of_device(&device, depth) } else { Err(unknown()) }
}

/// `device` is a folder in sysfs.
fn of_device(device: &Path, depth: usize) -> Result<(), String> {
    let device = &device.canonicalize().unwrap_or_else(|_| device.to_owned());
    let name = device.file_name().unwrap_or_default().to_string_lossy();
    let number =
        |file: &str| fs::read_to_string(device.join(file)).ok()?.trim().parse::<i64>().ok();
    let is_aligned = |file, unit: u64| number(file).unwrap_or(0) % (BLOCK_BYTES / unit) as i64 == 0;
    if depth > MAX_LAYERS {
        return Err(format!("rbc cannot tell what {name} lies on"));
    } else if !(is_aligned("start", SECTOR_BYTES)
        && is_aligned("alignment_offset", 1)
        && is_aligned("loop/offset", 1))
    {
        return Err(format!("{name} does not begin at a multiple of 4096 bytes"));
    } else if device.join("partition").exists() {
        return of_device(&device.with_file_name(""), depth + 1);
    }
    let bytes = |file| number(file).and_then(|it| u64::try_from(it).ok()).unwrap_or(0);
    let physical = bytes("queue/physical_block_size");
    let units =
        bytes("queue/atomic_write_unit_min_bytes")..=bytes("queue/atomic_write_unit_max_bytes");
    // NVMe keeps its promise for every write. Others do only for those with RWF_ATOMIC.
    if physical < BLOCK_BYTES && !(name.starts_with("nvme") && units.contains(&BLOCK_BYTES)) {
        return Err(format!("{name} promises only to write {physical} bytes atomically"));
    }
    if let Ok(file) = fs::read(device.join("loop/backing_file")) {
        let file = file.strip_suffix(b"\n").unwrap_or(&file);
        of_path(Path::new(OsStr::from_bytes(file)), depth + 1)?;
    }
    // A stacked device shows the largest physical block of its parts, and the smallest counts.
    let mut parts = fs::read_dir(device.join("slaves")).into_iter().flatten().flatten();
    parts.try_for_each(|part| of_device(&part.path(), depth + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layer_must_make_the_promise() {
        let root = tempfile::tempdir().unwrap();
        let set = |device: &str, file: &str, value: i64| {
            let (device, text) = (root.path().join(device), format!("{value}\n"));
            fs::create_dir_all(device.join(file).parent().unwrap()).unwrap();
            fs::write(device.join(file), text).unwrap();
            of_device(&device, 0).is_ok()
        };
        for (device, is_enough) in [("sda", false), ("nvme0n1", true)] {
            assert!(!set(device, "queue/physical_block_size", 512));
            assert_eq!(set(device, "queue/atomic_write_unit_max_bytes", 16384), is_enough);
            assert!(set(device, "queue/physical_block_size", 4096));
        }
        assert!(set("sda/sda1", "partition", 1) && set("sda/sda1", "start", 2048));
        assert!(!set("sda/sda1", "start", 63));
        assert!(!set("sda", "alignment_offset", -1));
        assert!(set("dm-0", "queue/physical_block_size", 4096));
        assert!(set("dm-0", "slaves/sdb/queue/physical_block_size", 4096));
        assert!(!set("dm-0", "slaves/sdc/queue/physical_block_size", 512));
    }
}
