//! Attested nodes and the release of the key, with a test signer in place of the hardware.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use crate::harness::{Cluster, Etcd, Model, Need, Ran, Spec, Suite, program, sh, succeed};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Root, Need::Program("openssl")];
        keyless_nodes_get_the_key_from_the_operator_and_then_from_each_other,
        a_node_that_is_added_gets_the_key_from_its_peers,
        a_node_that_cannot_attest_says_so_and_disturbs_nobody,
        a_guest_outside_the_policy_gets_no_key_and_no_place,
        a_laxer_configuration_gets_no_key_until_the_operator_gives_it,
        a_test_signers_report_is_saved_and_is_not_genuine,
    );
    crate::tests!(suite, &[Need::Root, Need::Program("openssl"), Need::Program("etcd"), Need::Program("etcdctl")]; the_released_key_admits_a_node_to_etcd);
    crate::tests!(suite, &[Need::GenuineReports]; genuine_reports_are_judged_on_the_command_line);
}

pub(crate) const MEASUREMENT_OFFSET: u64 = 0x90;
pub(crate) const WAITS_FOR_KEY: &str = "this node lacks the volume key";

/// A volume with a policy. Only `operator/` has its key. Returns the measurement too.
pub(crate) fn attested(spec: Spec) -> (Cluster, String) {
    let mut cluster = Cluster::create(spec);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/make-test-signer");
    let measurement = succeed(Command::new(script).arg(cluster.path("signer"))).trim().to_owned();
    cluster.configure(&format!(
        "[attestation]\nmeasurements = ['{}', '{measurement}']\nmin_tcb.milan = {{ snp = 24 }}\n\
         test_root = 'signer/ark.pem'\ntest_signer = 'signer'",
        "00".repeat(48)
    ));
    keep_key_off_the_nodes(&mut cluster);
    (cluster, measurement)
}

pub(crate) fn keep_key_off_the_nodes(cluster: &mut Cluster) {
    let (key, kept) = (cluster.key_file(), cluster.path("operator"));
    fs::create_dir(&kept).unwrap();
    fs::rename(&key, kept.join(key.file_name().unwrap())).unwrap();
    hand_key(cluster, "operator");
}

pub(crate) fn hand_key(cluster: &mut Cluster, node: &'static str) {
    cluster.environment.insert((node, "CREDENTIALS_DIRECTORY"), cluster.path("operator").into());
}

#[track_caller]
pub(crate) fn waits(cluster: &Cluster, node: &str, reason: &str) -> serde_json::Value {
    cluster.wait(node, &format!("it waits because {reason}"), |status| {
        status["state"] == "waiting"
            && status["reason"].as_str().is_some_and(|said| said.contains(reason))
    })
}

/// Nodes a and b with the key, and c not yet started.
fn pair_in_service() -> (Cluster, String, Model) {
    let (mut cluster, measurement) =
        attested(Spec { nodes: &["a", "b", "c"], init: &["--f=1"], ..Spec::default() });
    for node in ["b", "a"] {
        hand_key(&mut cluster, node);
        cluster.serve(node);
    }
    cluster.wait("a", "b is a member", |status| status["nodes"][1]["complete"] == true);
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    (cluster, measurement, model)
}

pub(crate) fn is_blank(cluster: &Cluster, node: &str) -> bool {
    std::os::unix::fs::MetadataExt::blocks(&cluster.disk(node).metadata().unwrap()) == 0
}

fn keyless_nodes_get_the_key_from_the_operator_and_then_from_each_other() {
    let (mut cluster, _) = attested(Spec::default());
    let mut model = Model::new();
    cluster.rbc("operator", &["provision", "a", "--wait=0"]).fails(1, "start node \"a\"");
    cluster.rbc("operator", &["provision", "z"]).fails(2, "has no node \"z\"");
    for (round, first) in ["a", "B"].into_iter().enumerate() {
        for node in ["a", "b"] {
            cluster.serve_until(node, None);
            waits(&cluster, node, WAITS_FOR_KEY);
        }
        cluster.rbc("a", &["provision", "b"]).fails(2, "does not exist");
        assert!(cluster.rbc("operator", &["provision", first]).ok().contains("has the key"));
        assert_eq!(cluster.protected("a")["attestation"], "test-root");
        assert!(cluster.rbc("b", &["status"]).ok().contains("not hardware-attested"));
        assert!(cluster.rbc("operator", &["provision", "b"]).ok().contains("none was sent"));
        if round > 0 {
            model.check(&mut cluster.client("a"));
        }
        cluster.snapshot("a", "old");
        model.fill(&mut cluster.client("a"));

        cluster.kill(&["a"]);
        cluster.restore("a", "old");
        cluster.serve("a");
        cluster.protected("a");
        model.check(&mut cluster.client("a"));
        ["a", "b"].iter().for_each(|node| cluster.stop(node));
    }
}

fn a_node_that_is_added_gets_the_key_from_its_peers() {
    let (mut cluster, _, model) = pair_in_service();
    cluster.add_node("d", &["--remove", "c"]);
    let unlisted = Ran::of(&mut cluster.on_disk("serve", "d"));
    assert!(unlisted.code != 0 && unlisted.stderr.contains("set `listen`"), "{unlisted:?}");
    let listen = format!("listen = '{}'\n", cluster.addresses["d"]);
    cluster.configure_node("d", |text| listen.clone() + &text);
    cluster.serve("d");
    cluster.wait("a", "d is complete", |status| {
        status["state"] == "protected" && status["nodes"][2]["name"] == "d"
    });
    cluster.kill(&["a"]);
    cluster.attach("d", &["--takeover"]).ok();
    model.check(&mut cluster.client("d"));
}

fn a_node_that_cannot_attest_says_so_and_disturbs_nobody() {
    let (mut cluster, _, model) = pair_in_service();
    let ballot = cluster.status("a")["ballot"].clone();
    hand_key(&mut cluster, "c");
    sh(&format!("cp -r {} {}", cluster.path("signer").display(), cluster.path("bare").display()));
    fs::remove_file(cluster.path("bare/vcek.pem")).unwrap();
    for (from, to, reason) in [
        // Real hardware would have another measurement.
        ("test_signer", "#", "this node cannot attest"),
        ("test_root", "#", "the chain check"),
        ("snp = 24", "snp = 25", "the minimum TCB check"),
        ("signer = 'signer'", "signer = 'bare'\ncerts = 'later'", "cannot read certificates"),
    ] {
        cluster.configure_node("c", |text| text.replace(from, to));
        cluster.serve_until("c", None);
        assert_eq!(waits(&cluster, "c", reason)["attestation"], "pending");
        cluster.attach("c", &["--takeover", "--wait=0.3"]).fails(1, reason);
        cluster.stop("c");
    }
    cluster.serve_until("c", None);
    fs::create_dir(cluster.path("later")).unwrap();
    waits(&cluster, "c", "a certificate is missing");
    assert!(is_blank(&cluster, "c"));
    assert_eq!(cluster.status("a")["ballot"], ballot);
    model.check(&mut cluster.client("a"));

    fs::hard_link(cluster.path("signer/vcek.pem"), cluster.path("later/vcek.pem")).unwrap();
    cluster.protected("a");
}

fn a_guest_outside_the_policy_gets_no_key_and_no_place() {
    let (mut cluster, measurement, model) = pair_in_service();
    let ballot = cluster.status("a")["ballot"].clone();
    sh(&format!("cp -r {} {}", cluster.path("signer").display(), cluster.path("other").display()));
    let report = fs::File::options().write(true).open(cluster.path("other/report.bin")).unwrap();
    report.write_all_at(&[0xEE; 48], MEASUREMENT_OFFSET).unwrap();
    let allow_both = format!("'{measurement}', '{}'", "ee".repeat(48));
    cluster.configure_node("c", |text| {
        text.replace(&format!("'{measurement}'"), &allow_both)
            .replace("signer = 'signer'", "signer = 'other'")
    });
    let refusal = "the report fails the measurement check: it has eeee";
    cluster.serve_until("c", None);
    cluster.await_log("a", &format!("node \"c\" does not get the volume key: {refusal}"), 1);
    cluster.rbc("operator", &["provision", "c"]).fails(1, refusal);
    waits(&cluster, "c", WAITS_FOR_KEY);
    assert!(is_blank(&cluster, "c"));
    cluster.stop("c");

    // Even with the key, and then also with no policy at all.
    hand_key(&mut cluster, "c");
    for why in [refusal, "the peer sent none"] {
        cluster.serve("c");
        cluster.wait("a", &format!("c is refused: {why}"), |status| {
            status["nodes"][2]["problem"].as_str().is_some_and(|problem| problem.contains(why))
        });
        assert_eq!(cluster.status("c")["copied_blocks"], 0);
        cluster.stop("c");
        cluster.configure_node("c", |text| text.split("[attestation]").next().unwrap().to_owned());
    }
    cluster.await_log("a", &format!("refused a connection: {refusal}"), 1);
    cluster.rbc("c", &["provision", "a"]).fails(2, "has no [attestation] table");
    assert_eq!(cluster.status("a")["ballot"], ballot);
    model.check(&mut cluster.client("a"));
}

/// A host's trick, and equally the first step of changing a policy.
fn a_laxer_configuration_gets_no_key_until_the_operator_gives_it() {
    let (mut cluster, ..) = pair_in_service();
    let lower = |text: String| text.replace("snp = 24", "snp = 1");
    cluster.configure_node("c", lower);
    cluster.serve_until("c", None);
    cluster.await_log(
        "b",
        "does not get the volume key: the report fails the configuration check",
        1,
    );
    cluster.rbc("operator", &["provision", "c"]).fails(1, "the configuration check");
    cluster.configure_node("operator", lower);
    cluster.rbc("operator", &["provision", "c"]).ok();
    cluster.protected("a");
}

fn the_released_key_admits_a_node_to_etcd() {
    let mut etcd = Etcd::start(1, true, None);
    let options = [("ca", "ca.pem"), ("cert", "client.pem"), ("key", "client.key")]
        .map(|(flag, name)| format!("--etcd-{flag}={}", etcd.file(name).display()));
    let init = options.each_ref().map(String::as_str);
    let (mut cluster, _) =
        attested(Spec { nodes: &["a"], ledger: Some(&etcd.url()), init: &init, ..Spec::default() });
    cluster.configure_node("a", |text| text.replace("etcd_cert", "#").replace("etcd_key", "#"));
    cluster.serve_until("a", None);
    cluster.rbc("operator", &["provision", "a", "--wait=90"]).ok();
    waits(&cluster, "a", "the ledger is unavailable");
    etcd.trust(&cluster.rbc("operator", &["authority"]).ok());
    cluster.protected("a");
}

fn a_test_signers_report_is_saved_and_is_not_genuine() {
    let (cluster, measurement) = attested(Spec::default());
    let challenge = "5a".repeat(32);
    let data = "00".repeat(32) + &challenge;
    let shown =
        cluster.rbc("a", &["attest", "report", "--out", "out", "--challenge", &challenge]).ok();
    assert!(
        [&measurement, &data, "not from hardware"].iter().all(|text| shown.contains(text)),
        "{shown}"
    );
    // The folder has the test root, and so has the configuration.
    let verify = ["attest", "verify", "--report", "out/report.bin", "--certs", "out"];
    cluster.rbc("a", &verify).fails(1, "the chain check");
}

fn genuine_reports_are_judged_on_the_command_line() {
    let samples = crate::recordings::folder("snp");
    let verify_with = |report: &Path, certs: &Path, options: &[&str]| {
        let mut rbc = Command::new(program());
        rbc.args(["attest", "verify", "--report"]).arg(report).arg("--certs").arg(certs);
        Ran::of(rbc.args(options))
    };
    let verify = |sample: &str, options: &[&str]| {
        verify_with(&samples.join(sample).join("report.bin"), &samples.join(sample), options)
    };
    let (turin, at) = (samples.join("turin-v5"), "--at=1780000000");
    let report = fs::read(turin.join("report.bin")).unwrap();
    let measurement = hex::encode(&report[MEASUREMENT_OFFSET as usize..][..48]);
    assert!(verify("turin-v5", &[at]).ok().contains(&measurement));
    verify("turin-v5", &[at, "--measurement", &measurement.to_uppercase()]).ok();
    for (sample, generation) in [("turin-v5", "turin"), ("genoa-v3", "genoa")] {
        let said = verify(sample, &[at]).ok();
        let line: toml::Table = said.lines().last().unwrap().parse().unwrap();
        let floor: rbc_attest::Tcb = line["min_tcb"][generation].clone().try_into().unwrap();
        let report = fs::read(samples.join(sample).join("report.bin")).unwrap();
        assert_eq!(floor, rbc_attest::Report::parse(&report).unwrap().launch_tcb());
    }
    verify("genoa-v3", &[at, "--measurement", &measurement]).fails(1, "the measurement check");
    verify("genoa-v3", &[at, "--measurement", "abc"]).fails(2, "is not 96 hex digits");
    verify("milan-v2-debug", &[at]).fails(1, "the debug check");
    verify("milan-v3-vlek", &[]).fails(1, "expired at 2025-12-10");
    verify("milan-v3-vlek", &["--at=1750000000"]).ok();
    verify_with(&turin.join("vcek.pem"), &turin, &[at]).fails(1, "the format check");
    let empty = tempfile::tempdir().unwrap();
    verify_with(&turin.join("report.bin"), empty.path(), &[at])
        .fails(1, "a certificate is missing");
}
