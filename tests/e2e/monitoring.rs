//! Metrics, health endpoints, alert rules and logs.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use rbc_types::BLOCK;
use serde_json::Value;

use crate::harness::tamper::{home, scribble};
use crate::harness::{
    Cluster, Model, Need, Signal, Spec, Suite, eventually, own_address, source, succeed,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Program("promtool")];
        metrics_follow_the_volume_and_feed_every_alert,
        the_alert_rules_pass_their_own_tests,
    );
    crate::tests!(suite, &[];
        a_node_is_ready_by_its_own_copy_and_healthy_by_all,
        a_node_that_has_met_damage_is_not_ready_until_it_has_scrubbed,
    );
    crate::tests!(suite, &[Need::Root, Need::Program("openssl")]; a_waiting_node_reports_only_what_it_has_tried);
}

/// Returns where `node` will serve HTTP.
pub(crate) fn monitor(cluster: &mut Cluster, node: &'static str) -> String {
    let address = format!("{}:9740", own_address());
    cluster.configure_node(node, |text| format!("metrics = '{address}'\n{text}"));
    address
}

pub(crate) fn get(address: &str, path: &str) -> (u16, String) {
    let (mut socket, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    write!(socket, "GET {path} HTTP/1.1\r\nHost: rbc\r\n\r\n").unwrap();
    socket.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

/// The first series that begins with `name` and has `label`.
pub(crate) fn value(page: &str, name: &str, label: &str) -> Option<f64> {
    let start = format!("rbc_{name}{{");
    let line = page.lines().find(|line| line.starts_with(&start) && line.contains(label))?;
    line.rsplit(' ').next()?.parse().ok()
}

fn metrics_follow_the_volume_and_feed_every_alert() {
    let mut cluster = Cluster::create(Spec { settings: "timeout = 60", ..Spec::default() });
    let address = monitor(&mut cluster, "a");
    cluster.environment.insert(("a", "RBC_LOG_FORMAT"), "JSON".into());
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    let pages = std::cell::RefCell::new(String::new());
    let shows = |name: &str, label: &str, holds: &dyn Fn(f64) -> bool| {
        eventually(&format!("{name} {label} is right"), || {
            let page = get(&address, "/metrics").1;
            pages.borrow_mut().push_str(&page);
            value(&page, name, label).is_some_and(holds).then_some(page)
        })
    };
    shows("state", "protected", &|is| is == 1.0);
    let (mut model, mut client) = (Model::new(), cluster.client("a"));
    model.fill(&mut client);
    let page = shows("request_duration_seconds_count", "flush", &|count| count == 1.0);
    for (name, label, expected) in [
        ("request_duration_seconds_count", "write", 16.0),
        ("live_copies", "node=\"a\"", 2.0),
        ("state", "degraded", 0.0),
        ("scrub_progress_ratio", "", 1.0),
        ("integrity_failures_total", "", 0.0),
        ("rollbacks_accepted", &cluster.volume, 0.0),
    ] {
        assert_eq!(value(&page, name, label), Some(expected), "{name} in {page}");
    }
    std::fs::write(cluster.path("page"), &page).unwrap();
    let saved = std::fs::File::open(cluster.path("page")).unwrap();
    succeed(Command::new("promtool").args(["check", "metrics"]).stdin(saved));

    cluster.signal("b", Signal::STOP);
    client.write(20 << 20, &[1; 1 << 20], false).unwrap();
    shows("lag_bytes", "peer=\"b\"", &|bytes| bytes >= f64::from(1 << 20));
    shows("live_copies", "", &|copies| copies == 1.0);
    cluster.signal("b", Signal::CONT);
    shows("lag_bytes", "peer=\"b\"", &|bytes| bytes == 0.0);

    // A scrub first, so that nothing is still on its way to the place that is then spoilt.
    cluster.rbc("a", &["scrub"]).ok();
    (0..30).for_each(|nth| scribble(&cluster, "a", home(100 * nth), BLOCK));
    model.check(&mut client);
    shows("repaired_blocks_total", "", &|blocks| blocks == 30.0);
    shows("integrity_failures_total", "", &|failures| failures == 30.0);
    let log: Vec<Value> =
        cluster.log("a").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let lines: Vec<_> = log.iter().filter(|line| line["event"] == "integrity_failure").collect();
    assert!(matches!(lines[..], [line] if line["level"] == "ERROR" && line["repaired"] == true));
    assert!(lines[0]["message"].as_str().unwrap().contains("block 0 is corrupt or rolled back"));

    // A flush waits for whichever of them is slow.
    const WAITS: &str = "flush_wait_seconds_total";
    let page = shows(WAITS, "on=\"disk\"", &|seconds| seconds > 0.0);
    assert_eq!(value(&page, WAITS, "on=\"ledger\""), Some(0.0));
    let before = value(&page, WAITS, "on=\"backup\"").unwrap();
    cluster.signal("b", Signal::STOP);
    std::thread::scope(|scope| {
        scope.spawn(|| client.flush().unwrap());
        shows("pending_flushes", "", &|flushes| flushes == 1.0);
        shows("live_copies", "", &|copies| copies == 1.0);
        shows(WAITS, "on=\"backup\"", &|seconds| seconds > before + 0.1);
        cluster.signal("b", Signal::CONT);
    });

    assert_eq!(value(&page, "snapshot_age_seconds", ""), None);
    cluster.rbc("a", &["snapshot", "create", "--repo=file:repo"]).ok();
    shows("snapshot_age_seconds", "", &|seconds| seconds < 600.0);

    cluster.stop("b");
    shows("anchored", "", &|is| is == 1.0);
    client.write(20 << 20, &[2; BLOCK], true).unwrap();
    shows(WAITS, "on=\"ledger\"", &|seconds| seconds > 0.0);
    cluster.blank("b");
    cluster.serve_until("b", Some("syncing"));
    shows("catch_up_idle_seconds", "peer=\"b\"", &|seconds| seconds > 0.0);
    let rules = std::fs::read_to_string(source("deploy/prometheus/alerts.yml")).unwrap();
    let words = rules.split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("rbc_")) {
        assert!(pages.borrow().contains(&format!("\n{name}{{")), "no node exports {name}");
    }
}

fn the_alert_rules_pass_their_own_tests() {
    for line in [["check", "rules", "alerts.yml"], ["test", "rules", "alerts.test.yml"]] {
        succeed(Command::new("promtool").current_dir(source("deploy/prometheus")).args(line));
    }
}

fn a_node_is_ready_by_its_own_copy_and_healthy_by_all() {
    let mut cluster = Cluster::create(Spec::default());
    let address = monitor(&mut cluster, "b");
    let answers = |expected: [u16; 3]| {
        let codes = || ["/livez", "/readyz", "/healthz"].map(|path| get(&address, path).0);
        eventually(&format!("it answers {expected:?}"), || (codes() == expected).then_some(()));
    };
    cluster.serve("b");
    answers([200, 503, 503]);
    cluster.serve("a");
    answers([200, 200, 200]);
    cluster.stop("a");
    answers([200, 200, 503]);
    assert_eq!(get(&address, "/other").0, 404);
}

fn a_node_that_has_met_damage_is_not_ready_until_it_has_scrubbed() {
    let mut cluster = Cluster::create(Spec { settings: "scrub_rate = '256K'", ..Spec::default() });
    let address = monitor(&mut cluster, "a");
    let answers = |code: u16| {
        let is_right = || (get(&address, "/readyz").0 == code).then_some(());
        eventually(&format!("it answers {code}"), is_right);
    };
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let (mut model, mut client) = (Model::new(), cluster.client("a"));
    model.fill(&mut client);
    cluster.rbc("a", &["scrub"]).ok();
    answers(200);
    scribble(&cluster, "a", home(0), BLOCK);
    model.check(&mut client);
    answers(503);
    cluster.rbc("a", &["scrub"]).ok();
    answers(200);
}

fn a_waiting_node_reports_only_what_it_has_tried() {
    let (mut cluster, _) = crate::attestation::attested(Spec::default());
    let address = monitor(&mut cluster, "a");
    let ledger_up = || value(&get(&address, "/metrics").1, "ledger_up", "");
    let ledger = cluster.path("ledger");
    std::fs::rename(&ledger, cluster.path("away")).unwrap();
    std::fs::write(&ledger, "").unwrap();
    cluster.serve_until("a", None);
    cluster.state("a", "waiting");
    assert_eq!(ledger_up(), None);
    assert!(cluster.rbc("a", &["status"]).ok().contains("cannot tell yet"));

    cluster.rbc("operator", &["provision", "a"]).ok();
    cluster.wait("a", "the ledger is missed", |status| status["ledger_error"].is_string());
    assert_eq!(eventually("the metric is there", ledger_up), 0.0);
    let findings = cluster.rbc("a", &["doctor"]).stdout;
    assert!(findings.contains("the running node has it"), "{findings}");
    assert!(findings.contains("\nfailed   ledger  "), "{findings}");
}
