//! Volumes in service go from the last release to this one, and meet a later one.

use std::time::Duration;

use crate::harness::{
    Cluster, Model, Need, Ran, Spec, Suite, Writer, outlast, program, record, released,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Released];
        the_backup_first,
        the_primary_first,
        mixed_releases_take_over_from_each_other_and_can_go_back,
        the_new_commands_drive_old_nodes,
    );
    crate::tests!(suite, &[]; an_unknown_feature_is_refused_by_name, a_newer_version_is_refused_by_name);
}

/// Its nodes are old, and its commands new.
fn old_volume() -> (Cluster, Writer) {
    let mut cluster = Cluster::start(Spec { program: released().as_deref(), ..Spec::default() });
    cluster.program = program();
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    let writer = Writer::start(cluster.socket("a"), model);
    writer.advances();
    (cluster, writer)
}

fn as_released<T>(cluster: &mut Cluster, work: impl FnOnce(&mut Cluster) -> T) -> T {
    cluster.program = released().unwrap();
    let outcome = work(cluster);
    cluster.program = program();
    outcome
}

/// A primary considers the upgrade every second.
#[track_caller]
fn stays_at_version_1(cluster: &Cluster) {
    outlast(Duration::from_millis(2500), || assert_eq!(record::version(cluster), 1));
}

fn the_backup_first() {
    upgrade(["b", "a"]);
}

fn the_primary_first() {
    upgrade(["a", "b"]);
}

fn upgrade(order: [&str; 2]) {
    let (mut cluster, writer) = old_volume();
    for node in order {
        stays_at_version_1(&cluster);
        let errors = writer.rounds().errors;
        cluster.stop(node);
        if node == "b" {
            writer.advances();
        }
        stays_at_version_1(&cluster);
        cluster.serve(node);
        order.iter().for_each(|node| drop(cluster.protected(node)));
        writer.advances();
        assert!(node == "a" || writer.rounds().errors == errors, "a backup's upgrade gave errors");
    }
    for node in order {
        let status = cluster.wait(node, "it is upgraded", |status| status["record_version"] == 2);
        assert_eq!(status["rollbacks_accepted"], 0);
    }
    assert_eq!(record::version(&cluster), 2);
    writer.advances();
    let model = writer.finish();
    model.check(&mut cluster.client("a"));

    cluster.stop("b");
    as_released(&mut cluster, |cluster| Ran::of(&mut cluster.on_disk("serve", "b")))
        .fails(1, "format version 2, which needs a newer rbc");
    // The backup's copy is whole too.
    cluster.serve("b");
    cluster.protected("a");
    cluster.kill(&["a"]);
    cluster.attach("b", &["--takeover"]).ok();
    model.check(&mut cluster.client("b"));
}

fn mixed_releases_take_over_from_each_other_and_can_go_back() {
    let (mut cluster, writer) = old_volume();
    cluster.stop("b");
    cluster.serve("b");
    cluster.protected("a");
    let mut model = writer.finish();
    for node in ["b", "a", "b"] {
        cluster.attach(node, &["--takeover"]).ok();
        cluster.protected(node);
        model.check(&mut cluster.client(node));
        model.scatter(&mut cluster.client(node)).unwrap();
    }
    cluster.kill(&["b"]);
    as_released(&mut cluster, |cluster| cluster.serve("b"));
    model.check(&mut cluster.client("b"));
    assert_eq!(cluster.protected("b")["rollbacks_accepted"], 0);
    assert_eq!(record::version(&cluster), 1);
}

fn the_new_commands_drive_old_nodes() {
    let (mut cluster, writer) = old_volume();
    assert!(cluster.rbc("a", &["status"]).ok().contains("is protected"));
    assert_eq!(cluster.attach("a", &[]).ok().trim_end(), cluster.device("a"));
    assert!(cluster.recover("b", "").ok().contains("needs no consent"));
    cluster.rbc("b", &["scrub"]).ok();
    cluster.rbc("a", &["grow", "--size", "33M"]).ok();
    cluster.add_node("c", &[]);
    cluster.rbc("a", &["reconfigure", "--remove", "c"]).fails(1, "--force");
    cluster.rbc("a", &["reconfigure", "--remove", "c", "--force"]).ok();
    cluster.protected("a");
    writer.advances();

    cluster.kill(&["a", "b"]);
    let model = writer.finish();
    as_released(&mut cluster, |cluster| ["b", "a"].map(|node| cluster.serve(node)));
    cluster.state("a", "needs-consent");
    // An old node ignores the options, which must not pass for obeying them.
    for options in ["--from b", "--f 0"] {
        cluster.recover("a", options).fails(1, "upgrade");
    }
    cluster.consent("a");
    model.check(&mut cluster.client("a"));
    ["a", "b"].iter().for_each(|node| cluster.detach(node));
    assert_eq!(record::version(&cluster), 1);
}

fn an_unknown_feature_is_refused_by_name() {
    is_refused(2, &["time-travel"], "the feature \"time-travel\", which needs a newer rbc");
}

fn a_newer_version_is_refused_by_name() {
    is_refused(3, &[], "format version 3, which needs a newer rbc");
}

fn is_refused(version: u64, features: &[&str], message: &str) {
    let (mut cluster, mut model) = (Cluster::start(Spec::default()), Model::new());
    model.fill(&mut cluster.client("a"));
    record::rewrite(&cluster, version, features);
    for node in ["a", "b"] {
        assert_eq!(cluster.exit_code(node), Some(2));
        assert!(cluster.log(node).contains(message));
    }
    for verb in ["serve", "attach"] {
        let ran = Ran::of(&mut cluster.on_disk(verb, "a"));
        assert!(ran.code == 2 && ran.stderr.contains(message), "{ran:?}");
    }

    // They stopped in order, so no consent is needed.
    record::rewrite(&cluster, 2, &[]);
    cluster.serve("b");
    cluster.attach("a", &[]).ok();
    model.check(&mut cluster.client("a"));
}
