//! The record's list of policies: who changes it, who obeys it, and what a dropped node does.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Child;

use rbc_crypto::VolumeKey;
use rbc_types::VolumeId;
use rustix::process::{Pid, kill_process};

use crate::attestation::{MEASUREMENT_OFFSET, WAITS_FOR_KEY, attested, hand_key, waits};
use crate::harness::{Cluster, Model, Need, Signal, Spec, Suite, eventually, own_address, sh};
use crate::keys::holders;

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Root, Need::Program("openssl")];
        a_paused_twin_gives_no_key_to_a_dropped_image,
        only_force_drops_a_running_or_silent_node_which_leaves_a_mark_and_wipes,
        a_first_entry_dismisses_no_running_node,
        a_missing_record_wipes_nothing_and_releases_nothing,
        a_founding_allows_only_the_present_policy,
        a_record_that_is_older_than_the_disk_releases_nothing,
    );
    crate::tests!(suite, &[Need::Root, Need::DebugBuild, Need::Program("openssl")];
        a_pause_after_the_handshake_gains_the_host_nothing,
        no_copy_of_the_key_is_left_in_memory,
    );
    crate::tests!(suite, &[Need::Loop, Need::Program("openssl")];
        a_device_that_is_still_open_does_not_keep_the_key,
    );
}

const GIVEN: &str = "has been given the volume key";
const WIPED: &str = "key_wiped";
const DISMISSED: &str = "does not allow this node's attestation policy";
const GREETED: &str = r#"step="greeted""#;
const WITHHELD: &str = "does not get the volume key";

/// A node that is expected to end by itself.
struct Process(Child);

impl Process {
    fn serve(cluster: &Cluster, node: &str) -> Self {
        let log = cluster.path(&format!("{node}.log"));
        let log = File::options().create(true).append(true).open(log).unwrap();
        Self(cluster.on_disk("serve", node).stderr(log).spawn().unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn wait_until_paused(&self) {
        let status = || fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        eventually("it has paused itself", || status().contains("T (stopped)").then_some(()));
    }

    #[track_caller]
    fn ends_dismissed(mut self, cluster: &Cluster, node: &str) {
        let status = eventually("the node has ended", || self.0.try_wait().unwrap());
        let log = cluster.log(node);
        assert_eq!(status.code(), Some(2), "{log}");
        let last = ["stopped in order", WIPED, DISMISSED].map(|text| log.rfind(text));
        assert!(last[0].is_some() && last.is_sorted(), "{log}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// Drops the image whose measurement is all zeros.
fn tighten(text: String) -> String {
    text.replace(&format!("'{}', ", "00".repeat(48)), "")
}

/// What it says, on both streams.
#[track_caller]
fn provision(cluster: &Cluster, arguments: &[&str]) -> String {
    let ran = cluster.rbc("operator", &[&["provision", "--wait=90"], arguments].concat());
    ran.stderr.clone() + &ran.ok()
}

#[track_caller]
fn says(said: &str, texts: &[&str]) {
    assert!(texts.iter().all(|text| said.contains(text)), "expected {texts:?}: {said}");
}

/// Nodes a and b, which have the key from the operator.
fn provisioned() -> (Cluster, Model) {
    let (mut cluster, _) = attested(Spec::default());
    cluster.log_steps("a");
    ["a", "b"].iter().for_each(|node| cluster.serve_until(node, None));
    provision(&cluster, &["a"]);
    cluster.protected("a");
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    (cluster, model)
}

/// One step of the documented change of policy.
fn restart_tightened(cluster: &mut Cluster, node: &'static str) -> String {
    cluster.stop(node);
    cluster.configure_node(node, tighten);
    cluster.configure_node("operator", tighten);
    cluster.serve_until(node, None);
    let said = provision(cluster, &[node]);
    cluster.protected("a");
    said
}

fn hide_ledger(cluster: &Cluster) {
    fs::rename(cluster.path("ledger"), cluster.path("hidden")).unwrap();
}

fn show_ledger(cluster: &Cluster) {
    fs::remove_dir_all(cluster.path("ledger")).ok();
    fs::rename(cluster.path("hidden"), cluster.path("ledger")).unwrap();
}

/// Prepares `twin`, a second b that has the key, and `intruder`, a VM of the image that will be
/// dropped. The host sends the twin there when it looks for a, and slows the intruder's clock.
fn prepare_twin_and_intruder(cluster: &mut Cluster) {
    sh(&format!("cp -r {} {}", cluster.path("signer").display(), cluster.path("old").display()));
    let report = File::options().write(true).open(cluster.path("old/report.bin")).unwrap();
    report.write_all_at(&[0; 48], MEASUREMENT_OFFSET).unwrap();
    let moves = ["a", "b"].map(|node| (cluster.addresses[node].clone(), own_address()));
    let elsewhere = |text: String| {
        moves.iter().fold(text, |text, (from, to)| text.replace(from, &format!("{to}:7400")))
    };
    cluster.configure_node("twin", elsewhere);
    cluster.configure_node("intruder", |text| {
        let text = elsewhere(text).replace("signer = 'signer'", "signer = 'old'");
        format!("timeout = 3600\n{text}")
    });
    for (vm, node) in [("twin", "b"), ("intruder", "a")] {
        cluster.environment.insert((vm, "RBC_NODE"), node.into());
        cluster.environment.insert((vm, "RBC_RUN_DIR"), cluster.path("other-run").into());
        cluster.blank(vm);
    }
    hand_key(cluster, "twin");
}

fn a_paused_twin_gives_no_key_to_a_dropped_image() {
    let (mut cluster, model) = provisioned();
    prepare_twin_and_intruder(&mut cluster);
    let twin = Process::serve(&cluster, "twin");
    cluster.await_log("twin", "runs on", 1);
    twin.signal(Signal::STOP);

    let said = ["b", "a"].map(|node| restart_tightened(&mut cluster, node));

    let _intruder = Process::serve(&cluster, "intruder");
    waits(&cluster, "intruder", WAITS_FOR_KEY);
    hide_ledger(&cluster);
    twin.signal(Signal::CONT);
    let is_given = || cluster.log("intruder").contains(GIVEN);
    eventually("the twin has decided", || {
        (is_given() || cluster.log("twin").contains(WITHHELD)).then_some(())
    });
    assert!(!is_given(), "the dropped image has the key");

    show_ledger(&cluster);
    twin.ends_dismissed(&cluster, "twin");
    waits(&cluster, "intruder", WAITS_FOR_KEY);
    says(&said[0], &["now allowed", "Kept policy", "in use on node \"a\""]);
    says(&said[1], &["Dropped policy", "no running node has it"]);
    cluster.protected("a");
    model.check(&mut cluster.client("a"));
}

fn a_pause_after_the_handshake_gains_the_host_nothing() {
    let (mut cluster, _) = provisioned();
    prepare_twin_and_intruder(&mut cluster);
    cluster.environment.insert(("twin", "RBC_STOP_AT"), "greeted".into());
    let _intruder = Process::serve(&cluster, "intruder");
    let twin = Process::serve(&cluster, "twin");
    twin.wait_until_paused();

    restart_tightened(&mut cluster, "b");
    restart_tightened(&mut cluster, "a");
    twin.signal(Signal::CONT);
    twin.ends_dismissed(&cluster, "twin");
    waits(&cluster, "intruder", WAITS_FOR_KEY);
    assert!(!cluster.log("intruder").contains(GIVEN));
}

fn only_force_drops_a_running_or_silent_node_which_leaves_a_mark_and_wipes() {
    let (mut cluster, model) = provisioned();
    cluster.stop("a");
    let a = Process::serve(&cluster, "a");
    cluster.protected("a");
    says(&restart_tightened(&mut cluster, "b"), &["Kept policy"]);
    cluster.configure_node("operator", |text| format!("timeout = 2\n{}", tighten(text)));
    a.signal(Signal::STOP);
    says(&provision(&cluster, &["b"]), &["nothing was revoked", "node \"a\" may be running"]);
    a.signal(Signal::CONT);
    cluster.protected("a");

    // With b dead, only a's final mark can reopen the volume.
    cluster.configure_node("operator", tighten);
    cluster.kill(&["b"]);
    says(&provision(&cluster, &["a", "--force"]), &["Dropped policy", "node \"a\" will stop"]);
    a.ends_dismissed(&cluster, "a");

    // Nor does a key from elsewhere help.
    hand_key(&mut cluster, "a");
    Process::serve(&cluster, "a").ends_dismissed(&cluster, "a");
    cluster.configure_node("a", tighten);
    ["a", "b"].iter().for_each(|node| cluster.serve(node));
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
    model.check(&mut cluster.client("a"));
}

fn a_first_entry_dismisses_no_running_node() {
    let (mut cluster, _) = attested(Spec::default());
    hand_key(&mut cluster, "a");
    ["a", "b"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    cluster.configure_node("operator", |text| format!("timeout = 2\n{}", tighten(text)));
    ["a", "b"].iter().for_each(|node| assert!(!cluster.log(node).contains(WITHHELD)));
    cluster.signal("b", Signal::STOP);
    says(&provision(&cluster, &["a"]), &["still allows every one", "nothing was revoked"]);
    cluster.signal("b", Signal::CONT);
    cluster.configure_node("operator", tighten);
    says(&provision(&cluster, &["a"]), &["now allowed", "in use on nodes \"a\", \"b\""]);

    // A release shows that a has read the new list.
    cluster.stop("b");
    cluster.serve("b");
    cluster.protected("a");

    // The wrong file for a waiting node changes nothing.
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
    cluster.serve_until("b", None);
    let refused = cluster.rbc("operator", &["provision", "b", "--wait=90"]);
    refused.fails(1, "the configuration check");
    cluster.configure_node("operator", |text| text);
    says(&provision(&cluster, &["b"]), &["already allowed", "Dropped policy"]);
}

fn a_missing_record_wipes_nothing_and_releases_nothing() {
    let (mut cluster, model) = provisioned();
    hide_ledger(&cluster);
    ["a", "b"].iter().for_each(|node| cluster.await_log(node, "record_lost", 1));
    model.check(&mut cluster.client("a"));
    cluster.kill(&["b"]);
    cluster.serve_until("b", None);
    cluster.await_log("a", WITHHELD, 1);
    // Two more offers have ended when a third has begun.
    cluster.await_log("a", GREETED, cluster.times_logged("a", GREETED) + 3);
    waits(&cluster, "b", WAITS_FOR_KEY);
    assert_eq!(cluster.log("a").matches(WITHHELD).count(), 1);
    assert!(!cluster.log("a").contains(WIPED));
    cluster.rbc("operator", &["provision", "a", "--force"]).fails(1, "has not taken effect");

    show_ledger(&cluster);
    cluster.protected("a");
    model.check(&mut cluster.client("a"));
}

fn a_founding_allows_only_the_present_policy() {
    let (mut cluster, model) = provisioned();
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
    hide_ledger(&cluster);
    let b = Process::serve(&cluster, "b");
    says(&provision(&cluster, &["b"]), &["has the key", "nothing was revoked", "`rbc recover`"]);
    cluster.configure_node("a", tighten);
    cluster.configure_node("operator", tighten);
    cluster.serve_until("a", None);
    provision(&cluster, &["a"]);
    cluster.state("b", "needs-consent");
    cluster.consent("a");
    b.ends_dismissed(&cluster, "b");

    cluster.configure_node("b", tighten);
    cluster.serve("b");
    cluster.protected("a");
    model.check(&mut cluster.client("a"));
    let said = provision(&cluster, &["a"]);
    assert!(said.contains("already allowed") && said.lines().count() == 2, "{said}");
}

fn a_record_that_is_older_than_the_disk_releases_nothing() {
    let (mut cluster, _) = attested(Spec::default());
    sh(&format!("cp -r {} {}", cluster.path("ledger").display(), cluster.path("hidden").display()));
    hand_key(&mut cluster, "a");
    ["a", "b"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
    show_ledger(&cluster);
    ["a", "b"].iter().for_each(|node| cluster.serve_until(node, None));
    cluster.await_log("a", "is older than this node's disk", 1);
    waits(&cluster, "b", WAITS_FOR_KEY);
}

fn no_copy_of_the_key_is_left_in_memory() {
    let (mut cluster, mut model) = provisioned();
    let file = cluster.path("operator").join(format!("{}.key", cluster.volume));
    let text = fs::read_to_string(file).unwrap();
    let key = hex::decode(text.trim()).unwrap();
    let config: toml::Table = fs::read_to_string(cluster.config()).unwrap().parse().unwrap();
    let id = hex::decode(config["id"].as_str().unwrap()).unwrap();
    let keys = VolumeKey::new(<[u8; 32]>::try_from(&key[..]).unwrap().into())
        .derive(VolumeId(id.try_into().unwrap()));
    let secrets = [&key[..], text.trim().as_bytes(), &*keys.authority_seed()];

    // The primary reads the key from a file and passes it on. The backup is given it.
    hand_key(&mut cluster, "a");
    let nodes = ["a", "b"].map(|node| {
        cluster.stop(node);
        cluster.environment.insert((node, "RBC_STOP_AT"), "wiped".into());
        let process = Process::serve(&cluster, node);
        cluster.protected("a");
        process
    });
    model.fill(&mut cluster.client("a"));
    for process in nodes {
        let copies = |secret| holders(process.0.id() as i32, secret).len();
        assert!(copies(secrets[0]) > 0);
        process.signal(Signal::TERM);
        process.wait_until_paused();
        assert_eq!(secrets.map(copies), [0; 3]);
    }
}

fn a_device_that_is_still_open_does_not_keep_the_key() {
    let (mut cluster, _) = attested(Spec { nodes: &["a"], via: Some("loop"), ..Spec::default() });
    let a = Process::serve(&cluster, "a");
    provision(&cluster, &["a"]);
    let device = File::open(cluster.device("a")).unwrap();
    device.read_exact_at(&mut [0; 4096], 0).unwrap();
    cluster.configure_node("operator", tighten);
    provision(&cluster, &["a", "--force"]);
    a.ends_dismissed(&cluster, "a");
}
