//! Every node stops or crashes.

use crate::harness::{Cluster, Model, Spec, Suite, Writer};

pub(crate) fn add(suite: &mut Suite) {
    for ledger_up in [true, false] {
        let ledger = if ledger_up { "up" } else { "down" };
        let two: &[&[&str]] = &[&["a", "b"], &["b", "a"]];
        let three: &[&[&str]] = &[
            &["a", "b", "c"],
            &["b", "a", "c"],
            &["c", "b", "a"],
            &["a", "c", "b"],
            &["b", "c", "a"],
            &["c", "a", "b"],
        ];
        // The rest only swap the backups.
        let three = &three[..crate::harness::scale(3, 6) as usize];
        for (orders, f) in [(two, "1"), (three, "1"), (three, "2")] {
            let name = format!(
                "every_order_of_stops_reopens::{}_nodes_f_{f}_ledger_{ledger}",
                orders[0].len()
            );
            suite.add(module_path!(), &name, &[], move || orderly(orders, f, ledger_up));
        }
    }
    crate::tests!(suite, &[];
        rolling_back_every_disk_is_refused_until_the_true_ones_return,
        a_crash_of_all_needs_consent_and_the_token_works_once,
        with_commit_ledger_a_crash_of_all_needs_no_consent,
        with_commit_memory_one_crash_loses_nothing_and_all_need_consent,
        consent_on_a_backup_warns_of_the_absent_primary_and_of_certain_loss,
    );
}

fn orderly(orders: &[&[&str]], f: &str, ledger_up: bool) {
    let mut cluster =
        Cluster::start(Spec { nodes: orders[0], init: &["--f", f], ..Spec::default() });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    for order in orders {
        writer.advances();
        let stop_all = |cluster: &mut Cluster| order.iter().for_each(|node| cluster.stop(node));
        if ledger_up {
            stop_all(&mut cluster)
        } else {
            cluster.without_ledger(stop_all)
        }
        order.iter().for_each(|node| cluster.serve(node));
        assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
    }
    writer.finish().check(&mut cluster.client("a"));
}

fn rolling_back_every_disk_is_refused_until_the_true_ones_return() {
    let mut cluster = Cluster::start(Spec::default());
    let writer = Writer::start(cluster.socket("a"), Model::new());
    for name in ["old", "true"] {
        writer.advances();
        for node in ["a", "b"] {
            cluster.stop(node);
            cluster.snapshot(node, name);
        }
        if name == "old" {
            ["b", "a"].iter().for_each(|node| cluster.serve(node));
            cluster.protected("a");
        }
    }
    let model = writer.finish();
    ["a", "b"].iter().for_each(|node| cluster.restore(node, "old"));
    cluster.attach("a", &["--wait", "1"]).fails(3, "start [\"b\"]");
    cluster.serve("b");
    cluster.attach("a", &[]).fails(3, "freshness cannot be proved");
    cluster.attach("b", &["--takeover"]).fails(3, "freshness cannot be proved");

    for node in ["a", "b"] {
        cluster.detach(node);
        cluster.restore(node, "true");
    }
    cluster.serve("b");
    cluster.attach("a", &[]).ok();
    model.check(&mut cluster.client("a"));
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
}

/// Kills both nodes under load, and starts them again.
fn crash_all(cluster: &mut Cluster, model: Model) -> Model {
    let writer = Writer::start(cluster.socket("a"), model);
    writer.advances();
    cluster.kill(&["a", "b"]);
    let model = writer.finish();
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    model
}

fn a_crash_of_all_needs_consent_and_the_token_works_once() {
    let mut cluster = Cluster::start(Spec::default());
    assert!(cluster.outage("a", "")["token"].is_null());
    let (mut model, mut old_token) = (Model::new(), "0123".to_owned());
    // Consent can be given on either node, and the primary stays the primary.
    for (round, node) in [(1, "a"), (2, "b")] {
        model = crash_all(&mut cluster, model);
        cluster.attach("a", &[]).fails(3, "rbc recover");
        cluster.state("b", "needs-consent");
        cluster
            .rbc(node, &["recover", "--accept-rollback", &old_token])
            .fails(1, "not for this outage");
        assert_eq!(cluster.status("a")["state"], "needs-consent");

        let token = cluster.outage(node, "")["token"].as_str().unwrap().to_owned();
        assert!(
            cluster.rbc(node, &["recover"]).ok().contains(&format!("--accept-rollback {token}"))
        );
        cluster.rbc(node, &["recover", "--accept-rollback", &token]).ok();
        cluster.attach("a", &[]).ok();
        model.check(&mut cluster.client("a"));
        assert_eq!(cluster.protected("b")["rollbacks_accepted"], round);
        cluster.rbc(node, &["recover", "--accept-rollback", &token]).fails(1, "needs no consent");
        old_token = token;
    }
}

fn with_commit_ledger_a_crash_of_all_needs_no_consent() {
    let mut cluster = Cluster::start(Spec { init: &["--commit", "ledger"], ..Spec::default() });
    let mut model = Model::new();
    ["a", "b"].iter().for_each(|node| drop(cluster.snapshot(node, "old")));
    for _ in 0..3 {
        model = crash_all(&mut cluster, model);
        model.check(&mut cluster.client("a"));
        assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
    }
    cluster.kill(&["a", "b"]);
    ["a", "b"].iter().for_each(|node| cluster.restore(node, "old"));
    cluster.serve("b");
    cluster.attach("a", &[]).fails(3, "no disk that answered reaches");
}

fn with_commit_memory_one_crash_loses_nothing_and_all_need_consent() {
    let mut cluster = Cluster::start(Spec { init: &["--commit", "memory"], ..Spec::default() });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    cluster.kill(&["a"]);
    cluster.serve("a");
    writer.advances();
    let model = writer.finish();
    model.check(&mut cluster.client("a"));
    cluster.protected("a");
    let mut model = crash_all(&mut cluster, model);
    cluster.consent("a");
    model.fill(&mut cluster.client("a"));
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 1);
}

fn consent_on_a_backup_warns_of_the_absent_primary_and_of_certain_loss() {
    let mut cluster = Cluster::start(Spec::default());
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    cluster.stop("b");
    model.clone().fill(&mut cluster.client("a"));
    cluster.kill(&["a"]);
    cluster.serve("b");
    cluster.attach("b", &["--takeover", "--wait", "1"]).fails(3, "no disk that answered reaches");

    let outage = cluster.outage("b", "");
    let warnings = outage["warnings"].to_string();
    assert!(
        warnings.contains("last primary") && warnings.contains("certain to be lost"),
        "{outage}"
    );
    cluster.rbc("b", &["recover", "--accept-rollback", outage["token"].as_str().unwrap()]).ok();
    model.check(&mut cluster.client("b"));
    // What the consent dropped does not return with the old primary's disk.
    cluster.serve("a");
    assert_eq!(cluster.protected("a")["role"], "backup");
    cluster.kill(&["b"]);
    cluster.attach("a", &["--takeover"]).ok();
    model.check(&mut cluster.client("a"));
}
