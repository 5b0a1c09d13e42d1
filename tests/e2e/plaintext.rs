//! A confidential VM shows the host every buffer of a request, even one that is yet to be filled.

use crate::harness::{Cluster, FaultyDisk, Need, Spec, Suite, record};

const SECRET: &[u8; 16] = b"the PIN is 1234!";

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Loop]; no_buffer_that_a_disk_gets_holds_plaintext_or_the_key);
}

fn no_buffer_that_a_disk_gets_holds_plaintext_or_the_key() {
    let settings = "io = 'threads'\ncache = '64K'";
    let mut cluster = Cluster::create(Spec { settings, ..Spec::default() });
    let disks = ["a", "b"].map(|node| FaultyDisk::over(&cluster.disk(node)));
    for disk in &disks {
        disk.watch_for(SECRET);
        disk.watch_for(&record::key(&cluster));
    }
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let (mut client, data) = (cluster.client("a"), SECRET.repeat(1 << 16));
    (0..16).for_each(|nth| client.write(nth << 20, &data, false).unwrap());
    client.flush().unwrap();
    // A restart replays the journal, and empties the write buffers.
    cluster.kill(&["a"]);
    cluster.serve("a");
    cluster.protected("a");
    let mut client = cluster.client("a");
    // Buffers are pooled by size.
    for length in (12..=20).map(|power| 1 << power) {
        for nth in 0..4 {
            assert!(client.read(nth << 22, length).unwrap() == data[..length as usize]);
        }
        client.write(0, &data[..length as usize], true).unwrap();
    }
    for (node, disk) in ["a", "b"].iter().zip(&disks) {
        let before = disk.sightings().reads;
        cluster.rbc(node, &["scrub"]).ok();
        let seen = disk.sightings();
        assert!(seen.reads > before, "no buffer of {node}'s scrub could be examined");
        assert_eq!(seen.leaks, 0, "on {node}: {seen:?}");
    }
}
