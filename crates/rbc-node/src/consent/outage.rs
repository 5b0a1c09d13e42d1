//! What an operator is shown before consenting, and the terms that they can state.

use rbc_recovery::{Blocked, Candidate, Commit, NodeEntry, Record};
use rbc_types::{Digest, SectorSize, WriteIndex};
use serde::{Deserialize, Serialize};

use super::shortfall;
use crate::Probed;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outage {
    /// The active ballot's number, and the last write that the ledger knows of.
    pub ballot: u64,
    pub anchor_index: WriteIndex,
    /// Why consent is needed. `None` if it is not.
    pub reason: Option<String>,
    pub disks: Vec<DiskState>,
    /// The node whose copy the consent is about.
    pub chosen: Option<String>,
    /// The new record, if the consent founds one.
    pub founding: Option<Founding>,
    /// If the consent gives up damaged blocks and nothing else, how many are known.
    pub blocks_at_stake: Option<u64>,
    pub warnings: Vec<String>,
    pub token: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DiskState {
    pub node: String,
    pub answered: bool,
    /// The ballot and index that it holds. `None` if it is blank, failed or half overwritten.
    pub ballot: Option<u64>,
    pub write_index: Option<WriteIndex>,
    /// It has found damage, or cannot read its journal.
    pub damaged: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Founding {
    /// In bytes.
    pub size: u64,
    pub sector_size: SectorSize,
    pub f: usize,
    pub commit: Commit,
    pub nodes: Vec<String>,
    pub primary: String,
    /// The nodes that cannot be fenced, and so may go on beside the new founding.
    pub silent: Vec<String>,
    /// The only attestation policy that it allows.
    pub policy: Option<Digest>,
}

/// Where the operator departs from what is suggested.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// The node whose disk to reopen from.
    pub from: Option<String>,
    pub blocks: Option<u64>,
    pub sector_size: Option<SectorSize>,
    pub f: Option<usize>,
    pub commit: Option<Commit>,
    pub nodes: Option<Vec<NodeEntry>>,
    /// For the history.
    pub reason: Option<String>,
}

impl Terms {
    pub(crate) fn are_for_a_founding(&self) -> bool {
        *self != Self { from: self.from.clone(), reason: self.reason.clone(), ..Self::default() }
    }
}

impl Outage {
    /// The best of `candidates`, or the one that the operator has named.
    pub(crate) fn choose(
        &mut self,
        candidates: Vec<Candidate>,
        terms: &Terms,
        reason: String,
    ) -> Result<Option<Candidate>, String> {
        if candidates.iter().any(|it| it.position.ballot > candidates[0].position.ballot) {
            tracing::trace!(mark = "older-ballot-has-more-data");
        }
        let is_wanted =
            |it: &Candidate| terms.from.as_ref().is_none_or(|from| *from == it.node.name);
        let chosen = candidates.iter().find(|it| is_wanted(it)).cloned();
        match (&chosen, &terms.from) {
            (None, Some(from)) => {
                return Err(format!("node {from:?} offers no state of this volume; run `rbc recover` to see the nodes that do"));
            }
            (None, None) => self.warnings.push(
                "no disk that answered has any state of this volume, so there is nothing to consent to".into(),
            ),
            (Some(chosen), _) => {
                let state = |it: &Candidate| (it.position.ballot.number(), it.held);
                if state(&candidates[0]) > state(chosen) {
                    self.warnings.push(format!(
                        "the disk of node {:?} is newer than the chosen one, and what it has beyond that would be lost, flushed or not",
                        candidates[0].node.name
                    ));
                }
            }
        }
        self.warn_of_unknowns();
        self.reason = Some(reason);
        self.chosen = chosen.as_ref().map(|chosen| chosen.node.name.clone());
        Ok(chosen)
    }

    /// What the history says of a consent to this, which was given for `reason`.
    pub(crate) fn for_history(&self, reason: Option<&str>) -> String {
        let chosen = self.chosen.as_deref().unwrap_or_default();
        let disk = self.disks.iter().find(|disk| disk.node == chosen);
        let state = disk.and_then(|disk| disk.write_index.zip(disk.ballot)).unwrap_or_default();
        let mut text = match (self.blocks_at_stake, state) {
            (Some(blocks), _) => format!("{blocks} damaged blocks of node {chosen} are at stake"),
            (None, (index, ballot)) => format!(
                "the volume reopens from node {chosen}; all after write {index} of ballot {ballot} is at stake"
            ),
        };
        if self.founding.is_some() {
            text += "; the record is founded anew";
        } else if self.blocks_at_stake.is_none() {
            text += &format!(
                "; the ledger knew of write {} of ballot {}",
                self.anchor_index, self.ballot
            );
        }
        format!("{text}; reason: {}", reason.unwrap_or("none was given"))
    }

    pub(crate) fn offer_giving_up(&mut self, Probed { report, condition }: &Probed) {
        self.reason = Some(Blocked::Flawed(report.node.name.clone()).to_string());
        self.chosen = Some(report.node.name.clone());
        self.blocks_at_stake = Some(condition.blocks_at_stake);
        self.warn_of_unknowns();
        let is_other = |disk: &&DiskState| {
            disk.ballot.is_some() && !disk.damaged && disk.node != report.node.name
        };
        for DiskState { node, .. } in self.disks.iter().filter(is_other) {
            let first = if condition.serving { "detach the primary and " } else { "" };
            self.warnings.push(format!(
                "the disk of node {node:?} may be whole, and would be overwritten; to go back to it instead, {first}run `rbc recover --from {node}` on that node"
            ));
        }
    }

    /// Warns of the disks that may hold more than they show.
    fn warn_of_unknowns(&mut self) {
        for DiskState { node, answered, damaged, .. } in &self.disks {
            if !answered {
                self.warnings.push(format!(
                    "node {node:?} did not answer; its disk may hold more, or it may still be running"
                ));
            } else if *damaged && self.blocks_at_stake.is_none() {
                self.warnings.push(format!(
                    "the disk of node {node:?} is damaged or gives read errors, so it may hold more or less than it shows"
                ));
            }
        }
    }

    /// Warns of writes that a consent, given up to the ballot numbered `consented`, may have left out.
    /// No disk shows whether that took effect, or came to nothing after its opening batch.
    pub(crate) fn warn_of_longer_disks(&mut self, chosen: &Candidate, consented: u64) {
        let own = chosen.position.ballot.number();
        for DiskState { node, ballot, write_index, .. } in &self.disks {
            if ballot.is_some_and(|it| it < own && it <= consented)
                && *write_index > Some(chosen.held)
            {
                self.warnings.push(format!(
                    "the disk of node {node:?} has more writes, from before ballot {own}, and would be overwritten. A takeover drops only writes that were never flushed, but a consent can drop any. To keep them and lose all that was written since, use `--from {node}`"
                ));
            }
        }
    }

    /// Warns of what the record shows that `chosen` lacks.
    pub(crate) fn warn_of_losses(
        &mut self,
        record: &Record,
        chosen: &Candidate,
        blocks_flushes: bool,
    ) {
        let active = record.active.as_ref().filter(|_| !record.is_newly_founded());
        let is_current = |name: &&String| {
            self.disks.iter().any(|disk| disk.node == **name && disk.ballot >= Some(self.ballot))
        };
        if let Some(primary) = active.map(|it| &it.primary.name).filter(|it| !is_current(it)) {
            self.warnings.push(format!(
                "the disk of the last primary, {primary:?}, is absent or old; the others may lack flushed writes"
            ));
        }
        self.warnings.extend(shortfall::warning(record, chosen, blocks_flushes));
    }
}
