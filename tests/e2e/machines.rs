//! Hung, full, thin and duplicated machines.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use rbc_types::BLOCK;
use serde_json::Value;

use crate::harness::{
    Cluster, Fault, FaultyDisk, LoopDisk, Model, Need, Spec, Suite, Writer, eventually,
    own_address, succeed,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_second_vm_under_the_primarys_name_neither_fences_it_nor_strands_it,
        a_backup_of_a_huge_volume_rejoins_under_writes_to_the_last_block,
    );
    crate::tests!(suite, &[Need::Loop];
        a_restarted_primary_does_without_a_backup_whose_disk_hangs,
        disks_that_were_full_cost_no_consent,
        a_discard_reaches_a_thin_block_device,
    );
    crate::tests!(suite, &[Need::Program("nbdinfo"), Need::Program("qemu-img")];
        a_discard_frees_space_on_every_node_and_shows_as_a_hole,
    );
}

fn a_restarted_primary_does_without_a_backup_whose_disk_hangs() {
    // Unlike a disk's driver, FUSE blocks the thread that submits to io_uring.
    let settings = "io = 'threads'\ntimeout = 2";
    let spec = Spec { nodes: &["a", "b", "c"], init: &["--f", "1"], settings, ..Spec::default() };
    let (mut cluster, mut model) = (Cluster::create(spec), Model::new());
    // Of two that are alike, a ballot's first choice is the last.
    let disk = FaultyDisk::over(&cluster.disk("c"));
    ["c", "b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    model.fill(&mut cluster.client("a"));
    cluster.wait("a", "c has it all", |status| status["nodes"][2]["lag_bytes"] == 0);
    disk.set(Fault::Stuck);
    cluster.kill(&["a"]);
    cluster.serve("a");
    model.check(&mut cluster.client("a"));
    assert_eq!(cluster.status("a")["anchored"], false);
    disk.set(Fault::None);
    cluster.protected("a");
}

fn disks_that_were_full_cost_no_consent() {
    let (mut cluster, mut model) = (Cluster::create(Spec::default()), Model::new());
    let disks = ["a", "b"].map(|node| FaultyDisk::over(&cluster.disk(node)));
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    for order in [["a", "b"], ["b", "a"]] {
        cluster.protected("a");
        let mut client = cluster.client("a");
        model.fill(&mut client);
        disks.iter().for_each(|disk| disk.set(Fault::NoSpace));
        assert!(model.scatter(&mut client).is_err());
        order.iter().for_each(|node| drop(cluster.state(node, "failed")));
        disks.iter().for_each(|disk| disk.set(Fault::None));
        for node in order {
            cluster.wait(node, "it can stop", |status| status["stop_needs_consent"] == false);
            cluster.detach(node);
            cluster.serve(node);
        }
        model.check(&mut cluster.client("a"));
    }
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
}

fn a_second_vm_under_the_primarys_name_neither_fences_it_nor_strands_it() {
    let mut cluster = Cluster::start(Spec { settings: "timeout = 2", ..Spec::default() });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    std::fs::copy(cluster.snapshot("a", "clone"), cluster.disk("twin")).unwrap();
    // The primary's address leads there to the twin itself, so only the backup can tell.
    let (first, own) = (cluster.addresses["a"].clone(), format!("{}:7400", own_address()));
    cluster.configure_node("twin", |text| text.replace(&first, &own));
    cluster.addresses.insert("twin".into(), own);
    cluster.environment.insert(("twin", "RBC_NODE"), "a".into());
    cluster.environment.insert(("twin", "RBC_RUN_DIR"), cluster.path("twin-run").into());
    cluster.serve("twin");
    cluster.reason("twin", "another process under this node's name");
    writer.advances();
    assert_eq!(writer.rounds().errors, 0);

    let mut model = writer.finish();
    cluster.attach("twin", &["--takeover"]).ok();
    model.fill(&mut cluster.client("twin"));
    cluster.reason("a", "another process under this node's name");
    cluster.kill(&["twin"]);
    model.check(&mut cluster.client("a"));
}

fn a_backup_of_a_huge_volume_rejoins_under_writes_to_the_last_block() {
    // Deleting so large a file from a disk can stall that for minutes.
    let spec = Spec { mebibytes: 15 << 20, parent: Some(Path::new("/dev/shm")), ..Spec::default() };
    let mut cluster = Cluster::start(spec);
    let mut client = cluster.client("a");
    let (last, mut version) = (client.size() - BLOCK as u64, 0u8);
    let mut write = || {
        version = version.wrapping_add(1);
        client.write(last, &[version; BLOCK], true).unwrap();
    };
    cluster.stop("b");
    write();
    cluster.serve("b");
    eventually("b has rejoined", || {
        write();
        (cluster.status("a")["state"] == "protected").then_some(())
    });
    cluster.kill(&["a"]);
    cluster.attach("b", &["--takeover"]).ok();
    assert_eq!(cluster.client("b").read(last, BLOCK as u32).unwrap(), [version; BLOCK]);
}

fn a_discard_frees_space_on_every_node_and_shows_as_a_hole() {
    const MIB: u64 = 1 << 20;
    let cluster = Cluster::start(Spec::default());
    let mut client = cluster.client("a");
    let used = |node| cluster.disk(node).metadata().unwrap().blocks() * 512;
    let empty = ["a", "b"].map(used);
    let holds = |mebibytes: std::ops::Range<u64>| {
        let mut grown = ["a", "b"].map(used).into_iter().zip(empty);
        grown
            .all(|(now, empty)| mebibytes.contains(&(now.saturating_sub(empty) / MIB)))
            .then_some(())
    };
    Model::new().fill(&mut client);
    eventually("the data is in place", || holds(16..18));
    client.trim(MIB, 14 << 20).unwrap();
    eventually("the space is free", || holds(2..4));

    let url = format!("nbd+unix://?socket={}", cluster.socket("a").display());
    let json = |program: &str, arguments: &[&str]| -> Vec<Value> {
        serde_json::from_str(&succeed(Command::new(program).args(arguments).arg(&url))).unwrap()
    };
    let data = |runs: Vec<Value>, start: &str, has_data: fn(&Value) -> bool| {
        let span = |run: &Value| [&run[start], &run["length"]].map(|it| it.as_u64().unwrap());
        Vec::from_iter(runs.iter().filter(|run| has_data(run)).map(span))
    };
    let expected = [[0, MIB], [15 * MIB, MIB]];
    assert_eq!(
        data(json("nbdinfo", &["--map", "--json"]), "offset", |run| run["type"] == 0),
        expected
    );
    let runs = json("qemu-img", &["map", "-f", "raw", "--output=json"]);
    assert_eq!(data(runs, "start", |run| run["data"] == true), expected);
}

fn a_discard_reaches_a_thin_block_device() {
    let mut cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    let image = cluster.path("image");
    std::fs::rename(cluster.disk("a"), &image).unwrap();
    let disk = LoopDisk::over(&image);
    std::os::unix::fs::symlink(&disk.0, cluster.disk("a")).unwrap();
    cluster.serve("a");
    let (mut client, used) = (cluster.client("a"), || image.metadata().unwrap().blocks() >> 11);
    let empty = used();
    Model::new().fill(&mut client);
    eventually("the data is in place", || (used() >= empty + 16).then_some(()));
    client.trim(0, 16 << 20).unwrap();
    eventually("the space is free", || (used() <= empty + 2).then_some(()));
    cluster.stop("a");
}
