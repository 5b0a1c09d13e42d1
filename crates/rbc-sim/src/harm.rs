//! Keeps account of the faults that were injected in one round, and of which promises still apply.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rbc_recovery::{Commit, Configuration};
use rbc_testkit::Image;
use rbc_types::{Ballot, Identity};
use tokio::time::Instant;

use crate::workload::GROWN;
use crate::world::{LAYOUT, World};

/// A hindrance explains a ballot that begins this long after it has ended.
const AFTERMATH: Duration = Duration::from_secs(2);

/// What has been done since the volume was last whole. Nodes go by name.
#[derive(Debug, Default)]
pub(crate) struct Harm {
    /// Where the ledger's log was when the round began.
    pub(crate) first_entry: usize,
    began: Option<Instant>,
    /// The nodes that crashed, stopped, had their disks changed, or were added or removed.
    pub(crate) struck: BTreeSet<String>,
    pub(crate) hindrances: Vec<Hindrance>,
    pub(crate) crashed: bool,
    /// Some disk was not honest, or has gone.
    pub(crate) tampered: bool,
    /// The operator consented without waiting for every node, or accepted an older ledger.
    pub(crate) was_hasty: bool,
    pub(crate) lost_record: bool,
    /// How many statuses had something to tell of that had been wrong for long enough.
    pub(crate) statuses_tested: u64,
    /// The blocks whose data was changed on each disk.
    changed: BTreeMap<String, BTreeSet<u64>>,
    /// The disks on which more than data was changed, or that were being overwritten just then.
    spoiled: BTreeSet<String>,
    /// When the last damage was done: the highest ballot, and the processes with every flushed
    /// write, each with whether its disk had them too.
    last_damage: Option<(Ballot, Vec<(Identity, bool)>)>,
}

/// Something that may keep a node from answering in time.
#[derive(Debug)]
pub(crate) struct Hindrance {
    pub(crate) node: String,
    pub(crate) cause: Cause,
    pub(crate) began: Instant,
    pub(crate) ended: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cause {
    Network,
    Pause,
    Disk,
    Clock,
    /// The operator took over before the node had started for the first time.
    Haste,
    /// Calls to a node may reach its twin.
    Twin,
}

/// What the promises demand after a round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Due {
    pub(crate) resistance: bool,
    pub(crate) honest: bool,
    pub(crate) needs_no_consent: bool,
}

impl Harm {
    pub(crate) fn begin(world: &World) -> Self {
        world.seen.lock().copies.left_behind.clear();
        Self {
            first_entry: world.ledger.log().len() - 1,
            began: Some(Instant::now()),
            ..Self::default()
        }
    }

    pub(crate) fn hinder(&mut self, node: &str, cause: Cause) {
        self.hindrances.push(Hindrance {
            node: node.to_owned(),
            cause,
            began: Instant::now(),
            ended: None,
        });
    }

    pub(crate) fn relieve(&mut self, is_over: impl Fn(&Hindrance) -> bool) {
        for hindrance in self.hindrances.iter_mut().filter(|it| is_over(it)) {
            hindrance.ended.get_or_insert_with(Instant::now);
        }
    }

    /// Notes that the disk of `node` went from one image to another, or with `None`, is of no more use.
    pub(crate) fn damage(&mut self, world: &World, node: &str, images: Option<[&Image; 2]>) {
        self.tampered = true;
        self.struck.insert(node.to_owned());
        let differs =
            |address: &&u64| images.is_some_and(|[old, new]| old.get(address) != new.get(address));
        for address in images.iter().flatten().flat_map(|image| image.keys()).filter(differs) {
            match block_at(*address) {
                Some(block) => self.changed.entry(node.to_owned()).or_default().insert(block),
                None => self.spoiled.insert(node.to_owned()),
            };
        }
        self.spoiled.extend(images.is_none().then(|| node.to_owned()));

        let (record, copies) = (world.ledger.record(), &world.seen.lock().copies);
        let newest = copies.newest.values().map(|identity| &copies.processes[identity]);
        let copying = newest.filter(|it| it.node.is_copying() || it.store.offer().is_none());
        self.spoiled.extend(copying.map(|it| it.name.clone()).chain(copies.left_behind.clone()));
        // Such a node has had to copy flushed writes from another, which may have been damaged.
        let lost_its_memory = copies.processes.values().filter(|it| {
            it.has_crashed() && it.runtime.died() >= self.began && record.commit == Commit::Memory
        });
        self.spoiled.extend(lost_its_memory.map(|it| it.name.clone()));
        let is_on_disk = |nth: usize| nth == 0 && record.commit != Commit::Memory;
        let current = copies.current.iter().enumerate().map(|(nth, it)| (*it, is_on_disk(nth)));
        self.last_damage = Some((record.highest_ballot(), current.collect()));
    }

    /// Each configuration of the round, with when its ballot was proposed and when it was activated.
    fn configurations(&self, world: &World) -> Vec<(Configuration, [Instant; 2])> {
        let (log, mut all) = (world.ledger.log(), Vec::<(Configuration, _)>::new());
        for logged in &log[self.first_entry..] {
            if let Some(active) =
                logged.record.active.clone().filter(|_| !logged.record.is_newly_founded())
                && all.last().is_none_or(|(last, _)| last.ballot() != active.ballot())
            {
                let proposal = log.iter().find(|it| it.record.highest_ballot() == active.ballot());
                all.push((active, [proposal.unwrap_or(logged).at, logged.at]));
            }
        }
        all
    }

    pub(crate) fn due(&self, world: &World) -> Due {
        let (mut faulty, mut members) = (self.struck.clone(), None::<Vec<String>>);
        let log = &world.ledger.log()[self.first_entry..];
        for (active, [proposed, activated]) in self.configurations(world) {
            let all = || log[0].record.nodes.iter().map(|node| node.name.clone()).collect();
            let now = Vec::from_iter(active.members().map(|member| member.name.clone()));
            // A node that rbc leaves out for no such reason is rbc's own fault.
            let explains = |it: &&Hindrance| {
                !now.contains(&it.node)
                    && it.began <= activated
                    && it.ended.is_none_or(|ended| ended + AFTERMATH >= proposed)
            };
            let before = members.take().unwrap_or_else(all);
            let hindered = self.hindrances.iter().filter(explains).map(|it| it.node.clone());
            faulty.extend(hindered.filter(|node| before.contains(node)));
            members = Some(now);
        }
        let f = log.iter().map(|it| it.record.f).min().unwrap_or_default();
        let is_anchored =
            log.iter().all(|it| it.record.f == 0 || it.record.commit == Commit::Ledger);
        let resistance = faulty.len() <= f && !self.was_hasty && !self.lost_record;
        let honest = !self.tampered && !self.was_hasty;
        let reopens = honest && !self.lost_record && (!self.crashed || is_anchored);
        Due { resistance, honest, needs_no_consent: resistance || reopens }
    }

    /// The nodes that had every flushed write, on a disk whose tree and journal nobody touched, and
    /// that rbc had no reason to go on without. Each is given with whether it was a member throughout.
    fn witnesses(&self, world: &World) -> Vec<(String, bool)> {
        let Some((highest, current)) =
            self.last_damage.as_ref().filter(|_| !self.was_hasty && !self.lost_record)
        else {
            return Vec::new();
        };
        let (configurations, record) = (self.configurations(world), world.ledger.record());
        let seen = world.seen.lock();
        let witness = |&(identity, is_on_disk): &(Identity, bool)| {
            let process = &seen.copies.processes[&identity];
            let name = &process.name;
            let mut all = configurations.iter().map(|(active, _)| active);
            let opens = |ballot: Ballot| {
                seen.devices.iter().any(|it| *it.0.term().ballots.start() == ballot)
            };
            let without = all.clone().find(|it| it.members().all(|member| member.name != *name));
            let is_witness = !self.spoiled.contains(name)
                && record.has_node(name)
                && (is_on_disk || !process.has_crashed())
                && without.is_none_or(|it| it.ballot() > *highest && opens(it.ballot()));
            is_witness.then(|| (name.clone(), all.all(|it| it.lists(identity))))
        };
        current.iter().filter_map(witness).collect()
    }

    pub(crate) fn has_witness(&self, world: &World) -> bool {
        !self.witnesses(world).is_empty()
    }

    /// Whether one of them has all of its data too, so that a consent need lose nothing.
    pub(crate) fn has_whole_witness(&self, world: &World) -> bool {
        let is_in_memory = world.ledger.record().commit == Commit::Memory;
        let witnesses = self.witnesses(world);
        let processes = &world.seen.lock().copies.processes;
        // The node's next process may have been the last to have a flush that no disk had.
        let has_crashed = |name: &String| {
            let mut own = processes.values().filter(|it| it.name == *name);
            own.any(|it| it.has_crashed() && it.runtime.died() >= self.began)
        };
        let is_whole =
            |name| !(self.changed.contains_key(name) || is_in_memory && has_crashed(name));
        witnesses.iter().any(|(name, _)| is_whole(name))
    }

    pub(crate) fn is_witness(&self, world: &World, node: &str) -> bool {
        self.witnesses(world).iter().any(|(name, _)| name == node)
    }

    /// A node that has had an intact copy of `block` throughout.
    pub(crate) fn keeper_of(&self, world: &World, block: u64) -> Option<String> {
        let is_changed =
            |node: &String| self.changed.get(node).is_some_and(|it| it.contains(&block));
        // One that was away may have missed the version that was damaged elsewhere.
        let has_it = |(node, stayed): &(String, bool)| match stayed {
            true => !is_changed(node),
            false => !self.changed.keys().any(is_changed),
        };
        self.witnesses(world).into_iter().find(has_it).map(|(node, _)| node)
    }
}

/// The block of the volume whose data lies at `address`.
pub(crate) fn block_at(address: u64) -> Option<u64> {
    let last = GROWN - 1;
    let guesses =
        [address.checked_sub(LAYOUT.data(0)), (address + last).checked_sub(LAYOUT.data(last))];
    let is_old_superblock = address == LAYOUT.disk_blocks(crate::workload::SIZE) - 1;
    guesses
        .into_iter()
        .flatten()
        .find(|block| *block <= last && LAYOUT.data(*block) == address && !is_old_superblock)
}
