//! Real file systems on kernel devices.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::harness::{
    Cluster, LoopDisk, Mount, Need, PATIENCE, Ran, Signal, Spec, Suite, block_on,
    check_file_system, eventually, sh,
};

pub(crate) fn add(suite: &mut Suite) {
    for (via, need) in [("loop", Need::Loop), ("ublk", Need::Ublk)] {
        for (kind, mkfs) in [("ext4", "mkfs.ext4"), ("xfs", "mkfs.xfs")] {
            let name = format!("{via}::{kind}_survives_kill_9_and_rollback");
            let mut needs = vec![need, Need::Program(mkfs)];
            // Each boots a VM, and the systemd test has kill -9 under ublk too.
            if via == "ublk" {
                needs.insert(0, Need::LongRun);
            }
            suite.add(module_path!(), &name, &needs, move || survives(via, kind));
        }
        suite.add(
            module_path!(),
            &format!("{via}::the_device_behaves_as_a_disk"),
            &[need],
            move || behaves(via),
        );
    }
    crate::tests!(suite, &[Need::Loop]; a_block_device_can_be_the_disk_unless_it_is_mounted);
}

pub(crate) fn content(nth: usize) -> Vec<u8> {
    let mut bytes = vec![0; nth * 9973];
    fastrand::Rng::with_seed(nth as u64).fill(&mut bytes);
    bytes
}

pub(crate) fn write_synced(folder: &Path, nth: usize) {
    let mut file = File::create(folder.join("new")).unwrap();
    file.write_all(&content(nth)).and_then(|()| file.sync_all()).unwrap();
    fs::rename(folder.join("new"), folder.join(nth.to_string())).unwrap();
    File::open(folder).unwrap().sync_all().unwrap();
}

fn survives(via: &str, kind: &str) {
    let mut cluster = Cluster::create(Spec { mebibytes: 320, via: Some(via), ..Spec::default() });
    cluster.serve("b");
    let device = cluster.attach("a", &[]).ok().trim_end().to_owned();
    assert!(device.starts_with(&format!("/dev/{via}")), "{device}");
    cluster.protected("a");
    sh(&format!("mkfs.{kind} -q {device}"));
    let link = format!("/dev/rbc/{}", cluster.volume);
    let mount = Mount::new(&link, cluster.path("mnt"));
    (0..10).for_each(|nth| write_synced(&mount.0, nth));
    cluster.snapshot("a", "old");
    (10..30).for_each(|nth| write_synced(&mount.0, nth));
    fs::write(mount.0.join("unsynced"), content(40)).unwrap();
    cluster.rbc("a", &["detach"]).fails(1, "mounted");

    cluster.kill(&["a"]);
    cluster.restore("a", "old");
    // The old device is still mounted, and must not come back to life (R7).
    let device = cluster.attach("a", &[]).ok().trim_end().to_owned();
    let late = File::create(mount.0.join("late"))
        .and_then(|mut file| file.write_all(&content(1)).and_then(|()| file.sync_all()));
    assert!(late.is_err());
    drop(mount);

    let mount = Mount::new(&link, cluster.path("mnt"));
    (0..30).for_each(|nth| {
        assert!(fs::read(mount.0.join(nth.to_string())).unwrap() == content(nth), "file {nth}")
    });
    sh(&format!("fstrim {}", mount.0.display()));
    drop(mount);
    check_file_system(kind, &device);
    cluster.detach("a");
    assert!(Path::new(&link).symlink_metadata().is_err());
}

fn exists(device: &str) -> bool {
    let name = device.trim_start_matches("/dev/");
    let paths = [
        format!("/sys/block/{name}/loop/backing_file"),
        format!("/sys/class/ublk-char/{}", name.replace("ublkb", "ublkc")),
    ];
    paths.iter().any(|path| Path::new(path).exists())
}

fn behaves(via: &str) {
    let [mut own, other] =
        [(); 2].map(|()| Cluster::start(Spec { nodes: &["a"], via: Some(via), ..Spec::default() }));
    let (device, bystander) = (own.device("a"), other.device("a"));
    let queue = |setting| {
        fs::read_to_string(format!("/sys/block/{}/queue/{setting}", &device[5..]))
            .unwrap()
            .trim()
            .to_owned()
    };
    assert_eq!(
        (queue("logical_block_size"), queue("write_cache")),
        ("4096".into(), "write back".into())
    );
    if via == "ublk" {
        let queues = fs::read_dir(format!("/sys/block/{}/mq", &device[5..])).unwrap().count();
        assert_eq!(
            (queue("fua"), queues),
            ("1".into(), std::thread::available_parallelism().unwrap().get())
        );
    }
    let open = |device: &str| {
        File::options()
            .read(true)
            .write(true)
            .custom_flags(rustix::fs::OFlags::DSYNC.bits() as i32)
            .open(device)
            .unwrap()
    };
    let file = open(&device);
    own.rbc("a", &["detach"]).fails(1, "is open in process");
    own.signal("a", Signal::STOP);
    own.await_pause("a");
    own.signal("a", Signal::CONT);
    // Each write is a flush too, and none may be left waiting for another.
    std::thread::scope(|scope| {
        for nth in 0..8 {
            let file = &file;
            scope.spawn(move || {
                (0..4).for_each(|_| file.write_all_at(&[3; 4096], nth * 4096).unwrap())
            });
        }
    });
    file.write_all_at(&[1; 4 << 20], 0).unwrap();
    sh(&format!("blkdiscard --force --offset 1M --length 1M {device}"));
    sh(&format!("blkdiscard --force --zeroout --offset 2M --length 1M {device}"));
    file.sync_all().unwrap();
    drop(file);

    // A restart that has no device to make shows that the leftover one goes, and no other.
    // Another test may take the device's number. The file's folder no longer shows once it is unmounted.
    let backing = format!("/sys/block/{}/loop/backing_file", device.trim_start_matches("/dev/"));
    let file = || Some(Path::new(&fs::read_to_string(&backing).ok()?).file_name()?.to_owned());
    let own_file = file();
    let is_own = |device: &str| exists(device) && file() == own_file;
    own.kill(&["a"]);
    assert!(is_own(&device));
    own.snapshot("a", "true");
    own.blank("a");
    own.attach("a", &[]).fails(3, "freshness");
    assert!(!is_own(&device) && !Path::new("/dev/rbc").join(&own.volume).is_symlink());
    open(&bystander).write_all_at(&[2; 4096], 0).unwrap();

    own.detach("a");
    own.restore("a", "true");
    let mut data = vec![9; 4 << 20];
    open(own.attach("a", &[]).ok().trim_end()).read_exact_at(&mut data, 0).unwrap();
    assert!(data == [[1; 1 << 20], [0; 1 << 20], [0; 1 << 20], [1; 1 << 20]].concat());
    if via == "ublk" {
        a_creation_that_hangs_leaves_nothing();
        own.detach("a");
        without_ublks_folder_the_error_is_true_and_auto_takes_loop(&own);
    }
}

/// The kernel reads a new ublk device before it lets anyone else at it.
fn a_creation_that_hangs_leaves_nothing() {
    let devices = || fs::read_dir("/sys/class/ublk-char").unwrap().count();
    let (before, began, folder) = (devices(), Instant::now(), tempfile::tempdir().unwrap());
    let trial = rbc_daemon::try_device(&rbc_daemon::Via::Ublk, folder.path(), Duration::MAX);
    assert_eq!(block_on(trial).unwrap_err().kind(), std::io::ErrorKind::TimedOut);
    assert!(began.elapsed() < PATIENCE);
    eventually("the device is gone", || (devices() <= before).then_some(()));
}

fn without_ublks_folder_the_error_is_true_and_auto_takes_loop(cluster: &Cluster) {
    let attach = |via: &str| {
        let (rbc, mut command) = (cluster.command("a"), Command::new("unshare"));
        let script = r#"mount -t tmpfs -o ro,mode=755 tmpfs /run/ublksrvd && exec "$@""#;
        command.args(["--mount", "sh", "-c", script, "sh"]).arg(rbc.get_program());
        command.envs(rbc.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Ran::of(command.args(["attach", "--via", via]).arg(cluster.disk("a")))
    };
    attach("ublk").fails(1, "cannot write in /run/ublksrvd: Read-only file system");
    cluster.rbc("a", &["detach"]).ok();
    assert!(attach("auto").ok().starts_with("/dev/loop"));
    cluster.await_log("a", "because ublk has failed: cannot write in /run/ublksrvd", 1);
}

fn a_block_device_can_be_the_disk_unless_it_is_mounted() {
    let mut cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    let image = cluster.snapshot("a", "image");
    let disk = LoopDisk::over(&image);
    cluster.rbc("a", &["serve", "a.image"]).fails(1, "busy");
    fs::remove_file(cluster.disk("a")).unwrap();
    std::os::unix::fs::symlink(&disk.0, cluster.disk("a")).unwrap();
    sh(&format!("mkfs.ext4 -q {}", disk.0));
    let mount = Mount::new(&disk.0, cluster.path("mnt"));
    cluster.attach("a", &["--overwrite"]).fails(1, "busy");
    drop(mount);
    cluster.attach("a", &[]).fails(1, "foreign");
    cluster.attach("a", &["--overwrite"]).ok();
    let mut model = crate::harness::Model::new();
    model.fill(&mut cluster.client("a"));
    cluster.detach("a");
    cluster.attach("a", &[]).ok();
    model.check(&mut cluster.client("a"));
}
