//! `rbc restart`: the device goes on under a new process, or else it fails (R7).

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::fs::{FileExt, symlink};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::attestation::{attested, hand_key};
use crate::file_systems::{content, write_synced};
use crate::harness::{
    Cluster, Model, Mount, Need, Ran, Signal, Spec, Suite, check_file_system, eventually,
    own_address, program, sh, succeed,
};

const PAUSE: Duration = Duration::from_secs(2);

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        the_installed_program_and_the_present_configuration_take_over,
        a_refusal_changes_nothing,
    );
    crate::timed_tests!(suite, &[Need::Program("fio")]; nbd_clients_go_on_with_full_queues);
    crate::tests!(suite, &[Need::Root, Need::Program("openssl")]; the_key_goes_only_to_the_same_attested_configuration);
    crate::tests!(suite, &[Need::DebugBuild];
        a_device_fails_if_another_primary_has_come_between,
        a_signal_between_the_programs_stops_the_next_in_order,
        a_process_that_cannot_start_ends_the_device_and_demotes,
    );
    crate::timed_tests!(suite, &[Need::Loop, Need::DebugBuild]; a_busy_file_system_goes_on_over_loop);
    // The systemd test has a restart under ublk too.
    crate::tests!(suite, &[Need::LongRun, Need::Ublk, Need::DebugBuild]; a_busy_file_system_goes_on_over_ublk);
}

fn restart(cluster: &Cluster, node: &str) -> Ran {
    cluster.rbc(node, &["restart"])
}

/// Begins a restart of node a, and does `meanwhile` between its two processes.
fn restart_around(cluster: &mut Cluster, meanwhile: impl FnOnce(&mut Cluster)) -> String {
    let command = cluster.command("a").arg("restart").stderr(Stdio::piped()).spawn().unwrap();
    cluster.await_pause("a");
    meanwhile(cluster);
    let ended = command.wait_with_output().unwrap();
    assert!(!ended.status.success());
    String::from_utf8(ended.stderr).unwrap()
}

/// Node b becomes the primary before node a goes on.
fn come_between(cluster: &mut Cluster) {
    cluster.attach("b", &["--takeover"]).ok();
    cluster.signal("a", Signal::CONT);
}

fn the_installed_program_and_the_present_configuration_take_over() {
    let mut cluster = Cluster::create(Spec::default());
    let (link, newer) = (cluster.path("rbc"), cluster.path("newer"));
    symlink(program(), &link).unwrap();
    cluster.program = link.clone();
    let [notes, runs] = ["notes", "runs"].map(|name| cluster.path(name));
    for (name, sign) in [("RBC_ON_PROMOTE", '+'), ("RBC_ON_DEMOTE", '-')] {
        cluster.environment.insert(("a", name), format!("echo {sign} >>{notes:?}").into());
    }
    cluster.serve("b");
    cluster.attach("a", &[]).ok();
    cluster.protected("a");
    let (mut client, data) = (cluster.client("a"), vec![7; 1 << 20]);
    client.write(0, &data, false).unwrap();

    // It runs once to check, and once to take over.
    let script = format!("#!/bin/sh\necho $2 >>{runs:?}\nexec '{}' \"$@\"\n", program().display());
    fs::write(cluster.path("script"), script).unwrap();
    succeed(Command::new("install").arg(cluster.path("script")).arg(&newer));
    cluster.program = program();
    fs::remove_file(&link).and_then(|()| symlink(&newer, &link)).unwrap();
    cluster.configure("failover = 'auto'");
    // The next process has no need of the key's file.
    fs::remove_file(cluster.key_file()).unwrap();
    cluster.wait("a", "it sees the change", |it| {
        it["restart_for"] == json!(["program", "configuration"])
    });
    assert!(!restart(&cluster, "b").ok().contains("serves"));
    cluster.protected("a");
    assert!(restart(&cluster, "a").ok().contains("and serves"));
    assert_eq!(fs::read_to_string(runs).unwrap(), "check\nsucceed\n".repeat(2));
    assert_eq!(cluster.protected("a")["restart_for"], json!([]));
    cluster.wait("a", "both have the new setting", |it| it["nodes"][1]["standby"] == true);
    assert!(!cluster.log("a").contains("device_closed"));
    assert!(client.read(0, data.len() as _).unwrap() == data);
    client.flush().unwrap();

    drop(client);
    cluster.detach("a");
    assert_eq!(fs::read_to_string(notes).unwrap(), "+\n-\n");
}

fn a_refusal_changes_nothing() {
    let mut cluster = Cluster::create(Spec { settings: "timeout = 2", ..Spec::default() });
    let link = cluster.path("rbc");
    symlink(program(), &link).unwrap();
    cluster.program = link.clone();
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.program = program();
    cluster.protected("a");
    sh(&format!("cp -r {0}/ledger {0}/old-ledger", cluster.path("").display()));
    restart(&cluster, "a").ok();
    let ballot = cluster.protected("a")["ballot"].clone();
    let (mut client, mut model) = (cluster.client("a"), Model::new());
    let mut refuses = |words: &str| {
        // With its configuration broken, a command needs another to find the node.
        let mut command = cluster.command("a");
        let ran = Ran::of(command.arg("restart").env("RBC_CONFIG", cluster.path("sound.toml")));
        ran.fails(1, words);
        ran.fails(1, "runs on as before");
        model.scatter(&mut client).unwrap();
    };
    let sound = fs::read_to_string(cluster.config()).unwrap();
    fs::write(cluster.path("sound.toml"), &sound).unwrap();
    let taken = TcpListener::bind((own_address(), 0)).unwrap();
    for (text, words) in [
        (format!("{sound}\ncache = 'plenty'"), "cache"),
        (format!("{sound}\nlink = 'other'"), "`link` has changed"),
        (format!("{sound}\nmetrics = '{}'", taken.local_addr().unwrap()), "cannot listen"),
        (sound.replace("file:/", "file:/nowhere/"), "no record"),
        (sound.replace("/ledger", "/old-ledger"), "is older than"),
        (format!("{sound}\nmetrics = '{}'", cluster.addresses["a"]), "cannot listen"),
    ] {
        fs::write(cluster.config(), text).unwrap();
        refuses(words);
    }
    fs::write(cluster.config(), &sound).unwrap();

    let (disk, away) = (cluster.disk("a"), cluster.path("away"));
    fs::rename(&disk, &away).unwrap();
    refuses("the disk has changed");
    fs::rename(away, disk).unwrap();
    // A client that never says what it wants cannot be handed on.
    let silent = UnixStream::connect(cluster.socket("a")).unwrap();
    refuses("requests do not end");
    drop(silent);
    fs::remove_file(&link).unwrap();
    refuses("cannot run");
    assert_eq!(cluster.protected("a")["ballot"], ballot);
    model.check(&mut client);
}

fn nbd_clients_go_on_with_full_queues(is_timed: bool) {
    let cluster = Cluster::start(Spec::default());
    let mut fio = Command::new("fio");
    fio.current_dir(cluster.path("")).args([
        "--name=job",
        "--ioengine=nbd",
        &format!("--uri=nbd+unix:///?socket={}", cluster.socket("a").display()),
        "--rw=randwrite",
        "--bsrange=4k-32k",
        "--iodepth=64",
        "--numjobs=2",
        "--size=16M",
        "--offset_increment=16M",
        "--verify=crc32c",
        "--loops=1000000",
        "--group_reporting",
        "--output-format=json",
        "--output=report",
    ]);
    let mut fio = fio.stdout(Stdio::null()).spawn().unwrap();
    for _ in 0..4 {
        let written = cluster.protected("a")["write_index"].as_u64().unwrap();
        cluster.wait("a", "fio writes", |it| it["write_index"].as_u64() > Some(written + 500));
        restart(&cluster, "a").ok();
        assert!(fio.try_wait().unwrap().is_none());
    }
    sh(&format!("kill -INT {}", fio.id()));
    fio.wait().unwrap();
    let report = fs::read_to_string(cluster.path("report")).unwrap();
    let report: serde_json::Value =
        serde_json::from_str(&report[report.find('{').unwrap()..]).unwrap();
    let job = &report["jobs"][0];
    let longest = ["read", "write"].map(|it| job[it]["lat_ns"]["max"].as_u64().unwrap());
    let longest = Duration::from_nanos(longest[0].max(longest[1]));
    println!("the longest request took {longest:?}");
    assert_eq!(job["error"], 0);
    assert!(!is_timed || longest < PAUSE);
}

fn the_key_goes_only_to_the_same_attested_configuration() {
    let (mut cluster, _) = attested(Spec { nodes: &["a"], ..Spec::default() });
    hand_key(&mut cluster, "a");
    cluster.serve("a");
    let mut client = cluster.client("a");
    fs::remove_dir_all(cluster.path("operator")).unwrap();
    let strict = fs::read_to_string(cluster.config()).unwrap();
    for laxer in
        [&strict.replace("snp = 24", "snp = 23"), strict.split("[attestation]").next().unwrap()]
    {
        fs::write(cluster.config(), laxer).unwrap();
        let refused = restart(&cluster, "a");
        refused.fails(1, "runs on as before");
        refused.fails(1, "attested part");
    }
    fs::write(cluster.config(), strict).unwrap();
    restart(&cluster, "a").ok();
    client.flush().unwrap();
}

fn a_device_fails_if_another_primary_has_come_between() {
    let mut cluster = Cluster::create(Spec::default());
    cluster.serve("b");
    cluster.serve_until("a", Some("bequeathed"));
    cluster.protected("a");
    let (mut client, data) = (cluster.client("a"), vec![7; 1 << 20]);
    client.write(0, &data, false).unwrap();
    let said = restart_around(&mut cluster, come_between);
    assert!(said.contains("the device has failed"), "{said}");
    assert!(client.read(0, 4096).is_err());
    assert!(cluster.client("b").read(0, data.len() as _).unwrap() == data);
    assert_eq!(cluster.protected("a")["role"], "backup");
}

fn a_signal_between_the_programs_stops_the_next_in_order() {
    let mut cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    cluster.serve_until("a", Some("wiped"));
    cluster.device("a");
    let mut command = cluster.command("a").arg("restart").stdout(Stdio::null()).spawn().unwrap();
    cluster.await_pause("a");
    cluster.signal("a", Signal::HUP);
    cluster.signal("a", Signal::TERM);
    // The next program stops itself at the same step, as it ends.
    for served in [1, 2] {
        eventually("it has stopped", || {
            let is_there = cluster.times_logged("a", "event=\"serving\"") == served;
            (is_there && cluster.process_field("a", "State") == "T").then_some(())
        });
        cluster.signal("a", Signal::CONT);
    }
    cluster.reap("a");
    command.wait().unwrap();
    assert_eq!(cluster.times_logged("a", "stopped in order"), 1);
}

fn a_process_that_cannot_start_ends_the_device_and_demotes() {
    let mut cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    cluster.environment.insert(("a", "RBC_ON_DEMOTE"), "echo - >>notes".into());
    cluster.serve_until("a", Some("bequeathed"));
    let mut client = cluster.client("a");
    let said = restart_around(&mut cluster, |cluster| {
        File::options().write(true).open(cluster.disk("a")).unwrap().set_len(1 << 20).unwrap();
        cluster.signal("a", Signal::CONT);
    });
    assert!(said.contains("because the node cannot start"), "{said}");
    assert!(client.flush().is_err() && cluster.exit_code("a") != Some(0));
    assert_eq!(fs::read_to_string(cluster.path("notes")).unwrap(), "-\n");
}

fn a_busy_file_system_goes_on_over_loop(is_timed: bool) {
    goes_on("loop", is_timed);
}

fn a_busy_file_system_goes_on_over_ublk() {
    goes_on("ublk", false);
}

fn goes_on(via: &str, is_timed: bool) {
    let spec = Spec { mebibytes: 64, via: Some(via), settings: "timeout = 10", ..Spec::default() };
    let mut cluster = Cluster::start(spec);
    let device = cluster.device("a");
    sh(&format!("mkfs.ext4 -q {device}"));
    let mount = Mount::new(&device, cluster.path("mnt"));
    let (has_ended, mut files, mut longest) = (AtomicBool::new(false), 0, Duration::ZERO);
    let goes_on = || !has_ended.load(Ordering::Relaxed);
    scope(|scope| {
        scope.spawn(|| {
            while goes_on() {
                let began = Instant::now();
                write_synced(&mount.0, files % 30);
                (files, longest) = (files + 1, longest.max(began.elapsed()));
            }
        });
        // More separate requests at once than a queue holds.
        scope.spawn(|| {
            let file = File::create(mount.0.join("scattered")).unwrap();
            file.write_all_at(&vec![0; 300 * 8192], 0).and_then(|()| file.sync_all()).unwrap();
            while goes_on() {
                (0..300).for_each(|nth| file.write_all_at(&[1; 4096], nth * 8192).unwrap());
                file.sync_data().unwrap();
            }
        });
        let restarts = [(); 2].map(|()| {
            sleep(Duration::from_millis(300));
            restart(&cluster, "a")
        });
        has_ended.store(true, Ordering::Relaxed);
        restarts.into_iter().for_each(|ran| assert!(ran.ok().contains(&device)));
    });
    println!("the longest file took {longest:?}");
    assert!(!is_timed || longest < PAUSE);
    // An idle device has to be woken for its pause.
    restart(&cluster, "a").ok();
    drop(mount);
    check_file_system("ext4", &device);
    let mount = Mount::new(&device, cluster.path("mnt"));
    (0..files.min(30))
        .for_each(|nth| assert!(fs::read(mount.0.join(nth.to_string())).unwrap() == content(nth)));
    drop(mount);

    // Whatever ends it, a request fails and does not wait for ever.
    let flush = |mut disk: &File| -> io::Result<()> {
        disk.write_all(&[0; 4096]).and_then(|()| disk.sync_data())
    };
    let open = |cluster: &Cluster| File::options().write(true).open(cluster.device("a")).unwrap();
    let disk = open(&cluster);
    cluster.kill(&["a"]);
    assert!(flush(&disk).is_err());
    let ends: [fn(&mut Cluster); 2] = [|cluster| cluster.kill(&["a"]), come_between];
    for end in ends {
        cluster.serve_until("a", Some("bequeathed"));
        let disk = open(&cluster);
        cluster.protected("a");
        restart_around(&mut cluster, end);
        assert!(flush(&disk).is_err());
    }
    drop(disk);
    succeed(cluster.command("b").arg("detach"));
}
