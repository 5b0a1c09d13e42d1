//! Where the volume key may come from, and where it must never be found.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, kill_process};

use crate::attestation::attested;
use crate::doctor::{PLAIN_SWAP, UNLOCKED, faking, under};
use crate::harness::{
    Cluster, Endorsers, Need, Ran, Signal, Spec, Suite, eventually, own_address, program,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_credential_or_a_command_supplies_the_key,
        no_mistake_prints_the_key,
        a_key_in_the_configuration_or_a_policy_is_not_printed,
        a_key_as_an_argument_or_a_variable_is_not_printed,
        the_operators_key_is_not_taken_for_a_files_name,
    );
    crate::tests!(suite, &[Need::Root, Need::Program("openssl"), Need::Program("setpriv"), Need::Program("unshare")];
        only_what_is_not_attested_runs_with_unlocked_memory,
        only_what_is_not_attested_runs_on_the_hosts_randomness,
        a_node_and_an_endorser_warn_of_swap,
    );
    crate::tests!(suite, &[Need::CoreDumps]; a_node_leaves_no_core_dump);
    crate::tests!(suite, &[Need::Root, Need::Program("openssl")]; the_key_is_only_in_locked_memory);
}

const ALONE: Spec = Spec {
    name: None,
    nodes: &["a"],
    mebibytes: 8,
    init: &[],
    settings: "",
    ledger: None,
    via: None,
    machines: &[],
    program: None,
    parent: None,
};

fn a_credential_or_a_command_supplies_the_key() {
    let mut cluster = Cluster::create(ALONE);
    let (key, credentials) = (cluster.key_file(), cluster.path("credentials"));
    let kept = credentials.join(key.file_name().unwrap());
    fs::create_dir(&credentials).unwrap();
    fs::rename(&key, &kept).unwrap();
    cluster.attach("a", &[]).fails(2, "does not exist");

    cluster.attach("a", &["--key-command", &format!("cat '{}'", kept.display())]).ok();
    cluster.detach("a");
    cluster.environment.insert(("a", "CREDENTIALS_DIRECTORY"), credentials.into());
    cluster.attach("a", &[]).ok();
    cluster.detach("a");

    // The good credential is no fallback for a command that fails.
    for (command, code, message) in [
        ("exit 3", 1, "the key command failed"),
        ("yes", 1, "the key command failed"),
        ("echo denied", 2, "from the key command is not 64 hex digits"),
        ("printf %064d 0", 2, "from the key command is the wrong key"),
    ] {
        cluster.attach("a", &["--key-command", command]).fails(code, message);
    }
}

fn no_mistake_prints_the_key() {
    let cluster = Cluster::create(ALONE);
    let path = cluster.key_file();
    let key = fs::read_to_string(&path).unwrap().trim().to_owned();
    let as_configuration = cluster.rbc("a", &["status", "--config", path.to_str().unwrap()]);
    as_configuration.fails(2, "is a key, not a configuration");
    let help =
        Ran::of(cluster.command("a").arg("--help").env("RBC_KEY_COMMAND", format!("echo {key}")));
    let failing =
        cluster.attach("a", &["--key-command", &format!("cat '{}'; false", path.display())]);
    failing.fails(1, "the key command failed");
    fs::write(&path, format!("{key}0")).unwrap();
    let too_long = cluster.attach("a", &[]);
    too_long.fails(2, "is not 64 hex digits");
    let said = format!("{:?}{}", [as_configuration, help, failing, too_long], cluster.log("a"));
    assert!(!said.contains(&key[..16]), "{said}");
}

fn key_of(cluster: &Cluster) -> String {
    fs::read_to_string(cluster.key_file()).unwrap().trim().to_owned()
}

#[track_caller]
fn hides(key: &str, ran: &Ran) {
    let said = format!("{ran:?}").to_lowercase();
    assert!((0..=48).all(|at| !said.contains(&key[at..at + 16])), "{said}");
}

fn a_key_in_the_configuration_or_a_policy_is_not_printed() {
    let mut cluster = Cluster::create(ALONE);
    let key = key_of(&cluster);
    let tables = [
        "[attestation]\nmeasurements = 'KEY'",
        "[attestation]\nkey = 'KEY'",
        "[attestation]\nmeasurements = 'ANY'\nmin_tcb = 'any'\ntest_root = 'KEY'",
        "[attestation]\nmeasurements = 'ANY'\nmin_tcb.KEY = { snp = 1 }",
    ];
    let lines = [
        "key = \"KEY\"",
        "key = KEY",
        "key = \"KEY",
        "KEY",
        "KEY = 1",
        "[KEY]",
        "cache = '1M' KEY",
        "key_file = 'KEY'",
        "key_file = ['KEY']",
        "name = 'KEY'",
        "id = 'KEY'",
        "ledger = 'KEY'",
        "ledger = 'etcd://KEY:1'",
        "etcd_ca = 'KEY'",
        "etcd_compact = 'KEY'",
        "io = 'KEY'",
        "timeout = 'KEY'",
        "listen = 'KEY'",
        "nodes.b = 'KEY'",
        "disks.a = 'KEY'",
    ];
    for spelling in [key.clone(), format!("0x{}", key[1..].to_uppercase())] {
        let fill = |slip: &str| slip.replace("KEY", &spelling).replace("ANY", &"00".repeat(48));
        for slip in lines.iter().chain(&tables) {
            let setting = format!("\n{} = ", slip.split(' ').next().unwrap());
            cluster.configure_node("a", |text| text.replace(&setting, "\n# ") + &fill(slip));
            let disk = (!slip.starts_with("disks")).then_some("a.img");
            let ran = Ran::of(cluster.command("a").args(["serve", "--via=nbd:a.sock"]).args(disk));
            assert_ne!(ran.code, 0, "{slip}");
            hides(&key, &ran);
        }
        for slip in tables.iter().chain(&lines[..4]) {
            fs::write(cluster.path("policy"), fill(slip)).unwrap();
            let listen = format!("--listen={}:7500", own_address());
            let ran = cluster.rbc("a", &["endorser", "--policy=policy", &listen]);
            assert_eq!(ran.code, 2, "{slip}");
            hides(&key, &ran);
        }
    }

    // The errors still say where the slip is, and what to do.
    cluster.configure_node("a", |text| format!("\nkey = '{key}'\n{text}"));
    cluster.attach("a", &[]).fails(2, "line 2, at `key`: unknown field");
    cluster.configure_node("a", |text| text.replace("key_file", &format!("key_file = '{key}' #")));
    cluster.attach("a", &[]).fails(2, "not the name of a file");
    hides(&key, &cluster.rbc("a", &["doctor", "--json"]));
    assert!(!cluster.log("a").contains(&key[..16]));
}

fn a_key_as_an_argument_or_a_variable_is_not_printed() {
    let cluster = Cluster::create(ALONE);
    let key = key_of(&cluster);
    for line in [
        "KEY",
        "status KEY",
        "status --key=KEY",
        "status --KEY",
        "status --config KEY",
        "status --node KEY",
        "status --run-dir KEY",
        "serve KEY --via nbd:a.sock --log-format json",
        "serve a.img --via KEY",
        "serve a.img --via nbd:a.sock --key-command KEY",
        "attach a.img --via nbd:a.sock --key-command KEY",
        "doctor KEY",
        "grow --size KEY",
        "provision KEY",
        "attest verify --report KEY --certs .",
        "ledger status --ledger KEY",
        "ledger replace --endorser KEY",
    ] {
        let ran = Ran::of(cluster.command("a").args(line.replace("KEY", &key).split(' ')));
        assert_ne!(ran.code, 0, "{line}");
        hides(&key, &ran);
    }
    for variable in ["RBC_CONFIG", "RBC_NODE", "RBC_VIA", "RBC_LOG_LEVEL", "RBC_KEY_COMMAND"] {
        for last in ["a.img", "--help"] {
            hides(&key, &Ran::of(cluster.command("a").args(["serve", last]).env(variable, &key)));
        }
    }
    // Here the key is in nothing that rbc was given, and the shell quotes it.
    let ran = cluster
        .attach("a", &["--key-command", &format!("$(cat {})", cluster.key_file().display())]);
    ran.fails(1, "the key command failed");
    let log = cluster.log("a");
    assert!(log.contains("not found") && !log.contains(&key[..16]), "{log}");
}

fn the_operators_key_is_not_taken_for_a_files_name() {
    let mut endorsers = Endorsers::over("file:store");
    let key = fs::read_to_string(endorsers.path("key")).unwrap().trim().to_owned();
    let rest = format!("--key {key} --vouch {}", endorsers.start_three(&[]));
    let replace = endorsers.ledger(&format!("replace {rest}"));
    endorsers.url.clear();
    for ran in [replace, endorsers.ledger(&format!("init --store file:other {rest}"))] {
        hides(&key, &ran);
        ran.fails(2, "not the name of a file");
    }
    assert!(!endorsers.path(&key).exists());
}

/// Starts a node and an endorser under `wrapper`, first without a policy and then with one. Each
/// must say `text`, and go on unless it is attested and that `is_fatal`.
fn start_each(wrapper: impl Fn(&Cluster) -> Vec<String>, text: &str, is_fatal: bool) {
    for (cluster, is_attested) in [(Cluster::create(ALONE), false), (attested(ALONE).0, true)] {
        let mut endorser = cluster.command("a");
        endorser.args(["endorser", &format!("--listen={}:7500", own_address())]);
        let config = fs::read_to_string(cluster.config()).unwrap();
        if let Some(at) = config.find("[attestation]") {
            fs::write(cluster.path("policy"), &config[at..]).unwrap();
            endorser.arg("--policy=policy");
        }
        for (command, is_node) in [(cluster.on_disk("serve", "a"), true), (endorser, false)] {
            let log = || fs::read_to_string(cluster.path("log")).unwrap();
            let mut command = under(&wrapper(&cluster), &command);
            let mut child =
                command.stderr(File::create(cluster.path("log")).unwrap()).spawn().unwrap();
            let ended = eventually("it runs or has ended", || {
                let runs = match is_node {
                    true => cluster.try_status("a").is_some(),
                    false => log().contains("offers the key"),
                };
                child.try_wait().unwrap().map(|status| status.code()).or(runs.then_some(None))
            });
            child.kill().and_then(|()| child.wait()).unwrap();
            assert_eq!(ended, (is_attested && is_fatal).then_some(2), "{}", log());
            assert!(log().contains(text), "{}", log());
        }
    }
}

fn only_what_is_not_attested_runs_with_unlocked_memory() {
    start_each(|_| UNLOCKED.map(String::from).into(), "grant CAP_IPC_LOCK", true);
}

fn only_what_is_not_attested_runs_on_the_hosts_randomness() {
    start_each(|cluster| faking(cluster, "cpuinfo", "flags : aes\n"), "RDRAND", true);
}

fn a_node_and_an_endorser_warn_of_swap() {
    start_each(|cluster| faking(cluster, "swaps", PLAIN_SWAP), "swapoff", false);
}

fn a_node_leaves_no_core_dump() {
    let cluster = Cluster::create(ALONE);
    let dumps = |command: &[&str], is_ready: &dyn Fn(u32) -> bool| {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"ulimit -c unlimited && exec "$@""#, "sh"]).args(command);
        shell
            .envs(cluster.command("a").get_envs().filter_map(|(name, value)| Some((name, value?))));
        let mut child = shell.current_dir(cluster.path("")).stderr(Stdio::null()).spawn().unwrap();
        eventually("it runs", || is_ready(child.id()).then_some(()));
        kill_process(Pid::from_child(&child), Signal::ABORT).unwrap();
        child.wait().unwrap().core_dumped()
    };
    let sleeps = |pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "sleep\n";
    assert!(dumps(&["sleep", "100"], &sleeps), "this machine dumps no cores anyway");
    let serves = |_| cluster.try_status("a").is_some_and(|status| status["device"].is_string());
    assert!(!dumps(
        &[program().to_str().unwrap(), "serve", "a.img", "--via", "nbd:a.sock"],
        &serves
    ));
}

/// For each mapping of `pid` that holds `secret`, whether it is locked.
pub(crate) fn holders(pid: i32, secret: &[u8]) -> Vec<bool> {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    let address = |text| u64::from_str_radix(text, 16).ok();
    let (mut range, mut found) = (0..0, Vec::new());
    let mut chunk = vec![0; 4 << 20];
    for line in maps.lines() {
        let first = line.split(' ').next().unwrap().split_once('-');
        if let Some((start, end)) = first.and_then(|(start, end)| address(start).zip(address(end)))
        {
            range = start..end;
        } else if line.starts_with("VmFlags:") && line.contains(" wr") {
            let mut starts = range.clone().step_by(chunk.len() - secret.len());
            let has_it = starts.any(|start| {
                let length = chunk.len().min((range.end - start) as usize);
                let read = memory.read_at(&mut chunk[..length], start).unwrap_or(0);
                memchr::memmem::find(&chunk[..read], secret).is_some()
            });
            found.extend(has_it.then(|| line.contains(" lo")));
        }
    }
    found
}

fn the_key_is_only_in_locked_memory() {
    let (mut cluster, _) = attested(Spec::default());
    let kept = cluster.path(&format!("operator/{}.key", cluster.volume));
    cluster.environment.insert(("a", "RBC_KEY_COMMAND"), format!("cat {}", kept.display()).into());
    cluster.attach("a", &[]).ok();
    cluster.serve("b");
    cluster.protected("a");

    let text = fs::read_to_string(&kept).unwrap().trim().to_owned();
    let key: [u8; 32] = hex::decode(&text).unwrap().try_into().unwrap();
    for node in ["a", "b"] {
        let pid = cluster.pid(node);
        let locked = holders(pid, &key);
        assert!(!locked.is_empty() && !locked.contains(&false), "{node}: {locked:?}");
        assert!(holders(pid, text.as_bytes()).is_empty(), "{node} has the key's text");
        let public = ["cmdline", "environ"]
            .map(|file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap());
        let said = [public.concat(), cluster.log(node), cluster.status(node).to_string()].concat();
        assert!(!said.contains(&text[..16]), "{said}");
    }
}
