//! Revising a record's list of allowed policies.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Context;
use futures::future::join_all;
use rbc_node::{Register, RegisterError};
use rbc_recovery::{NodeEntry, Record, RecordError};
use rbc_transport::{Lookout, Sighting};
use rbc_types::Digest;
use tokio::time::timeout;

use crate::config::Config;

/// The longest that a handshake, the node's answer or a read of the ledger may take.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// A primary that anchors its flushes competes for every append.
const WRITE_PATIENCE: Duration = Duration::from_secs(30);

/// What the list becomes, and why.
pub struct Revision {
    pub own: Digest,
    pub before: BTreeSet<Digest>,
    pub after: BTreeSet<Digest>,
    /// The nodes that run with each allowed policy.
    pub running: BTreeMap<Digest, Vec<String>>,
    /// The nodes that may be running, each with why that is not known.
    pub silent: Vec<(String, String)>,
}

/// Each says what to do next.
#[derive(Debug, thiserror::Error)]
pub enum Unrevised {
    #[error("the ledger has not confirmed the change; run this again")]
    Unconfirmed,
    #[error("{0}")]
    Unchanged(String),
}

/// Allows `own`, and drops what can be dropped.
pub(super) async fn revise(
    config: &Config,
    register: &Register,
    lookout: &Lookout,
    own: Digest,
    force: bool,
) -> Result<Revision, Unrevised> {
    let seen = timeout(PATIENCE, register.refresh()).await.ok().transpose();
    let seen = seen.map_err(Into::into).and_then(answered).map_err(ledger_trouble)?;
    if seen.version < 2 {
        return Err(Unrevised::Unchanged(
            "the record has version 1, which lists no policies; upgrade every node, start them all, and run this again".into()
        ));
    }
    let look = async |node: &NodeEntry| {
        let sighting = match node.locate(&config.nodes) {
            Some(address) => lookout.look(&node.name, address, config.timeout()).await,
            None => Sighting::Silent("`nodes` lacks its address".into()),
        };
        (node.name.clone(), sighting)
    };
    let revision = Revision::new(&seen, join_all(seen.nodes.iter().map(look)).await, own, force);
    let change = |record: &mut Record| {
        let is_known = [&revision.before, &revision.after].contains(&&record.policies);
        if !is_known || record.nodes != seen.nodes {
            let changed = "someone else changed the policies or the nodes meanwhile";
            return Err(RecordError::Invalid(changed.into()));
        }
        record.policies.clone_from(&revision.after);
        Ok(())
    };
    match timeout(WRITE_PATIENCE, register.update(change)).await {
        Ok(Ok(_)) => Ok(revision),
        Ok(Err(error)) => Err(Unrevised::Unchanged(format!("{error}; run this again"))),
        Err(_) => Err(Unrevised::Unconfirmed),
    }
}

impl Revision {
    fn new(record: &Record, sightings: Vec<(String, Sighting)>, own: Digest, force: bool) -> Self {
        let (mut running, mut silent) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (name, sighting) in sightings {
            match sighting {
                // A node cannot bring its policy back by running.
                Sighting::Running(Some(policy)) if record.allows(policy) => {
                    running.entry(policy).or_default().push(name);
                }
                Sighting::Running(_) | Sighting::NotRunning => {}
                Sighting::Silent(why) => silent.push((name, why)),
            }
        }
        let before = record.policies.clone();
        let after = if force {
            [own].into()
        } else if silent.is_empty() {
            running.keys().copied().chain([own]).collect()
        } else if before.is_empty() {
            // A first entry would drop every policy that was not seen.
            BTreeSet::new()
        } else {
            before.iter().copied().chain([own]).collect()
        };
        Self { own, before, after, running, silent }
    }
}

pub(super) fn answered<T>(answer: Option<T>) -> anyhow::Result<T> {
    answer.context("the ledger does not answer")
}

/// Adds what to do about a record that cannot be read.
pub(super) fn ledger_trouble(error: anyhow::Error) -> Unrevised {
    Unrevised::Unchanged(if error.downcast_ref().is_some_and(RegisterError::is_loss) {
        format!(
            "{error}. If the record is lost, give each node the key, and run `rbc recover` on one that has this configuration: the new record allows only that"
        )
    } else {
        format!("{error}. Run this again when this machine can read the record")
    })
}

#[cfg(test)]
mod tests {
    use rbc_recovery::Commit;

    use super::*;

    #[test]
    fn only_force_drops_a_policy_that_may_be_in_use() {
        let policy = |byte: &u8| Digest([*byte; 32]);
        let runs = |byte| Sighting::Running(Some(policy(&byte)));
        let silent = || Sighting::Silent(String::new());
        let cases: [(&[u8], _, _, &[u8]); 8] = [
            (&[], [Sighting::NotRunning, Sighting::Running(None)], false, &[9]),
            (&[], [runs(1), runs(2)], false, &[1, 2, 9]),
            (&[], [runs(1), silent()], false, &[]),
            (&[], [runs(1), silent()], true, &[9]),
            (&[1, 2], [runs(1), Sighting::NotRunning], false, &[1, 9]),
            (&[1, 2], [runs(1), silent()], false, &[1, 2, 9]),
            (&[1, 2], [runs(1), runs(2)], true, &[9]),
            (&[1], [runs(2), runs(9)], false, &[9]),
        ];
        for (before, sightings, force, after) in cases {
            let mut record = Record::new(Default::default(), None, 0, Commit::Disk, Vec::new());
            record.policies = before.iter().map(policy).collect();
            let named = sightings.iter().map(|it| (String::new(), it.clone())).collect();
            let revised = Revision::new(&record, named, policy(&9), force).after;
            assert_eq!(revised, after.iter().map(policy).collect(), "{before:?} {sightings:?}");
        }
    }
}
