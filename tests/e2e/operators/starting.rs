//! `init` and `attach` heed their options, and work for an ordinary user.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::harness::{Cluster, Need, Ran, Spec, Suite, own_address};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        init_takes_its_key_from_the_key_command,
        init_writes_where_config_says_and_tells_what_it_needs,
        attach_needs_no_disk_for_a_running_node_and_refuses_another_via,
        racing_attaches_keep_the_log,
    );
    crate::tests!(suite, &[Need::Root]; an_ordinary_user_needs_no_options_for_folders);
}

fn alone() -> Cluster {
    Cluster::create(Spec { nodes: &["a"], ..Spec::default() })
}

fn init(cluster: &Cluster, options: &[&str]) -> Ran {
    let node = format!("--node=a={}", cluster.addresses["a"]);
    cluster.rbc("a", &[&["init", "v", "--ledger=file:ledger", &node], options].concat())
}

fn init_takes_its_key_from_the_key_command() {
    let mut cluster = alone();
    init(&cluster, &["--dir=.", "--key-command=false"]).fails(1, "the key command failed");
    init(&cluster, &["--dir=.", "--key-command=echo 12"]).fails(2, "is not 64 hex digits");
    fs::write(cluster.path("vault"), "5a".repeat(32)).unwrap();
    let command = format!("cat {}", cluster.path("vault").display());
    let said = init(&cluster, &["--dir=.", "--key-command", &command]).ok();
    assert!(said.contains("The key is in no file") && !cluster.path("v.key").exists(), "{said}");
    cluster.volume = "v".into();
    cluster.attach("a", &[]).fails(2, "use --key-command");
    cluster.attach("a", &["--key-command", &command]).ok();
}

fn init_writes_where_config_says_and_tells_what_it_needs() {
    for (options, key) in [(&[][..], "etc/v.key"), (&["--dir=keys"], "keys/v.key")] {
        let mut cluster = alone();
        let second = format!("--node=b={}:7400", own_address());
        let said =
            init(&cluster, &[&["--config=etc/my.toml", "--size=40M", &second], options].concat())
                .ok();
        assert!(cluster.path(key).exists() && said.contains("f = 1"), "{said}");
        assert!(said.contains("f is one less than the nodes"), "{said}");
        let needed = said.split("at least ").nth(1).and_then(|rest| rest.split(' ').next());
        let needed: u64 = needed.unwrap().parse().unwrap();
        cluster.environment.insert(("a", "RBC_CONFIG"), cluster.path("etc/my.toml").into());
        let attach_with = |bytes| {
            File::create(cluster.disk("a")).unwrap().set_len(bytes).unwrap();
            cluster.attach("a", &[])
        };
        attach_with(needed - 4096).fails(1, "too small");
        attach_with(needed).ok();
    }
}

fn attach_needs_no_disk_for_a_running_node_and_refuses_another_via() {
    let cluster = alone();
    cluster.rbc("a", &["attach"]).fails(2, "has no disk");
    let device = cluster.attach("a", &[]).ok();
    assert_eq!(cluster.rbc("a", &["attach"]).ok(), device);
    assert_eq!(cluster.rbc("a", &["attach", "--via=nbd:./a.sock"]).ok(), device);
    for via in ["nbd:other.sock", "loop", "ublk", "auto"] {
        cluster.rbc("a", &["attach", "a.img", "--via", via]).fails(1, "not what --via");
    }
    cluster.rbc("a", &["attach", "b.img"]).fails(1, "another disk");
}

fn racing_attaches_keep_the_log() {
    let cluster = alone();
    // Each node would be slow to claim its name.
    let (runs, key) = (cluster.path("runs"), cluster.key_file());
    let command = format!("echo >>{}; sleep 0.3; cat {}", runs.display(), key.display());
    let start = |_| {
        let mut attach = cluster.on_disk("attach", "a");
        attach.args(["--key-command", &command]).stdout(Stdio::null()).spawn().unwrap()
    };
    for mut attach in Vec::from_iter((0..6).map(start)) {
        assert!(attach.wait().unwrap().success());
    }
    assert_eq!(fs::read(runs).unwrap().len(), 1, "one node was started");
    cluster.await_log("a", "serving", 1);
}

fn an_ordinary_user_needs_no_options_for_folders() {
    const NOBODY: u32 = 65534;
    for (session, run_dir) in [(Some("session"), "session/rbc"), (None, ".local/state/rbc")] {
        let mut cluster = alone();
        let (home, program) = (cluster.path(""), cluster.path("rbc"));
        // The build folder may be closed to other users.
        if fs::hard_link(&cluster.program, &program).is_err() {
            fs::copy(&cluster.program, &program).unwrap();
        }
        fs::create_dir(cluster.path("session")).unwrap();
        for (path, mode) in [("", 0o777), ("session", 0o777), ("a.img", 0o666)] {
            fs::set_permissions(cluster.path(path), Permissions::from_mode(mode)).unwrap();
        }
        let node = format!("--node=a={}", cluster.addresses["a"]);
        let config = home.join(".config/rbc/mine.toml");
        cluster.environment.insert(("a", "RBC_CONFIG"), config.clone().into());
        cluster.environment.insert(("a", "RBC_RUN_DIR"), home.join(run_dir).into());
        let rbc = |arguments: &[&str]| {
            let mut command = Command::new(&program);
            command.env_clear().env("HOME", &home).env("RBC_NODE", "a").current_dir(&home);
            command.envs(session.map(|dir| ("XDG_RUNTIME_DIR", home.join(dir))));
            Ran::of(command.uid(NOBODY).gid(NOBODY).args(arguments))
        };
        rbc(&["init", "mine", "--ledger=file:own-ledger", &node]).ok();
        rbc(&["attach", "a.img", "--via=nbd:a.sock"]).ok();
        assert!(config.exists() && home.join(run_dir).join("mine@a/log").exists());
        rbc(&["status"]).ok();
        rbc(&["detach"]).ok();
    }
}
