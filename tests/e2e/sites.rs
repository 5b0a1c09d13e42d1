//! One look at a machine with several volumes, one consent for them all, and retiring one.

use std::fs;
use std::io::{Seek, Write};

use serde_json::Value;

use crate::harness::{Cluster, Model, Ran, Spec, Suite, eventually};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        one_look_and_one_consent_cover_every_volume,
        a_destroyed_volume_frees_its_name_and_keeps_its_key,
    );
    crate::tests!(suite, &[crate::harness::Need::Root]; a_name_stands_for_its_configuration);
}

/// Two volumes, with both nodes a on one machine and both nodes b on another.
fn two_volumes() -> [Cluster; 2] {
    let mut clusters = [(); 2].map(|()| Cluster::create(Spec::default()));
    for node in ["b", "a"] {
        let machine = clusters[0].path(node);
        for cluster in &mut clusters {
            cluster.environment.insert((node, "RBC_RUN_DIR"), machine.clone().into());
            cluster.serve(node);
        }
    }
    clusters
}

fn json(ran: Ran) -> Value {
    serde_json::from_str(&ran.ok()).unwrap()
}

fn one_look_and_one_consent_cover_every_volume() {
    let [mut one, mut two] = two_volumes();
    let mut models = [Model::new(), Model::new()];
    for (cluster, model) in [&one, &two].into_iter().zip(&mut models) {
        cluster.protected("a");
        model.fill(&mut cluster.client("a"));
    }
    let listed = json(one.rbc("a", &["list", "--json"]));
    for cluster in [&one, &two] {
        let line =
            listed.as_array().unwrap().iter().find(|it| it["volume"] == *cluster.volume).unwrap();
        assert!(line["role"] == "primary" && line["state"] == "protected", "{listed}");
    }
    assert!(one.rbc("b", &["list"]).ok().contains("backup"));
    one.rbc("a", &["status", "--can-reboot"]).ok();
    let text = one.rbc("b", &["status"]).ok();
    assert!(text.contains("primary       a\n") && text.contains("since         20"), "{text}");

    let before = two.status("a")["since"].as_u64().unwrap();
    eventually("a second has passed", || {
        (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() > before).then_some(())
    });
    assert_eq!(two.status("a")["since"], before);
    two.stop("b");
    assert!(two.state("a", "degraded")["since"].as_u64().unwrap() > before);
    one.rbc("a", &["status", "--can-reboot"]).fails(1, &two.volume);
    let status = one.status("a");
    assert!(status["safe_to_stop"] == true && status["can_reboot"] == false, "{status}");
    assert!(one.rbc("a", &["status"]).ok().contains("Do NOT reboot this machine"));
    assert!(two.rbc("b", &["list"]).ok().contains("stopped"));
    two.serve("b");
    two.protected("a");

    for cluster in [&mut one, &mut two] {
        cluster.kill(&["a", "b"]);
        ["b", "a"].iter().for_each(|node| cluster.serve(node));
        cluster.state("a", "needs-consent");
    }
    let own = one.outage("a", "")["token"].as_str().unwrap().to_owned();
    one.recover("a", &format!("--all --accept-rollback {own}")).fails(1, "not for these volumes");
    let shown = one.recover("a", "--all").ok();
    assert!(shown.contains(&one.volume) && shown.contains(&two.volume), "{shown}");
    let consent = format!(
        "--all --reason blackout --accept-rollback {}",
        shown.split_whitespace().last().unwrap()
    );
    one.recover("a", &consent).ok();
    for (cluster, model) in [&one, &two].into_iter().zip(&models) {
        model.check(&mut cluster.client("a"));
        assert!(cluster.events("consent")[0]["detail"].as_str().unwrap().ends_with("blackout"));
    }
    one.recover("a", &consent).fails(1, "none was recorded");
}

fn a_destroyed_volume_frees_its_name_and_keeps_its_key() {
    let mut cluster = Cluster::start(Spec::default());
    let (name, key) = (cluster.volume.clone(), fs::read(cluster.key_file()).unwrap());
    let elsewhere = fs::read_to_string(cluster.config()).unwrap();
    let destroy = |cluster: &Cluster, answer: &str| {
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(answer.as_bytes()).and_then(|()| input.rewind()).unwrap();
        Ran::of(cluster.command("a").args(["destroy", &name]).stdin(input))
    };
    destroy(&cluster, &name).fails(1, "these nodes still run: a, b");
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
    ["", "y\n", &name[1..]]
        .iter()
        .for_each(|answer| destroy(&cluster, answer).fails(2, "nothing was destroyed"));
    assert!(cluster.events("destroyed").is_empty());
    let shown = destroy(&cluster, &format!("{name}\r\n")).ok();
    let kept = shown.lines().rfind(|line| line.starts_with("Kept as ")).unwrap();
    assert!(
        fs::read(&kept[8..]).unwrap() == key
            && !cluster.config().exists()
            && !cluster.key_file().exists()
    );

    // As on another node.
    fs::write(cluster.config(), elsewhere)
        .and_then(|()| fs::write(cluster.key_file(), key))
        .unwrap();
    cluster.attach("a", &[]).fails(2, "has been destroyed");
    assert_eq!(cluster.events("destroyed").len(), 1);
    cluster.rbc("a", &["destroy", &name, "--yes"]).ok();

    let node = format!("--node=a={}", cluster.addresses["a"]);
    cluster.rbc("a", &["init", &name, "--dir=.", "--ledger=file:ledger", &node]).ok();
    cluster.attach("a", &[]).fails(1, "--overwrite");
    cluster.attach("a", &["--overwrite"]).ok();
    assert_eq!(cluster.history()[0]["kind"], "created");
}

/// In a mount namespace, whose `/etc/rbc` is the cluster's folder.
fn a_name_stands_for_its_configuration() {
    let cluster = Cluster::start(Spec { nodes: &["a"], ..Spec::default() });
    let node = format!("--node=a={}", cluster.addresses["a"].replace(":7400", ":7401"));
    cluster.rbc("a", &["init", "other", "--config=other.toml", "--ledger=file:ledger", &node]).ok();
    let run = |line: &str| {
        let mut command = std::process::Command::new("unshare");
        let script = r#"mount -t tmpfs none /etc && ln -s "$0" /etc/rbc && exec "$@""#;
        command.args(["--mount", "sh", "-c", script]).arg(cluster.path("")).arg(&cluster.program);
        Ran::of(
            command
                .args(line.split(' '))
                .env("RBC_NODE", "a")
                .env("RBC_RUN_DIR", cluster.path("run")),
        )
    };
    let name = &cluster.volume;
    run("status").fails(2, "several configurations");
    for line in [format!("status {name} --json"), format!("status --config {name} --json")] {
        assert_eq!(json(run(&line))["volume"], **name);
    }
    assert!(
        run(&format!("attach {name}")).ok().contains("a.sock")
            && run("history other").ok().contains("created")
    );
    run("status absent").fails(2, "there is no volume \"absent\"");
    run(&format!("status other --config {name}")).fails(2, "give one of the two");
    let states = json(run("list --json"));
    assert_eq!([&states[0]["state"], &states[1]["state"]], ["stopped", "protected"]);
    run("destroy other --yes").ok();
    run("status").ok();
}
