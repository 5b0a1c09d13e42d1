//! A disk that is only slow gives no client an error.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use rbc_types::{BLOCK, BLOCK_BYTES};

use crate::harness::{Cluster, Fault, FaultyDisk, Need, Spec, Suite, scale};

const MEBIBYTES: u64 = 100 << 10;

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Loop]; scattered_writes_to_a_sparse_volume_survive_kill_9);
}

fn content(nth: u64) -> Vec<u8> {
    (nth + 1).to_le_bytes().repeat(BLOCK / 8)
}

fn scattered_writes_to_a_sparse_volume_survive_kill_9() {
    let writes = scale(1000, 150_000);
    // Deleting so many extents can stall a real file system.
    let memory = Path::new("/dev/shm");
    let has_room = rustix::fs::statvfs(memory)
        .is_ok_and(|it| it.f_bavail * it.f_frsize > (256 << 20) + writes * 8 * BLOCK_BYTES);
    let parent = has_room.then_some(memory);
    let mut cluster = Cluster::create(Spec { mebibytes: MEBIBYTES, parent, ..Spec::default() });
    let disks = ["a", "b"].map(|node| FaultyDisk::over(&cluster.disk(node)));
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    // In the soak, some stalls outlast the default `timeout`.
    let (one_in, stall) = (scale(3000, 40_000) as u32, Duration::from_secs(scale(2, 8)));
    disks.iter().for_each(|disk| disk.set(Fault::Busy { one_in, stall }));

    let seed = fastrand::u64(..);
    let (mut rng, mut written) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
    let mut client = cluster.client("a");
    for nth in 0..writes {
        let offset = rng.u64(..MEBIBYTES << 8) * BLOCK_BYTES;
        let outcome = client.write(offset, &content(nth), false);
        outcome.unwrap_or_else(|error| panic!("seed {seed}, write at {offset}: {error}"));
        written.insert(offset, nth);
    }
    client.flush().unwrap();
    cluster.kill(&["a"]);
    cluster.serve("a");

    let (mut client, mut written) = (cluster.client("a"), Vec::from_iter(written));
    rng.shuffle(&mut written);
    for (offset, nth) in written {
        let read = client.read(offset, BLOCK as u32);
        let data = read.unwrap_or_else(|error| panic!("seed {seed}, read at {offset}: {error}"));
        assert!(data == content(nth), "seed {seed}: the block at {offset} is wrong");
    }
    disks.iter().for_each(|disk| disk.set(Fault::None));
    for node in ["a", "b"] {
        let status = cluster.protected(node);
        assert!(status["damaged_blocks"] == 0 && status["rollbacks_accepted"] == 0, "{status}");
        assert!(!cluster.log(node).contains("io_error"));
    }
    eprintln!("the disks stalled {:?} times", disks.each_ref().map(FaultyDisk::strikes));
}
