//! The volume's record in a file ledger, behind the nodes' backs.

use std::fs;

use rbc_crypto::{Keys, VolumeKey};
use rbc_ledger::{FileLedger, Ledger};
use serde_json::Value;

use super::{Cluster, block_on};

fn ledger(cluster: &Cluster) -> FileLedger {
    FileLedger::new(cluster.path("ledger"))
}

fn latest(cluster: &Cluster) -> (u64, Vec<u8>) {
    block_on(ledger(cluster).read_latest(&cluster.volume, [0; 16])).unwrap()
}

pub(crate) fn key(cluster: &Cluster) -> [u8; 32] {
    let text = fs::read_to_string(cluster.key_file()).unwrap();
    hex::FromHex::from_hex(text.trim()).unwrap()
}

pub(crate) fn keys(cluster: &Cluster) -> Keys {
    let config: toml::Table = fs::read_to_string(cluster.config()).unwrap().parse().unwrap();
    VolumeKey::new(key(cluster).into()).derive(config["id"].clone().try_into().unwrap())
}

pub(crate) fn version(cluster: &Cluster) -> u64 {
    u64::from_le_bytes(*latest(cluster).1.first_chunk().unwrap())
}

pub(crate) fn json(cluster: &Cluster) -> Value {
    let entry = latest(cluster).1;
    serde_json::from_slice(&entry[8..entry.len() - 32]).unwrap()
}

/// Without `history`, which every new record has.
pub(crate) fn features(cluster: &Cluster) -> Vec<String> {
    let all: Vec<String> =
        serde_json::from_value(json(cluster)["features"].clone()).unwrap_or_default();
    all.into_iter().filter(|name| name != "history").collect()
}

pub(crate) fn remove(cluster: &Cluster) {
    // At once, so that no node finds half of it.
    let gone = tempfile::tempdir_in(cluster.path("")).unwrap();
    fs::rename(cluster.path("ledger").join(&cluster.volume), gone.path().join("record")).unwrap();
}

/// Appends an entry that no key has signed.
pub(crate) fn damage(cluster: &Cluster) {
    let (index, entry) = latest(cluster);
    block_on(ledger(cluster).append(&cluster.volume, &entry[..entry.len() / 2], index + 1))
        .unwrap();
}

/// Appends an authentic entry, as another release would.
pub(crate) fn rewrite(cluster: &Cluster, version: u64, features: &[&str]) {
    let label = &cluster.volume;
    super::eventually("the ledger takes the entry", || {
        let (index, old) = latest(cluster);
        let mut record: Value = serde_json::from_slice(&old[8..old.len() - 32]).unwrap();
        record["features"] = features.into();
        let keys = keys(cluster);
        let body = [&version.to_le_bytes(), record.to_string().as_bytes()].concat();
        let [length, next] = [label.len() as u64, index + 1].map(u64::to_le_bytes);
        let tag = keys.ledger.sign(&[&length, label.as_bytes(), &next, &body].concat());
        block_on(ledger(cluster).append(label, &[&body[..], &tag.0].concat(), index + 1)).ok()
    });
}
