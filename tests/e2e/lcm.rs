//! The key-value example on an rbc volume.

use std::process::{Child, Command};

use crate::harness::{Cluster, Mount, Need, Ran, Spec, Suite, example, own_address, sh};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Loop, Need::Example("kv")];
        clients_miss_a_repaired_rollback_and_report_an_accepted_one,
    );
}

/// The server, on the mounted volume. Dropping it is kill -9.
struct Service {
    process: Child,
    _mount: Mount,
}

impl Service {
    fn start(cluster: &Cluster, address: &str) -> Self {
        let mount = Mount::new(cluster.device("a"), cluster.path("mnt"));
        if !cluster.path("keys").exists() {
            Ran::of(&mut kv(cluster, "init keys mnt/state 3")).ok();
        }
        Self {
            process: kv(cluster, &format!("serve keys mnt/state {address}")).spawn().unwrap(),
            _mount: mount,
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn kv(cluster: &Cluster, line: &str) -> Command {
    let mut command = Command::new(example("kv"));
    command.current_dir(cluster.path("")).args(line.split_whitespace());
    command
}

fn clients_miss_a_repaired_rollback_and_report_an_accepted_one() {
    let (mut cluster, address) = (
        Cluster::start(Spec { via: Some("loop"), ..Spec::default() }),
        format!("{}:7600", own_address()),
    );
    let ask = |cluster: &Cluster, verb: &str, client: u8, rest: &str| {
        Ran::of(&mut kv(cluster, &format!("{verb} keys/client-{client} {address} {rest}")))
    };
    sh(&format!("mkfs.ext4 -q {}", cluster.device("a")));
    let service = Service::start(&cluster, &address);
    ask(&cluster, "put", 1, "balance 100").ok();
    cluster.snapshot("a", "old");
    ask(&cluster, "put", 2, "balance 60").ok();

    cluster.kill(&["a"]);
    drop(service);
    cluster.restore("a", "old");
    cluster.serve("a");
    let service = Service::start(&cluster, &address);
    for client in 1..=3 {
        assert_eq!(ask(&cluster, "get", client, "balance").ok(), "60\n");
    }
    assert!(ask(&cluster, "get", 1, "balance").stderr.contains("operation 6; stable up to 2"));

    cluster.protected("a");
    for node in ["a", "b"] {
        cluster.snapshot(node, "old");
    }
    ask(&cluster, "put", 2, "balance 0").ok();
    cluster.kill(&["a", "b"]);
    drop(service);
    for node in ["b", "a"] {
        cluster.restore(node, "old");
        cluster.serve(node);
    }
    cluster.consent("a");
    let _service = Service::start(&cluster, &address);
    // The others lost nothing, and hear of it through the one that did.
    for client in [2, 1, 3] {
        ask(&cluster, "get", client, "balance").fails(3, "rolled back or forked");
    }
    assert_eq!(cluster.status("a")["rollbacks_accepted"], 1);
}
