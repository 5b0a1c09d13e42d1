//! `rbc doctor`, and a device whose creation hangs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Instant;

use serde_json::Value;

use crate::harness::{Cluster, Need, PATIENCE, Ran, Spec, Suite, sh};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; it_names_each_fault_with_its_remedy, it_warns_of_a_ledger_in_the_hosts_reach);
    crate::tests!(suite, &[Need::Root, Need::Program("setpriv"), Need::Program("unshare")]; it_checks_swap_randomness_and_locking);
    crate::tests!(suite, &[Need::Loop]; a_loop_device_that_hangs_fails_in_time_and_leaves_nothing);
}

/// Runs a command that may not lock its memory.
pub(crate) const UNLOCKED: [&str; 5] =
    ["prlimit", "--memlock=65536", "setpriv", "--inh-caps=-ipc_lock", "--bounding-set=-ipc_lock"];
pub(crate) const PLAIN_SWAP: &str =
    "Filename Type Size Used Priority\n/dev/plain partition 8 0 -2\n";

/// Runs a command that alone sees `text` in `/proc/FILE`.
pub(crate) fn faking(cluster: &Cluster, file: &str, text: &str) -> Vec<String> {
    fs::write(cluster.path(file), text).unwrap();
    let script = format!(r#"mount --bind {file} /proc/{file} && exec "$@""#);
    ["unshare", "--mount", "sh", "-c", &script, "sh"].map(String::from).into()
}

pub(crate) fn under(wrapper: &[String], command: &Command) -> Command {
    let mut whole = Command::new(&wrapper[0]);
    whole.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    whole.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    whole.current_dir(command.get_current_dir().unwrap());
    whole
}

struct Findings(i32, Vec<Value>);

impl Findings {
    fn of(cluster: &Cluster, arguments: &[&str]) -> Self {
        let ran = cluster.rbc("a", &[&["doctor", "--json"], arguments].concat());
        Self(ran.code, serde_json::from_str(&ran.stdout).unwrap())
    }

    #[track_caller]
    fn has(&self, check: &str, verdict: &str, text: &str) -> &Self {
        let matches = |finding: &Value| {
            (finding["check"] == check && finding["verdict"] == verdict)
                && finding["detail"].as_str().unwrap().contains(text)
        };
        assert!(self.1.iter().any(matches), "no {check} {verdict} {text:?} in {:#?}", self.1);
        self
    }
}

fn it_names_each_fault_with_its_remedy() {
    let mut cluster = Cluster::create(Spec::default());
    let findings = Findings::of(&cluster, &["a.img"]);
    findings.has("disk", "ok", "blank").has("key mode", "ok", "").has("ledger", "ok", "");
    findings.has("peer", "warning", "start it").has("ledger place", "warning", "roll back a file");
    for check in ["ublk", "fuse", "loop", "io_uring", "aes", "sev", "key place"] {
        assert!(findings.1.iter().any(|finding| finding["check"] == check), "{check}");
    }
    assert_eq!(findings.0, 0);
    assert!(fs::read(cluster.disk("a")).unwrap().iter().all(|byte| *byte == 0));

    cluster.serve("b");
    Findings::of(&cluster, &["b.img"]).has("peer", "ok", "b answers").has("disk", "failed", "busy");
    cluster.serve("a");
    cluster.protected("a");
    Findings::of(&cluster, &[]).has("peer", "ok", "complete").has("disk", "ok", "runs on");
    let (key, aside) = (cluster.key_file(), cluster.path("aside"));
    fs::rename(&key, &aside).unwrap();
    fs::write(cluster.path("used"), vec![1; 70 << 20]).unwrap();
    Findings::of(&cluster, &["used"]).has("key", "ok", "running node").has(
        "disk",
        "failed",
        "not blank",
    );
    fs::rename(&aside, &key).unwrap();
    cluster.stop("a");

    fs::set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
    fs::write(cluster.path("small"), [1; 4096]).unwrap();
    fs::rename(cluster.path("ledger"), cluster.path("moved")).unwrap();
    let findings = Findings::of(&cluster, &["small"]);
    findings.has("key mode", "failed", "chmod 600").has("disk", "failed", "enlarge");
    assert_eq!(findings.has("ledger", "failed", "no record").0, 1);
    fs::write(&key, "ab".repeat(32)).unwrap();
    Findings::of(&cluster, &[]).has("key", "failed", "wrong key").has("ledger", "skipped", "");
    assert!(cluster.rbc("a", &["doctor"]).stdout.contains("\nfailed   key  "));
}

fn it_checks_swap_randomness_and_locking() {
    let cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    let examine = |wrapper: Vec<String>| {
        let ran = Ran::of(&mut under(&wrapper, cluster.command("a").args(["doctor", "--json"])));
        Findings(ran.code, serde_json::from_str(&ran.stdout).unwrap())
    };
    let with = |file, text: &str| examine(faking(&cluster, file, text));
    with("swaps", PLAIN_SWAP).has("swap", "warning", "/dev/plain").has("memory", "ok", "");
    with("swaps", PLAIN_SWAP.lines().next().unwrap()).has("swap", "ok", "none");
    with("swaps", &PLAIN_SWAP.replace("plain", "zram99")).has("swap", "ok", "");
    with("cpuinfo", "flags : aes rdrand\n").has("randomness", "ok", "");
    with("cpuinfo", "model name : rdrand\nflags : aes\n").has("randomness", "warning", "RDRAND");
    examine(UNLOCKED.map(String::from).into()).has("memory", "warning", "CAP_IPC_LOCK");
}

fn it_warns_of_a_ledger_in_the_hosts_reach() {
    let mut cluster = Cluster::create(Spec::default());
    // Without the key, it contacts none of these.
    fs::remove_file(cluster.key_file()).unwrap();
    fs::write(cluster.path("ca.pem"), "").unwrap();
    for (ledger, verdict, text) in [
        ("'etcd://localhost:1'\netcd_ca = 'ca.pem'", "warning", "one of the volume's nodes"),
        ("'etcd://ledger.invalid:1'", "warning", "without TLS"),
        ("'etcd://ledger.invalid:1'\netcd_ca = 'ca.pem'", "skipped", "elsewhere"),
        (
            "'etcd://ledger.invalid:1'\netcd_ca = 'ca.pem'\netcd_cert = 'ca.pem'\netcd_key = 'ca.pem'",
            "skipped",
            "needs the key",
        ),
    ] {
        cluster.configure_node("a", |text| {
            text.replace("ledger = ", &format!("ledger = {ledger}\n#"))
        });
        Findings::of(&cluster, &[]).has("ledger place", verdict, text);
    }
    Findings::of(&cluster, &[]).has("key mode", "failed", "ca.pem");
}

fn a_loop_device_that_hangs_fails_in_time_and_leaves_nothing() {
    let mut cluster = Cluster::create(Spec { nodes: &["a"], via: Some("loop"), ..Spec::default() });
    // It makes the device, and then never says so.
    let (stuck, path) = (cluster.path("losetup"), std::env::var("PATH").unwrap());
    let real = format!("PATH='{path}' losetup \"$@\"");
    fs::write(&stuck, format!("#!/bin/sh\n{real}\n[ \"$1\" != --find ] || sleep 100\n")).unwrap();
    fs::set_permissions(&stuck, Permissions::from_mode(0o755)).unwrap();
    cluster
        .environment
        .insert(("a", "PATH"), format!("{}:{path}", cluster.path("").display()).into());
    fs::create_dir(cluster.path("tmp")).unwrap();
    cluster.environment.insert(("a", "TMPDIR"), cluster.path("tmp").into());

    let began = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| Findings::of(&cluster, &[]).has("loop", "failed", "losetup hung").0);
        cluster.attach("a", &[]).fails(1, "losetup hung");
    });
    assert!(began.elapsed() < PATIENCE);
    let folder = cluster.path("").display().to_string();
    for list in [sh("losetup --list"), fs::read_to_string("/proc/thread-self/mounts").unwrap()] {
        assert!(!list.contains(&folder), "{list}");
    }
    fs::remove_file(&stuck).unwrap();
    assert!(cluster.attach("a", &[]).ok().starts_with("/dev/loop"));
}
