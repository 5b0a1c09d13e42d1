//! What a consent covers, and what the operator is told before it.

use std::time::Duration;

use crate::harness::{Cluster, Model, Spec, Suite, outlast, own_address};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_consent_on_a_cut_off_twin_does_not_cover_a_later_outage,
        a_consent_ends_with_the_process_whose_disk_it_names,
        a_removed_disk_stays_a_fallback,
        a_backup_of_a_blocking_primary_is_not_told_of_certain_loss,
        attach_works_straight_after_a_consent_on_a_backup,
    );
}

/// A node waits half its `timeout` for the others before it opens alone.
const HESITANT: &str = "timeout = 600\n";

/// Starts both nodes, which must ask again.
#[track_caller]
fn stays_closed(cluster: &mut Cluster) {
    let refusals = cluster.times_logged("a", "waiting: ");
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.wait("a", "it asks for consent", |status| {
        assert!(status["device"].is_null(), "the old consent has opened the volume");
        status["state"] == "needs-consent"
    });
    // It logs that once it has tried to open.
    cluster.await_log("a", "waiting: ", refusals + 1);
    assert!(cluster.status("a")["device"].is_null(), "the old consent has opened the volume");
}

fn a_consent_on_a_cut_off_twin_does_not_cover_a_later_outage() {
    let (mut cluster, mut model) = (Cluster::start(Spec::default()), Model::new());
    model.fill(&mut cluster.client("a"));
    cluster.protected("a");
    cluster.snapshot("a", "old");
    std::fs::copy(cluster.snapshot("b", "old"), cluster.disk("twin")).unwrap();

    let (true_ones, own) = (cluster.addresses.clone(), own_address());
    cluster.configure_node("twin", |text| {
        let text = text.replace(&true_ones["a"], &format!("{own}:7400"));
        text.replace(&true_ones["b"], &format!("{own}:7401")) + HESITANT
    });
    cluster.addresses.insert("twin".into(), format!("{own}:7401"));
    cluster.environment.insert(("twin", "RBC_NODE"), "b".into());
    cluster.environment.insert(("twin", "RBC_RUN_DIR"), cluster.path("twin-run").into());
    cluster.serve("twin");
    cluster.accept("twin", "");
    cluster.kill(&["twin"]);

    model.fill(&mut cluster.client("a"));
    cluster.protected("a");
    cluster.kill(&["a", "b"]);
    for node in ["a", "b"] {
        cluster.snapshot(node, "true");
        cluster.restore(node, "old");
    }
    stays_closed(&mut cluster);

    cluster.kill(&["a", "b"]);
    ["a", "b"].iter().for_each(|node| cluster.restore(node, "true"));
    stays_closed(&mut cluster);
    cluster.consent("a");
    model.check(&mut cluster.client("a"));
}

/// Both crash, and only the backup returns.
fn backup_alone(settings: &'static str) -> (Cluster, Model) {
    let (mut cluster, mut model) = (Cluster::start(Spec::default()), Model::new());
    model.fill(&mut cluster.client("a"));
    // A backup acknowledges from memory. A ballot puts it all on its disk.
    cluster.stop("a");
    cluster.serve("a");
    cluster.protected("a");
    cluster.kill(&["a", "b"]);
    cluster.configure_node("b", |text| text + settings);
    cluster.serve("b");
    (cluster, model)
}

fn a_consent_ends_with_the_process_whose_disk_it_names() {
    let (mut cluster, model) = backup_alone(HESITANT);
    cluster.accept("b", "");
    cluster.kill(&["b"]);
    cluster.environment.clear();
    stays_closed(&mut cluster);
    cluster.consent("a");
    model.check(&mut cluster.client("a"));
}

fn attach_works_straight_after_a_consent_on_a_backup() {
    let (cluster, model) = backup_alone("");
    cluster.accept("b", "");
    cluster.attach("b", &[]).ok();
    model.check(&mut cluster.client("b"));
}

fn a_removed_disk_stays_a_fallback() {
    let (mut cluster, mut model) = (Cluster::start(Spec::default()), Model::new());
    model.fill(&mut cluster.client("a"));
    // It has been caught up before, as any backup of some age has.
    cluster.stop("b");
    cluster.serve("b");
    cluster.protected("a");
    cluster.rbc("a", &["reconfigure", "--remove", "b", "--f", "0"]).ok();
    cluster.reason("b", "removed");
    cluster.wait("a", "it is alone", |status| status["anchored"] == true);
    model.clone().fill(&mut cluster.client("a"));
    // The primary's pause before a catch-up gives no sign of itself.
    outlast(Duration::from_secs(2), || assert_eq!(cluster.status("b")["copied_blocks"], 0));
    cluster.stop("b");

    cluster.kill(&["a"]);
    let entry = format!("b={}", cluster.addresses["b"]);
    cluster.rbc("a", &["reconfigure", "--add", &entry, "--f", "1"]).ok();
    cluster.serve("b");
    assert_eq!(cluster.accept("b", "")["chosen"], "b");
    model.check(&mut cluster.client("b"));
}

fn a_backup_of_a_blocking_primary_is_not_told_of_certain_loss() {
    let settings = "on_backup_loss = 'block'";
    let mut cluster = Cluster::start(Spec { settings, ..Spec::default() });
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    cluster.protected("a");
    cluster.stop("b");
    cluster.wait("a", "it is alone", |status| status["anchored"] == true);
    // The next ballot's anchor is beyond this write, although no flush has covered it.
    model.write(&mut cluster.client("a"), 0..1).unwrap();
    cluster.stop("a");
    cluster.serve("a");
    cluster.device("a");
    cluster.kill(&["a"]);

    cluster.serve("b");
    let warnings = cluster.accept("b", "")["warnings"].to_string();
    assert!(!warnings.contains("certain to be lost"), "{warnings}");
    assert!(warnings.contains("held its flushes"), "{warnings}");
    model.check(&mut cluster.client("b"));
}
