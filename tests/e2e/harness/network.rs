//! Machines in network namespaces.

use super::{own_address, sh};

pub(crate) const MACHINES: [&str; 3] = ["a", "b", "ledger"];

/// Packets from the first machine do not reach the second.
pub(crate) type Partition = &'static [(&'static str, &'static str)];

/// Namespaces that reach each other through a bridge in a further one, and nothing else.
pub(crate) struct Network(String);

impl Network {
    pub(crate) fn new() -> Self {
        let network = Self(format!("rbc-{:x}", own_address().to_bits()));
        let hub = network.namespace("hub");
        sh(&format!("ip netns add {hub}"));
        sh(&format!("ip -n {hub} link add name switch up type bridge"));
        for machine in MACHINES {
            let namespace = network.namespace(machine);
            sh(&format!("ip netns add {namespace}"));
            sh(&format!(
                "ip -n {hub} link add name to-{machine} up master switch type veth peer name eth0 netns {namespace}"
            ));
            sh(&format!("ip -n {namespace} address add {}/24 dev eth0", address(machine)));
            ["eth0", "lo"]
                .iter()
                .for_each(|link| drop(sh(&format!("ip -n {namespace} link set {link} up"))));
        }
        network
    }

    pub(crate) fn namespace(&self, machine: &str) -> String {
        format!("{}-{machine}", self.0)
    }

    pub(crate) fn sever(&self, partition: Partition) {
        for (from, to) in partition {
            let rules = "add table ip partition ; add chain ip partition in { type filter hook input priority 0 ; }";
            sh(&format!(
                "ip netns exec {} nft {rules} ; add rule ip partition in ip saddr {} drop",
                self.namespace(to),
                address(from)
            ));
        }
    }

    pub(crate) fn heal(&self) {
        MACHINES.iter().for_each(|machine| {
            drop(sh(&format!("ip netns exec {} nft flush ruleset", self.namespace(machine))))
        });
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for machine in MACHINES.into_iter().chain(["hub"]) {
            std::process::Command::new("ip")
                .args(["netns", "delete", &self.namespace(machine)])
                .output()
                .ok();
        }
    }
}

pub(crate) fn address(machine: &str) -> String {
    format!("192.0.2.{}", 1 + MACHINES.iter().position(|other| *other == machine).unwrap())
}
