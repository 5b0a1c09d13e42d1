//! The volume's record in the ledger, and the changes that ballots make to it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use rbc_types::{
    Ballot, Digest, FinalMark, Identity, MAX_BLOCKS, Position, SectorSize, VolumeId, WriteIndex,
};
use serde::{Deserialize, Serialize};

use crate::{Fate, Filling, History, Snapshots};

/// The most nodes that a volume has.
pub const MAX_NODES: usize = 9;
/// The most accepted rollbacks that a record lists.
const MAX_ROLLBACKS: usize = 1024;
/// The most addresses that are remembered of one node.
const MAX_KNOWN_ADDRESSES: usize = 32;
/// The most policies that a record allows at once.
const MAX_POLICIES: usize = 64;

/// A founding skips this many ballots. A silent node may have seen a few more than any that
/// answered, and must not take the new record for an old one when it returns.
pub const BALLOT_MARGIN: u64 = 1000;

/// The newest format. It is the last: later work adds to [`Record::features`] instead.
pub const RECORD_VERSION: u64 = 2;

/// The feature of a record in which more than `2f + 1` nodes stay.
const SPARES: &str = "spares";
/// The features that this release knows.
pub const FEATURES: [&str; 7] =
    ["leaving", SPARES, "sectors", "snapshots", "filling", "history", "moves"];

/// All that decides a volume's identity, size and rules. Nothing on a disk does (R13).
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    /// The format that it is written in, which rises only when every node reads the next.
    #[serde(skip)]
    pub version: u64,
    /// What a reader must know, by name. Whatever adds a field or a rule adds one.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub features: BTreeSet<String>,
    pub volume: VolumeId,
    /// The size. `None` until the first primary's disk has decided it.
    pub blocks: Option<u64>,
    /// It never changes.
    #[serde(default, skip_serializing_if = "SectorSize::is_block")]
    pub sector_size: SectorSize,
    /// What the next configuration will have. The active one keeps its own.
    pub f: usize,
    pub commit: Commit,
    /// The first is the first primary.
    pub nodes: Vec<NodeEntry>,
    /// The nodes that the primary removes once all the others have complete copies.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub leaving: BTreeSet<String>,
    /// They have, and the primary is reading all of its own back once more.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_verifying: bool,
    /// The highest ballot that anyone has proposed.
    pub proposed: Option<Proposal>,
    pub active: Option<Configuration>,
    /// How long the active primary serves reads unheard, in milliseconds (R17).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<u64>,
    pub rollbacks: Vec<Rollback>,
    /// The fingerprints of the attestation policies that may have the key. Without any, all may.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub policies: BTreeSet<Digest>,
    /// The identity of the ledger that gave out the last ballot, if that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ledger: Option<Digest>,
    #[serde(default, skip_serializing_if = "Snapshots::is_empty")]
    pub snapshots: Snapshots,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filling: Option<Filling>,
    #[serde(default, skip_serializing_if = "History::is_empty")]
    pub history: History,
    /// How often it has moved to another ledger, if ever.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moves: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fate: Option<Fate>,
}

/// What a flush waits for in a replicated configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Commit {
    /// The backups.
    Memory,
    /// The backups and the primary's disk.
    Disk,
    /// Those, and then the anchor.
    Ledger,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeEntry {
    pub name: String,
    /// Set for a node that was added or moved after `init`.
    pub address: Option<String>,
    /// That address, and every other that the name is known to have had. It tells a configuration
    /// file that is older than this entry from a newer one. If it is empty, all count as older.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub known_addresses: Vec<String>,
}

impl NodeEntry {
    /// One whose address is in the configuration file alone.
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), address: None, known_addresses: Vec::new() }
    }

    /// One that the record does not have yet.
    pub fn added(name: &str, address: &str, configured: &BTreeMap<String, String>) -> Self {
        Self { known_addresses: vec![address.to_owned()], ..Self::named(name) }
            .at(address, configured)
    }

    /// This node at `address`, whatever the file has `configured` for it so far.
    pub fn at(&self, address: &str, configured: &BTreeMap<String, String>) -> Self {
        let recorded = self.known_addresses.iter().chain(&self.address).map(String::as_str);
        let mut known = BTreeSet::from_iter(recorded.chain([address]));
        // A file that has been brought up to date no longer shows what its older copies say.
        let is_older = configured.get(&self.name).is_some_and(|filed| known.insert(filed));
        let are_all_known =
            (is_older || !self.known_addresses.is_empty()) && known.len() <= MAX_KNOWN_ADDRESSES;
        Self {
            name: self.name.clone(),
            address: Some(address.to_owned()),
            known_addresses: known.into_iter().filter(|_| are_all_known).map(Into::into).collect(),
        }
    }

    /// The one of `nodes` that is called `name`, or else one without an address.
    pub fn among(nodes: &[Self], name: &str) -> Self {
        let listed = nodes.iter().find(|node| node.name == name).cloned();
        listed.unwrap_or_else(|| Self::named(name))
    }

    /// Where it listens. The newer of the ledger's address and the `configured` one counts.
    pub fn locate<'a>(&'a self, configured: &'a BTreeMap<String, String>) -> Option<&'a String> {
        let (filed, known) = (configured.get(&self.name), &self.known_addresses);
        let newer = filed.filter(|address| !known.is_empty() && !known.contains(address));
        newer.or(self.address.as_ref()).or(filed)
    }

    /// What to tell the operator if the `configured` address is not the one that counts.
    pub fn overrules(&self, configured: &BTreeMap<String, String>) -> Option<String> {
        let (name, filed, used) =
            (&self.name, configured.get(&self.name)?, self.locate(configured)?);
        (filed != used).then(|| format!(
            "node {name:?} is at {used} by the ledger's record, and not at {filed} as the configuration says; correct the configuration, or run `rbc reconfigure --move {name}={filed}`"
        ))
    }
}

/// One process of one node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub identity: Identity,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Proposal {
    pub ballot: Ballot,
    pub by: Member,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Configuration {
    pub primary: Member,
    pub backups: Vec<Member>,
    pub f: usize,
    /// The opening batch, or a later position that the primary's disk held. Its ballot is this
    /// configuration's.
    pub anchor: Position,
}

/// An operator's consent to reopen from a state whose freshness could not be proved (R14).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rollback {
    /// The active configuration's anchor. The consent is void once that ballot is retired.
    pub anchor: Position,
    pub position: Position,
    /// How far the chosen disk had the data.
    pub held: WriteIndex,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("node {:?} has proposed the higher ballot {}", .0.by.name, .0.ballot)]
    Superseded(Proposal),
    #[error("another primary was recorded in the meantime")]
    Changed,
    #[error("{0}")]
    Invalid(String),
}

impl Configuration {
    pub fn ballot(&self) -> Ballot {
        self.anchor.ballot
    }

    /// The primary, then the backups.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        std::iter::once(&self.primary).chain(&self.backups)
    }

    pub fn lists(&self, identity: Identity) -> bool {
        self.members().any(|member| member.identity == identity)
    }

    /// Whether the backups alone can vouch for a flush. Otherwise the configuration is anchored.
    pub fn is_replicated(&self) -> bool {
        self.f > 0 && self.backups.len() >= self.f
    }

    /// Whether every flush is recorded in the ledger before it completes.
    pub fn anchors_flushes(&self, commit: Commit) -> bool {
        !self.is_replicated() || commit == Commit::Ledger
    }
}

impl Record {
    pub fn new(
        volume: VolumeId,
        blocks: Option<u64>,
        f: usize,
        commit: Commit,
        names: Vec<String>,
    ) -> Self {
        let mut record = Self {
            version: RECORD_VERSION,
            features: BTreeSet::new(),
            volume,
            blocks,
            sector_size: SectorSize::Block,
            f,
            commit,
            nodes: Vec::new(),
            leaving: BTreeSet::new(),
            is_verifying: false,
            proposed: None,
            active: None,
            lease: None,
            rollbacks: Vec::new(),
            policies: BTreeSet::new(),
            ledger: None,
            snapshots: Snapshots::default(),
            filling: None,
            history: History::default(),
            moves: None,
            fate: None,
        };
        record
            .set_nodes(names.iter().map(|name| NodeEntry::named(name)).collect(), BTreeSet::new());
        record
    }

    /// The values of `f` that go with `count` nodes. A fence hears `N - f` members, so it meets the
    /// `f` backups of any flush or lease however large `N` is. With `f = 0` no flush would wait for one.
    pub fn choices_of_f(count: usize) -> Range<usize> {
        usize::from(count > 1)..count
    }

    /// Checks the limits that every record keeps.
    pub fn validate(&self) -> Result<(), RecordError> {
        let (count, f) = (self.staying().count(), self.f);
        let repeated = self
            .nodes
            .iter()
            .enumerate()
            .find(|(nth, node)| self.nodes[..*nth].iter().any(|other| other.name == node.name));
        let problem = if !(1..=MAX_NODES).contains(&count) {
            format!("a volume has 1 to {MAX_NODES} nodes, not {count}")
        } else if self.leaving.len() > MAX_NODES {
            format!("at most {MAX_NODES} nodes can be on their way out at once")
        } else if let Some((_, node)) = repeated {
            format!("node {:?} is named twice", node.name)
        } else if !Self::choices_of_f(count).contains(&f) {
            let least = Self::choices_of_f(count).start;
            format!("with {count} node(s), f must be from {least} to {}, not {f}", count - 1)
        } else if self.has_spares() && !self.features.contains(SPARES) {
            format!("with {count} nodes and f = {f}, the record needs the feature {SPARES:?}")
        } else if self.blocks.is_some_and(|blocks| !(1..=MAX_BLOCKS).contains(&blocks)) {
            "a volume's size must be from 4 KiB to 128 TiB".to_owned()
        } else if !self.has_node(self.primary_name()) {
            format!(
                "node {:?} is the primary; take over on another node before removing it",
                self.primary_name()
            )
        } else if self.highest_ballot() == Ballot(u64::MAX) {
            "the record has used up its ballots".to_owned()
        } else if self.rollbacks.len() > MAX_ROLLBACKS {
            format!(
                "the record already lists {MAX_ROLLBACKS} accepted rollbacks, which is its limit"
            )
        } else if self.policies.len() > MAX_POLICIES {
            format!("the record already allows {MAX_POLICIES} policies, which is its limit")
        } else if self.version < 2
            && !(self.features.is_empty()
                && self.policies.is_empty()
                && self.ledger.is_none()
                && self.lease.is_none())
        {
            "that needs version 2 of the record; upgrade every node, and start them all".to_owned()
        } else {
            return Ok(());
        };
        Err(RecordError::Invalid(problem))
    }

    pub fn has_node(&self, name: &str) -> bool {
        self.nodes.iter().any(|node| node.name == name)
    }

    /// The entry of the node called `name`, which may have been removed.
    pub fn entry(&self, name: &str) -> NodeEntry {
        NodeEntry::among(&self.nodes, name)
    }

    /// In blocks, or zero while it is undecided.
    pub fn size(&self) -> u64 {
        self.blocks.unwrap_or_default()
    }

    /// The nodes that are not on their way out.
    pub fn staying(&self) -> impl Iterator<Item = &NodeEntry> {
        self.nodes.iter().filter(|node| !self.leaving.contains(&node.name))
    }

    fn has_spares(&self) -> bool {
        self.staying().count() > self.f.saturating_mul(2).saturating_add(1)
    }

    /// The `f` of the next configuration. A lower one waits until the leaving nodes have gone, since
    /// that may yet be called off.
    pub fn next_f(&self) -> usize {
        let present = self.active.as_ref().filter(|_| !self.leaving.is_empty());
        present.map_or(0, |active| active.f.min(self.nodes.len() - 1)).max(self.f)
    }

    /// Whether the active configuration has the `f` and only the nodes that it should.
    pub fn is_in_force(&self) -> bool {
        self.active.as_ref().is_some_and(|active| {
            active.ballot() == self.highest_ballot()
                && active.f == self.next_f()
                && active.members().all(|member| self.has_node(&member.name))
        })
    }

    /// Set `f` first, because the features follow from both.
    pub fn set_nodes(&mut self, nodes: Vec<NodeEntry>, mut leaving: BTreeSet<String>) {
        leaving.retain(|name| nodes.iter().any(|node| node.name == *name));
        self.is_verifying &= (&self.nodes, &self.leaving) == (&nodes, &leaving);
        self.nodes = nodes;
        self.leaving = leaving;
        self.name_features();
    }

    pub fn set_sector_size(&mut self, sector_size: SectorSize) {
        self.sector_size = sector_size;
        self.name_features();
    }

    pub fn set_fate(&mut self, fate: Option<Fate>) {
        (self.version, self.fate) = (RECORD_VERSION, fate);
        self.name_features();
    }

    /// Makes a `change` for `primary`, unless someone else has proposed since.
    pub fn change_for(
        &mut self,
        primary: Identity,
        change: impl FnOnce(&mut Self) -> Result<(), RecordError>,
    ) -> Result<(), RecordError> {
        self.check_lead(primary)?;
        change(self).map(|()| self.name_features())
    }

    pub(crate) fn name_features(&mut self) {
        let are_used = [
            !self.leaving.is_empty(),
            self.has_spares(),
            !self.sector_size.is_block(),
            !self.snapshots.is_empty(),
            self.filling.is_some(),
            !self.history.is_empty(),
            self.moves.is_some() || self.fate.is_some(),
        ];
        for (name, is_used) in FEATURES.into_iter().zip(are_used) {
            self.features.remove(name);
            self.features.extend(is_used.then(|| name.to_owned()));
        }
    }

    pub fn allows(&self, policy: Digest) -> bool {
        self.policies.is_empty() || self.policies.contains(&policy)
    }

    /// The node that opens the volume without being told to take over.
    pub fn primary_name(&self) -> &str {
        let first = self.nodes.first().map_or("", |node| &node.name);
        self.active.as_ref().map_or(first, |active| &active.primary.name)
    }

    /// The active configuration's anchor, or the empty volume's position.
    pub fn anchor(&self) -> Position {
        self.active.as_ref().map_or_else(Position::default, |active| active.anchor)
    }

    pub fn highest_ballot(&self) -> Ballot {
        self.proposed.as_ref().map_or(Ballot(0), |proposal| proposal.ballot)
    }

    /// Whether a final mark is, or may yet become, a member's answer.
    pub fn counts(&self, mark: &FinalMark) -> bool {
        let ballot = mark.standing.head.position.ballot;
        self.lists(mark.identity)
            || (ballot > self.anchor().ballot && ballot >= self.highest_ballot())
    }

    /// The ballot to propose to the `ledger` of that identity, with `random` for its tag (R15). A founding
    /// that was not recorded can have left a promise that the ledger never gave out.
    pub fn next_ballot(&self, promised: Ballot, ledger: Option<Digest>, random: u64) -> Ballot {
        let is_refounded = self.ledger.is_some() && self.ledger != ledger;
        let steps = if is_refounded { BALLOT_MARGIN } else { 1 };
        self.highest_ballot().max(promised).after(steps, random)
    }

    /// Whether the primary of `active`, whose ballot had the size `blocks`, owes this record a new ballot.
    pub fn outdates(&self, active: &Configuration, blocks: u64) -> bool {
        // A ballot that failed has left the volume paused, or at least the backups fenced.
        self.highest_ballot() > active.ballot()
            // A consent that was given where this primary was thought dead must not wait for its death.
            || self.consent().is_some_and(|consent| consent.anchor.ballot == active.ballot())
            // The disks then show up any record from before the growth as old.
            || self.size() > blocks
            || self.next_f() != active.f
    }

    /// Notes the active primary's lease for a successor, whose own may be another (R17).
    pub fn set_lease(&mut self, lease: Duration) {
        self.lease = (self.version >= 2).then_some(lease.as_micros().div_ceil(1000) as u64);
    }

    /// MatchA. The proposer decided to go ahead on the record `seen`. If the size
    /// is still open, `capacity` becomes it. Like every change here, it can be applied twice (R8).
    pub fn propose(
        &mut self,
        proposal: &Proposal,
        seen: &Self,
        capacity: u64,
    ) -> Result<(), RecordError> {
        if self.proposed.as_ref() == Some(proposal) {
            return Ok(());
        }
        if let Some(higher) = self.proposed.as_ref().filter(|_| self.proposed != seen.proposed) {
            return Err(RecordError::Superseded(higher.clone()));
        }
        if self.anchor().ballot != seen.anchor().ballot {
            return Err(RecordError::Changed);
        }
        if self.rival_of(proposal.by.identity).is_some() {
            self.snapshots.running = None;
        }
        self.proposed = Some(proposal.clone());
        self.blocks.get_or_insert(capacity);
        Ok(())
    }

    /// Retires the old configuration, unless a higher ballot has been proposed.
    pub fn activate(&mut self, configuration: &Configuration) -> Result<(), RecordError> {
        match &self.proposed {
            Some(other) if other.ballot != configuration.ballot() => {
                Err(RecordError::Superseded(other.clone()))
            }
            _ => {
                self.active = Some(configuration.clone());
                Ok(())
            }
        }
    }

    /// Moves the anchor forward for `primary`, unless someone else has proposed since.
    pub fn raise_anchor(
        &mut self,
        primary: Identity,
        position: Position,
    ) -> Result<(), RecordError> {
        self.check_lead(primary)?;
        if let Some(active) =
            self.active.as_mut().filter(|active| active.ballot() == position.ballot)
        {
            active.anchor = active.anchor.max(position);
        }
        Ok(())
    }

    /// The highest proposal, if it is not this process's.
    pub fn rival_of(&self, identity: Identity) -> Option<&Proposal> {
        self.proposed.as_ref().filter(|proposal| proposal.by.identity != identity)
    }

    /// The same, if its ballot has not been activated.
    pub(crate) fn unfinished_rival_of(&self, identity: Identity) -> Option<&Proposal> {
        self.rival_of(identity).filter(|rival| rival.ballot > self.anchor().ballot)
    }

    /// Fails if another process than `primary` has proposed since (R12).
    pub fn check_lead(&self, primary: Identity) -> Result<(), RecordError> {
        self.rival_of(primary).map_or(Ok(()), |other| Err(RecordError::Superseded(other.clone())))
    }

    /// Those of the active configuration.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.active.iter().flat_map(Configuration::members)
    }

    /// Whether some process of the node called `name` is one.
    pub fn has_member(&self, name: &str) -> bool {
        self.members().any(|member| member.name == name)
    }

    pub fn lists(&self, identity: Identity) -> bool {
        self.active.as_ref().is_some_and(|active| active.lists(identity))
    }

    /// Records consent for the outage of the ballot that it names, and no other.
    pub fn accept(&mut self, rollback: Rollback) -> Result<(), RecordError> {
        if self.rollbacks.last() != Some(&rollback) {
            if rollback.anchor != self.anchor() {
                return Err(RecordError::Changed);
            }
            self.rollbacks.push(rollback);
            let is_kept = |filling: &Filling| {
                rollback.position.ballot == rollback.anchor.ballot
                    && rollback.held >= filling.flushed
            };
            self.filling = self.filling.map(|it| Some(it).filter(is_kept).unwrap_or_default());
        }
        Ok(())
    }

    /// Founds the record anew in `ballot`, with `primary` to open it from the state that
    /// the operator has chosen. No disk has a state of that ballot, so nothing else can open it.
    pub fn found(&mut self, ballot: Ballot, primary: &str, position: Position, held: WriteIndex) {
        let nobody = Member { name: primary.to_owned(), identity: Identity::default() };
        let anchor = Position { ballot, index: held, ..Position::default() };
        self.proposed = Some(Proposal { ballot, by: nobody.clone() });
        self.active =
            Some(Configuration { primary: nobody, backups: Vec::new(), f: self.f, anchor });
        self.rollbacks.push(Rollback { anchor, position, held });
        // The lost record may have known of later snapshots, and a fill may have ended long ago.
        (self.snapshots, self.filling) = Default::default();
        self.name_features();
    }

    /// Whether it has not been opened since [`Record::found`].
    pub fn is_newly_founded(&self) -> bool {
        self.active.as_ref().is_some_and(|active| active.primary.identity == Identity::default())
    }

    /// The consent that was last given in this ballot. It is in force while a report carries it.
    pub fn consent(&self) -> Option<&Rollback> {
        self.rollbacks.last().filter(|rollback| rollback.anchor == self.anchor())
    }
}
