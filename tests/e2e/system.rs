//! The system treats the device like any disk. udev, LVM and partitions are in `tests/vm/systemd-test`.

use std::fs::{self, File};
use std::io::IoSlice;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rbc_types::Buffer;
use rustix::fs::{FallocateFlags, OFlags, fallocate};

use crate::harness::{
    Cluster, Need, Ran, Spec, Suite, eventually, own_address, program, sh, source, succeed,
};

const MIB: usize = 1 << 20;

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Loop];
        loop_takes_direct_requests_from_memory_aligned_to_512_bytes,
        a_block_that_arrives_in_two_parts_is_written_at_once,
        loop_discards_and_zeroes_over_4_gib,
    );
    crate::tests!(suite, &[Need::GrowingUblk]; ublk_grows_while_it_is_open);
    crate::tests!(suite, &[Need::Root, Need::Program("dpkg-shlibdeps"), Need::Program("perl")];
        the_package_stays_under_a_node_or_an_endorser_and_opts_out_of_needrestart,
    );
}

fn over_loop(mebibytes: u64) -> Cluster {
    let parent = Some(Path::new("/dev/shm")).filter(|_| mebibytes > 1024);
    Cluster::start(Spec { nodes: &["a"], via: Some("loop"), mebibytes, parent, ..Spec::default() })
}

fn open_direct(path: impl AsRef<Path>) -> File {
    let direct = OFlags::DIRECT.bits().cast_signed();
    File::options().read(true).write(true).custom_flags(direct).open(path).unwrap()
}

fn queue_setting(device: &str, name: &str) -> PathBuf {
    format!("/sys/block/{}/queue/{name}", device.trim_start_matches("/dev/")).into()
}

/// The FUSE file beneath the loop device, where a test can cut requests as any kernel does.
fn file_beneath(device: &str) -> File {
    let path = sh(&format!("losetup --noheadings --output BACK-FILE {device}"));
    File::options().read(true).write(true).open(path.trim()).unwrap()
}

/// Memory in huge pages, if the kernel has them to give. Only then is a request as large as 1 MiB.
fn huge_pages(storage: &mut Vec<u8>) -> &mut [u8] {
    *storage = Vec::with_capacity(64 * MIB);
    let skipped = storage.as_ptr().align_offset(2 * MIB);
    let start = storage.as_mut_ptr().wrapping_add(skipped);
    // SAFETY: the range is inside the vector's allocation, and this advice changes no contents.
    #[allow(unsafe_code)]
    unsafe { rustix::mm::madvise(start.cast(), 2 * MIB, rustix::mm::Advice::LinuxHugepage) }.ok();
    storage.resize(skipped + 2 * MIB, 0);
    &mut storage[skipped..]
}

fn loop_takes_direct_requests_from_memory_aligned_to_512_bytes() {
    let cluster = over_loop(32);
    let device = cluster.device("a");
    let (file, limit) = (open_direct(&device), queue_setting(&device, "max_sectors_kb"));
    assert_eq!(fs::read_to_string(&limit).unwrap(), "512\n");
    // The second is the kernel's own limit, which stays where a container cannot lower it.
    for kibibytes in ["512", "1280"] {
        fs::write(&limit, kibibytes).unwrap();
        let exercise = |nth: usize| {
            let (mut storage, mut check) = (Vec::new(), Buffer::zeroed(MIB / 4096));
            let memory = &mut huge_pages(&mut storage)[512 * (nth + 1)..][..MIB];
            let at = (nth * MIB) as u64;
            for _ in 0..3 {
                fastrand::fill(memory);
                assert_eq!(rustix::io::pwritev(&file, &[IoSlice::new(memory)], at), Ok(MIB));
                file.read_exact_at(&mut check, at).unwrap();
                assert!(*check == *memory);
                memory.fill(0);
                file.read_exact_at(memory, at).unwrap();
                assert!(*check == *memory);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|nth| drop(scope.spawn(move || exercise(nth)))));
    }
}

fn a_block_that_arrives_in_two_parts_is_written_at_once() {
    let cluster = over_loop(32);
    let device = cluster.device("a");
    let (file, above) = (file_beneath(&device), open_direct(&device));
    let read = || {
        let mut found = Buffer::zeroed(1);
        above.read_exact_at(&mut found, 0).unwrap();
        found.to_vec()
    };
    let (head, tail) = (0..512, 512..4096);
    for (old, new, parts) in
        [(0, 1, [&head, &tail]), (1, 2, [&tail, &head]), (2, 0, [&head, &tail])]
    {
        for part in parts {
            assert!(read() == [old; 4096]);
            let (at, length) = (part.start, part.end - part.start);
            match new {
                0 => fallocate(&file, FallocateFlags::ZERO_RANGE, at, length).unwrap(),
                _ => file.write_all_at(&vec![new; length as usize], at).unwrap(),
            }
        }
        assert!(read() == [new; 4096]);
    }
    assert!(file.write_all_at(&[1; 512], 512).is_err());
}

fn loop_discards_and_zeroes_over_4_gib() {
    const END: u64 = (4 << 30) + 8192;
    /// Where Linux 6.1 cuts a request that begins at the second block.
    const CUT: u64 = 4096 + 8_388_607 * 512;
    let cluster = over_loop(4100);
    let device = cluster.device("a");
    let granularity = fs::read_to_string(queue_setting(&device, "discard_granularity"));
    assert_eq!(granularity.unwrap(), "4096\n");
    let (file, beneath) = (open_direct(&device), file_beneath(&device));
    let zeroes = |zero: &dyn Fn()| {
        let places = [0, 4096, END - 12288, END - 8192, END - 4096, END];
        let ones = Buffer::copy_of(&[1; 4096]);
        places.iter().for_each(|at| file.write_all_at(&ones, *at).unwrap());
        zero();
        for at in places {
            let mut found = Buffer::dirty(1);
            file.read_exact_at(&mut found, at).unwrap();
            assert!(*found == [u8::from(at == 0 || at == END); 4096], "at {at}");
        }
    };
    for option in ["", "--zeroout"] {
        let length = END - 4096;
        zeroes(&|| drop(sh(&format!("blkdiscard -f {option} -o 4096 -l {length} {device}"))));
    }
    for mode in [FallocateFlags::PUNCH_HOLE, FallocateFlags::ZERO_RANGE] {
        let zero = |from: u64, to: u64| {
            fallocate(&beneath, mode | FallocateFlags::KEEP_SIZE, from, to - from).unwrap();
        };
        zeroes(&|| {
            std::thread::scope(|scope| {
                scope.spawn(|| zero(4096, CUT));
                zero(CUT, END);
            });
        });
    }
}

fn ublk_grows_while_it_is_open() {
    let cluster = Cluster::start(Spec { nodes: &["a"], via: Some("ublk"), ..Spec::default() });
    let device = cluster.device("a");
    let file = open_direct(&device);
    File::options().write(true).open(cluster.disk("a")).unwrap().set_len(400 << 20).unwrap();
    assert!(
        cluster.rbc("a", &["grow", "--size", "300M"]).ok().contains("Now grow the file system")
    );
    assert_eq!(sh(&format!("blockdev --getsize64 {device}")).trim(), (300 * MIB).to_string());
    file.write_all_at(&Buffer::zeroed(1), (300 << 20) - 4096).unwrap();
    assert!(cluster.status("a")["restart_for"][0].is_null());
}

fn the_package_stays_under_a_node_or_an_endorser_and_opts_out_of_needrestart() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().canonicalize().unwrap().join("root");
    let mut build = Command::new(source("scripts/package"));
    let package = succeed(build.arg(program()).arg(folder.path()));
    fs::create_dir_all(root.join("var/lib/dpkg")).unwrap();
    let dpkg = |arguments: [&str; 2]| {
        let mut dpkg = Command::new("dpkg");
        dpkg.arg("--root").arg(&root).arg("--log").arg(folder.path().join("log"));
        Ran::of(dpkg.args(["--force-depends", "--force-script-chrootless"]).args(arguments))
    };
    dpkg(["--install", package.trim()]).ok();

    // As needrestart reads its configuration, and decides.
    let settings = root.join("etc/needrestart/conf.d/rbc.conf");
    let script = r#"our %nrconf = (override_rc => {qr(^dbus) => 0}); do shift; die $@ if $@;
        my $rules = $nrconf{override_rc};
        for my $unit (@ARGV) { print $unit unless grep { $unit =~ /$_/ && !$rules->{$_} } keys %$rules }"#;
    let units = ["rbc@pg.service", "rbc-endorser.service", "dbus.service", "rbcd.service"];
    assert_eq!(
        succeed(Command::new("perl").args(["-e", script]).arg(&settings).args(units)),
        units[3]
    );

    let program = root.join("usr/bin/rbc");
    let mut cluster =
        Cluster::start(Spec { nodes: &["a"], program: Some(&program), ..Spec::default() });
    dpkg(["--purge", "rbc"]).fails(1, "rbc is still running");
    // An upgrade goes ahead, and leaves the node with a program that has no name.
    dpkg(["--install", package.trim()]).ok();
    dpkg(["--remove", "rbc"]).fails(1, &format!("process {}", cluster.pid("a")));
    cluster.stop("a");
    drop(cluster);

    let address = format!("{}:7500", own_address());
    let mut endorser = Command::new(&program);
    let mut endorser =
        endorser.args(["endorser", "--listen", &address]).stderr(Stdio::null()).spawn().unwrap();
    eventually("the endorser listens", || std::net::TcpStream::connect(&address).ok());
    let refused = dpkg(["--purge", "rbc"]);
    endorser.kill().and_then(|()| endorser.wait()).unwrap();
    refused.fails(1, "rbc is still running");
    assert!(program.exists());
    dpkg(["--purge", "rbc"]).ok();
    assert!(!program.exists() && !settings.exists());
}
