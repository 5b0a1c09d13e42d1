//! Volumes with 512-byte sectors, and the disks that need them.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};

use rbc_types::BLOCK;

use crate::harness::repo::{Repo, contents, noise};
use crate::harness::tamper::{home, scribble};
use crate::harness::{
    Cluster, LoopDisk, Mount, Need, Ran, Spec, Suite, check_file_system, eventually, record, sh,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        any_run_of_sectors_is_written_read_and_discarded,
        writers_of_neighbouring_sectors_undo_nothing,
        part_of_a_damaged_block_cannot_be_written,
        the_size_outlives_a_takeover_a_restore_and_the_record,
    );
    crate::tests!(suite, &[Need::Loop, Need::Program("mkfs.xfs"), Need::Program("sfdisk")];
        disks_that_need_them_import_and_mount,
    );
    crate::tests!(suite, &[Need::LongRun, Need::Ublk, Need::Program("nbd-client")]; ublk_and_the_kernels_nbd_client_have_them);
}

fn small(nodes: &'static [&'static str]) -> Spec<'static> {
    Spec { nodes, init: &["--sector-size", "512"], ..Spec::default() }
}

fn any_run_of_sectors_is_written_read_and_discarded() {
    let cluster = Cluster::start(Spec { mebibytes: 40, ..small(&["a"]) });
    let (mut client, mut rng) = (cluster.client("a"), fastrand::Rng::with_seed(1));
    // The largest request, in one block more than it has.
    let mut image = [vec![0; 512], noise(0, 32 << 20), vec![0; (8 << 20) - 512]].concat();
    client.write(512, &image[512..][..32 << 20], false).unwrap();
    assert!(client.read(1024, 32 << 20).unwrap() == image[1024..][..32 << 20]);
    for seed in 0..600 {
        let (at, length) = (512 * rng.usize(..100), 512 * rng.usize(1..30));
        let part = &mut image[at..at + length];
        match rng.u8(..3) {
            0 => assert!(client.read(at as u64, length as u32).unwrap() == part),
            1 => client.trim(at as u64, length as u32).map(|()| part.fill(0)).unwrap(),
            _ => {
                part.copy_from_slice(&noise(seed, length));
                client.write(at as u64, part, seed % 9 == 0).unwrap();
            }
        }
    }
    for (at, length, errno) in [(100, 512, 22), (512, 100, 22), ((40 << 20) - 512, 1024, 28)] {
        let refused = client.write(at, &vec![1; length], false).unwrap_err();
        assert_eq!(refused.raw_os_error(), Some(errno));
    }
    assert!(contents(&mut client) == image);
}

fn writers_of_neighbouring_sectors_undo_nothing() {
    let cluster = Cluster::start(small(&["a"]));
    std::thread::scope(|scope| {
        for at in [0, 512, 2048, 3584] {
            let mut client = cluster.client("a");
            scope.spawn(move || {
                for data in (0..300).map(|seed| noise(seed + at, 512)) {
                    client.write(at, &data, false).unwrap();
                    assert!(client.read(at, 512).unwrap() == data, "the write at {at} is undone");
                }
            });
        }
    });
}

fn part_of_a_damaged_block_cannot_be_written() {
    let cluster = Cluster::start(small(&["a"]));
    let (mut client, data) = (cluster.client("a"), noise(1, 2 * BLOCK));
    client.write(0, &data, true).unwrap();
    cluster.rbc("a", &["scrub"]).ok();
    scribble(&cluster, "a", home(1), BLOCK);
    assert_eq!(client.write(3584, &[1; 1024], false).unwrap_err().raw_os_error(), Some(5));
    assert_eq!(client.trim(4096, 512).unwrap_err().raw_os_error(), Some(5));
    assert!(client.read(0, 4096).unwrap() == data[..BLOCK] && client.read(7680, 512).is_err());
    client.write(4096, &[2; BLOCK], false).unwrap();
    client.write(4096, &[3; 512], false).unwrap();
}

fn the_size_outlives_a_takeover_a_restore_and_the_record() {
    let mut cluster = Cluster::start(small(&["a", "b"]));
    assert_eq!(record::features(&cluster), ["sectors"]);
    cluster.client("a").write(512, &[1; 512], true).unwrap();
    cluster.attach("b", &["--takeover"]).ok();
    assert_eq!(cluster.client("b").read(512, 512).unwrap(), [1; 512]);
    let (repo, copy) = (Repo::new(), Cluster::start(small(&["a"])));
    let id = repo.create(&cluster, "b");
    Ran::of(&mut repo.restore(&cluster, &copy, &id)).ok();
    assert_eq!(copy.client("a").read(512, 512).unwrap(), [1; 512]);

    ["b", "a"].iter().for_each(|node| cluster.stop(node));
    record::remove(&cluster);
    ["a", "b"].iter().for_each(|node| drop(cluster.serve_closed(node)));
    assert_eq!(cluster.outage("b", "--sector-size 4096")["founding"]["sector_size"], 4096);
    assert_eq!(cluster.accept("b", "")["founding"]["sector_size"], 512);
    assert_eq!(cluster.client("b").read(512, 512).unwrap(), [1; 512]);
}

fn queue(device: &str, setting: &str) -> String {
    fs::read_to_string(format!("/sys/block/{}/queue/{setting}", &device[5..])).unwrap()
}

/// Its one partition begins inside a block.
fn write_gpt(disk: &str) {
    let mut sfdisk = Command::new("sfdisk");
    let sfdisk = sfdisk.args(["-q", "--no-reread", "--no-tell-kernel", disk]);
    let mut sfdisk = sfdisk.stdin(Stdio::piped()).spawn().unwrap();
    sfdisk.stdin.take().unwrap().write_all(b"label: gpt\nfirst-lba: 34\n63,,\n").unwrap();
    assert!(sfdisk.wait().unwrap().success());
}

fn disks_that_need_them_import_and_mount() {
    let spec = |init| Spec { mebibytes: 320, via: Some("loop"), init, ..small(&["a"]) };
    let (large, folder) = (Cluster::start(spec(&[])), tempfile::tempdir().unwrap());
    for (kind, options, what, partition) in [
        ("xfs", "-s size=512", "xfs file system", ""),
        ("ext4", "-b 1024", "ext4 file system", ""),
        ("ext4", "-b 4096", "gpt partition table", "p1"),
    ] {
        let image = folder.path().join("image");
        File::create(&image)
            .unwrap()
            .set_len(if kind == "xfs" { 300 << 20 } else { 40 << 20 })
            .unwrap();
        let disk = LoopDisk::over(&image);
        if !partition.is_empty() {
            write_gpt(&disk.0);
        }
        let inside = |device: &str| {
            let inside = format!("{device}{partition}");
            // Not every kernel reads partition tables itself.
            if fs::metadata(&inside).is_err() {
                sh(&format!("partx --add {device}"));
            }
            inside
        };
        sh(&format!("mkfs.{kind} -q {options} {}", inside(&disk.0)));
        let mount = Mount::new(inside(&disk.0), folder.path().join("mnt"));
        fs::write(mount.0.join("old"), noise(1, 70_001)).unwrap();
        large.rbc("a", &["import", &disk.0]).fails(2, "in use");
        drop(mount);
        let need = format!("{what} needs 512-byte sectors");
        large.rbc("a", &["import", image.to_str().unwrap()]).fails(2, &need);

        let cluster = Cluster::start(spec(&["--sector-size=512"]));
        cluster.rbc("a", &["import", &disk.0]).fails(0, &need);
        if !partition.is_empty() {
            sh(&format!("partx --delete {}", disk.0));
        }
        let device = cluster.device("a");
        assert_eq!(queue(&device, "logical_block_size"), "512\n");
        for (read, written) in [("old", "new"), ("new", "newer")] {
            let mount = Mount::new(inside(&device), folder.path().join("mnt"));
            assert!(fs::read(mount.0.join(read)).unwrap() == noise(1, 70_001), "{what}");
            fs::write(mount.0.join(written), noise(1, 70_001)).unwrap();
            sh(&format!("fstrim {}", mount.0.display()));
        }
        check_file_system(kind, &inside(&device));
    }
}

fn ublk_and_the_kernels_nbd_client_have_them() {
    let mut cluster = Cluster::start(Spec { via: Some("ublk"), ..small(&["a"]) });
    let image = cluster.path("image");
    File::create(&image).unwrap().set_len(8 << 20).unwrap();
    write_gpt(image.to_str().unwrap());
    cluster.rbc("a", &["import", "image"]).ok();
    let device = cluster.device("a");
    let partition = format!("{device}p1");
    eventually("the kernel has found the partition", || fs::metadata(&partition).ok());
    let sizes = ["logical", "physical"].map(|it| queue(&device, &format!("{it}_block_size")));
    assert_eq!(sizes, ["512\n", "4096\n"]);
    sh(&format!("mkfs.ext4 -q -b 1024 {partition}"));
    let mount = Mount::new(&partition, cluster.path("mnt"));
    fs::write(mount.0.join("file"), noise(1, 70_001)).unwrap();
    drop(mount);
    cluster.detach("a");

    let socket = cluster.socket("a").display().to_string();
    cluster.rbc("a", &["attach", "a.img", "--via", &format!("nbd:{socket}")]).ok();
    sh("modprobe nbd");
    let connected = sh(&format!("nbd-client -unix {socket}"));
    let device = connected.split_whitespace().find(|word| word.starts_with("/dev/")).unwrap();
    assert_eq!(queue(device, "logical_block_size"), "512\n");
    let partition = format!("{device}p1");
    sh(&format!("blockdev --rereadpt {device}"));
    let mount = Mount::new(&partition, cluster.path("mnt"));
    assert!(fs::read(mount.0.join("file")).unwrap() == noise(1, 70_001));
    fs::write(mount.0.join("more"), noise(2, 1025)).unwrap();
    drop(mount);
    check_file_system("ext4", &partition);
    sh(&format!("nbd-client -d {device}"));
}
