//! Damage that nothing reads is found all the same.

use std::time::Instant;

use rbc_types::BLOCK;

use crate::harness::tamper::{home, overwrite, scribble};
use crate::harness::{Cluster, Model, Spec, Suite, eventually};
use crate::monitoring::{get, monitor, value};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_backup_whose_data_is_destroyed_notices_and_mends_it,
        a_routine_scrub_keeps_the_node_ready_and_finds_a_single_block,
    );
}

fn a_backup_whose_data_is_destroyed_notices_and_mends_it() {
    let mut cluster = Cluster::start(Spec { settings: "scrub_rate = '4M'", ..Spec::default() });
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    // Damage that a scrub has just failed to mend is no reason to overlook more.
    for node in ["a", "b"] {
        cluster.rbc(node, &["scrub"]).ok();
    }
    ["a", "b"].iter().for_each(|node| scribble(&cluster, node, home(5), BLOCK));
    cluster.rbc("b", &["scrub"]).fails(1, "1 blocks are damaged");
    model.fill(&mut cluster.client("a"));
    cluster.protected("a");
    overwrite(&cluster, "b", home(0)..home(4096));
    let began = Instant::now();
    cluster.wait("b", "it has noticed", |status| status["repaired_blocks"].as_u64() > Some(100));
    // A spot check comes each second, and the pause after a failed scrub would last a minute.
    assert!(began.elapsed().as_secs() < 30);
    let status =
        cluster.wait("a", "b no longer counts", |status| status["nodes"][1]["complete"] == false);
    assert!(status["state"] != "protected" && status["safe_to_stop"] == false, "{status}");
    cluster.protected("a");

    cluster.kill(&["a"]);
    cluster.blank("a");
    cluster.serve("a");
    model.check(&mut cluster.client("a"));
}

fn a_routine_scrub_keeps_the_node_ready_and_finds_a_single_block() {
    let mut cluster =
        Cluster::create(Spec { settings: "scrub_interval = '1s'", ..Spec::default() });
    let address = monitor(&mut cluster, "b");
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    Model::new().fill(&mut cluster.client("a"));
    let age = |status: &serde_json::Value| status["scrub_age_seconds"].as_f64().unwrap();
    let (mut last, mut is_midway) = (age(&cluster.status("b")), false);
    eventually("a whole pass has been seen", || {
        let status = cluster.status("b");
        assert!(status["ready"] == true && status["state"] == "protected", "{status}");
        is_midway |= status["progress"] != 1.0;
        (age(&status) < std::mem::replace(&mut last, age(&status)) && is_midway).then_some(())
    });
    assert!(value(&get(&address, "/metrics").1, "scrub_age_seconds", "").is_some());
    scribble(&cluster, "b", home(1234), BLOCK);
    cluster.wait("b", "it is mended", |status| status["repaired_blocks"] == 1);
}
