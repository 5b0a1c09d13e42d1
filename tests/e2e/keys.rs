//! Where the volume key may come from, and where it must never be found.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, kill_process};

use crate::attestation::attested;
use crate::harness::{Cluster, Need, Ran, Signal, Spec, Suite, eventually};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; a_credential_or_a_command_supplies_the_key, no_mistake_prints_the_key);
    crate::tests!(suite, &[Need::CoreDumps]; a_node_leaves_no_core_dump);
    crate::tests!(suite, &[Need::Root, Need::Program("openssl")]; the_key_is_only_in_locked_memory);
}

const ALONE: Spec = Spec {
    nodes: &["a"],
    mebibytes: 8,
    init: &[],
    settings: "",
    ledger: None,
    via: None,
    hosts: &[],
};

fn a_credential_or_a_command_supplies_the_key() {
    let mut cluster = Cluster::create(ALONE);
    let (key, credentials) = (cluster.config().with_extension("key"), cluster.path("credentials"));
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
    let path = cluster.config().with_extension("key");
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
    assert!(!dumps(&[env!("CARGO_BIN_EXE_rbc"), "serve", "a.img", "--via", "nbd:a.sock"], &serves));
}

/// For each mapping of `pid` that holds `secret`, whether it is locked.
fn holders(pid: i32, secret: &[u8]) -> Vec<bool> {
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
