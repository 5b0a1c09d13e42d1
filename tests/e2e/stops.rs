//! What an orderly stop keeps, and what a client is told after a crash.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

use rbc_nbd::NbdClient;

use crate::harness::{
    Cluster, Fault, FaultyDisk, LoopDisk, Model, Mount, Need, PATIENCE, Signal, Spec, Suite,
    eventually, sh,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Loop];
        unsynced_files_survive_sigterm_on_loop,
        unsynced_files_survive_sigterm_on_a_stacked_device,
        a_write_back_that_cannot_end_is_loud_and_the_mark_is_still_written,
        a_stop_that_would_cost_a_consent_is_refused,
    );
    crate::tests!(suite, &[Need::Ublk]; on_ublk_unsynced_files_survive_sigterm_and_no_planted_link_is_followed);
    crate::tests!(suite, &[]; a_client_comes_back_only_if_its_writes_are_still_there);
    crate::tests!(suite, &[Need::Program("qemu-io")]; qemu_gets_errors_after_a_crash_has_dropped_its_write);
}

fn leave_unsynced_files(cluster: &Cluster) -> Mount {
    let device = cluster.device("a");
    sh(&format!("mkfs.ext4 -q {device}"));
    let mount = Mount::new(&device, cluster.path("mnt"));
    (0..20).for_each(|nth| fs::write(mount.0.join(nth.to_string()), [nth; 9000]).unwrap());
    mount
}

fn unsynced_files_survive_sigterm(mut cluster: Cluster) {
    let mount = leave_unsynced_files(&cluster);
    cluster.stop("a");
    drop(mount);
    cluster.serve("a");
    let mount = Mount::new(cluster.device("a"), cluster.path("mnt"));
    (0..20)
        .for_each(|nth| assert!(fs::read(mount.0.join(nth.to_string())).unwrap() == [nth; 9000]));
}

fn unsynced_files_survive_sigterm_on_loop() {
    unsynced_files_survive_sigterm(Cluster::start(Spec { via: Some("loop"), ..Spec::default() }));
}

fn unsynced_files_survive_sigterm_on_a_stacked_device() {
    let mut cluster = Cluster::start(Spec { via: Some("loop"), ..Spec::default() });
    let upper = LoopDisk::over(cluster.device("a").as_ref());
    sh(&format!("mkfs.ext4 -q {}", upper.0));
    let mount = Mount::new(&upper.0, cluster.path("mnt"));
    fs::write(mount.0.join("file"), "unsynced").unwrap();
    cluster.stop("a");
    drop((mount, upper));
    cluster.serve("a");
    let upper = LoopDisk::over(cluster.device("a").as_ref());
    let mount = Mount::new(&upper.0, cluster.path("mnt"));
    assert_eq!(fs::read_to_string(mount.0.join("file")).unwrap(), "unsynced");
}

/// Two tests in one, because each boot of the VM takes long.
fn on_ublk_unsynced_files_survive_sigterm_and_no_planted_link_is_followed() {
    let mut cluster = Cluster::create(Spec { nodes: &["a"], via: Some("ublk"), ..Spec::default() });
    let (notes, victim) = (Path::new("/run/ublksrvd"), cluster.path("victim"));
    fs::write(&victim, "precious").unwrap();
    fs::create_dir_all(notes).unwrap();
    fs::set_permissions(notes, fs::Permissions::from_mode(0o777)).unwrap();
    (0..64).for_each(|id| drop(symlink(&victim, notes.join(format!("{id:04}.json")))));
    cluster.serve("a");
    cluster.device("a");
    assert_eq!(fs::read_to_string(&victim).unwrap(), "precious");
    assert_eq!(notes.metadata().unwrap().mode() & 0o777, 0o755);
    unsynced_files_survive_sigterm(cluster);
}

fn a_write_back_that_cannot_end_is_loud_and_the_mark_is_still_written() {
    let mut cluster = Cluster::start(Spec { via: Some("loop"), ..Spec::default() });
    let mount = leave_unsynced_files(&cluster);
    // With its only backup and the ledger gone, the volume stays replicated and cannot flush.
    cluster.without_ledger(|cluster| {
        cluster.kill(&["b"]);
        cluster.signal("a", Signal::TERM);
        assert_eq!(cluster.exit_code("a"), Some(1));
        assert!(cluster.log("a").contains("The kernel did not write it back: that took over 45 s"));
        drop(mount);
    });
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
}

/// The backup has crashed, so only the memory of the primary, whose disk has failed, proves its disk.
fn a_stop_that_would_cost_a_consent_is_refused() {
    let mut cluster = Cluster::create(Spec { settings: "timeout = 60", ..Spec::default() });
    let disk = FaultyDisk::over(&cluster.disk("a"));
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    disk.set(Fault::NoSpace);
    cluster.rbc("a", &["scrub"]).fails(1, "the disk failed");
    assert_eq!(cluster.state("a", "failed")["stop_needs_consent"], false);
    cluster.rbc("b", &["scrub"]).ok();
    cluster.kill(&["b"]);
    cluster.serve("b");

    assert!(cluster.rbc("a", &["status"]).ok().contains("Do NOT reboot"));
    cluster.rbc("a", &["detach"]).fails(1, "need your consent");
    cluster.attach("b", &["--takeover"]).ok();
    model.check(&mut cluster.client("b"));
    cluster.detach("a");
}

/// Has a alone acknowledge `write`, and then lose it in a crash.
fn drop_a_write(cluster: &mut Cluster, write: impl FnOnce()) {
    cluster.stop("b");
    cluster.wait("a", "it is anchored", |status| status["anchored"] == true);
    cluster.client("a").flush().unwrap();
    cluster.snapshot("a", "before");
    write();
    cluster.kill(&["a"]);
    cluster.restore("a", "before");
    cluster.serve("a");
    cluster.device("a");
}

fn a_client_comes_back_only_if_its_writes_are_still_there() {
    let mut cluster = Cluster::start(Spec::default());
    let socket = cluster.socket("a");
    let this_process = || NbdClient::connect(&socket, PATIENCE).unwrap();
    let mut client = this_process();
    client.write(0, &[1; 4096], false).and_then(|()| client.flush()).unwrap();
    for is_orderly in [false, true] {
        if is_orderly {
            // As in an upgrade. The unflushed write is then two ballots old.
            cluster.stop("b");
            cluster.serve("b");
            cluster.protected("a");
            cluster.stop("a")
        } else {
            cluster.kill(&["a"])
        }
        cluster.serve("a");
        cluster.protected("a");
        let mut client = this_process();
        assert_eq!(client.read(0, 4096).unwrap(), [1; 4096]);
        client.write(4096, &[2; 4096], false).unwrap();
    }

    drop_a_write(&mut cluster, || this_process().write(0, &[3; 4096], false).unwrap());
    for _ in 0..2 {
        assert_eq!(cluster.client("a").read(0, 4096).unwrap(), [1; 4096]);
        assert_eq!(this_process().flush().unwrap_err().raw_os_error(), Some(5));
        this_process().read(0, 4096).unwrap_err();
        cluster.stop("a");
        cluster.serve("a");
        cluster.device("a");
    }
    assert!(cluster.log("a").contains("restart that client"));
}

fn qemu_gets_errors_after_a_crash_has_dropped_its_write() {
    let mut cluster = Cluster::start(Spec::default());
    let mut qemu = Command::new("timeout");
    qemu.args(["90", "qemu-io", "--format=raw", "--cache=writeback"]);
    qemu.arg(format!("nbd+unix:///?socket={}", cluster.socket("a").display()));
    let mut qemu = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut commands, mut lines) =
        (qemu.stdin.take().unwrap(), BufReader::new(qemu.stdout.take().unwrap()).lines());
    let mut run = |command: &str| {
        writeln!(commands, "{command}").unwrap();
        lines
            .by_ref()
            .map(Result::unwrap)
            .find(|line| line.contains("offset") || line.contains("failed"))
            .unwrap()
    };
    drop_a_write(&mut cluster, || assert!(run("write -P 7 0 4k").contains("wrote")));
    eventually("qemu has come back", || {
        let said = run("write -f -P 8 4k 4k");
        assert!(said.contains("failed"), "{said}");
        cluster.log("a").contains("restart that client").then_some(())
    });
    drop(commands);
    qemu.wait().unwrap();
}
