//! The one place that changes a record's list of allowed policies.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::join_all;
use rbc_node::Register;
use rbc_recovery::{NodeEntry, Record, RecordError};
use rbc_transport::{Lookout, Sighting};
use rbc_types::Digest;
use tokio::time::timeout;

use super::{PATIENCE, ledger_trouble};
use crate::config::Config;
use crate::{say, warn};

/// A primary that anchors its flushes competes for every append.
const WRITE_PATIENCE: Duration = Duration::from_secs(30);

/// What the list becomes, and why.
struct Revision {
    own: Digest,
    before: BTreeSet<Digest>,
    after: BTreeSet<Digest>,
    /// The nodes that run with each allowed policy.
    running: BTreeMap<Digest, Vec<String>>,
    /// The nodes that may be running, each with why that is not known.
    silent: Vec<(String, String)>,
}

/// Allows `own`, drops what can be dropped, and says so. An error says what to do next.
pub(super) async fn revise(
    config: &Config,
    register: &Register,
    lookout: &Lookout,
    own: Digest,
    force: bool,
) -> anyhow::Result<()> {
    let seen = timeout(PATIENCE, register.refresh()).await.ok().transpose();
    let seen = seen.map_err(Into::into).and_then(super::answered).map_err(ledger_trouble)?;
    if seen.version < 2 {
        bail!(
            "the record has version 1, which lists no policies; upgrade every node, start them all, and run this again"
        );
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
    let updated = timeout(WRITE_PATIENCE, register.update(change)).await;
    let updated = updated.context("the ledger has not confirmed the change; run this again")?;
    if let Err(error) = updated {
        bail!("{error}; run this again");
    }
    revision.show();
    Ok(())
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

    fn show(&self) {
        let Self { own, before, after, running, silent } = self;
        if after.is_empty() {
            say!("The record lists no policy yet, so it still allows every one.");
        } else {
            let since = if before.contains(own) { "already" } else { "now" };
            say!("This configuration's policy, {own:?}, is {since} allowed.");
        }
        let known: BTreeSet<_> = before.iter().chain(running.keys()).collect();
        let others = known.into_iter().filter(|policy| *policy != own && !after.is_empty());
        for policy in others {
            match (after.contains(policy), running.get(policy).map(|names| nodes(names))) {
                (true, Some(nodes)) => say!(
                    "Kept policy {policy:?}: it is in use on {nodes}. To drop it, move each to this configuration and run this again, or use --force."
                ),
                (true, None) => say!("Kept policy {policy:?}: a silent node may have it."),
                (false, Some(nodes)) => say!(
                    "Dropped policy {policy:?}, as forced: {nodes} will stop and wipe the key."
                ),
                (false, None) if silent.is_empty() => {
                    say!("Dropped policy {policy:?}: no running node has it.");
                }
                (false, None) => say!("Dropped policy {policy:?}, as forced."),
            }
        }
        if before.is_empty() && !after.is_empty() {
            say!("The record listed no policy before. Any that it does not list now is revoked.");
        }
        for (name, why) in silent.iter().filter(|_| *after != [*own].into()) {
            warn!(
                "nothing was revoked, because node {name:?} may be running with another policy ({why}); run this again once it answers, or use --force"
            );
        }
    }
}

fn nodes(names: &[String]) -> String {
    let quoted = Vec::from_iter(names.iter().map(|name| format!("{name:?}")));
    format!("node{} {}", if names.len() == 1 { "" } else { "s" }, quoted.join(", "))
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
