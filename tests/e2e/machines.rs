//! Hung, full, thin and duplicated machines.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rbc_types::BLOCK;
use serde_json::Value;

use crate::harness::{
    Cluster, Fault, FaultyDisk, LoopDisk, Model, Mount, Need, Relay, Signal, Spec, Suite, Writer,
    eventually, own_address, sh, succeed,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_second_vm_under_the_primarys_name_neither_fences_it_nor_strands_it,
        a_primary_that_a_namesake_has_fenced_says_so_before_a_consent,
    );
    crate::timed_tests!(suite, &[];
        a_backup_of_a_huge_volume_rejoins_under_writes_to_the_last_block,
        scattered_blocks_reach_a_distant_backup,
    );
    crate::tests!(suite, &[Need::Root]; a_write_that_a_full_file_system_refuses_spoils_nothing);
    crate::tests!(suite, &[Need::Loop];
        a_restarted_primary_does_without_a_backup_whose_disk_hangs,
        disks_that_were_full_cost_no_consent,
        a_discard_reaches_a_thin_block_device_even_just_before_a_stop,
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

fn start_twin(cluster: &mut Cluster) {
    std::fs::copy(cluster.snapshot("a", "clone"), cluster.disk("twin")).unwrap();
    // The primary's address leads there to the twin itself, so only a backup can tell.
    let (first, own) = (cluster.addresses["a"].clone(), format!("{}:7400", own_address()));
    cluster.configure_node("twin", |text| text.replace(&first, &own));
    cluster.addresses.insert("twin".into(), own);
    cluster.environment.insert(("twin", "RBC_NODE"), "a".into());
    cluster.environment.insert(("twin", "RBC_RUN_DIR"), cluster.path("twin-run").into());
    cluster.serve("twin");
}

fn a_second_vm_under_the_primarys_name_neither_fences_it_nor_strands_it() {
    let mut cluster = Cluster::start(Spec { settings: "timeout = 2", ..Spec::default() });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    start_twin(&mut cluster);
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

/// With no backup and an address that leads to itself, the twin cannot tell itself from a restart.
fn a_primary_that_a_namesake_has_fenced_says_so_before_a_consent() {
    let mut cluster =
        Cluster::start(Spec { nodes: &["a"], settings: "timeout = 1", ..Spec::default() });
    cluster.device("a");
    start_twin(&mut cluster);
    cluster.device("twin");
    cluster.state("a", "needs-consent");
    let warnings = cluster.outage("a", "")["warnings"].to_string();
    assert!(warnings.contains("a second VM of this name"), "{warnings}");
}

/// Two nodes, with the links that delay their round trips.
fn apart(mebibytes: u64, delay: Duration) -> (Cluster, [Relay; 2]) {
    // Deleting so large a file from a disk can stall that for minutes.
    let spec = Spec { mebibytes, parent: Some(Path::new("/dev/shm")), ..Spec::default() };
    let mut cluster = Cluster::create(spec);
    let links = [("a", "b"), ("b", "a")].map(|(from, to)| {
        let address = cluster.addresses[to].clone();
        let link = Relay::delayed(&address, delay);
        cluster.configure_node(from, |text| text.replace(&address, &link.address));
        link
    });
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    (cluster, links)
}

/// Starts b, and waits until it is a member. If the test `is_timed`, that must take under `limit`.
fn rejoin(cluster: &mut Cluster, is_timed: bool, limit: Duration, mut meanwhile: impl FnMut()) {
    let began = Instant::now();
    cluster.serve("b");
    eventually("b has rejoined", || {
        meanwhile();
        (cluster.status("a")["anchored"] == false).then_some(())
    });
    println!("it rejoined in {:?}", began.elapsed());
    assert!(!is_timed || began.elapsed() < limit);
    cluster.protected("a");
    cluster.kill(&["a"]);
    cluster.attach("b", &["--takeover"]).ok();
}

fn a_backup_of_a_huge_volume_rejoins_under_writes_to_the_last_block(is_timed: bool) {
    let (mut cluster, _links) = apart(15 << 20, Duration::from_millis(1));
    let mut client = cluster.client("a");
    let (last, mut version) = (client.size() - BLOCK as u64, 0u8);
    let mut write = || {
        version = version.wrapping_add(1);
        client.write(last, &[version; BLOCK], true).unwrap();
    };
    cluster.stop("b");
    write();
    rejoin(&mut cluster, is_timed, Duration::from_secs(2), write);
    assert_eq!(cluster.client("b").read(last, BLOCK as u32).unwrap(), [version; BLOCK]);
}

fn scattered_blocks_reach_a_distant_backup(is_timed: bool) {
    let (mut cluster, _links) = apart(100 << 10, Duration::from_millis(20));
    let mut client = cluster.client("a");
    let places = (0..2000).map(|nth| nth * (50 << 20));
    cluster.stop("b");
    places.clone().for_each(|at| client.write(at, &[1; BLOCK], false).unwrap());
    client.flush().unwrap();
    rejoin(&mut cluster, is_timed, Duration::from_secs(6), || ());
    let mut client = cluster.client("b");
    places.for_each(|at| assert!(client.read(at, BLOCK as u32).unwrap() == [1; BLOCK]));
}

/// Its journal record finds room, and its data does not.
fn a_write_that_a_full_file_system_refuses_spoils_nothing() {
    for (nodes, crashes) in [(&["a"][..], false), (&["a", "b"], false), (&["a", "b"], true)] {
        let mut cluster = Cluster::create(Spec { nodes, ..Spec::default() });
        let small = cluster.path("small");
        std::fs::create_dir(&small).unwrap();
        sh(&format!("mount -t tmpfs -o size=120M tmpfs {}", small.display()));
        let _mount = Mount(small.clone());
        for node in nodes.iter().rev() {
            let file = small.join(node).display().to_string();
            sh(&format!("fallocate -l 49M {file}"));
            sh(&format!("truncate -s {} {file}", cluster.disk_bytes));
            std::fs::remove_file(cluster.disk(node)).unwrap();
            std::os::unix::fs::symlink(file, cluster.disk(node)).unwrap();
            cluster.serve(node);
        }
        cluster.protected("a");
        let (mut client, mut model) = (cluster.client("a"), Model::new());
        model.write(&mut client, 257..512).and_then(|()| model.flush(&mut client)).unwrap();
        std::fs::write(small.join("filler"), vec![1; 120 << 20]).unwrap_err();
        model.write(&mut client, 256..512).and_then(|()| model.flush(&mut client)).unwrap_err();
        for node in nodes {
            let is_killed = crashes && *node == "a";
            cluster.signal(node, if is_killed { Signal::KILL } else { Signal::TERM });
            cluster.exit_code(node);
        }
        std::fs::remove_file(small.join("filler")).unwrap();
        nodes.iter().rev().for_each(|node| cluster.serve(node));
        // Unless it had left its mark by then.
        let is_settled = |it: &Value| it["state"] == "needs-consent" || it["device"].is_string();
        if crashes && cluster.wait("a", "it has decided", is_settled)["device"].is_null() {
            cluster.accept("a", "");
        }
        model.check(&mut cluster.client("a"));
        assert_eq!(cluster.protected("a")["damaged_blocks"], 0);
    }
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

fn a_discard_reaches_a_thin_block_device_even_just_before_a_stop() {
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
    cluster.stop("a");
    assert!(used() <= empty + 2);
}
