//! Nodes and etcd in network namespaces, with links severed one way or both.

use std::time::{Duration, Instant};

use crate::harness::network::{MACHINES, Partition, address};
use crate::harness::{
    Cluster, Etcd, Model, Need, Network, Spec, Suite, Writer, eventually, outlast,
};

const NEEDS: [Need; 5] = [
    Need::Root,
    Need::Program("ip"),
    Need::Program("nft"),
    Need::Program("etcd"),
    Need::Program("etcdctl"),
];

pub(crate) fn add(suite: &mut Suite) {
    let cases: [(&str, Partition, bool); 6] = [
        ("between_the_nodes", &[("a", "b"), ("b", "a")], true),
        ("from_primary_to_backup", &[("a", "b")], true),
        ("from_backup_to_primary", &[("b", "a")], true),
        ("primary_cut_off", &[("a", "b"), ("b", "a"), ("a", "ledger"), ("ledger", "a")], true),
        ("ledger_to_primary", &[("ledger", "a")], true),
        ("backup_to_ledger", &[("b", "ledger")], false),
    ];
    for (name, partition, b_can_win) in cases {
        suite.add(module_path!(), &format!("one_primary_at_most::{name}"), &NEEDS, move || {
            race(partition, b_can_win)
        });
    }
    crate::tests!(suite, &NEEDS; a_backup_that_was_left_behind_cannot_take_over, a_primary_that_is_cut_off_serves_no_overwritten_data, reads_go_on_with_the_backup_alone_or_the_ledger_alone, the_machine_of_the_only_etcd_is_not_safe_to_stop);
}

fn start() -> (Network, Etcd, Cluster, Writer) {
    let network = Network::new();
    let [a, b, ledger] = MACHINES.map(|machine| (network.namespace(machine), address(machine)));
    let etcd = Etcd::start(1, false, Some((&ledger.0, &ledger.1)));
    let cluster = Cluster::start(Spec {
        ledger: Some(&etcd.url()),
        machines: &[(&a.0, &a.1), (&b.0, &b.1)],
        ..Spec::default()
    });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    (network, etcd, cluster, writer)
}

/// Whether a has closed its device, or has dropped b and failed to tell the ledger.
fn has_had_its_chance(cluster: &Cluster) -> bool {
    let log = cluster.log("a");
    log.contains("device_closed") || (log.contains("backup_lost") && log.contains("ledger_lost"))
}

/// The backup tries to take over as the partition begins. Either node may win, but not both.
fn race(partition: Partition, b_can_win: bool) {
    let (network, _etcd, cluster, writer) = start();
    network.sever(partition);
    let b_must_win = partition.contains(&("ledger", "a"));
    let wait = if b_must_win { "90" } else { "8" };
    let b_won = cluster.attach("b", &["--takeover", "--wait", wait]).code == 0;
    let decided = Instant::now();
    assert!(b_can_win || !b_won);
    assert!(b_won || !b_must_win, "a could not have moved on without the ledger");
    if b_won {
        cluster.client("b").write(20 << 20, &[8; 4096], true).unwrap();
        eventually("a has given way, or tried to go on without b", || {
            has_had_its_chance(&cluster).then_some(())
        });
    } else {
        writer.advances();
    }
    network.heal();
    let (primary, backup) = if b_won { ("b", "a") } else { ("a", "b") };
    cluster.wait(backup, "it is a protected backup", |status| {
        status["state"] == "protected" && status["role"] == "backup"
    });
    assert_eq!(writer.rounds().flushes.iter().any(|(began, _)| *began > decided), !b_won);
    writer.finish().check(&mut cluster.client(primary));
    assert_eq!(
        cluster.client(primary).read(20 << 20, 4096).unwrap(),
        [if b_won { 8 } else { 0 }; 4096]
    );
}

fn a_backup_that_was_left_behind_cannot_take_over() {
    let (network, _etcd, cluster, writer) = start();
    network.sever(&[("a", "b"), ("b", "a")]);
    cluster.wait("a", "it is anchored", |status| status["anchored"] == true);
    eventually("b says why it cannot take over", || {
        let refused = cluster.attach("b", &["--takeover", "--wait", "3"]);
        assert_ne!(refused.code, 0, "{refused:?}");
        (refused.code == 3 && refused.stderr.contains("no disk that answered reaches"))
            .then_some(())
    });
    writer.advances();
    network.heal();
    cluster.protected("a");
    assert_eq!(writer.rounds().errors, 0);
    writer.finish().check(&mut cluster.client("a"));
}

fn a_primary_that_is_cut_off_serves_no_overwritten_data() {
    let (network, _etcd, cluster, _writer) = start();
    let mut old = cluster.client("a");
    old.write(20 << 20, &[1; 4096], true).unwrap();
    network.sever(&[("a", "b"), ("b", "a"), ("a", "ledger"), ("ledger", "a")]);
    cluster.attach("b", &["--takeover"]).ok();
    cluster.client("b").write(20 << 20, &[2; 4096], true).unwrap();
    let read = std::thread::spawn(move || old.read(20 << 20, 4096));
    cluster.reason("a", "reads wait");
    eventually("a has tried to go on without b", || has_had_its_chance(&cluster).then_some(()));
    // A status waits in vain for the ledger and for b, as the read does.
    assert!(cluster.status("a")["ledger_error"].is_string() && !read.is_finished());
    network.heal();
    read.join().unwrap().unwrap_err();
}

fn reads_go_on_with_the_backup_alone_or_the_ledger_alone() {
    let (network, _etcd, cluster, _writer) = start();
    let mut client = cluster.client("a");
    for partition in [&[("a", "ledger"), ("ledger", "a")], &[("a", "b"), ("b", "a")]] {
        network.sever(partition);
        // The lease from before the partition, which lasts for `timeout`.
        outlast(Duration::from_secs(7), || {
            client.read(20 << 20, 4096).unwrap();
            assert!(!cluster.log("a").contains("reads wait"));
        });
        assert_eq!(
            cluster.wait("b", "it is not green", |it| it["state"] != "protected")["safe_to_stop"],
            false
        );
        network.heal();
        cluster.protected("a");
    }
}

fn the_machine_of_the_only_etcd_is_not_safe_to_stop() {
    let network = Network::new();
    let [a, b, _] = MACHINES.map(|machine| (network.namespace(machine), address(machine)));
    let etcd = Etcd::start(1, false, Some((&b.0, &b.1)));
    let machines = [(&*a.0, &*a.1), (&*b.0, &*b.1)];
    let cluster =
        Cluster::start(Spec { ledger: Some(&etcd.url()), machines: &machines, ..Spec::default() });
    assert_eq!(cluster.protected("a")["safe_to_stop"], true);
    let status = cluster.protected("b");
    assert!(
        status["safe_to_stop"] == false && status["exposed"].to_string().contains("ledger"),
        "{status}"
    );
}
