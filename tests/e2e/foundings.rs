//! The ledger loses the record, or goes back. The key, the configuration and one disk are enough.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Endorsers, Etcd, Model, Need, Spec, Suite, Writer, record, succeed};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Program("etcd"), Need::Program("etcdctl")];
        after_etcd_is_emptied,
        after_an_etcd_snapshot_is_restored,
    );
    crate::tests!(suite, &[];
        after_the_record_is_damaged,
        in_a_new_nimble_ledger_after_the_operators_key_is_lost,
        after_a_refound_from_an_old_store,
        from_one_disk_with_the_silent_nodes_named,
        on_a_blank_node_from_another_nodes_disk,
        not_while_a_node_serves_and_status_is_loud,
        the_token_binds_the_terms_and_the_size_covers_every_block,
        a_dropped_backup_does_not_vouch_for_an_old_record,
        a_newer_disk_is_kept_beside_a_primary_that_opened_an_old_record,
        a_disk_from_before_a_refound_never_counts,
        a_disk_from_a_rival_founding_never_counts,
        a_disk_from_before_a_founding_is_shown_to_lack_writes,
        a_disk_that_an_earlier_consent_left_out_is_named_and_can_be_taken,
    );
}

/// Rewrites every block in a ballot of its own, and stops in order.
fn session(cluster: &mut Cluster, model: &mut Model) {
    let nodes = Vec::from_iter(cluster.addresses.keys().cloned());
    nodes.iter().rev().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    model.fill(&mut cluster.client("a"));
    cluster.protected("a");
    nodes.iter().for_each(|node| cluster.stop(node));
}

fn used(spec: Spec) -> (Cluster, Model) {
    let (mut cluster, mut model) = (Cluster::create(spec), Model::new());
    session(&mut cluster, &mut model);
    (cluster, model)
}

/// Founds a record with both nodes, which then outlives a crash. Returns its terms.
fn founds(cluster: &mut Cluster, mut model: Model) -> Value {
    cluster.serve_until("b", None);
    cluster.serve_closed("a");
    cluster.state("b", "needs-consent");
    cluster.attach("a", &[]).fails(3, "rbc recover");
    let shown = cluster.recover("a", "").ok();
    assert!(!shown.contains("nothing usable") && shown.contains("founds a new record"), "{shown}");
    let founding = cluster.accept("a", "")["founding"].clone();
    assert_eq!((&founding["nodes"], &founding["silent"]), (&json!(["a", "b"]), &json!([])));
    cluster.attach("a", &[]).ok();
    model.check(&mut cluster.client("a"));
    let status = cluster.protected("b");
    assert!(status["rollbacks_accepted"] == 1 && status["ledger_error"].is_null(), "{status}");

    model.scatter(&mut cluster.client("a")).unwrap();
    cluster.kill(&["a"]);
    cluster.attach("b", &["--takeover"]).ok();
    model.check(&mut cluster.client("b"));
    founding
}

fn after_etcd_is_emptied() {
    let mut etcd = Etcd::start(1, false, None);
    let (mut cluster, model) = used(Spec { ledger: Some(&etcd.url()), ..Spec::default() });
    etcd.empty();
    founds(&mut cluster, model);
}

fn after_an_etcd_snapshot_is_restored() {
    let mut etcd = Etcd::start(1, false, None);
    let (mut cluster, mut model) =
        used(Spec { ledger: Some(&etcd.url()), init: &["--commit=ledger"], ..Spec::default() });
    etcd.snapshot("old");
    session(&mut cluster, &mut model);
    etcd.restore("old");
    let founding = founds(&mut cluster, model);
    assert!(founding["size"] == 32 << 20 && founding["commit"] == "ledger", "{founding}");
}

fn after_the_record_is_damaged() {
    let (mut cluster, model) = used(Spec::default());
    record::damage(&cluster);
    founds(&mut cluster, model);
}

fn in_a_new_nimble_ledger_after_the_operators_key_is_lost() {
    let lost = Endorsers::over("file:store");
    let (mut cluster, model) = used(Spec { ledger: Some(&lost.url), ..Spec::default() });
    let new = Endorsers::over("file:store");
    cluster.replace_in_config(&lost.url, &new.url);
    drop(lost);
    founds(&mut cluster, model);
}

fn copy_store(endorsers: &Endorsers) {
    succeed(Command::new("cp").arg("-r").args(["store", "old"].map(|name| endorsers.path(name))));
}

/// The endorsers are lost, and the store is back at its copy.
fn refound_from_the_copy(cluster: &Cluster, endorsers: &mut Endorsers) {
    fs::remove_dir_all(endorsers.path("store")).unwrap();
    fs::rename(endorsers.path("old"), endorsers.path("store")).unwrap();
    let named = endorsers.restart_three();
    let old = endorsers.refound(&named);
    cluster.replace_in_config(&old, &endorsers.url);
}

fn after_a_refound_from_an_old_store() {
    let mut endorsers = Endorsers::over("file:store");
    let (mut cluster, mut model) = used(Spec { ledger: Some(&endorsers.url), ..Spec::default() });
    copy_store(&endorsers);
    session(&mut cluster, &mut model);
    refound_from_the_copy(&cluster, &mut endorsers);
    founds(&mut cluster, model);
}

fn from_one_disk_with_the_silent_nodes_named() {
    let (mut cluster, mut model) = used(Spec { nodes: &["a", "b", "c"], ..Spec::default() });
    record::remove(&cluster);
    cluster.serve_closed("b");
    assert!(cluster.recover("b", "").ok().contains("Make sure that a, c cannot be running"));
    let founding = &cluster.accept("b", "")["founding"];
    assert!(founding["silent"] == json!(["a", "c"]) && founding["primary"] == "b", "{founding}");
    cluster.attach("b", &[]).ok();
    model.check(&mut cluster.client("b"));
    model.fill(&mut cluster.client("b"));

    // The old primary returns as a backup, and a blank disk does for the third.
    cluster.blank("c");
    ["a", "c"].iter().for_each(|node| cluster.serve(node));
    assert_eq!(cluster.protected("a")["role"], "backup");
    cluster.kill(&["b"]);
    cluster.attach("a", &["--takeover"]).ok();
    model.check(&mut cluster.client("a"));
}

fn on_a_blank_node_from_another_nodes_disk() {
    let (mut cluster, mut model) = used(Spec::default());
    let (ledger, old) = (cluster.path("ledger"), cluster.path("old"));
    succeed(Command::new("cp").arg("-r").args([&ledger, &old]));
    session(&mut cluster, &mut model);
    fs::remove_dir_all(&ledger).and_then(|()| fs::rename(&old, &ledger)).unwrap();
    cluster.blank("a");
    cluster.serve("b");
    cluster.serve_closed("a");
    cluster.recover("a", "--from a").fails(1, "offers no state");
    assert_eq!(cluster.accept("a", "")["chosen"], "b");
    model.check(&mut cluster.client("a"));
    cluster.protected("a");
}

fn not_while_a_node_serves_and_status_is_loud() {
    let mut cluster = Cluster::start(Spec::default());
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    record::remove(&cluster);
    for node in ["a", "b"] {
        let status = cluster.wait(node, "it knows", |status| status["ledger_error"].is_string());
        assert!(status["state"] == "degraded" && status["safe_to_stop"] == false, "{status}");
        let shown = cluster.rbc(node, &["status"]).ok();
        assert!(shown.contains("RECORD IS GONE") && shown.contains("rbc recover"), "{shown}");
        assert!(cluster.log(node).contains("record_lost"));
        cluster.recover(node, "").fails(1, "node \"a\" still serves");
        cluster.recover(node, "--accept-rollback 00").fails(1, "node \"a\" still serves");
    }
    writer.advances();
    assert_eq!(writer.rounds().errors, 0);

    // As the status says.
    let model = writer.finish();
    cluster.detach("a");
    cluster.serve_closed("a");
    cluster.accept("a", "");
    model.check(&mut cluster.client("a"));
    cluster.protected("b");
}

fn the_token_binds_the_terms_and_the_size_covers_every_block() {
    let mut cluster = Cluster::start(Spec { nodes: &["a", "b", "c"], ..Spec::default() });
    cluster.recover("a", "--size 64M").fails(1, "leave out those options");
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    // Only the journal knows of the last block.
    cluster.client("a").write(20 << 20, &[7; 4096], true).unwrap();
    cluster.kill(&["a", "b", "c"]);
    record::remove(&cluster);
    cluster.serve_closed("a");
    cluster.recover("a", "--size 20M").fails(1, "so the size cannot be less");
    cluster.recover("a", "--size 1G").fails(1, "holds only");
    cluster.recover("a", "--f 3").fails(1, "f must be");
    cluster.recover("a", "--nodes b,c").fails(1, "--nodes must name it");
    cluster.recover("a", "--nodes a,d").fails(1, "has no address");

    let terms = "--size 24M --f 1 --commit ledger --nodes a,b,c";
    let token = cluster.outage("a", terms)["token"].as_str().unwrap().to_owned();
    for (stated, other) in
        [(terms, ""), ("24M", "25M"), ("--f 1", "--f 2"), ("ledger", "disk"), ("a,b,c", "a,b")]
    {
        let options = format!("{} --accept-rollback {token}", terms.replace(stated, other));
        cluster.recover("a", &options).fails(1, "the token is not for");
    }
    assert!(!cluster.path("ledger").join(&cluster.volume).exists());

    // The command that it prints is the one that works.
    let shown = cluster.recover("a", terms).ok().replace('\'', "");
    cluster.recover("a", shown.rsplit_once("rbc recover").unwrap().1).ok();
    let mut client = cluster.client("a");
    model.check(&mut client);
    assert_eq!((client.size(), client.read(20 << 20, 4096).unwrap()), (24 << 20, vec![7; 4096]));
    let status = cluster.status("a");
    assert!(status["f"] == 1 && status["commit"] == "ledger", "{status}");
}

/// The `abandoned` disk has more writes than the true one, and its ballot is none of the record's.
fn abandoned_disk_is_refused(cluster: &mut Cluster, mut model: Model, abandoned: &Value) {
    model.scatter(&mut cluster.client("a")).unwrap();
    let status = cluster.protected("a");
    assert!(status["write_index"].as_u64() < abandoned["write_index"].as_u64());
    cluster.stop("a");
    cluster.snapshot("a", "true");
    cluster.restore("a", "abandoned");
    cluster.attach("a", &[]).fails(3, "rbc recover");
    let warnings = cluster.outage("a", "")["warnings"].to_string();
    assert!(warnings.contains("founded anew") || warnings.contains("absent or old"), "{warnings}");

    cluster.detach("a");
    cluster.restore("a", "true");
    cluster.attach("a", &[]).ok();
    model.check(&mut cluster.client("a"));
}

/// Writes on, keeps that disk aside and puts back the `old` one. Returns the last status.
fn abandon(cluster: &mut Cluster, mut model: Model) -> Value {
    model.fill(&mut cluster.client("a"));
    let status = cluster.protected("a");
    cluster.stop("a");
    cluster.snapshot("a", "abandoned");
    cluster.restore("a", "old");
    status
}

fn copy_ledger(cluster: &Cluster, from: &str, to: &str) {
    let [from, to] = [from, to].map(|name| cluster.path(name));
    std::fs::remove_dir_all(&to).ok();
    crate::harness::sh(&format!("cp -a {} {}", from.display(), to.display()));
}

fn a_dropped_backup_does_not_vouch_for_an_old_record() {
    let mut cluster = Cluster::start(Spec { settings: "timeout = 2", ..Spec::default() });
    let mut model = Model::new();
    copy_ledger(&cluster, "ledger", "copy");
    cluster.signal("b", crate::harness::Signal::STOP);
    model.fill(&mut cluster.client("a"));
    cluster.stop("a");
    copy_ledger(&cluster, "copy", "ledger");
    cluster.signal("b", crate::harness::Signal::CONT);
    cluster.serve_closed("a");
    assert_eq!(cluster.accept("a", "")["chosen"], "a");
    model.check(&mut cluster.client("a"));
    cluster.protected("a");
}

fn a_newer_disk_is_kept_beside_a_primary_that_opened_an_old_record() {
    let (mut cluster, mut model) = used(Spec::default());
    copy_ledger(&cluster, "ledger", "copy");
    cluster.snapshot("a", "old");
    session(&mut cluster, &mut model);
    copy_ledger(&cluster, "copy", "ledger");
    cluster.restore("a", "old");
    cluster.serve("a");
    cluster.device("a");
    cluster.serve("b");
    cluster.wait("a", "it says why b stays out", |status| {
        status["state"] == "degraded" && status["catch_up"].to_string().contains("so it is kept")
    });
    cluster.stop("a");
    cluster.serve_closed("a");
    assert!(cluster.recover("a", "").ok().contains("--from b"));
    cluster.accept("a", "--from b");
    model.check(&mut cluster.client("a"));
    cluster.protected("a");
}

fn a_disk_from_before_a_refound_never_counts() {
    let mut endorsers = Endorsers::over("file:store");
    let (mut cluster, model) =
        used(Spec { nodes: &["a"], ledger: Some(&endorsers.url), ..Spec::default() });
    copy_store(&endorsers);
    cluster.snapshot("a", "old");
    cluster.serve("a");
    let abandoned = abandon(&mut cluster, model.clone());
    refound_from_the_copy(&cluster, &mut endorsers);
    cluster.serve("a");
    abandoned_disk_is_refused(&mut cluster, model, &abandoned);
}

fn a_disk_from_a_rival_founding_never_counts() {
    let (mut cluster, model) = used(Spec { nodes: &["a"], ..Spec::default() });
    let found = |cluster: &mut Cluster| {
        record::remove(cluster);
        cluster.serve_closed("a");
        cluster.accept("a", "");
    };
    cluster.snapshot("a", "old");
    found(&mut cluster);
    let abandoned = abandon(&mut cluster, model.clone());
    found(&mut cluster);
    abandoned_disk_is_refused(&mut cluster, model, &abandoned);
}

fn a_disk_from_before_a_founding_is_shown_to_lack_writes() {
    let (mut cluster, mut model) = used(Spec { nodes: &["a"], ..Spec::default() });
    cluster.snapshot("a", "old");
    record::remove(&cluster);
    cluster.serve_closed("a");
    cluster.accept("a", "");
    // Far fewer writes than the founding has skipped ballots.
    for _ in 0..4 {
        model.scatter(&mut cluster.client("a")).unwrap();
    }
    cluster.stop("a");
    cluster.restore("a", "old");
    cluster.serve_closed("a");
    let outage = cluster.outage("a", "");
    assert!(outage["warnings"].to_string().contains("certain to be lost"), "{outage}");
}

fn a_disk_that_an_earlier_consent_left_out_is_named_and_can_be_taken() {
    let (mut cluster, mut model) = (Cluster::start(Spec::default()), Model::new());
    cluster.stop("b");
    model.fill(&mut cluster.client("a"));
    cluster.kill(&["a"]);
    cluster.serve("b");
    cluster.accept("b", "");
    cluster.device("b");
    cluster.kill(&["b"]);

    record::remove(&cluster);
    cluster.serve_until("a", None);
    cluster.serve_closed("b");
    cluster.state("a", "needs-consent");
    let outage = cluster.outage("b", "");
    assert!(
        outage["chosen"] == "b" && outage["warnings"].to_string().contains("--from a"),
        "{outage}"
    );
    let warnings = cluster.accept("b", "--from a")["warnings"].to_string();
    assert!(warnings.contains("is newer than the chosen one"), "{warnings}");
    model.check(&mut cluster.client("b"));
}
