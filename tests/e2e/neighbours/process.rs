//! What the system does to a node's process: its log, signals, limits and system calls.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, ChildStderr, Stdio};

use crate::harness::{
    Cluster, Endorsers, Fault, FaultyDisk, LoopDisk, Model, Need, PATIENCE, Ran, Signal, Spec,
    Suite, eventually,
};
use crate::monitoring::monitor;

pub(super) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_stalled_reader_of_the_log_holds_up_nothing,
        dropped_lines_are_counted_and_the_last_are_written,
        a_hangup_ends_no_node_and_no_endorser,
    );
    crate::tests!(suite, &[Need::Program("prlimit")];
        idle_connections_leave_the_descriptors_that_a_node_needs,
        the_soft_limit_on_descriptors_is_raised,
    );
    crate::tests!(suite, &[Need::Loop];
        a_disk_that_asks_for_another_try_has_not_failed,
        a_block_device_is_not_locked_and_takes_one_node,
    );
}

fn alone() -> Spec<'static> {
    Spec { nodes: &["a"], ..Spec::default() }
}

fn takes_writes(cluster: &Cluster) {
    let (mut model, mut client) = (Model::new(), cluster.client("a"));
    model.fill(&mut client);
    model.check(&mut client);
}

/// Serves node a, and has it log `lines` warnings into a pipe that nobody reads.
fn with_unread_log(cluster: &Cluster, lines: usize) -> (Child, ChildStderr) {
    let mut serve = cluster.on_disk("serve", "a");
    let mut node = serve.arg("--log-format=json").stderr(Stdio::piped()).spawn().unwrap();
    let log = node.stderr.take().unwrap();
    let device = cluster.device("a");
    for _ in 0..lines {
        let mut client = UnixStream::connect(&device).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(&[0xFF; 4]).unwrap();
        client.read_to_end(&mut Vec::new()).unwrap();
    }
    (node, log)
}

fn a_stalled_reader_of_the_log_holds_up_nothing() {
    let cluster = Cluster::create(alone());
    let (mut node, _log) = with_unread_log(&cluster, 600);
    takes_writes(&cluster);
    cluster.signal("a", Signal::TERM);
    assert!(eventually("it has ended", || node.try_wait().unwrap()).success());
}

fn dropped_lines_are_counted_and_the_last_are_written() {
    const LINES: usize = 5000;
    let cluster = Cluster::create(alone());
    let (mut node, log) = with_unread_log(&cluster, LINES);
    let parse = |line: std::io::Result<String>| serde_json::from_str(&line.unwrap()).unwrap();
    let mut log = BufReader::new(log).lines().map(parse);
    let mut written = 0;
    let dropped = log.find_map(|line: serde_json::Value| {
        written += usize::from(line["message"].as_str().unwrap().contains("was disconnected"));
        (line["event"] == "log_dropped").then(|| line["lines"].as_u64().unwrap() as usize)
    });
    assert!(written + dropped.unwrap() >= LINES - 1, "{written} and {dropped:?}");
    cluster.signal("a", Signal::TERM);
    assert_eq!(log.last().unwrap()["event"], "key_wiped");
    assert!(node.wait().unwrap().success());
}

fn a_hangup_ends_no_node_and_no_endorser() {
    let endorsers = Endorsers::over("file:store");
    let url = endorsers.url.clone();
    let mut cluster = Cluster::create(Spec { ledger: Some(&url), ..Spec::default() });
    cluster.serve("b");
    cluster.attach("a", &[]).ok();
    let ballot = cluster.protected("a")["ballot"].clone();
    (0..3).for_each(|nth| endorsers.signal(nth, Signal::HUP));
    for node in ["a", "b"] {
        cluster.signal(node, Signal::HUP);
        cluster.await_log(node, "SIGHUP changes nothing", 1);
    }
    assert_eq!(cluster.protected("a")["ballot"], ballot);
    assert_eq!(endorsers.status()["state"], "healthy");
    takes_writes(&cluster);
}

/// Serves node a with `limits` on its descriptors, as `prlimit` takes them.
fn serve_within(cluster: &mut Cluster, limits: &str) {
    let script = cluster.path("limited");
    let line = format!("exec prlimit --nofile={limits} {} \"$@\"", cluster.program.display());
    fs::write(&script, format!("#!/bin/sh\n{line}\n")).unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    let program = std::mem::replace(&mut cluster.program, script);
    // A child of another test may have inherited the script's descriptor, until its own exec.
    eventually("the script runs", || cluster.command("a").arg("--version").output().ok());
    cluster.serve_until("a", None);
    cluster.program = program;
}

fn idle_connections_leave_the_descriptors_that_a_node_needs() {
    // No timeout closes them.
    let mut cluster = Cluster::create(Spec { settings: "timeout = 3600", ..alone() });
    let http = monitor(&mut cluster, "a");
    serve_within(&mut cluster, "128:128");
    let device = cluster.device("a");
    let _idle = Vec::from_iter(
        [&cluster.addresses["a"], &http]
            .into_iter()
            .flat_map(|address| (0..120).map(move |_| TcpStream::connect(address).unwrap())),
    );
    // Each is on another thread, which has not used the disk before.
    for _ in 0..4 {
        let mut client = rbc_nbd::NbdClient::connect(device.as_ref(), PATIENCE).unwrap();
        client.write(0, &[1; 4096], true).unwrap();
    }
    cluster.protected("a");
    cluster.stop("a");
}

fn the_soft_limit_on_descriptors_is_raised() {
    let mut cluster = Cluster::create(alone());
    serve_within(&mut cluster, "64:1000");
    cluster.protected("a");
    let limits = fs::read_to_string(format!("/proc/{}/limits", cluster.pid("a"))).unwrap();
    let line = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
    assert_eq!(line.matches("1000").count(), 2, "{line}");
}

fn a_disk_that_asks_for_another_try_has_not_failed() {
    for settings in ["io = 'auto'", "io = 'threads'"] {
        let mut cluster = Cluster::create(Spec { settings, ..alone() });
        let disk = FaultyDisk::over(&cluster.disk("a"));
        cluster.serve("a");
        cluster.protected("a");
        disk.set(Fault::Fickle);
        let data = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(256 << 10));
        cluster.client("a").write(0, &data, true).unwrap();
        cluster.stop("a");
        cluster.serve("a");
        assert!(cluster.client("a").read(0, 256 << 10).unwrap() == data);
        assert!(disk.strikes() > 8);
        cluster.stop("a");
        assert_eq!(cluster.times_logged("a", "ERROR"), 0, "{}", cluster.log("a"));
    }
}

fn a_block_device_is_not_locked_and_takes_one_node() {
    let mut cluster = Cluster::create(Spec::default());
    fs::rename(cluster.disk("a"), cluster.path("image")).unwrap();
    let disk = LoopDisk::over(&cluster.path("image"));
    fs::remove_file(cluster.disk("b")).unwrap();
    for node in ["a", "b"] {
        std::os::unix::fs::symlink(&disk.0, cluster.disk(node)).unwrap();
    }
    cluster.serve("a");
    // As udev does, before it looks at a disk.
    File::open(&disk.0).unwrap().try_lock_shared().unwrap();
    Ran::of(&mut cluster.on_disk("serve", "b")).fails(1, "it is busy");
}
