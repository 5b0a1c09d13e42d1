//! A backup becomes the primary. `partitions` has the old primary cut off.

use crate::harness::{Cluster, Model, Need, Signal, Spec, Suite, Writer, eventually, outlast};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; from_a_dead_primary, from_a_paused_primary, from_a_live_primary_and_back, an_interrupted_takeover_lapses);
    crate::tests!(suite, &[Need::DebugBuild]; a_taker_that_dies_leaves_the_old_primary_to_reopen);
}

fn busy_cluster() -> (Cluster, Writer) {
    let cluster = Cluster::start(Spec::default());
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    (cluster, writer)
}

/// The old primary has failed its device and rejoined, and nothing that it flushed is lost.
fn has_taken_over(cluster: &Cluster, new: &str, old: &str, writer: Writer) -> Model {
    let status = cluster.wait(old, "it is a protected backup", |status| {
        status["state"] == "protected" && status["role"] == "backup"
    });
    assert!(status["device"].is_null() && !cluster.socket(old).exists());
    let mut model = writer.finish();
    model.check(&mut cluster.client(new));
    model.scatter(&mut cluster.client(new)).unwrap();
    cluster.attach(old, &[]).fails(4, "is the primary");
    model
}

fn from_a_dead_primary() {
    let (mut cluster, writer) = busy_cluster();
    cluster.kill(&["a"]);
    cluster.attach("b", &[]).fails(4, "--takeover");
    cluster.attach("b", &["--takeover"]).ok();
    assert_eq!(cluster.status("b")["safe_to_stop"], false);
    cluster.serve("a");
    has_taken_over(&cluster, "b", "a", writer);
}

fn from_a_paused_primary() {
    let (cluster, writer) = busy_cluster();
    let mut stale = cluster.client("a");
    cluster.signal("a", Signal::STOP);
    cluster.attach("b", &["--takeover"]).ok();
    cluster.signal("a", Signal::CONT);
    assert!(stale.flush().is_err());
    has_taken_over(&cluster, "b", "a", writer);
}

fn from_a_live_primary_and_back() {
    let (cluster, writer) = busy_cluster();
    cluster.attach("b", &["--takeover"]).ok();
    let writer = Writer::start(cluster.socket("b"), has_taken_over(&cluster, "b", "a", writer));
    writer.advances();
    cluster.attach("a", &["--takeover"]).ok();
    has_taken_over(&cluster, "a", "b", writer);
}

fn a_taker_that_dies_leaves_the_old_primary_to_reopen() {
    let mut cluster = Cluster::create(Spec { settings: "timeout = 2", ..Spec::default() });
    cluster.serve_until("b", Some("fenced"));
    cluster.serve("a");
    cluster.protected("a");
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    let mut takeover = cluster
        .command("b")
        .args(["attach", "b.img", "--takeover"])
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    cluster.await_pause("b");
    cluster.kill(&["b"]);
    assert!(!takeover.wait().unwrap().success());
    writer.advances();
    assert!(writer.rounds().errors > 0, "the fenced device went on");
    writer.finish().check(&mut cluster.client("a"));
}

fn an_interrupted_takeover_lapses() {
    let mut cluster = Cluster::start(Spec::default());
    ["b", "a"].iter().for_each(|node| cluster.stop(node));
    cluster.blank("b");
    cluster.serve("b");
    let mut takeover =
        cluster.command("b").args(["attach", "b.img", "--takeover"]).spawn().unwrap();
    eventually("b tries to open", || cluster.log("b").contains("waiting:").then_some(()));
    takeover.kill().and_then(|()| takeover.wait()).unwrap();
    // The lease on a takeover, which lasts for 4 s.
    outlast(std::time::Duration::from_secs(6), || assert!(cluster.status("b")["device"].is_null()));
    cluster.serve("a");
    cluster.protected("b");
    assert_eq!(cluster.protected("a")["role"], "primary");
}
