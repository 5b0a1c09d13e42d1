//! Volumes on a Nimble ledger, with real endorser processes.

use std::fs;
use std::ops::Range;
use std::process::Command;

use crate::harness::{
    Backing, Cluster, Endorsers, Etcd, Model, Need, Ran, Spec, Suite, Writer, eventually, example,
    source, succeed,
};

pub(crate) fn add(suite: &mut Suite) {
    let etcd = [Need::Program("etcd"), Need::Program("etcdctl")];
    crate::tests!(suite, &etcd;
        an_old_etcd_with_matching_disks_is_refused,
        on_plain_etcd_the_same_attack_succeeds,
        losing_one_endorser_changes_nothing_and_losing_two_needs_consent,
    );
    crate::tests!(suite, &[&etcd[..], &[Need::DebugBuild]].concat(); a_replacement_killed_in_each_phase_loses_no_append);
    crate::tests!(suite, &[];
        without_hardware_the_operator_vouches_for_keys,
        the_store_does_not_choose_whom_the_operator_vouches_for,
    );
    // Attested endorsers must lock their memory.
    crate::tests!(suite, &[Need::Root, Need::Program("openssl")]; attested_endorsers_pass_the_policy_or_are_refused);
    crate::tests!(suite, &[Need::Example("counter")];
        the_example_refuses_an_old_copy_of_its_store,
        copies_of_the_example_each_count,
    );

    suite.add_on(
        Backing::Nimble,
        crate::rollback::add,
        &["rolledback_while_killed", "f_0_reopens"],
    );
    suite.add_on(
        Backing::Nimble,
        crate::outages::add,
        &["2_nodes", "rolling_back", "a_crash_of_all"],
    );
    suite.add_on(Backing::Nimble, crate::takeover::add, &["from_a_paused_primary"]);
    suite.add_on(Backing::Nimble, crate::steps::add, &[]);
    suite.add_on(Backing::Nimble, crate::membership::add, &[]);
}

/// Copies etcd and both disks, writes on, and puts all three back. Returns what was written before
/// the copy, and after.
fn roll_everything_back(cluster: &mut Cluster, etcd: &mut Etcd) -> [Model; 2] {
    let mut model = Model::new();
    ["old", "true"].map(|name| {
        ["b", "a"].iter().for_each(|node| cluster.serve(node));
        cluster.protected("a");
        model.fill(&mut cluster.client("a"));
        ["a", "b"].iter().for_each(|node| cluster.stop(node));
        etcd.snapshot(name);
        for node in ["a", "b"] {
            cluster.snapshot(node, name);
        }
        if name == "true" {
            put_back(cluster, etcd, "old");
        }
        model.clone()
    })
}

fn put_back(cluster: &mut Cluster, etcd: &mut Etcd, name: &str) {
    etcd.restore(name);
    ["a", "b"].iter().for_each(|node| cluster.restore(node, name));
    cluster.serve_until("b", None);
}

fn an_old_etcd_with_matching_disks_is_refused() {
    let mut etcd = Etcd::start(1, false, None);
    let endorsers = Endorsers::over(&etcd.url());
    let mut cluster = Cluster::create(Spec { ledger: Some(&endorsers.url), ..Spec::default() });
    let [_, latest] = roll_everything_back(&mut cluster, &mut etcd);
    cluster.attach("a", &[]).fails(3, "the store has been rolled back");
    assert!(fs::read(cluster.disk("a")).unwrap() == fs::read(cluster.path("a.old")).unwrap());

    ["a", "b"].iter().for_each(|node| cluster.detach(node));
    put_back(&mut cluster, &mut etcd, "true");
    cluster.attach("a", &[]).ok();
    latest.check(&mut cluster.client("a"));
}

fn on_plain_etcd_the_same_attack_succeeds() {
    let mut etcd = Etcd::start(1, false, None);
    let mut cluster = Cluster::create(Spec { ledger: Some(&etcd.url()), ..Spec::default() });
    let [old, _] = roll_everything_back(&mut cluster, &mut etcd);
    cluster.attach("a", &[]).ok();
    old.check(&mut cluster.client("a"));
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
}

/// Every flush of this volume is an append.
fn busy_volume(endorsers: &Endorsers) -> (Cluster, Writer) {
    let cluster =
        Cluster::start(Spec { nodes: &["a"], ledger: Some(&endorsers.url), ..Spec::default() });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    (cluster, writer)
}

fn named(endorsers: &Endorsers, which: Range<usize>) -> String {
    Vec::from_iter(which.map(|nth| format!("--endorser {}", endorsers.address(nth)))).join(" ")
}

fn losing_one_endorser_changes_nothing_and_losing_two_needs_consent() {
    let etcd = Etcd::start(1, false, None);
    let mut endorsers = Endorsers::over(&etcd.url());
    let (mut cluster, writer) = busy_volume(&endorsers);
    endorsers.kill(0);
    writer.advances();
    let status = cluster.wait("a", "it warns", |status| status["ledger_warning"].is_string());
    assert!(status["state"] == "protected" && status["ledger_error"].is_null(), "{status}");
    assert_eq!(endorsers.status()["state"], "degraded");
    endorsers.ledger("replace --resume").fails(1, "2 of 3 endorsers are alive");

    endorsers.start(0, &[]);
    let vouched = format!("--key key --vouch {}", named(&endorsers, 0..3));
    endorsers.ledger(&format!("replace {vouched}")).ok();
    cluster.wait("a", "the warning ends", |status| status["ledger_warning"].is_null());
    endorsers.kill(1);
    writer.advances();
    assert_eq!(writer.rounds().errors, 0);
    let model = writer.finish();

    endorsers.kill(2);
    [1, 2].iter().for_each(|nth| endorsers.start(*nth, &[]));
    cluster.kill(&["a"]);
    cluster.attach("a", &[]).fails(3, "rbc ledger refound");
    endorsers.ledger(&format!("replace {vouched}")).fails(3, "rbc ledger refound");
    assert_eq!(endorsers.status()["state"], "unavailable");
    let survey = endorsers.ledger("refound").ok();
    let token = survey.split_whitespace().last().unwrap();
    endorsers.ledger(&format!("refound {vouched} --accept-rollback 00")).fails(1, "the token");
    let consent = format!("refound {vouched} --accept-rollback {token}");
    let (old, new) = (endorsers.url.clone(), endorsers.ledger(&consent).ok().trim().to_owned());
    cluster.attach("a", &[]).fails(3, "freshness");

    cluster.detach("a");
    cluster.configure_node("a", |text| text.replace(&old, &new));
    cluster.attach("a", &[]).ok();
    model.check(&mut cluster.client("a"));
    let shown = cluster.rbc("a", &["ledger", "status"]).ok();
    assert!(
        shown.contains(&format!("refounded  from {}", old.split('/').nth(2).unwrap())),
        "{shown}"
    );
    endorsers.url = new;
    endorsers.ledger(&consent).fails(1, "the token");
}

fn a_replacement_killed_in_each_phase_loses_no_append() {
    let etcd = Etcd::start(1, false, None);
    let mut endorsers = Endorsers::over(&etcd.url());
    let (mut cluster, writer) = busy_volume(&endorsers);
    for (round, step) in ["announced", "finalized", "initialized", "activated"].iter().enumerate() {
        let named = endorsers.start_three(&[]);
        let line = format!("replace --key key --vouch {named}");
        let mut replace = endorsers.ledger_command(&line).env("RBC_STOP_AT", step).spawn().unwrap();
        eventually("it has paused", || {
            fs::read_to_string(format!("/proc/{}/status", replace.id()))
                .unwrap()
                .contains("T (stopped)")
                .then_some(())
        });
        replace.kill().and_then(|()| replace.wait()).unwrap();
        match *step {
            "announced" => endorsers.ledger(&line).fails(1, "--resume"),
            // The volume's own coordinator finishes this one.
            "finalized" => writer.advances(),
            _ => {}
        }
        endorsers.ledger("replace --resume").ok();
        (3 * round..3 * round + 3).for_each(|old| endorsers.kill(old));
        writer.advances();
        let status = endorsers.status();
        assert!(status["state"] == "healthy" && status["view"] == round + 1, "{status}");
    }
    assert_eq!(writer.rounds().errors, 0);
    assert!(!cluster.log("a").contains("gone back"));
    cluster.kill(&["a"]);
    let model = writer.finish();
    cluster.attach("a", &[]).ok();
    model.check(&mut cluster.client("a"));
}

fn without_hardware_the_operator_vouches_for_keys() {
    let mut endorsers = Endorsers::new();
    let named = endorsers.start_three(&[]);
    let init =
        |named: &str| endorsers.ledger(&format!("init --store file:store --key key {named}"));
    let vouched = |nth, key| {
        format!("--endorser {}@{}", endorsers.offered_key(key).unwrap(), endorsers.address(nth))
    };
    init(&named).fails(2, &vouched(0, 0));
    init(&vouched(0, 1)).fails(1, "see the last key in its log");
    init(&[vouched(0, 0), vouched(0, 0)].join(" ")).fails(2, "the same endorser");
    assert!(!endorsers.path("key").exists());
    let logged = || [0, 1, 2].map(|nth| vouched(nth, nth)).join(" ");
    let url = init(&logged()).ok().trim().into();
    let successors = logged();
    endorsers.url = url;
    endorsers.ledger(&format!("replace --key key {successors}")).ok();

    fs::write(endorsers.path("other"), "ab".repeat(32)).unwrap();
    endorsers.ledger("replace --key other --vouch").fails(2, "is not this ledger's");
    let cluster = Cluster::create(Spec { ledger: Some(&endorsers.url), ..Spec::default() });
    let findings = cluster.rbc("a", &["doctor"]).stdout;
    assert!(
        findings.contains(
            "warning  ledger place the endorsers are not attested: only the operator vouches"
        ),
        "{findings}"
    );
    assert!(findings.contains("3 of 3 endorsers are alive"), "{findings}");
}

/// Puts the addresses of the endorsers `others` into the roster of the file store.
fn redirect(endorsers: &Endorsers, others: Range<usize>) {
    let identity = endorsers.url.split('/').nth(2).unwrap();
    let folder = fs::read_dir(endorsers.path(&format!("store/nimble-roster-{identity}"))).unwrap();
    let mut files = folder.map(|file| file.unwrap().path());
    let file = files.find(|file| file.metadata().unwrap().len() > 0).unwrap();
    let encoded = |nth| {
        let address = endorsers.address(nth);
        [&(address.len() as u32).to_le_bytes(), address.as_bytes()].concat()
    };
    let [old, new] = [0..3, others].map(|which| Vec::from_iter(which.flat_map(encoded)));
    let mut roster = fs::read(&file).unwrap();
    let at = memchr::memmem::find(&roster, &old).unwrap();
    roster.splice(at..at + old.len(), new);
    fs::write(file, roster).unwrap();
}

fn the_store_does_not_choose_whom_the_operator_vouches_for() {
    let mut endorsers = Endorsers::over("file:store");
    endorsers.start_three(&[]);
    redirect(&endorsers, 3..6);
    let offered = || Vec::from_iter((3..6).map(|nth| endorsers.offered_key(nth)));
    let (blank, survey) = (offered(), endorsers.ledger("refound").ok());
    let refound =
        format!("refound --accept-rollback {}", survey.split_whitespace().last().unwrap());
    for command in [&refound, "replace"] {
        for options in ["--vouch", ""] {
            let ran = endorsers.ledger(&format!("{command} --key key {options}"));
            ran.fails(2, "name each new endorser with --endorser");
            // Nor are the store's addresses offered for pasting.
            assert!(!ran.stderr.contains(endorsers.address(3)), "{ran:?}");
        }
    }
    assert_eq!(offered(), blank, "one was enlisted");
    endorsers.ledger(&format!("{refound} --key key --vouch {}", named(&endorsers, 0..3))).ok();
}

fn attested_endorsers_pass_the_policy_or_are_refused() {
    let mut endorsers = Endorsers::new();
    let measurement =
        succeed(Command::new(source("scripts/make-test-signer")).arg(endorsers.path("signer")));
    for (file, allowed) in [("policy", measurement.trim()), ("stricter", &"00".repeat(48))] {
        let text = format!(
            "[attestation]\nmeasurements = '{allowed}'\nmin_tcb = 'any'\ntest_root = 'signer/ark.pem'\ntest_signer = 'signer'"
        );
        fs::write(endorsers.path(file), text).unwrap();
    }
    let (bare, attested) =
        (endorsers.start_three(&[]), endorsers.start_three(&["--policy", "policy"]));
    let init =
        |rest: String| endorsers.ledger(&format!("init --store file:store --key key {rest}"));
    init(format!("--policy policy {bare}")).fails(1, "has no report");
    init(format!("--policy stricter {attested}")).fails(1, "measurement");
    endorsers.url = init(format!("--policy policy {attested}")).ok().trim().into();
    endorsers.ledger("replace --key key --vouch").fails(2, "give --policy");
    endorsers.ledger("replace --key key --policy policy").ok();
    assert_eq!(endorsers.status()["vouched_by"], "test-root");

    // Only a new identity ends the trust in endorsers that were not attested.
    endorsers.url.clear();
    let founded = endorsers.ledger(&format!("init --store file:other --key key --vouch {bare}"));
    endorsers.url = founded.ok().trim().into();
    endorsers.ledger(&format!("replace --key key --policy policy {attested}")).ok();
    assert_eq!(endorsers.status()["vouched_by"], "operator");
    let survey = endorsers.ledger("refound").ok();
    let token = survey.split_whitespace().last().unwrap();
    let consent = format!("refound --key key --policy policy --accept-rollback {token}");
    endorsers.url = endorsers.ledger(&consent).ok().trim().into();
    assert_eq!(endorsers.status()["vouched_by"], "test-root");

    // Under a policy the store may name the addresses, since only a true endorser passes.
    endorsers.url.clear();
    let founded = endorsers.ledger(&format!("init --store file:store --key key --vouch {bare}"));
    endorsers.url = founded.ok().trim().into();
    endorsers.start_three(&[]);
    redirect(&endorsers, 6..9);
    endorsers.ledger("replace --key key --policy policy").fails(1, "has no report");
}

fn the_example_refuses_an_old_copy_of_its_store() {
    let endorsers = Endorsers::over("file:store");
    let [store, copy] = ["store", "copy"].map(|name| endorsers.path(name));
    let identity = endorsers.url.split('/').nth(2).unwrap();
    let run = |folder| Ran::of(Command::new(example("counter")).arg(identity).arg(folder));
    assert_eq!(run(&store).ok(), "This is run 1.\n");
    succeed(Command::new("cp").arg("-r").args([&store, &copy]));
    assert_eq!(run(&store).ok(), "This is run 2.\n");
    run(&copy).fails(1, "rolled back");
}

fn copies_of_the_example_each_count() {
    const COPIES: usize = 8;
    let endorsers = Endorsers::over("file:store");
    let (identity, store) = (endorsers.url.split('/').nth(2).unwrap(), endorsers.path("store"));
    let run = || Ran::of(Command::new(example("counter")).arg(identity).arg(&store)).ok();
    let mut said = Vec::new();
    for _ in 0..4 {
        std::thread::scope(|scope| {
            said.extend([(); COPIES].map(|()| scope.spawn(run)).map(|copy| copy.join().unwrap()));
        });
    }
    said.sort_by_key(|line| (line.len(), line.clone()));
    assert_eq!(said, Vec::from_iter((1..=4 * COPIES).map(|run| format!("This is run {run}.\n"))));
}
