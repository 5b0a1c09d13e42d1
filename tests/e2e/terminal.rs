//! What a person sees.

use std::process::Command;

use crate::harness::{Cluster, Fault, FaultyDisk, Model, Need, Spec, Suite, succeed};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; status_and_detach_say_when_a_node_has_the_last_copy, the_configuration_can_name_the_disk);
    crate::tests!(suite, &[Need::Loop, Need::Program("script")]; long_commands_show_their_progress);
}

fn status_and_detach_say_when_a_node_has_the_last_copy() {
    let mut cluster = Cluster::start(Spec::default());
    let says = |cluster: &Cluster, node, first: &str, second: &str| {
        let screen = cluster.rbc(node, &["status"]).ok();
        let lines: Vec<_> = screen.lines().collect();
        assert!(
            lines[0].contains(first) && lines[1].contains(second) && lines.len() < 24,
            "{screen}"
        );
    };
    says(&cluster, "b", "2 of 2 copies are live and complete", "You can reboot this node now.");
    says(&cluster, "b", "is protected against faults", "You can reboot this node now.");
    says(&cluster, "a", "2 of 2 copies are live and complete", "unmount first");
    cluster.without_ledger(|cluster| {
        says(cluster, "b", "is NOT fully protected", "mend the ledger first");
    });
    let spare = cluster.rbc("b", &["detach"]);
    assert_eq!((spare.code, spare.stderr.as_str()), (0, ""));
    cluster.state("a", "degraded");
    says(&cluster, "a", "is NOT fully protected: 1 of 2", "Do NOT reboot");
    cluster.rbc("a", &["detach"]).fails(0, "warning: this node has the last live, complete copy");
    cluster.reap("a");
}

fn the_configuration_can_name_the_disk() {
    let cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    let attach = || cluster.rbc("a", &["attach", "--via", "nbd:a.sock"]);
    attach().fails(2, "node \"a\" has no disk");
    cluster.configure("disks.A = 'a.img'");
    attach().ok();
    assert_eq!(cluster.status("a")["disk"], cluster.disk("a").to_str().unwrap());
    cluster.configure("disks.a = 'other.img'");
    attach().fails(2, "twice");
    let clean = std::fs::read_to_string(cluster.config()).unwrap().replace("disks.A", "#");
    std::fs::write(cluster.config(), clean).unwrap();
}

/// Has `command` run at a terminal.
pub(crate) fn at_terminal(command: &Command) -> Command {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = Vec::from_iter(words.map(|word| word.to_str().unwrap())).join(" ");
    let variables = command.get_envs().map(|(name, value)| (name, value.unwrap()));
    let mut script = Command::new("script");
    script.envs(variables).env("TERM", "xterm").stdin(std::process::Stdio::null());
    // The node outlives the terminal, as it does a login.
    script.args(["-qec", &format!("stty cols 100; {line}"), "/dev/null"]);
    script
}

fn on_screen(command: &Command) -> String {
    succeed(&mut at_terminal(command))
}

fn long_commands_show_their_progress() {
    let mut cluster = Cluster::start(Spec::default());
    Model::new().fill(&mut cluster.client("a"));
    cluster.kill(&["a"]);
    cluster.blank("a");
    let disk = FaultyDisk::over(&cluster.disk("a"));
    disk.set(Fault::Slow(8e6));
    let screen = on_screen(&cluster.on_disk("attach", "a"));
    assert!(screen.contains("copying") && screen.contains("%, ETA "), "{screen}");
    assert!(screen.trim_end().ends_with("a.sock"), "{screen}");
    cluster.protected("a");
    disk.set(Fault::SlowReads(8e6));
    let screen = on_screen(cluster.command("a").arg("scrub"));
    assert!(screen.contains("scrubbing") && screen.contains("%, ETA "), "{screen}");
    assert_eq!(cluster.rbc("a", &["scrub"]).stderr, "");
    let repo = format!("--repo=file:{}", cluster.path("repo").display());
    let screen = on_screen(cluster.command("a").args(["snapshot", "create", &repo]));
    assert!(screen.contains("storing") && screen.contains("%, ETA "), "{screen}");
    cluster.detach("a");
}
