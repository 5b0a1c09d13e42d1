//! Endorsers that come back by themselves, and machines that know when they can reboot.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::harness::repo::Background;
use crate::harness::{
    Cluster, Endorsers, Model, Need, Ran, Spec, Suite, Writer, eventually, source, succeed,
};

const NODES: [&str; 3] = ["a", "b", "c"];

pub(crate) fn add(suite: &mut Suite) {
    crate::timed_tests!(suite, &[]; three_machines_reboot_in_turn_under_load);
    crate::tests!(suite, &[];
        an_existing_ledger_is_opted_in_and_a_key_is_withdrawn,
        a_machine_key_in_the_hosts_reach_is_refused_or_shown,
        a_survivor_names_the_ledger_that_the_store_has_rolled_back,
    );
    crate::tests!(suite, &[Need::DebugBuild]; an_endorser_alone_knows_whether_it_can_reboot);
    crate::tests!(suite, &[Need::Root, Need::Program("openssl")]; attested_endorsers_come_back_one_to_a_chip);
}

/// The options of the endorser on machine `nth`.
fn options(endorsers: &Endorsers, nth: usize, key: &str) -> [String; 2] {
    [
        format!("--machine-key={key}.key"),
        format!("--run-dir={}", endorsers.path(NODES[nth]).display()),
    ]
}

fn restart(endorsers: &mut Endorsers, nth: usize, key: &str) {
    endorsers.kill(nth);
    let [key, place] = options(endorsers, nth, key);
    endorsers.start(nth, &[&key, &place]);
}

fn with_machine_keys() -> Endorsers {
    let mut endorsers = Endorsers::new();
    let named = [0, 1, 2].map(|nth| {
        let [key, place] = options(&endorsers, nth, NODES[nth]);
        endorsers.add(&[&key, &place])
    });
    let store = endorsers.path("store");
    let line =
        format!("init --store file:{} --key key --vouch {}", store.display(), named.join(" "));
    endorsers.url = endorsers.ledger(&line).ok().trim().into();
    endorsers
}

#[track_caller]
fn becomes_whole(endorsers: &Endorsers, view: u64) {
    eventually("the ledger is whole", || {
        Some(endorsers.status()).filter(|it| it["state"] == "healthy" && it["view"] == view)
    });
}

fn three_machines_reboot_in_turn_under_load(is_timed: bool) {
    let mut endorsers = with_machine_keys();
    fs::remove_file(endorsers.path("key")).unwrap();
    let mut cluster =
        Cluster::create(Spec { nodes: &NODES, ledger: Some(&endorsers.url), ..Spec::default() });
    for node in NODES.into_iter().rev() {
        cluster.environment.insert((node, "RBC_RUN_DIR"), endorsers.path(node).into());
        cluster.serve(node);
    }
    let writer = Writer::start(cluster.socket("a"), Model::new());
    let can_reboot = |cluster: &Cluster, node| cluster.rbc(node, &["status", "--can-reboot"]);
    let mut restarted = Instant::now();
    for nth in [1, 0, 2, 1, 0, 2] {
        let (node, next) = (NODES[nth], NODES[(nth + 2) % 3]);
        eventually("the machine can reboot", || {
            (can_reboot(&cluster, node).code == 0).then_some(())
        });
        println!("the next could reboot after {:?}", restarted.elapsed());
        assert!(!is_timed || restarted.elapsed() < Duration::from_secs(30));
        writer.advances();
        cluster.stop(node);
        endorsers.kill(nth);
        can_reboot(&cluster, next).fails(1, "the endorser here is needed");
        assert_eq!(cluster.status(next)["can_reboot"], false);
        restart(&mut endorsers, nth, node);
        restarted = Instant::now();
        cluster.serve(node);
    }
    becomes_whole(&endorsers, 6);
    writer.advances();
    let status = cluster.protected("a");
    assert!(status["rollbacks_accepted"] == 0 && status["rollbacks_detected"] == 0, "{status}");
    writer.finish().check(&mut cluster.client("a"));
}

fn an_existing_ledger_is_opted_in_and_a_key_is_withdrawn() {
    let mut endorsers = Endorsers::new();
    let (named, store) = (endorsers.start_three(&[]), endorsers.path("store"));
    let replace = format!("replace --key key --vouch {named}");
    endorsers.url = endorsers
        .ledger(&format!("init --store file:{} --key key --vouch {named}", store.display()))
        .ok()
        .trim()
        .into();
    let cluster =
        Cluster::start(Spec { nodes: &["a"], ledger: Some(&endorsers.url), ..Spec::default() });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    assert!(endorsers.status()["rejoin_by"].is_null());
    restart(&mut endorsers, 0, "a");
    endorsers.ledger(&replace).ok();
    assert_eq!(endorsers.status()["rejoin_by"], "machine-keys");
    // The others keep their seats without keys of their own.
    restart(&mut endorsers, 0, "a");
    becomes_whole(&endorsers, 2);
    for nth in [1, 2] {
        restart(&mut endorsers, nth, NODES[nth]);
        endorsers.ledger(&replace).ok();
    }

    let warns = |words: &str| {
        cluster.wait("a", words, |status| {
            status["ledger_warning"].as_str().is_some_and(|it| it.contains(words))
        })
    };
    restart(&mut endorsers, 2, "a");
    warns("shares its machine key");
    endorsers.ledger(&replace).fails(2, "--force");
    restart(&mut endorsers, 2, "new");
    warns("not pinned");
    endorsers.ledger(&replace).ok();
    restart(&mut endorsers, 2, "c");
    warns("not pinned");
    restart(&mut endorsers, 2, "new");
    becomes_whole(&endorsers, 6);
    writer.advances();
    assert_eq!(writer.rounds().errors, 0);
}

fn a_machine_key_in_the_hosts_reach_is_refused_or_shown() {
    let endorsers = Endorsers::new();
    // With this variable, no file is out of the host's reach, wherever the test runs.
    let mut command = endorsers.command();
    command.env("KUBERNETES_SERVICE_HOST", "x").args([
        "endorser",
        "--listen=192.0.2.1:7500",
        "--machine-key=m.key",
    ]);
    Ran::of(&mut command).fails(2, "--trust-host-with key");
    assert!(!endorsers.path("m.key").exists());
    Ran::of(command.arg("--trust-host-with=key")).fails(1, "cannot listen");
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&endorsers.path("m.key").metadata().unwrap()) & 0o777,
        0o600
    );

    let endorsers = with_machine_keys();
    let is_exposed =
        fs::read_to_string(endorsers.path("0.log")).unwrap().contains("in the host's reach");
    let cluster =
        Cluster::create(Spec { nodes: &["a"], ledger: Some(&endorsers.url), ..Spec::default() });
    assert_eq!(
        cluster.rbc("a", &["doctor"]).stdout.contains("can read an endorser's machine key"),
        is_exposed
    );
}

fn an_endorser_alone_knows_whether_it_can_reboot() {
    let mut endorsers = with_machine_keys();
    let can_reboot = |endorsers: &Endorsers, node| {
        Ran::of(endorsers.command().args(["status", "--can-reboot", "--run-dir", node]))
    };
    can_reboot(&endorsers, "a").ok();
    restart(&mut endorsers, 1, "b");
    can_reboot(&endorsers, "a").fails(1, "it has restarted");
    can_reboot(&endorsers, "b").ok();
    endorsers.ledger("replace --resume").ok();
    can_reboot(&endorsers, "a").ok();

    // Between the farewells and the activation, no old endorser may go.
    restart(&mut endorsers, 1, "b");
    let mut paused = endorsers.ledger_command("replace --resume");
    let paused = Background::start(paused.env("RBC_STOP_AT", "finalized"));
    let state = format!("/proc/{}/stat", paused.0.id());
    eventually("it has paused", || {
        fs::read_to_string(&state).unwrap().contains(") T ").then_some(())
    });
    drop(paused);
    ["a", "c"].iter().for_each(|node| can_reboot(&endorsers, node).fails(1, "handing over"));
    endorsers.ledger("replace --resume").ok();
    can_reboot(&endorsers, "a").ok();

    // One that is pinned to another operator takes no seat.
    endorsers.kill(1);
    endorsers.start(1, &["--machine-key=b.key", "--operator", &"11".repeat(32)]);
    endorsers.ledger("replace --resume").fails(1, "another operator");
    endorsers.kill(1);
    let operator = endorsers.status()["operator"].as_str().unwrap().to_owned();
    endorsers.start(1, &["--machine-key=b.key", "--operator", &operator]);
    endorsers.ledger("replace --resume").ok();
}

fn a_survivor_names_the_ledger_that_the_store_has_rolled_back() {
    let mut endorsers = with_machine_keys();
    let spec = || Spec { nodes: &["a"], ledger: Some(&endorsers.url), ..Spec::default() };
    let (idle, mut busy) = (Cluster::create(spec()), Cluster::create(spec()));
    let [store, old] = ["store", "old"].map(|name| endorsers.path(name));
    succeed(Command::new("cp").arg("-r").arg(&store).arg(&old));
    busy.serve("a");
    restart(&mut endorsers, 0, "a");
    becomes_whole(&endorsers, 1);
    Model::new().fill(&mut busy.client("a"));
    busy.stop("a");
    (0..2).for_each(|nth| restart(&mut endorsers, nth, NODES[nth]));
    let shown = endorsers.ledger("refound").ok();
    assert!(shown.contains("know of nothing later") && !shown.contains("BEHIND"), "{shown}");

    fs::remove_dir_all(&store).and_then(|()| fs::rename(&old, &store)).unwrap();
    let shown = endorsers.ledger("refound").ok();
    for (cluster, is_behind) in [(&idle, false), (&busy, true)] {
        let id = crate::harness::record::keys(cluster).volume.to_string();
        let line = shown.lines().find(|line| line.contains(&id)).unwrap();
        assert!(line.contains("height 1") && line.contains("BEHIND") == is_behind, "{shown}");
    }
    restart(&mut endorsers, 2, "c");
    assert!(endorsers.ledger("refound").ok().contains("No endorser that answers"));
}

fn attested_endorsers_come_back_one_to_a_chip() {
    let mut endorsers = Endorsers::new();
    let make =
        |name| succeed(Command::new(source("scripts/make-test-signer")).arg(endorsers.path(name)));
    let chips = ["a", "b", "d", "c"];
    let measurements = chips.map(|name| make(name).trim().to_owned());
    let roots = chips.map(|name| fs::read_to_string(endorsers.path(name).join("ark.pem")).unwrap());
    fs::write(endorsers.path("roots.pem"), roots.concat()).unwrap();
    for (file, signer, allowed) in
        chips.map(|it| (it, it, 4)).into_iter().chain([("without-c", "a", 3)])
    {
        let allowed = &measurements[..allowed];
        let text = format!(
            "[attestation]\nmeasurements = {allowed:?}\nmin_tcb = 'any'\ntest_root = 'roots.pem'\ntest_signer = '{signer}'"
        );
        fs::write(endorsers.path(&format!("{file}.policy")), text).unwrap();
    }
    let named = NODES.map(|name| endorsers.add(&["--policy", &format!("{name}.policy")]));
    let line = format!("init --store file:store --key key --policy a.policy {}", named.join(" "));
    endorsers.url = endorsers.ledger(&line).ok().trim().into();
    let rejoin = |endorsers: &mut Endorsers, policy: &str| {
        endorsers.kill(2);
        endorsers.start(2, &["--policy", policy]);
        eventually("its report is there", || {
            Some(endorsers.ledger("replace --resume"))
                .filter(|ran| !ran.stderr.contains("waiting for its report"))
        })
    };
    rejoin(&mut endorsers, "a.policy").fails(1, "shares its machine key or its chip");
    assert!(rejoin(&mut endorsers, "c.policy").ok().contains("come back by themselves"));

    // The operator withdraws the policy. What the endorsers were started with counts for nothing.
    rejoin(&mut endorsers, "d.policy").ok();
    endorsers.ledger("replace --key key --policy without-c.policy").ok();
    rejoin(&mut endorsers, "c.policy").fails(1, "measurement");
    rejoin(&mut endorsers, "d.policy").ok();
}
