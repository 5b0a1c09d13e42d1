//! Nodes come and go, and the volume grows, while it is in service.

use std::fs::{self, File};

use crate::harness::{Cluster, Model, Mount, Need, Spec, Suite, Writer, sh};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        nodes_are_added_replaced_and_removed_and_f_changes_online,
        f_2_survives_losing_the_primary_and_a_backup_at_once,
        five_nodes_with_f_2_need_three_answers,
        a_volume_grows_once_every_disk_has,
    );
    crate::tests!(suite, &[Need::Loop, Need::Program("mkfs.xfs")]; xfs_on_loop_grows_while_mounted);
    crate::tests!(suite, &[Need::LongRun, Need::Ublk, Need::FixedUblk]; ublk_shows_the_new_size_at_the_next_attach);
}

fn add_node(cluster: &mut Cluster, name: &str, more: &[&str]) {
    cluster.add_node(name, more);
    cluster.serve(name);
}

fn settles(cluster: &Cluster, nodes: usize, f: usize, writer: &Writer) {
    cluster.wait("a", "the change is made", |status| {
        status["state"] == "protected"
            && status["nodes"].as_array().unwrap().len() == nodes
            && status["f"] == f
            && status["anchored"] == (f == 0)
    });
    writer.advances();
}

fn nodes_are_added_replaced_and_removed_and_f_changes_online() {
    let mut cluster = Cluster::start(Spec { nodes: &["a"], ..Spec::default() });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    cluster.rbc("a", &["reconfigure", "--add", "b=127.0.0.1:1"]).fails(2, "f must be from 1 to 1");
    add_node(&mut cluster, "b", &["--f", "1"]);
    settles(&cluster, 2, 1, &writer);
    add_node(&mut cluster, "c", &[]);
    settles(&cluster, 3, 1, &writer);
    cluster.rbc("c", &["reconfigure", "--f", "2"]).ok();
    settles(&cluster, 3, 2, &writer);
    add_node(&mut cluster, "d", &["--remove", "b"]);
    settles(&cluster, 3, 2, &writer);
    assert!(cluster.state("b", "failed")["reason"].as_str().unwrap().contains("removed"));
    cluster.rbc("a", &["reconfigure", "--remove", "a", "--f", "1"]).fails(2, "is the primary");
    cluster.rbc("a", &["reconfigure", "--remove", "c", "--f", "1"]).ok();
    settles(&cluster, 2, 1, &writer);

    assert_eq!(writer.rounds().errors, 0);
    cluster.kill(&["a", "b", "c"]);
    cluster.attach("d", &["--takeover"]).ok();
    writer.finish().check(&mut cluster.client("d"));
}

fn f_2_survives_losing_the_primary_and_a_backup_at_once() {
    let mut cluster = Cluster::start(Spec { nodes: &["a", "b", "c"], ..Spec::default() });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    cluster.kill(&["a", "b"]);
    for node in ["b", "a"] {
        cluster.blank(node);
        cluster.serve(node);
    }
    assert_eq!(cluster.protected("a")["f"], 2);
    writer.finish().check(&mut cluster.client("a"));
}

fn five_nodes_with_f_2_need_three_answers() {
    let mut cluster = Cluster::start(Spec {
        nodes: &["a", "b", "c", "d", "e"],
        init: &["--f", "2"],
        ..Spec::default()
    });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    cluster.kill(&["a", "b"]);
    cluster.signal("c", crate::harness::Signal::STOP);
    cluster.attach("a", &["--wait", "3"]).fails(3, "too few members");
    cluster.signal("c", crate::harness::Signal::CONT);
    writer.advances();
    writer.finish().check(&mut cluster.client("a"));
}

fn enlarge(cluster: &Cluster, node: &str) {
    File::options().write(true).open(cluster.disk(node)).unwrap().set_len(500 << 20).unwrap();
}

fn a_volume_grows_once_every_disk_has() {
    let mut cluster = Cluster::start(Spec::default());
    let writer = Writer::start(cluster.socket("a"), Model::new());
    enlarge(&cluster, "a");
    cluster.rbc("a", &["grow", "--size", "300M"]).fails(1, "the disk of node \"b\" holds only");
    enlarge(&cluster, "b");
    cluster.rbc("a", &["grow", "--size", "8M"]).fails(1, "cannot shrink");
    cluster.rbc("b", &["grow"]).fails(1, "run this on node \"a\"");
    cluster.rbc("a", &["grow", "--size", "300M"]).ok();
    let (mut client, last) = (cluster.client("a"), (300 << 20) - 4096);
    assert_eq!((client.size(), client.read(last, 4096).unwrap()), (300 << 20, vec![0; 4096]));
    client.write(last, &[5; 4096], true).unwrap();
    writer.advances();
    assert_eq!(writer.rounds().errors, 0);

    cluster.kill(&["a"]);
    cluster.serve("a");
    writer.finish().check(&mut cluster.client("a"));
    assert_eq!(cluster.client("a").read(last, 4096).unwrap(), [5; 4096]);
}

fn size_of(device: &str) -> u64 {
    sh(&format!("blockdev --getsize64 {device}")).trim().parse().unwrap()
}

fn xfs_on_loop_grows_while_mounted() {
    let cluster = Cluster::start(Spec { mebibytes: 304, via: Some("loop"), ..Spec::default() });
    let device = cluster.device("a");
    sh(&format!("mkfs.xfs -q {device}"));
    let mount = Mount::new(&device, cluster.path("mnt"));
    ["a", "b"].iter().for_each(|node| enlarge(&cluster, node));
    assert!(cluster.rbc("a", &["grow"]).ok().contains("Now grow the file system"));
    assert!(size_of(&device) > 420 << 20);
    sh(&format!("xfs_growfs {}", mount.0.display()));
    sh(&format!("fallocate --length 310M {}/large", mount.0.display()));
    fs::write(mount.0.join("small"), vec![1; 8 << 20]).unwrap();
    drop(mount);
    sh(&format!("xfs_repair -n {device}"));
}

fn ublk_shows_the_new_size_at_the_next_attach() {
    let mut cluster = Cluster::start(Spec { nodes: &["a"], via: Some("ublk"), ..Spec::default() });
    enlarge(&cluster, "a");
    let advice = cluster.rbc("a", &["grow", "--size", "300M"]).ok();
    assert!(advice.contains("after the next"));
    assert!(advice.contains(&format!("`systemctl restart rbc@{}`", cluster.volume)));
    assert_eq!(cluster.status("a")["restart_for"][0], "size");
    cluster.detach("a");
    assert_eq!(size_of(cluster.attach("a", &[]).ok().trim_end()), 300 << 20);
}
