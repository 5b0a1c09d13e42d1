//! `rbc history`, and disks that come back older.

use std::fs;

use crate::harness::repo::Repo;
use crate::harness::{Cluster, Model, Spec, Suite, eventually, record};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        it_lists_what_has_happened,
        a_disk_that_comes_back_older_is_named_and_an_honest_one_is_not,
        a_failing_archive_blocks_nothing_and_a_changed_one_is_found,
    );
}

fn it_lists_what_has_happened() {
    let mut cluster = Cluster::start(Spec::default());
    Model::new().fill(&mut cluster.client("a"));
    let snapshot = Repo::new().create(&cluster, "a");
    cluster.rbc("a", &["grow"]).ok();
    cluster.add_node("c", &[]);
    cluster.serve("c");
    cluster.protected("a");
    cluster.attach("b", &["--takeover"]).ok();
    cluster.protected("b");
    cluster.kill(&["a", "b", "c"]);
    ["c", "a", "b"].iter().for_each(|node| cluster.serve(node));
    cluster.state("b", "needs-consent");
    let (outage, reason) = (cluster.outage("b", ""), "a \"power\" cut, \\ über");
    cluster.rbc("b", &["recover", "--reason", "two\nlines"]).fails(2, "one line");
    cluster
        .rbc(
            "b",
            &[
                "recover",
                "--accept-rollback",
                outage["token"].as_str().unwrap(),
                "--reason",
                reason,
            ],
        )
        .ok();
    cluster.protected("b");
    ["b", "a", "c"].iter().for_each(|node| cluster.stop(node));

    let history = cluster.history();
    assert!(
        (1..)
            .zip(&history)
            .all(|(number, event)| event["number"] == number && event["time"].is_string())
    );
    let mut rest = history.iter();
    for (kind, node, words) in [
        ("created", None, "nodes: a, b; f = 1"),
        ("primary", Some("a"), "backups"),
        ("snapshot", Some("a"), &snapshot),
        ("grown", None, "from 33554432 to"),
        ("members", None, "a, b, c at"),
        ("members", Some("a"), "backups: b, c"),
        ("primary", Some("b"), "in place of a"),
        ("consent", Some("b"), reason),
        ("primary", Some("b"), "backups"),
    ] {
        let is_it = |it: &&serde_json::Value| {
            it["kind"] == kind
                && it["node"].as_str() == node
                && it["detail"].as_str().unwrap().contains(words)
        };
        assert!(rest.find(is_it).is_some(), "no {kind} with {words:?} in {history:#?}");
    }
    let text = cluster.rbc("a", &["history"]).ok();
    assert!(
        text.lines().count() == history.len()
            && text.contains("is at stake")
            && !text.contains("rollback-"),
        "{text}"
    );
}

fn a_disk_that_comes_back_older_is_named_and_an_honest_one_is_not() {
    let (mut cluster, mut model) = (Cluster::start(Spec::default()), Model::new());
    let mut found = 0;
    // Who goes down, in that order, and whether by kill -9.
    for (nodes, is_killed) in
        [(&["a"][..], true), (&["b"], true), (&["a", "b"], false), (&["b", "a"], false)]
    {
        for is_rolled_back in [false, true] {
            let victim = nodes[0];
            model.fill(&mut cluster.client("a"));
            cluster.snapshot(victim, "old");
            (0..2).for_each(|_| model.fill(&mut cluster.client("a")));
            if is_killed {
                cluster.kill(nodes)
            } else {
                nodes.iter().for_each(|node| cluster.stop(node))
            }
            if is_rolled_back {
                cluster.restore(victim, "old");
                found += 1;
            }
            nodes.iter().rev().for_each(|node| cluster.serve(node));
            cluster.protected("a");
            eventually("the repair is in the history", || {
                (cluster.events("rollback-repaired").len() == found).then_some(())
            });
            let detected = cluster.events("rollback-detected");
            assert!(
                detected.len() == found
                    && (!is_rolled_back || detected[found - 1]["node"] == victim),
                "{detected:?}"
            );
            assert_eq!(cluster.status("a")["rollbacks_detected"], found);
            model.check(&mut cluster.client("a"));
        }
    }
    assert_eq!(
        ["a", "b"].map(|node| cluster.times_logged(node, "older than the node left it")),
        [2, 2]
    );

    // Once writes are given up, nothing says that none was lost.
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
    ["a", "b"].iter().for_each(|node| cluster.restore(node, "old"));
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    eventually("both are found", || {
        (cluster.events("rollback-detected").len() == found + 2).then_some(())
    });
    cluster.stop("b");
    cluster.state("a", "waiting");
    cluster.accept("a", "");
    cluster.serve("b");
    assert_eq!(cluster.protected("a")["rollbacks_detected"], found + 2);
    assert_eq!(cluster.events("rollback-repaired").len(), found);
}

fn a_failing_archive_blocks_nothing_and_a_changed_one_is_found() {
    let mut cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    let mut port = 7400;
    let mut add_events = |cluster: &Cluster, count| {
        for _ in 0..count {
            port += 1;
            let address = cluster.addresses["a"].replace("7400", &port.to_string());
            cluster.rbc("a", &["reconfigure", &format!("--move=a={address}")]).ok();
        }
    };
    let segments = |cluster: &Cluster| {
        let labels =
            fs::read_dir(cluster.path("ledger")).unwrap().map(|entry| entry.unwrap().path());
        Vec::from_iter(labels.filter(|path| path.to_str().unwrap().contains('!')))
    };
    let recent =
        |cluster: &Cluster| record::json(cluster)["history"]["recent"].as_array().unwrap().len();
    // With no node running, nothing is archived.
    add_events(&cluster, 270);
    assert_eq!(recent(&cluster), 256);
    cluster.serve("a");
    cluster.protected("a");
    eventually("the record is small again", || (recent(&cluster) < 12).then_some(()));
    let shown = cluster.rbc("a", &["history"]);
    assert!(shown.code == 0 && shown.stderr.contains("events were dropped"), "{shown:?}");

    let segment = &segments(&cluster)[0];
    let file = fs::read_dir(segment)
        .unwrap()
        .map(|it| it.unwrap().path())
        .find(|it| it.extension().unwrap() != "head")
        .unwrap();
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("members", "primary")).unwrap();
    let shown = cluster.rbc("a", &["history"]);
    shown.fails(1, "the ledger has lost or changed");
    assert!(shown.stdout.contains("primary"));
    cluster.stop("a");
    cluster.serve("a");
    cluster.protected("a");
}
