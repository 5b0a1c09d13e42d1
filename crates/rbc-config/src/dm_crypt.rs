//! Whether the guest encrypts what it puts on a device.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{major, minor};

/// Whether the file system that has `file` lies on dm-crypt.
pub(crate) fn holds(file: &Path) -> bool {
    let device = file.metadata().map(|found| found.dev()).unwrap_or_default();
    is_encrypted(Path::new(&format!("/sys/dev/block/{}:{}", major(device), minor(device))))
}

/// Whether the block device with this folder in sysfs is dm-crypt, or lies on nothing else.
pub(crate) fn is_encrypted(device: &Path) -> bool {
    let kind = fs::read_to_string(device.join("dm/uuid")).unwrap_or_default();
    let beneath: Vec<_> =
        fs::read_dir(device.join("slaves")).into_iter().flatten().flatten().collect();
    ["CRYPT-LUKS", "CRYPT-PLAIN"].iter().any(|crypt| kind.starts_with(crypt))
        || (!beneath.is_empty() && beneath.iter().all(|lower| is_encrypted(&lower.path())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_encrypted_only_if_every_way_down_is() {
        let root = tempfile::tempdir().unwrap();
        let add = |device: &str, kind: &str| {
            fs::create_dir_all(root.path().join(device).join("dm")).unwrap();
            fs::write(root.path().join(device).join("dm/uuid"), kind).unwrap();
            is_encrypted(root.path())
        };
        assert!(!add(".", "LVM-1"));
        assert!(add("slaves/dm-1", "CRYPT-LUKS2-1"));
        assert!(!add("slaves/dm-2", "CRYPT-VERITY-1"));
    }
}
