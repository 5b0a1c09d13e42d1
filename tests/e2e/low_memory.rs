//! The kernel reclaims memory by writing to the device, so the device must not wait for reclaim.

use std::fs;

use crate::harness::{Cluster, Mount, Need, Spec, Suite, scale, sh, small_vm_mebibytes};

/// `PF_MEMALLOC_NOIO` and `PF_LOCAL_THROTTLE`, which `PR_SET_IO_FLUSHER` sets.
const IO_FLUSHER: u64 = 0x8_0000 | 0x10_0000;

pub(crate) fn add(suite: &mut Suite) {
    for via in ["ublk", "loop"].into_iter().take(scale(1, 2) as usize) {
        let name = format!("buffered_writes_of_more_than_the_memory_finish_on_{via}");
        suite.add(module_path!(), &name, &[Need::SmallVm], move || writes_finish(via));
    }
}

fn writes_finish(via: &str) {
    let mebibytes = scale(2, 3) * small_vm_mebibytes();
    let nodes = &["a", "b"][..scale(1, 2) as usize];
    let mut cluster = Cluster::create(Spec {
        nodes,
        mebibytes: mebibytes * 5 / 4,
        via: Some(via),
        ..Spec::default()
    });
    cluster.configure("buffer = \"4M\"\ncache = \"4M\"");
    for (node, disk) in nodes.iter().zip(["/dev/vda", "/dev/vdb"]).rev() {
        fs::remove_file(cluster.disk(node)).unwrap();
        std::os::unix::fs::symlink(disk, cluster.disk(node)).unwrap();
        cluster.serve(node);
    }
    cluster.protected("a");
    sh(&format!("mkfs.ext4 -q {}", cluster.device("a")));
    let mount = Mount::new(cluster.device("a"), cluster.path("mnt"));
    let file = mount.0.join("large");
    sh(&format!("dd if=/dev/zero of={} bs=1M count={mebibytes} conv=fsync", file.display()));
    assert_eq!(file.metadata().unwrap().len(), mebibytes << 20);
    let reclaimed = sh("grep -E ^pgsteal_file /proc/vmstat");
    assert!(reclaimed.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() > mebibytes << 7);
    assert_eq!(cluster.status("a")["state"], "protected");

    for node in nodes {
        let threads = fs::read_dir(format!("/proc/{}/task", cluster.pid(node))).unwrap();
        let stats: Vec<_> = threads
            .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("stat")).ok())
            .collect();
        assert!(stats.len() > 2);
        for stat in stats {
            let flags = stat.rsplit_once(')').unwrap().1.split_whitespace().nth(6).unwrap();
            assert_eq!(flags.parse::<u64>().unwrap() & IO_FLUSHER, IO_FLUSHER, "{stat}");
        }
    }
}
