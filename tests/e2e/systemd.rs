//! The package and its unit.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Instant;

use crate::harness::{Cluster, Need, PATIENCE, Spec, Suite, program, scale, sh, source, succeed};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; a_backup_is_ready_when_it_runs_and_a_primary_with_its_device);
    crate::tests!(suite, &[Need::Program("systemd-escape")]; setup_replaces_its_own_units_and_no_others);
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

fn setup_replaces_its_own_units_and_no_others() {
    let cluster = Cluster::create(Spec { name: Some("my-db"), ..Spec::default() });
    let setup = |mount: &str, service: &str| {
        cluster.rbc("a", &["setup", "--root", "root", "--mount", mount, "--service", service])
    };
    let units = cluster.path("root/etc/systemd/system");
    let listed = || {
        let found = sh(&format!("find {} -type f -printf %P\\n", units.display()));
        BTreeSet::from_iter(found.lines().map(str::to_owned))
    };
    setup("/srv/old", "old").ok();
    setup("/srv//100% a-b/", "db@15-main").ok();
    let written = listed();
    let mount = r"srv-100\x25\x20a\x2db.mount";
    assert_eq!(
        Vec::from_iter(&written),
        [
            "db@15-main.service.d/rbc-my-db.conf",
            r"dev-rbc-my\x2ddb.device.d/rbc-my-db.conf",
            "rbc-primary@my-db.target",
            "rbc@my-db.service.d/rbc-my-db.conf",
            mount
        ]
    );
    assert!(fs::read_to_string(units.join(mount)).unwrap().contains("\nWhere=/srv/100%% a-b\n"));

    fs::write(cluster.path("root/etc/fstab"), "/dev/rbc/my-db /srv/a\\040b ext4 nofail 0 0\n")
        .unwrap();
    setup("/srv/a b", "db").fails(2, "is in /etc/fstab");
    setup("srv", "db").fails(2, "absolute");
    setup("/srv/a\nExecStart=", "db").fails(2, "cannot hold");
    for service in ["db@", "../db", "a b", "db.socket"] {
        setup("/srv/new", service).fails(2, "is not a service");
    }
    setup("/srv/new", "rbc@my-db").fails(2, "leave it out");
    assert_eq!(listed(), written);
    let drop_in = units.join("db@15-main.service.d/rbc-my-db.conf");
    fs::copy(&drop_in, drop_in.with_file_name("mine.conf")).unwrap();
    std::os::unix::fs::symlink("db@15-main.service.d", units.join("alias.service.d")).unwrap();
    for service in ["db@15-main", "alias"] {
        setup("/srv/100% a-b", service).ok();
        assert_eq!(listed().len(), written.len() + 1);
    }
    fs::write(units.join("srv-other.mount"), "[Mount]\n").unwrap();
    setup("/srv/other", "db").fails(2, "is not from `rbc setup`");
}

fn the_package_serves_a_database_through_stops_and_crashes(is_timed: bool) {
    assert!(source("target/tools/lvm").exists(), "LVM is missing; run scripts/setup test");
    let folder = tempfile::tempdir().unwrap();
    let mut build = Command::new(source("scripts/package"));
    let package = succeed(build.arg(program()).arg(folder.path()));
    File::create(folder.path().join("disk")).unwrap().set_len(140 << 20).unwrap();
    let mut vm = Command::new("timeout");
    vm.current_dir(folder.path()).arg("1500").arg(source("tests/vm/run-in-vm"));
    vm.args(["--disk", "disk", "--"]).arg(source("tests/vm/systemd-test")).arg(package.trim());
    let option = if is_timed { Some("--timed") } else { (scale(0, 1) == 1).then_some("--cut-off") };
    print!("{}", succeed(vm.args(option)));
}
