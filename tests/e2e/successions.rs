//! Failovers, switchovers, and the commands that make an application follow them.

use std::fs::{self, File};
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::harness::{Cluster, Model, Need, Ran, Spec, Suite, Writer, eventually, outlast, sh};
use crate::monitoring::{get, monitor};
use crate::terminal::at_terminal;

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; a_command_that_fails_or_hangs_shows_and_stops_a_switchover, a_stop_ends_a_promotion, a_successor_without_a_device_gives_the_volume_back);
    crate::timed_tests!(suite, &[];
        a_dead_primary_is_replaced_and_one_that_stops_is_not,
        a_switchover_keeps_unflushed_writes_and_copies_nothing,
    );
    crate::tests!(suite, &[Need::DebugBuild]; the_old_primary_serves_again_if_its_successor_dies);
    crate::tests!(suite, &[Need::Loop]; a_mount_follows_the_device);
    crate::tests!(suite, &[Need::Program("script")]; a_takeover_at_a_terminal_asks_first);
}

/// Both nodes, with these commands for a promotion and a demotion.
fn start(spec: Spec, commands: [&str; 2], prepare: impl FnOnce(&mut Cluster)) -> Cluster {
    let mut cluster = Cluster::create(spec);
    for node in ["a", "b"] {
        cluster.environment.insert((node, "RBC_ON_PROMOTE"), commands[0].into());
        cluster.environment.insert((node, "RBC_ON_DEMOTE"), commands[1].into());
    }
    prepare(&mut cluster);
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    cluster
}

const NOTES: [&str; 2] = ["echo +$RBC_NODE >>notes", "echo -$RBC_NODE >>notes"];

#[track_caller]
fn await_notes(cluster: &Cluster, expected: &str) {
    let notes = || fs::read_to_string(cluster.path("notes")).unwrap_or_default().replace('\n', "");
    eventually(expected, || (notes().len() >= expected.len()).then_some(()));
    assert_eq!(notes(), expected);
}

fn switch_over(cluster: &Cluster, from: &str, to: &str) -> Ran {
    cluster.rbc(from, &["switchover", "--to", to])
}

fn a_dead_primary_is_replaced_and_one_that_stops_is_not(is_timed: bool) {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let (spec, mut http) =
        (Spec { settings: "failover = 'Auto'\ntimeout = 2", ..Spec::default() }, Vec::new());
    let mut cluster =
        start(spec, NOTES, |it| http.extend(["a", "b"].map(|node| monitor(it, node))));
    let answers = || [0, 1].map(|nth| get(&http[nth], "/primary").0);
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    assert_eq!(answers(), [200, 503]);
    cluster.wait("a", "b is a standby", |status| status["nodes"][1]["standby"] == true);
    assert!(cluster.rbc("a", &["status"]).ok().contains("b: complete; it takes over"));

    cluster.kill(&["a"]);
    let died = Instant::now();
    cluster.device("b");
    println!("the failover took {:?}", died.elapsed());
    assert!(!is_timed || died.elapsed() < 3 * TIMEOUT);
    writer.finish().check(&mut cluster.client("b"));
    cluster.serve("a");
    assert_eq!(cluster.protected("a")["role"], "backup");
    assert_eq!(answers(), [503, 200]);

    cluster.stop("b");
    outlast(2 * TIMEOUT, || assert_eq!(cluster.status("a")["primary"], "b"));
    cluster.reason("a", "start it, or run `rbc attach --takeover`");
    await_notes(&cluster, "+a+b-b");
}

fn a_switchover_keeps_unflushed_writes_and_copies_nothing(is_timed: bool) {
    let mut cluster = start(Spec::default(), NOTES, |_| {});
    let copied =
        |cluster: &Cluster| ["a", "b"].map(|it| cluster.status(it)["copied_blocks"].take());
    let before = copied(&cluster);
    for (round, (old, from, new)) in (1..).zip([("a", "a", "b"), ("b", "a", "a"), ("a", "b", "B")])
    {
        let data = vec![round; 8 << 20];
        cluster.client(old).write(0, &data, false).unwrap();
        let (began, name) = (Instant::now(), new.to_lowercase());
        assert_eq!(switch_over(&cluster, from, new).ok(), format!("Node {name} is the primary.\n"));
        println!("the switchover took {:?}", began.elapsed());
        assert!(!is_timed || began.elapsed() < Duration::from_secs(1));
        assert!(cluster.socket(&name).exists() && !cluster.socket(old).exists());
        assert!(cluster.client(&name).read(0, data.len() as _).unwrap() == data);
        assert_eq!(cluster.protected(old)["role"], "backup");
    }
    assert_eq!(copied(&cluster), before);
    await_notes(&cluster, "+a-a+b-b+a-a+b");

    let mut client = cluster.client("b");
    switch_over(&cluster, "a", "b").ok();
    switch_over(&cluster, "a", "c").fails(2, "no node \"c\"");
    switch_over(&cluster, "a", "a").fails(1, "is open in an NBD client");
    await_notes(&cluster, "+a-a+b-b+a-a+b-b+b");
    cluster.stop("a");
    switch_over(&cluster, "b", "a").fails(1, "node \"a\" is not ready");
    client.flush().unwrap();
    await_notes(&cluster, "+a-a+b-b+a-a+b-b+b");
}

fn a_command_that_fails_or_hangs_shows_and_stops_a_switchover() {
    let commands = ["echo no way >&2; test -e mended", "test -e mended || sleep 600"];
    let cluster = start(Spec::default(), commands, |cluster| {
        cluster.environment.insert(("a", "RBC_HOOK_TIMEOUT"), "2".into());
    });
    let fail = |count| {
        cluster
            .wait("a", "the errors show", |it| it["hook_errors"].as_array().unwrap().len() == count)
    };
    assert!(fail(1)["hook_errors"].to_string().contains("--on-promote command has failed"));
    assert!(cluster.log("a").contains("no way"));
    switch_over(&cluster, "b", "b").fails(1, "--on-demote command was killed");
    assert!(fail(2)["device"].is_string());
    assert!(cluster.rbc("a", &["status"]).ok().contains("--hook-timeout"));

    File::create(cluster.path("mended")).unwrap();
    switch_over(&cluster, "b", "b").ok();
    cluster.protected("b");
    switch_over(&cluster, "b", "a").ok();
    fail(0);
}

fn a_stop_ends_a_promotion() {
    let mut cluster = start(Spec::default(), ["echo +a >>notes; sleep 600", NOTES[1]], |_| {});
    await_notes(&cluster, "+a");
    cluster.stop("a");
    await_notes(&cluster, "+a-a");
}

fn a_successor_without_a_device_gives_the_volume_back() {
    let cluster = start(Spec::default(), NOTES, |_| {});
    let data = vec![7; 1 << 20];
    cluster.client("a").write(0, &data, false).unwrap();
    File::create(cluster.socket("b")).unwrap();
    switch_over(&cluster, "a", "b").fails(1, "is in the way");
    await_notes(&cluster, "+a-a+a");
    assert!(cluster.client("a").read(0, data.len() as _).unwrap() == data);
}

fn the_old_primary_serves_again_if_its_successor_dies() {
    for step in ["proposed", "reconfigured"] {
        let mut cluster = Cluster::create(Spec { settings: "timeout = 2", ..Spec::default() });
        // It takes part in a's first ballot without proposing.
        cluster.serve_until("b", Some(step));
        cluster.serve("a");
        cluster.protected("a");
        let data = vec![7; 1 << 20];
        cluster.client("a").write(0, &data, false).unwrap();
        let mut command = cluster.command("a");
        let command = command.args(["switchover", "--to", "b"]).stderr(Stdio::piped()).spawn();
        cluster.await_pause("b");
        cluster.kill(&["b"]);
        let said = command.unwrap().wait_with_output().unwrap();
        assert!(!said.status.success() && str::from_utf8(&said.stderr).unwrap().contains("again"));
        assert!(cluster.client("a").read(0, data.len() as _).unwrap() == data);
    }
}

fn a_mount_follows_the_device() {
    let commands = [
        "blkid -p $RBC_DEVICE || mkfs.ext4 -q $RBC_DEVICE; mount --mkdir $RBC_DEVICE on-$RBC_NODE",
        "umount on-$RBC_NODE",
    ];
    let mut cluster = start(Spec { via: Some("loop"), ..Spec::default() }, commands, |_| {});
    let mounted = |node: &str| {
        let folder = cluster.path(&format!("on-{node}"));
        eventually("it is mounted", || folder.join("lost+found").exists().then_some(()));
        folder.join("unsynced")
    };
    fs::write(mounted("a"), "kept").unwrap();
    let open = File::open(mounted("a")).unwrap();
    switch_over(&cluster, "b", "b").fails(1, "--on-demote command has failed");
    drop(open);
    switch_over(&cluster, "b", "b").ok();
    assert_eq!(fs::read_to_string(mounted("b")).unwrap(), "kept");
    cluster.stop("b");
    assert!(!sh("mount").contains(cluster.path("on-").to_str().unwrap()));
}

fn a_takeover_at_a_terminal_asks_first() {
    let cluster = Cluster::start(Spec::default());
    let mut client = cluster.client("a");
    let answer = |typed: &str| {
        fs::write(cluster.path("typed"), typed).unwrap();
        let mut command = at_terminal(cluster.on_disk("attach", "b").arg("--takeover"));
        let ran = Ran::of(command.stdin(File::open(cluster.path("typed")).unwrap()));
        assert!(ran.stdout.contains("open in an NBD client"), "{ran:?}");
        ran.code
    };
    assert_eq!(answer("\n"), 1);
    client.flush().unwrap();
    switch_over(&cluster, "b", "b").fails(1, "rbc serve --on-demote");
    assert_eq!(answer("Y\n"), 0);
    assert!(client.flush().is_err());
}
