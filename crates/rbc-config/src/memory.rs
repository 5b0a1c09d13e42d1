//! How much memory `cache = "auto"` may take.

use std::fs;
use std::path::Path;

/// The cache may grow to one part in this many of the memory. It never outgrows the tree.
const SHARE: u64 = 16;

pub(crate) fn auto_cache_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let machine = system.totalram * u64::from(system.mem_unit);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    limits(Path::new("/sys/fs/cgroup"), &groups).into_iter().fold(machine, u64::min) / SHARE
}

/// The limits on memory of the cgroups that `groups` lists and of those above them, in either
/// version. A container may see its own at the top of `mount`, whatever path is listed.
fn limits(mount: &Path, groups: &str) -> Vec<u64> {
    let mut files = Vec::new();
    for (controllers, path) in
        groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"))
    {
        let (top, names): (_, &[_]) = match controllers {
            "" => (mount.to_owned(), &["memory.max", "memory.high"]),
            "memory" => (mount.join("memory"), &["memory.limit_in_bytes"]),
            _ => continue,
        };
        for group in Path::new(path).ancestors() {
            files.extend(names.iter().map(|name| top.join(group).join(name)));
        }
    }
    files.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_counts_wherever_it_is_above_the_process() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a.slice/memory.max", "300\n"),
            ("a.slice/b:c.service/memory.max", "max\n"),
            ("a.slice/b:c.service/memory.high", "200\n"),
            ("other.slice/memory.max", "1\n"),
            ("memory/memory.limit_in_bytes", "100\n"),
        ] {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        assert_eq!(limits(mount.path(), "0::/a.slice/b:c.service\n"), [200, 300]);
        assert_eq!(limits(mount.path(), "5:cpu:/\n4:memory:/docker/unseen\n0::/\n"), [100]);
    }
}
