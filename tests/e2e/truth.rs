//! Status, health and exit statuses mean what an operator would act on.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{
    Cluster, Endorsers, Etcd, Fault, FaultyDisk, Model, Need, Signal, Spec, Suite, eventually,
    program,
};
use crate::monitoring::{get, monitor, value};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Loop]; a_disk_that_hangs_is_named_and_its_copy_does_not_count);
    crate::tests!(suite, &[Need::Program("etcd"), Need::Program("etcdctl")]; a_full_etcd_is_not_green);
    crate::tests!(suite, &[];
        a_blank_endorser_is_not_green,
        a_deleted_disk_is_no_copy,
        a_primary_without_its_device_is_not_ready,
        a_backup_that_flushes_would_wait_for_is_not_safe_to_stop,
        a_copy_that_is_cut_off_shows_how_far_it_got,
        the_version_and_what_awaits_a_restart_are_shown,
    );
}

/// Starts both nodes, and returns where a serves HTTP.
fn start_monitored(cluster: &mut Cluster) -> String {
    let address = monitor(cluster, "a");
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    address
}

#[track_caller]
fn answers(address: &str, expected: [u16; 2]) {
    let codes = || ["/healthz", "/readyz"].map(|path| get(address, path).0);
    eventually(&format!("it answers {expected:?}"), || (codes() == expected).then_some(()));
}

fn is_green(status: &Value) -> bool {
    status["state"] == "protected" && status["safe_to_stop"] == true && status["ready"] == true
}

fn a_disk_that_hangs_is_named_and_its_copy_does_not_count() {
    let mut cluster = Cluster::create(Spec { settings: "timeout = 2", ..Spec::default() });
    let disks = ["a", "b"].map(|node| (node, FaultyDisk::over(&cluster.disk(node))));
    let address = start_monitored(&mut cluster);
    let mut client = cluster.client("a");
    for (hung, disk) in &disks {
        disk.set(Fault::Stuck);
        // The backup has to find out while it is idle.
        if *hung == "a" {
            client.write(0, &[1; 4096], false).unwrap();
        }
        let named = format!("{} hangs", cluster.disk(hung).display());
        for node in ["a", "b"] {
            let status = cluster.reason(node, &named);
            assert!(status["state"] == "degraded" && status["safe_to_stop"] == false, "{status}");
            assert_eq!(status["ready"], node != *hung);
        }
        cluster.await_log(hung, &named, 1);
        let is_own_old =
            || value(&get(&address, "/metrics").1, "disk_request_age_seconds", "").unwrap() > 2.0;
        eventually("the metric follows", || (is_own_old() == (*hung == "a")).then_some(()));
        disk.set(Fault::None);
        cluster.wait("a", "all is green again", is_green);
    }
}

fn a_deleted_disk_is_no_copy() {
    let cluster = Cluster::start(Spec::default());
    fs::remove_file(cluster.disk("b")).unwrap();
    assert_eq!(cluster.reason("a", "has been deleted")["safe_to_stop"], false);
}

fn a_full_etcd_is_not_green() {
    let etcd = Etcd::start(1, false, None);
    let mut cluster = Cluster::create(Spec { ledger: Some(&etcd.url()), ..Spec::default() });
    let address = start_monitored(&mut cluster);
    etcd.fill();
    let is_shown = |status: &Value| {
        status["ledger_error"].as_str().is_some_and(|it| it.contains("space exceeded"))
    };
    let status = cluster.wait("b", "it is seen to be full", is_shown);
    assert!(status["state"] == "degraded" && status["safe_to_stop"] == false, "{status}");
    // Each status reads the ledger, which still works, and tries an append again.
    (0..20).for_each(|_| assert!(is_shown(&cluster.status("b"))));
    answers(&address, [503, 503]);
    assert!(cluster.rbc("a", &["doctor"]).stdout.contains("takes no changes"));
    etcd.make_room();
    cluster.wait("b", "all is green again", is_green);
}

fn a_blank_endorser_is_not_green() {
    let store = tempfile::tempdir().unwrap();
    let mut endorsers = Endorsers::over(&format!("file:{}", store.path().display()));
    let mut cluster = Cluster::create(Spec { ledger: Some(&endorsers.url), ..Spec::default() });
    let address = start_monitored(&mut cluster);
    endorsers.ledger("status").ok();
    endorsers.kill(0);
    endorsers.start(0, &[]);
    cluster.wait("b", "it is not safe to stop", |status| status["safe_to_stop"] == false);
    answers(&address, [503, 503]);
    endorsers.ledger("status").fails(1, "2 of 3 endorsers");

    let named = Vec::from_iter((0..3).map(|nth| format!("--endorser {}", endorsers.address(nth))));
    endorsers.ledger(&format!("replace --key key --vouch {}", named.join(" "))).ok();
    answers(&address, [200; 2]);
    (0..3).for_each(|nth| endorsers.kill(nth));
    ["status", "status --json"].iter().for_each(|line| endorsers.ledger(line).fails(3, "0 of 3"));
}

fn a_primary_without_its_device_is_not_ready() {
    let mut cluster = Cluster::create(Spec::default());
    let address = start_monitored(&mut cluster);
    // With the backup away, a's next start gets past its checks before it has a device to make.
    cluster.kill(&["a"]);
    cluster.signal("b", Signal::STOP);
    cluster.serve("a");
    fs::write(cluster.socket("a"), "in the way").unwrap();
    cluster.signal("b", Signal::CONT);
    let is_stuck = |status: &Value| {
        status["device_error"].is_string() && status["nodes"][0]["complete"] == true
    };
    assert_eq!(cluster.wait("a", "it has a copy and no device", is_stuck)["ready"], false);
    answers(&address, [503; 2]);
    assert_eq!(cluster.reason("b", "cannot create the device")["state"], "degraded");
    fs::remove_file(cluster.socket("a")).unwrap();
    answers(&address, [200; 2]);
}

fn a_backup_that_flushes_would_wait_for_is_not_safe_to_stop() {
    let settings = "on_backup_loss = 'block'";
    let mut cluster = Cluster::start(Spec {
        nodes: &["a", "b", "c"],
        init: &["--f=1"],
        settings,
        ..Spec::default()
    });
    cluster.wait("b", "it is spare", is_green);
    cluster.stop("c");
    let status = cluster.wait("b", "it is needed", |status| status["safe_to_stop"] == false);
    assert!(status["stop_reason"].as_str().unwrap().contains("flushes would wait"), "{status}");
}

fn a_copy_that_is_cut_off_shows_how_far_it_got() {
    let settings = "catch_up_rate = '2M'\ntimeout = 1";
    let mut cluster = Cluster::start(Spec { settings, ..Spec::default() });
    cluster.stop("b");
    Model::new().fill(&mut cluster.client("a"));
    cluster.wait("a", "it misses b", |status| status["anchored"] == true);
    cluster.serve("b");
    let has_begun = |status: &Value| status["catch_up"][0]["progress"].as_f64() > Some(0.1);
    cluster.wait("a", "the copy has begun", has_begun);
    cluster.signal("b", Signal::STOP);
    cluster.wait("a", "it has stopped", |status| status["catch_up"][0]["error"].is_string());
    cluster.signal("b", Signal::CONT);
    let moves = |status: &Value| status["catch_up"][0]["error"].is_null() && has_begun(status);
    cluster.wait("a", "it goes on, without the old error", moves);

    cluster.kill(&["a"]);
    let is_too_high = |status: &Value| {
        status["progress"].as_f64().unwrap() > 0.99 && status["copied_blocks"].as_u64() < Some(4000)
    };
    cluster.wait("b", "the copy has stood still for several timeouts", |status| {
        assert!(!is_too_high(status), "{status}");
        status["catch_up"][0]["seconds_since_progress"].as_f64() > Some(4.0)
    });
}

fn the_version_and_what_awaits_a_restart_are_shown() {
    let mut cluster = Cluster::create(Spec::default());
    let (installed, next) = (cluster.path("rbc"), cluster.path("next"));
    for copy in [&installed, &next] {
        crate::harness::succeed(std::process::Command::new("cp").arg(program()).arg(copy));
    }
    cluster.program = installed.clone();
    let address = start_monitored(&mut cluster);
    let (status, version) = (cluster.status("a"), env!("CARGO_PKG_VERSION"));
    assert!(status["version"] == version && status["nodes"][1]["version"] == version, "{status}");
    assert_eq!(status["restart_for"], json!([]));
    assert_eq!(value(&get(&address, "/metrics").1, "build_info", version), Some(1.0));

    fs::rename(next, installed).unwrap();
    cluster.configure("# Only a comment.");
    cluster.wait("b", "the program is new", |status| status["restart_for"] == json!(["program"]));
    cluster.configure("cache = '1G'");
    cluster.wait("b", "both are", |status| {
        status["restart_for"] == json!(["program", "configuration"])
    });
    assert!(cluster.rbc("b", &["status"]).ok().contains("takes effect when this node restarts"));
}
