//! Nodes and etcd in network namespaces, with links cut one way or both.

use std::time::{Duration, Instant};

use crate::harness::{Cluster, Etcd, Model, Need, Spec, Suite, Writer, own_address, sh};

const HOSTS: [&str; 3] = ["a", "b", "ledger"];
const NEEDS: [Need; 5] = [
    Need::Root,
    Need::Program("ip"),
    Need::Program("nft"),
    Need::Program("etcd"),
    Need::Program("etcdctl"),
];

/// Packets from the first host do not reach the second.
type Cuts = &'static [(&'static str, &'static str)];

pub(crate) fn add(suite: &mut Suite) {
    let cases: [(&str, Cuts, bool); 6] = [
        ("between_the_nodes", &[("a", "b"), ("b", "a")], true),
        ("from_primary_to_backup", &[("a", "b")], true),
        ("from_backup_to_primary", &[("b", "a")], true),
        ("primary_cut_off", &[("a", "b"), ("b", "a"), ("a", "ledger"), ("ledger", "a")], true),
        ("ledger_to_primary", &[("ledger", "a")], true),
        ("backup_to_ledger", &[("b", "ledger")], false),
    ];
    for (name, cuts, b_can_win) in cases {
        suite.add(module_path!(), &format!("one_primary_at_most::{name}"), &NEEDS, move || {
            race(cuts, b_can_win)
        });
    }
    crate::tests!(suite, &NEEDS; a_backup_that_was_left_behind_cannot_take_over);
}

/// Namespaces that reach each other through a bridge in a further one, and nothing else.
struct Network(String);

impl Network {
    fn new() -> Self {
        let network = Self(format!("rbc-{:x}", own_address().to_bits()));
        let hub = network.namespace("hub");
        sh(&format!("ip netns add {hub}"));
        sh(&format!("ip -n {hub} link add name switch up type bridge"));
        for host in HOSTS {
            let namespace = network.namespace(host);
            sh(&format!("ip netns add {namespace}"));
            sh(&format!(
                "ip -n {hub} link add name to-{host} up master switch type veth peer name eth0 netns {namespace}"
            ));
            sh(&format!("ip -n {namespace} address add {}/24 dev eth0", address(host)));
            ["eth0", "lo"]
                .iter()
                .for_each(|link| drop(sh(&format!("ip -n {namespace} link set {link} up"))));
        }
        network
    }

    fn namespace(&self, host: &str) -> String {
        format!("{}-{host}", self.0)
    }

    fn cut(&self, cuts: Cuts) {
        for (from, to) in cuts {
            let rules =
                "add table ip cuts ; add chain ip cuts in { type filter hook input priority 0 ; }";
            sh(&format!(
                "ip netns exec {} nft {rules} ; add rule ip cuts in ip saddr {} drop",
                self.namespace(to),
                address(from)
            ));
        }
    }

    fn heal(&self) {
        HOSTS.iter().for_each(|host| {
            drop(sh(&format!("ip netns exec {} nft flush ruleset", self.namespace(host))))
        });
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for host in HOSTS.into_iter().chain(["hub"]) {
            std::process::Command::new("ip")
                .args(["netns", "delete", &self.namespace(host)])
                .output()
                .ok();
        }
    }
}

fn address(host: &str) -> String {
    format!("192.0.2.{}", 1 + HOSTS.iter().position(|other| *other == host).unwrap())
}

fn start() -> (Network, Etcd, Cluster, Writer) {
    let network = Network::new();
    let [a, b, ledger] = HOSTS.map(|host| (network.namespace(host), address(host)));
    let etcd = Etcd::start(1, false, Some((&ledger.0, &ledger.1)));
    let cluster = Cluster::start(Spec {
        ledger: Some(&etcd.url()),
        hosts: &[(&a.0, &a.1), (&b.0, &b.1)],
        ..Spec::default()
    });
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    (network, etcd, cluster, writer)
}

/// The backup tries to take over as the partition begins. Either node may win, but not both.
fn race(cuts: Cuts, b_can_win: bool) {
    let (network, _etcd, cluster, writer) = start();
    network.cut(cuts);
    let b_won = cluster.attach("b", &["--takeover", "--wait", "8"]).code == 0;
    let decided = Instant::now();
    assert!(b_can_win || !b_won);
    assert!(
        b_won || !cuts.contains(&("ledger", "a")),
        "a could not have moved on without the ledger"
    );
    if b_won {
        cluster.client("b").write(20 << 20, &[8; 4096], true).unwrap();
        // Long enough for the old primary to try an anchored configuration.
        std::thread::sleep(Duration::from_secs(6));
    } else {
        writer.advances();
    }
    network.heal();
    let (primary, backup) = if b_won { ("b", "a") } else { ("a", "b") };
    cluster.wait(backup, "it is a protected backup", |status| {
        status["state"] == "protected" && status["role"] == "backup"
    });
    assert_eq!(writer.record().flushes.iter().any(|(began, _)| *began > decided), !b_won);
    writer.finish().check(&mut cluster.client(primary));
    assert_eq!(
        cluster.client(primary).read(20 << 20, 4096).unwrap(),
        [if b_won { 8 } else { 0 }; 4096]
    );
}

fn a_backup_that_was_left_behind_cannot_take_over() {
    let (network, _etcd, cluster, writer) = start();
    network.cut(&[("a", "b"), ("b", "a")]);
    cluster.wait("a", "it is anchored", |status| status["anchored"] == true);
    cluster.attach("b", &["--takeover", "--wait", "3"]).fails(3, "no disk that answered reaches");
    writer.advances();
    network.heal();
    cluster.protected("a");
    assert_eq!(writer.record().errors, 0);
    writer.finish().check(&mut cluster.client("a"));
}
