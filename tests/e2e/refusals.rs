//! Mistakes get a message that names the cause, and change nothing.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::fs::inotify;

use crate::harness::{Cluster, Spec, Suite, eventually, sh};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_missing_disk,
        a_disk_that_is_too_small,
        a_foreign_disk,
        a_busy_disk,
        a_disk_that_is_busy_for_a_moment_is_awaited,
        a_wrong_key,
        a_taken_port,
        a_taken_socket_path,
        an_unknown_node_or_a_lost_record,
        another_volumes_node_cannot_connect,
    );
}

/// Both ways of starting refuse, and leave the disk and the ledger as they were.
#[track_caller]
fn refused(cluster: &Cluster, code: i32, message: &str) {
    let (disk, ledger) = (cluster.disk("a"), cluster.path("ledger"));
    let state = || (fs::read(&disk).ok(), sh(&format!("ls -R {}", ledger.display())));
    let before = state();
    cluster.attach("a", &[]).fails(code, message);
    cluster.rbc("a", &["serve", "a.img", "--via", "nbd:a.sock"]).fails(code, message);
    assert!(before == state());
    cluster.rbc("a", &["status"]).fails(1, "is not running");
}

fn a_missing_disk() {
    let cluster = Cluster::create(Spec::default());
    fs::remove_file(cluster.disk("a")).unwrap();
    refused(&cluster, 1, "a.img: it does not exist");
}

fn a_disk_that_is_too_small() {
    let cluster = Cluster::create(Spec::default());
    for size in [0, 64 << 20] {
        File::create(cluster.disk("a")).unwrap().set_len(size).unwrap();
        refused(&cluster, 1, "it is too small");
    }
}

fn a_foreign_disk() {
    let cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    File::options()
        .write(true)
        .open(cluster.disk("a"))
        .unwrap()
        .write_all_at(b"precious", 1080)
        .unwrap();
    refused(&cluster, 1, "it is not blank");

    let mut other = Cluster::start(Spec { nodes: &["a"], ..Spec::default() });
    other.stop("a");
    fs::copy(other.disk("a"), cluster.disk("a")).unwrap();
    refused(&cluster, 1, "another rbc volume");
    cluster.attach("a", &["--overwrite"]).ok();
}

fn a_disk_that_is_busy_for_a_moment_is_awaited() {
    let mut cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    let holder = std::fs::File::open(cluster.disk("a")).unwrap();
    holder.lock().unwrap();
    // Each try opens the disk and closes it again.
    let closes =
        inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC).unwrap();
    inotify::add_watch(&closes, cluster.disk("a"), inotify::WatchFlags::CLOSE_WRITE).unwrap();
    cluster.serve_until("a", None);
    for _ in 0..2 {
        eventually("it tries the disk", || rustix::io::read(&closes, &mut [0; 256]).ok());
    }
    holder.unlock().unwrap();
    cluster.protected("a");
}

fn a_busy_disk() {
    let mut cluster = Cluster::create(Spec::default());
    cluster.serve("b");
    fs::remove_file(cluster.disk("a")).unwrap();
    std::os::unix::fs::symlink(cluster.disk("b"), cluster.disk("a")).unwrap();
    refused(&cluster, 1, "it is busy");
    cluster.rbc("b", &["serve", "b.img"]).fails(1, "already running");
}

fn a_wrong_key() {
    let cluster = Cluster::create(Spec::default());
    let key = cluster.key_file();
    fs::write(&key, "ab".repeat(32)).unwrap();
    refused(&cluster, 2, "is the wrong key");
    fs::write(&key, "short").unwrap();
    refused(&cluster, 2, "is not 64 hex digits");
    fs::remove_file(&key).unwrap();
    refused(&cluster, 2, "cannot be read");
}

fn a_taken_port() {
    let cluster = Cluster::create(Spec::default());
    let _taken = std::net::TcpListener::bind(&cluster.addresses["a"]).unwrap();
    refused(
        &cluster,
        1,
        &format!("cannot listen on {}: Address already in use", cluster.addresses["a"]),
    );
}

fn a_taken_socket_path() {
    let cluster = Cluster::create(Spec::default());
    fs::write(cluster.socket("a"), "precious").unwrap();
    refused(&cluster, 1, "not a socket");
    assert_eq!(fs::read(cluster.socket("a")).unwrap(), b"precious");
}

fn an_unknown_node_or_a_lost_record() {
    let cluster = Cluster::create(Spec::default());
    cluster.rbc("z", &["attach", "a.img"]).fails(2, "the volume has no node \"z\"");
    cluster.attach("b", &[]).fails(4, "node \"a\" is the primary");
    cluster.rbc("b", &["status"]).fails(1, "is not running");
    fs::remove_dir_all(cluster.path("ledger").join(&cluster.volume)).unwrap();
    refused(&cluster, 2, "no record of this volume");
}

fn another_volumes_node_cannot_connect() {
    let (mut cluster, mut other) =
        (Cluster::create(Spec::default()), Cluster::create(Spec::default()));
    other.configure(&format!("listen = \"{}\"", cluster.addresses["b"]));
    other.serve("b");
    cluster.serve("a");
    let status = cluster.state("a", "degraded");
    assert!(status["reason"].as_str().unwrap().contains("certificate"), "{status}");
    assert_eq!(other.status("b")["write_index"], 0);
}
