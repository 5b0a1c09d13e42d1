//! The ledger and the nodes as they have just answered, and what a token can stand for.

use std::sync::Arc;

use rbc_crypto::{Codec, sha256};
use rbc_recovery::{Candidate, Member, NodeEntry, Record, Report, Rollback};

use crate::context::Context;
use crate::slot::Entry;
use crate::{Consent, DiskState, Outage, Probed};

pub(super) struct Survey {
    /// If it is lost, the last one known.
    pub(super) record: Arc<Record>,
    pub(super) asked: Vec<NodeEntry>,
    pub(super) probed: Vec<Probed>,
}

pub(super) enum Remedy {
    /// Reopen from this state, although it may be old.
    Reopen(Candidate),
    /// The same under a new record, in the place of this entry.
    Found(Candidate, Box<Record>, Entry),
    /// Go on without the damaged blocks of this process's copy.
    GiveUp(Member),
}

impl Survey {
    pub(super) fn reports(&self) -> Vec<Report> {
        self.probed.iter().map(|node| node.report.clone()).collect()
    }

    pub(super) fn report(&self, name: &str) -> Option<&Report> {
        self.probed.iter().map(|node| &node.report).find(|report| report.node.name == name)
    }

    pub(super) fn entry(&self, name: &str) -> NodeEntry {
        NodeEntry::among(&self.asked, name)
    }

    pub(super) fn disks(&self, candidates: &[Candidate]) -> Vec<DiskState> {
        let disk = |NodeEntry { name, .. }: &NodeEntry| {
            let state = candidates.iter().find(|candidate| candidate.node.name == *name);
            DiskState {
                node: name.clone(),
                answered: self.report(name).is_some(),
                ballot: state.map(|state| state.position.ballot.number()),
                write_index: state.map(|state| state.held),
                damaged: self.report(name).is_some_and(|report| report.is_flawed),
            }
        };
        self.asked.iter().map(disk).collect()
    }

    /// Gives `node` the consent to reopen from its copy or, with `None`, to give up its damaged blocks.
    pub(super) async fn tell(
        &self,
        cx: &Context,
        node: &Member,
        rollback: Option<Rollback>,
    ) -> Result<(), String> {
        let peer = cx.peers.get(&self.entry(&node.name));
        let told =
            cx.call(cx.timeouts.call, peer.consent(Consent { to: node.identity, rollback })).await;
        told.map_err(|error| {
            format!(
                "node {:?} did not take the consent ({error}); run `rbc recover` again",
                node.name
            )
        })
    }

    /// Binds `remedy` to the active ballot, and to what the operator is shown.
    pub(super) fn token(&self, remedy: &Remedy, outage: &Outage) -> String {
        let mut bound = b"rbc/2 consent".to_vec();
        self.record.volume.put(&mut bound);
        self.record.anchor().ballot.put(&mut bound);
        match remedy {
            Remedy::Reopen(chosen) | Remedy::Found(chosen, ..) => {
                chosen.node.identity.put(&mut bound);
                chosen.position.put(&mut bound);
                chosen.held.put(&mut bound);
            }
            Remedy::GiveUp(node) => node.identity.put(&mut bound),
        }
        let nodes = match remedy {
            Remedy::Found(_, record, _) => Some(&record.nodes),
            _ => None,
        };
        let shown = (&outage.founding, nodes, outage.blocks_at_stake);
        serde_json::to_writer(&mut bound, &shown).expect("it has only string keys");
        hex::encode(&sha256(&bound).0[..10])
    }
}

pub(super) fn log_rollback(chosen: &Candidate) {
    tracing::warn!(
        event = "rollback_accepted",
        "the operator accepted a rollback to write {} of ballot {}",
        chosen.held,
        chosen.position.ballot
    );
}
