//! The package and its unit.

use std::fs::File;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Instant;

use crate::harness::{Cluster, Need, PATIENCE, Spec, Suite, scale, source, succeed};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; a_backup_is_ready_when_it_runs_and_a_primary_with_its_device);
    crate::timed_tests!(suite, &[Need::Vm, Need::Program("udevadm"), Need::Program("systemctl")];
        the_package_serves_a_database_through_stops_and_crashes,
    );
}

fn a_backup_is_ready_when_it_runs_and_a_primary_with_its_device() {
    let mut cluster = Cluster::start(Spec::default());
    cluster.kill(&["a", "b"]);
    let [a, b] = ["a", "b"].map(|node| {
        let path = cluster.path(&format!("{node}.notify"));
        cluster.environment.insert((node, "NOTIFY_SOCKET"), path.clone().into());
        let socket = UnixDatagram::bind(path).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        cluster.serve(node);
        socket
    });
    // Returns all that was said up to then.
    let hears = |socket: &UnixDatagram, text: &str| {
        let (mut said, mut buffer) = (String::new(), [0; 4096]);
        let deadline = Instant::now() + PATIENCE;
        while !said.contains(text) {
            assert!(Instant::now() < deadline, "no {text:?} in {said}");
            let length = socket.recv(&mut buffer).unwrap();
            said += str::from_utf8(&buffer[..length]).unwrap();
        }
        said
    };
    hears(&b, "READY=1");
    let closed = hears(&a, "STATUS=primary, needs-consent");
    assert!(closed.contains("EXTEND_TIMEOUT_USEC=") && !closed.contains("READY=1"), "{closed}");
    cluster.consent("a");
    assert!(hears(&a, "READY=1").contains(", serving "));
    cluster.stop("a");
    hears(&a, "STOPPING=1");
}

fn the_package_serves_a_database_through_stops_and_crashes(is_timed: bool) {
    assert!(source("target/tools/lvm").exists(), "LVM is missing; run scripts/setup test");
    let folder = tempfile::tempdir().unwrap();
    let mut build = Command::new(source("scripts/package"));
    let package = succeed(build.arg(env!("CARGO_BIN_EXE_rbc")).arg(folder.path()));
    File::create(folder.path().join("disk")).unwrap().set_len(140 << 20).unwrap();
    let mut vm = Command::new("timeout");
    vm.current_dir(folder.path()).arg("1500").arg(source("tests/vm/run-in-vm"));
    vm.args(["--disk", "disk", "--"]).arg(source("tests/vm/systemd-test")).arg(package.trim());
    let option = if is_timed { Some("--timed") } else { (scale(0, 1) == 1).then_some("--cut-off") };
    print!("{}", succeed(vm.args(option)));
}
