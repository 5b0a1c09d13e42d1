//! What has happened to the volume. The record has the newest events, and the hash of the rest.

use std::collections::BTreeMap;

use rbc_crypto::sha256;
use rbc_types::{BLOCK_BYTES, Ballot, Digest, Position, WriteIndex};
use serde::{Deserialize, Serialize};

use crate::{Configuration, Record};

/// If the archive takes none, the record drops events past this many, since the host can cause
/// them at will and none may block a ballot.
const MAX_RECENT: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    /// Oldest first. Once there is an event, this has the last.
    pub recent: Vec<Event>,
    /// The hash of the newest archived segment, which has that of the one before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<Digest>,
    /// How many disks have come back older than their nodes had left them.
    pub old_disks: u64,
    /// What the disks of nodes that have stopped or dropped out are known to have held.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub left: BTreeMap<String, Held>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    /// Counts from 1.
    pub number: u64,
    /// Seconds since 1970, by the host's clock.
    pub time: u64,
    pub kind: Kind,
    pub node: Option<String>,
    pub detail: String,
    /// Covers this event and all before it.
    pub hash: Digest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Created,
    Upgraded,
    Primary,
    Members,
    Grown,
    Policies,
    Snapshot,
    Filled,
    Consent,
    RollbackDetected,
    RollbackRepaired,
    Moved,
    Destroyed,
}

/// An event that does not follow from a change to the record, before it has its place.
#[derive(Clone, Debug)]
pub struct Note {
    pub time: u64,
    pub kind: Kind,
    pub node: Option<String>,
    pub detail: String,
}

/// How far a disk has had the volume's writes.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Held {
    pub ballot: Ballot,
    pub index: WriteIndex,
}

impl From<Position> for Held {
    fn from(Position { ballot, index, .. }: Position) -> Self {
        Self { ballot, index }
    }
}

impl History {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The number of the last event.
    pub fn count(&self) -> u64 {
        self.recent.last().map_or(0, |event| event.number)
    }

    fn push(&mut self, Note { time, kind, node, detail }: Note) {
        let (last, before) = self.recent.last().map(|it| (it.number, it.hash)).unwrap_or_default();
        let number = last.saturating_add(1);
        let name = node.as_deref().unwrap_or_default();
        let hash =
            sha256(format!("{before}\n{number}\n{time}\n{kind:?}\n{name}\n{detail}").as_bytes());
        if self.recent.len() >= MAX_RECENT {
            let worth = |event: &Event| match event.kind {
                Kind::Consent => 2,
                Kind::RollbackDetected => 1,
                _ => 0,
            };
            let least = self.recent.iter().enumerate().min_by_key(|(_, event)| worth(event));
            self.recent.remove(least.map_or(0, |(nth, _)| nth));
        }
        self.old_disks += u64::from(kind == Kind::RollbackDetected);
        self.recent.push(Event { number, time, kind, node, detail, hash });
    }

    /// Hands the events up to number `last` to the `segment` that follows `previous`.
    pub fn archived(&mut self, previous: Option<Digest>, segment: Digest, last: u64) {
        if self.archive == previous && self.recent.last().is_some_and(|it| it.number > last) {
            self.recent.retain(|event| event.number > last);
            self.archive = Some(segment);
        }
    }
}

impl Record {
    /// Adds an event, unless it has just been added (R8). Version 1 has no history.
    pub fn note(&mut self, note: &Note) {
        self.note_after(0, note);
    }

    /// The same, where the events up to number `seen` are known to be others, whatever they say.
    pub fn note_after(&mut self, seen: u64, note: &Note) {
        let is_same = |it: &Event| {
            (it.time, it.kind, &it.node, &it.detail)
                == (note.time, note.kind, &note.node, &note.detail)
        };
        if !self.history.recent.iter().filter(|it| it.number > seen).any(is_same) {
            self.add_event(note.clone());
        }
    }

    /// Adds an event that is known to be new.
    pub fn add_event(&mut self, note: Note) {
        if self.version >= 2 {
            self.history.push(note);
            self.name_features();
        }
    }

    /// Adds an event for each way in which it differs from `old`, the entry before.
    pub fn note_changes(&mut self, old: &Self, time: u64) {
        let mut events = Vec::new();
        if self.version > old.version {
            events.push((Kind::Upgraded, None, "the history begins here".to_owned()));
        }
        if (self.f, &self.nodes, &self.leaving) != (old.f, &old.nodes, &old.leaving) {
            events.push((Kind::Members, None, self.describe_nodes()));
        }
        if old.blocks.is_some() && self.size() > old.size() {
            let sizes = [old, self].map(|record| record.size() * BLOCK_BYTES);
            events.push((Kind::Grown, None, format!("from {} to {} bytes", sizes[0], sizes[1])));
        }
        if self.policies != old.policies {
            let allowed = list(self.policies.iter().map(ToString::to_string));
            events.push((Kind::Policies, None, format!("these may have the key: {allowed}")));
        }
        if let Some(active) = &self.active {
            let (primary, before) = (Some(active.primary.name.clone()), old.active.as_ref());
            let backups = list(active.backups.iter().map(|backup| backup.name.clone()));
            let mut detail = format!("ballot {}, backups: {backups}", active.ballot().number());
            if before.is_none_or(|before| before.primary != active.primary) {
                let other = before.filter(|before| before.primary.name != active.primary.name);
                detail.extend(other.map(|other| format!("; in place of {}", other.primary.name)));
                events.push((Kind::Primary, primary.clone(), detail));
            } else if before.is_some_and(|before| before.backups != active.backups) {
                events.push((Kind::Members, primary.clone(), detail));
            }
            let newest = self.snapshots.newest().filter(|it| Some(*it) != old.snapshots.newest());
            events.extend(newest.map(|it| (Kind::Snapshot, primary.clone(), it.id().to_string())));
            if old.filling.is_some() && self.filling.is_none() {
                events.push((Kind::Filled, primary, "a restore or an import has ended".into()));
            }
        }
        for (kind, node, detail) in events {
            self.add_event(Note { time, kind, node, detail });
        }
    }

    pub fn describe_nodes(&self) -> String {
        let names = self.nodes.iter().map(|node| {
            let mut text = node.name.clone();
            text.extend(node.address.as_ref().map(|address| format!(" at {address}")));
            text + if self.leaving.contains(&node.name) { " (leaving)" } else { "" }
        });
        format!("nodes: {}; f = {}", list(names), self.f)
    }

    /// What the disk of node `name` has held at least, unless the host has rolled it back.
    pub fn held_by(&self, name: &str) -> Option<Held> {
        let as_member = |active: &Configuration| {
            let nth = active.members().position(|member| member.name == name)?;
            let index = if nth == 0 { active.anchor.index } else { WriteIndex(0) };
            Some(Held { ballot: active.ballot(), index })
        };
        let active = self.active.as_ref().filter(|_| !self.is_newly_founded());
        active.and_then(as_member).max(self.history.left.get(name).copied())
    }

    /// Keeps what `held` says of each node's disk. Those for which it says nothing are forgotten.
    pub fn note_disks(&mut self, held: impl Fn(&Self, &str) -> Option<Held>) {
        if self.version >= 2 {
            let known = |name: &String| Some((name.clone(), held(self, name)?));
            self.history.left = self.nodes.iter().filter_map(|node| known(&node.name)).collect();
            self.name_features();
        }
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.reduce(|all, item| format!("{all}, {item}")).unwrap_or_else(|| "none".into())
}

#[cfg(test)]
mod tests {
    use rbc_types::VolumeId;

    use super::*;
    use crate::Commit;

    #[test]
    fn a_note_that_reads_like_one_that_was_seen_is_added_once() {
        let mut record = Record::new(VolumeId([1; 16]), None, 0, Commit::Disk, vec!["a".into()]);
        let note = Note { time: 1, kind: Kind::Consent, node: None, detail: String::new() };
        [0, 0, 1, 1].into_iter().for_each(|seen| record.note_after(seen, &note));
        assert_eq!(record.history.count(), 2);
    }

    #[test]
    fn a_flood_of_events_pushes_out_no_consent() {
        let mut record = Record::new(VolumeId([1; 16]), None, 0, Commit::Disk, vec!["a".into()]);
        let kinds = [Kind::Created, Kind::Consent].into_iter();
        let flood = [Kind::RollbackDetected, Kind::Primary].into_iter().cycle().take(2000);
        for (time, kind) in (0..).zip(kinds.chain(flood)) {
            let note = Note { time, kind, node: None, detail: String::new() };
            record.note(&note);
            record.note(&note);
        }
        let History { recent, old_disks, .. } = &record.history;
        assert_eq!((recent.len(), recent[0].number, *old_disks), (MAX_RECENT, 2, 1000));
        assert_eq!(recent.last().unwrap().number, 2002);
    }
}
