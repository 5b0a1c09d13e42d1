//! `init`, `status`, `demo` and the configuration file.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Cluster, Model, Need, Ran, Spec, Suite, program};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        init_never_overwrites_and_checks_its_arguments,
        the_first_primarys_disk_decides_the_size,
        status_has_every_promised_key,
        files_saved_on_windows_and_odd_paths_work,
        a_bad_configuration_is_refused_by_name,
        the_demo_over_nbd_keeps_its_folder_on_request,
        the_demo_cleans_up_after_its_terminal_has_closed,
    );
    crate::tests!(suite, &[Need::Loop]; the_demo_on_ext4_cleans_up);
}

fn init_never_overwrites_and_checks_its_arguments() {
    let cluster = Cluster::create(Spec::default());
    let key = cluster.key_file();
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let before = (fs::read(cluster.config()).unwrap(), fs::read(&key).unwrap());
    let init = |name: &str, rest: &str| {
        let line = format!("init {name} --ledger file:ledger --node a=127.0.0.1:1 {rest}");
        cluster.rbc("a", &line.split_whitespace().collect::<Vec<_>>())
    };
    init(&cluster.volume, "--dir .").fails(1, "already exists");
    init(&cluster.volume, "--dir other").fails(1, "already has a record");
    assert_eq!(before, (fs::read(cluster.config()).unwrap(), fs::read(&key).unwrap()));
    init("x", "--dir other --f 1").fails(2, "f must be from 0 to 0");
    init("x", "--dir other --node b=127.0.0.1:2 --f 0").fails(2, "f must be from 1 to 1");
    init("x", "--dir other --node A=127.0.0.1:2").fails(2, "share a name");
    init("x", "--dir other --size huge").fails(2, "is not a size");
    cluster.rbc("a", &["init", "x", "--ledger=file:~/x", "--node=a=127.0.0.1:1"]).fails(2, "$HOME");
    init("../x", "--dir other").fails(2, "is not a name");
    assert_eq!(fs::read_dir(cluster.path("other")).unwrap().count(), 0);
}

fn the_first_primarys_disk_decides_the_size() {
    let mut cluster = Cluster::create(Spec { mebibytes: 0, ..Spec::default() });
    ["a", "b"]
        .iter()
        .for_each(|node| File::create(cluster.disk(node)).unwrap().set_len(200 << 20).unwrap());
    cluster.serve("b");
    cluster.serve("a");
    cluster.protected("a");
    let mut client = cluster.client("a");
    assert!(((200 << 20) - (64 << 20)) * 100 / 103 <= client.size() && client.size() < 200 << 20);
    client.write(client.size() - 4096, &[1; 4096], true).unwrap();
}

fn status_has_every_promised_key() {
    let mut cluster = Cluster::create(Spec::default());
    cluster.serve("b");
    assert_eq!(cluster.status("b")["state"], "waiting");
    let printed = cluster.attach("a", &[]).ok();
    assert_eq!(printed, format!("{}\n", cluster.socket("a").display()));
    assert_eq!(cluster.attach("a", &[]).ok(), printed);
    Model::new().fill(&mut cluster.client("a"));
    for (node, role, device) in [("a", "primary", Some(printed.trim_end())), ("b", "backup", None)]
    {
        let status = cluster.protected(node);
        let expected = serde_json::json!({
            "volume": cluster.volume, "node": node, "role": role, "device": device, "ballot": 1, "write_index": 18,
            "repaired_blocks": 0, "damaged_blocks": 0, "rollbacks_accepted": 0, "safe_to_stop": true,
            "record_version": 2,
        });
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| assert_eq!(status.get(key), Some(value), "{key}"));
        assert!(
            fs::read_to_string(format!("/proc/{}/cmdline", status["pid"]))
                .unwrap()
                .contains("serve")
        );
    }
    assert!(cluster.rbc("a", &["status"]).ok().contains("state         protected\n"));
}

fn files_saved_on_windows_and_odd_paths_work() {
    let folder = tempfile::tempdir().unwrap();
    let odd = folder.path().join(format!("it's \"odd\" \\ #é {}", "long".repeat(30)));
    let rbc = |arguments: &[&str]| {
        let mut command = Command::new(program());
        Ran::of(
            command
                .current_dir(&odd)
                .args(arguments)
                .args(["--config", "v.toml", "--run-dir", "run"])
                .env("RBC_NODE", "DB.1"),
        )
    };
    fs::create_dir(&odd).unwrap();
    let node = format!("db.1={}:7400", crate::harness::own_address());
    rbc(&[
        "init",
        "v",
        "--ledger",
        "file:ledger",
        "--node",
        &node,
        "--size",
        "8 MB",
        "--commit",
        "Disk",
        "--dir",
        ".",
    ])
    .ok();
    for (name, extra) in [
        ("v.toml", "\n\non_backup_loss = \"Block\"\ntimeout = \"2s\"\ncache = 1048576\n"),
        ("v.key", "\n"),
    ] {
        let text = fs::read_to_string(odd.join(name)).unwrap() + extra;
        let text = if name == "v.key" { text.to_uppercase() } else { text };
        fs::write(odd.join(name), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    }
    File::create(odd.join("disk")).unwrap().set_len(80 << 20).unwrap();
    let attached = rbc(&["attach", "disk", "--via", "nbd:socket"]);
    let status = rbc(&["status", "--json"]);
    rbc(&["detach"]).ok();
    assert_eq!(attached.ok().trim_end(), odd.join("socket").to_str().unwrap());
    let status: serde_json::Value = serde_json::from_str(&status.ok()).unwrap();
    assert_eq!((&status["size"], &status["node"]), (&(8 << 20).into(), &"db.1".into()));
}

fn a_bad_configuration_is_refused_by_name() {
    let cluster = Cluster::create(Spec::default());
    let clean = fs::read_to_string(cluster.config()).unwrap();
    let mistakes = [
        ("timeuot = 5", "timeuot"),
        ("timeout = 0", "from 0.5 to 3600"),
        ("cache = \"lots\"", "is not a size"),
        ("on_backup_loss = \"ignore\"", "`anchor` or `block`"),
        ("nodes.c = \"nowhere\"", "is not HOST:PORT"),
    ];
    for (line, message) in mistakes {
        fs::write(cluster.config(), format!("{clean}{line}\n")).unwrap();
        cluster.rbc("a", &["status"]).fails(2, message);
    }
}

/// Returns what is left in its temporary folder.
fn demo(options: &[&str], medium: &str) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = Command::new(program());
    // It would leave a file there.
    demo.env("RBC_ON_PROMOTE", format!("touch {}/promoted", folder.path().display()));
    let output = Ran::of(
        demo.arg("demo").args(options).current_dir(folder.path()).env("TMPDIR", folder.path()),
    )
    .ok();
    let after: Vec<_> = output
        .lines()
        .filter(|line| line.contains("restart"))
        .filter_map(|line| line.split_once("= "))
        .map(|parts| parts.1)
        .collect();
    assert_eq!(after, ["0, unlocked", "10, still locked"], "{output}");
    assert!(output.contains(medium), "{output}");
    assert!(
        !fs::read_to_string("/proc/thread-self/mounts")
            .unwrap()
            .contains(folder.path().to_str().unwrap())
    );
    fs::read_dir(folder.path()).unwrap().count()
}

fn the_demo_over_nbd_keeps_its_folder_on_request() {
    assert_eq!(demo(&["--via", "nbd:socket", "--keep"], "over NBD"), 1);
}

fn the_demo_cleans_up_after_its_terminal_has_closed() {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = Command::new(program());
    demo.args(["demo", "--via", "nbd:socket"]).current_dir(folder.path());
    let mut demo = demo.env("TMPDIR", folder.path()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("On rbc")));
    drop(lines);
    kill_process(Pid::from_child(&demo), Signal::HUP).unwrap();
    assert!(demo.wait().unwrap().success());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn the_demo_on_ext4_cleans_up() {
    assert_eq!(demo(&[], "a file on ext4"), 0);
}
