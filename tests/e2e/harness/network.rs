//! Hosts in network namespaces.

use super::{own_address, sh};

pub(crate) const HOSTS: [&str; 3] = ["a", "b", "ledger"];

/// Packets from the first host do not reach the second.
pub(crate) type Cuts = &'static [(&'static str, &'static str)];

/// Namespaces that reach each other through a bridge in a further one, and nothing else.
pub(crate) struct Network(String);

impl Network {
    pub(crate) fn new() -> Self {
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

    pub(crate) fn namespace(&self, host: &str) -> String {
        format!("{}-{host}", self.0)
    }

    pub(crate) fn cut(&self, cuts: Cuts) {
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

    pub(crate) fn heal(&self) {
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

pub(crate) fn address(host: &str) -> String {
    format!("192.0.2.{}", 1 + HOSTS.iter().position(|other| *other == host).unwrap())
}
