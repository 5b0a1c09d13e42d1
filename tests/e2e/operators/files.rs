//! A mistake in a setting, or in the name of a file or a disk, gets a message that names its cause.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::{Cluster, Endorsers, LoopDisk, Mount, Need, Spec, Suite, sh, succeed};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_small_number_needs_a_unit,
        a_setting_after_a_table_is_not_taken_for_a_node,
        a_disk_in_the_place_of_a_small_file_is_refused_briefly,
        a_pipe_is_read_only_if_something_writes_to_it,
        an_error_quotes_only_the_ends_of_a_long_value,
        doctor_names_the_settings_that_have_no_effect,
    );
    crate::tests!(suite, &[Need::Loop]; doctor_says_whether_a_power_cut_may_tear_a_block);
}

const VALID: &str = "is not running";

fn a_small_number_needs_a_unit() {
    let cluster = Cluster::create(Spec::default());
    let clean = fs::read_to_string(cluster.config()).unwrap();
    let with = |line: String| {
        fs::write(cluster.config(), format!("{clean}{line}\n")).unwrap();
        cluster.rbc("a", &["status"])
    };
    for setting in ["catch_up_rate", "scrub_rate", "cache", "buffer"] {
        for value in ["200", "'200'", "'200/s'", "0.4"] {
            let ran = with(format!("{setting} = {value}"));
            ran.fails(2, "has no unit");
            ran.fails(2, setting);
        }
    }
    for value in ["0", "'200B'", "'200M'", "209715200"] {
        with(format!("catch_up_rate = {value}")).fails(1, VALID);
    }
    with("cache = ' Auto'".into()).fails(1, VALID);
    with("cache = 'automatic'".into()).fails(2, "or \"auto\"");
    with("scrub_interval = 7".into()).fails(2, "would mean seconds");
    for command in ["init", "grow", "recover"] {
        cluster.rbc("a", &[command, "--size=100"]).fails(2, "as in \"100M\"");
    }
}

fn a_setting_after_a_table_is_not_taken_for_a_node() {
    let cluster = Cluster::create(Spec::default());
    let clean = fs::read_to_string(cluster.config()).unwrap().replace("\nnodes.", "\n# nodes.");
    let with = |lines: &str| {
        fs::write(cluster.config(), format!("{clean}[nodes]\na = '127.0.0.1:1'\n{lines}\n"))
            .unwrap();
        cluster.rbc("a", &["status"])
    };
    for (lines, setting, table) in [
        ("metrics = '127.0.0.1:2'", "metrics", "nodes"),
        ("  listen = '127.0.0.1:2'", "listen", "nodes"),
        ("timeout = 9", "timeout", "nodes"),
        ("disks.a = 'a.img'", "disks", "nodes"),
        ("[disks]\ncache = '1G'", "cache", "disks"),
        ("[disks]\r\nmetrics = '127.0.0.1:2'\r", "metrics", "disks"),
        ("[attestation.min_tcb]\nio = 'threads'", "io", "attestation"),
    ] {
        with(lines).fails(2, &format!("`{setting}` comes after [{table}]"));
    }
    with("\"metrics\" = '127.0.0.1:2'").fails(1, VALID);
    with("cache = '127.0.0.1:2'\n[disks]\ncache = 'c.img'").fails(1, VALID);
}

fn a_disk_in_the_place_of_a_small_file_is_refused_briefly() {
    let cluster = Cluster::create(Spec::default());
    let (clean, key) = (fs::read_to_string(cluster.config()).unwrap(), cluster.key_file());
    let refused = |line: &str, message: &str| {
        let ran = cluster.rbc("a", &Vec::from_iter(line.split(' ')));
        ran.fails(2, message);
        assert!(ran.stderr.len() < 400, "{line}: {} bytes", ran.stderr.len());
    };
    let mut endorsers = Endorsers::new();
    endorsers.start_three(&[]);
    let (over, measurement) = ("it is over the limit of", "00".repeat(48));
    fs::write(cluster.path("report.bin"), [0; 1184]).unwrap();
    for file in ["b.img", "/dev/zero"] {
        refused(&format!("status --config {file}"), over);
        refused(&format!("endorser --listen {} --policy {file}", cluster.addresses["b"]), over);
        refused(&format!("attest verify --report {file} --certs ."), over);
        refused(
            &format!(
                "ledger init --store file:store --key {file} --vouch --endorser {}",
                endorsers.address(0)
            ),
            over,
        );
        let policy = format!("[attestation]\nmeasurements = '{measurement}'\nmin_tcb = 'any'");
        fs::write(cluster.config(), format!("{clean}{policy}\ntest_root = '{file}'")).unwrap();
        refused("provision a", over);
        fs::write(cluster.config(), clean.replace(&format!("{}.key", cluster.volume), file))
            .unwrap();
        refused("authority", over);
    }
    fs::write(cluster.config(), &clean).unwrap();
    cluster.rbc("a", &["authority", "--key-command=yes"]).fails(1, over);
    refused("status --config report.bin", "it is not text");

    // Its beginning alone would do.
    let padded = fs::read_to_string(&key).unwrap() + &" ".repeat(5000) + "more";
    fs::write(key, padded).unwrap();
    refused("authority", over);
}

fn a_pipe_is_read_only_if_something_writes_to_it() {
    let cluster = Cluster::create(Spec::default());
    let (key, pipe) = (cluster.key_file(), cluster.path("pipe"));
    succeed(Command::new("mkfifo").arg(&pipe));
    cluster.rbc("a", &["status", "--config=pipe"]).fails(2, "nothing wrote to it");
    let mut once = cluster.command("a");
    once.args(["reconfigure", "--config=pipe", "--move", "b=127.0.0.1:9"]);
    let once = crate::harness::repo::Background::start(&mut once);
    fs::write(&pipe, fs::read(cluster.config()).unwrap()).unwrap();
    once.finish().ok();

    cluster.replace_in_config(&format!("{}.key", cluster.volume), "pipe");
    let mut reader = cluster.command("a").arg("authority").stdout(Stdio::null()).spawn().unwrap();
    // This waits for the reader, so the writer is the second to come.
    fs::write(pipe, fs::read(key).unwrap()).unwrap();
    assert!(reader.wait().unwrap().success());
}

fn doctor_says_whether_a_power_cut_may_tear_a_block() {
    let cluster = Cluster::create(Spec::default());
    let finding = |disk: &str| {
        let findings = cluster.rbc("a", &["doctor", "--json", disk]).stdout;
        let findings: Vec<Value> = serde_json::from_str(&findings).unwrap();
        let found = findings.into_iter().find(|it| it["check"] == "torn writes").unwrap();
        ["verdict", "detail"].map(|key| found[key].as_str().unwrap().to_owned())
    };
    let warns = |disk: &str, why: &str| {
        let [verdict, detail] = finding(disk);
        assert!(
            verdict == "warning" && detail.contains(why) && detail.contains("may tear"),
            "{detail}"
        );
    };
    let over = |options: &str, file: &str| {
        LoopDisk(sh(&format!("losetup --find --show {options} {file}")).trim().into())
    };
    let image = cluster.disk("a").display().to_string();
    let small = over("--sector-size 512", &image);
    warns(&small.0, "only to write 512 bytes");
    warns(&over("--sector-size 4096", &small.0).0, "only to write 512 bytes");
    warns(&over("--sector-size 4096 --offset 512", &image).0, "multiple of 4096");

    sh(&format!("mkfs.ext4 -q -b 4096 {}", small.0));
    let mount = Mount::new(&small.0, cluster.path("mnt"));
    File::create(mount.0.join("disk")).unwrap();
    warns("mnt/disk", "only to write 512 bytes");

    // With large sectors, a loop device is as good as the disk that its file is on.
    assert_eq!(
        finding(&over("--sector-size 4096", &cluster.disk("b").display().to_string()).0)[0],
        finding("b.img")[0]
    );
}

fn an_error_quotes_only_the_ends_of_a_long_value() {
    let cluster = Cluster::create(Spec::default());
    cluster.configure(&format!("cache = '{}'", "ü ".repeat(200_000)));
    let ran = cluster.rbc("a", &["status"]);
    ran.fails(2, "bytes are left out");
    assert!(ran.stderr.len() < 9000 && ran.stderr.contains("is not a size"));
}

fn doctor_names_the_settings_that_have_no_effect() {
    let cluster = Cluster::create(Spec::default());
    let findings = || cluster.rbc("a", &["doctor"]).stdout;
    assert!(!findings().contains("no effect"));
    cluster.configure("nodes.c = '127.0.0.1:1'\ndisks.d = 'd'\ndisks.B = 'b'\netcd_compact = true");
    let found = findings();
    assert_eq!(found.matches("no effect").count(), 3, "{found}");
    assert!(["no node \"c\"", "no node \"d\"", "etcd_"].iter().all(|it| found.contains(it)));
}
