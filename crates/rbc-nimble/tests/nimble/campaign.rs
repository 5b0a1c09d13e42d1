//! A malicious coordinator, drawn from a seed, against honest clients.
//!
//! It has every endorser and every message ever sent, and an operator who signs any view. It feeds
//! endorsers whatever it likes, makes receipts of whatever is at hand, and hands over to rivals with
//! whatever state. Clients may be refused, but what they accept must be one history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use fastrand::Rng;
use futures::future::join_all;
use rbc_endorser::{
    Charter, Endorser, Farewell, Label, Mandate, Nonce, Proof, PublicKey, State, Tail, Testimony,
    View, Vote, Voucher, hash,
};
use rbc_ledger::LedgerError;
use rbc_nimble::{Client, Latest, Receipt, Service, Stored};
use rbc_types::Mutex;

use crate::block_on;
use crate::lab::{OWNER, operator};

struct Group {
    mandate: Mandate,
    endorsers: Vec<Endorser>,
    votes: Vec<Vote>,
    farewells: Vec<(PublicKey, Farewell)>,
}

struct World {
    rng: Rng,
    operator: PublicKey,
    groups: Vec<Group>,
    entries: Vec<Stored>,
    /// The groups in which some endorser has been activated.
    activated: BTreeSet<usize>,
    refused_handovers: usize,
}

struct Malicious(Mutex<World>);

impl World {
    fn new(seed: u64) -> Self {
        let mut world = Self {
            rng: Rng::with_seed(seed),
            operator: operator().public(),
            groups: Vec::new(),
            entries: Vec::new(),
            activated: BTreeSet::new(),
            refused_handovers: 0,
        };
        world.enlist(None);
        world.install(0, &State::new(), None);
        world
    }

    fn enlist(&mut self, earlier: Option<Mandate>) -> usize {
        let size = [2, 3, 3, 3, 4, 5][self.rng.usize(..6)];
        let seed = |_| Endorser::bootstrap(&std::array::from_fn(|_| self.rng.u8(..)));
        let mut endorsers: Vec<_> = (0..size).map(seed).collect();
        let view = View {
            number: earlier.as_ref().map_or(0, |earlier| earlier.view.number + 1),
            members: endorsers.iter().map(Endorser::public_key).collect(),
            voucher: Voucher::Operator,
            ties: Default::default(),
        };
        let first = Charter {
            operator: self.operator,
            first_view: view.digest(),
            first_state: hash("state", &State::new()),
            forebears: Vec::new(),
        };
        let mandate =
            Mandate::new(&operator(), earlier.map_or(first, |earlier| earlier.charter), view);
        endorsers.iter_mut().for_each(|endorser| endorser.enlist(&mandate).unwrap());
        self.groups.push(Group { mandate, endorsers, votes: Vec::new(), farewells: Vec::new() });
        self.groups.len() - 1
    }

    fn install(
        &mut self,
        group: usize,
        state: &State,
        finalized: Option<(Mandate, Vec<Testimony>)>,
    ) {
        let endorsers = &mut self.groups[group].endorsers;
        let (proof, mut activated) = (Proof { finalized }, false);
        // Those that it skips may get another state at the next attempt.
        for endorser in endorsers.iter_mut().filter(|_| group == 0 || self.rng.bool()) {
            activated |=
                endorser.initialize(state.clone()).and_then(|()| endorser.activate(&proof)).is_ok();
        }
        if activated {
            self.activated.insert(group);
        }
        self.refused_handovers += usize::from(!activated);
    }

    /// Mostly the newest that is active.
    fn group(&mut self) -> usize {
        let newest = *self.activated.last().unwrap();
        if self.rng.u8(..8) == 0 { self.rng.usize(..self.groups.len()) } else { newest }
    }

    /// Puts a request to some of a group's endorsers, and keeps their votes.
    fn ask(&mut self, group: usize, call: impl Fn(&mut Endorser) -> Option<Vote>) {
        let (share, group) = ([30, 60, 100, 100][self.rng.usize(..4)], &mut self.groups[group]);
        let asked = group.endorsers.iter_mut().filter(|_| self.rng.u8(..100) < share);
        group.votes.extend(asked.filter_map(call));
    }

    /// The best that it can make of the votes at hand.
    fn receipt(&mut self, group: usize, tail: Tail, fits: impl Fn(&Vote) -> bool) -> Receipt {
        let Group { mandate, votes: all, .. } = &self.groups[group];
        let fitting = all.iter().filter(|vote| fits(vote)).map(|vote| (vote.member, vote.clone()));
        let mut votes = Vec::from_iter(BTreeMap::from_iter(fitting).into_values());
        let mut mandate = mandate.clone();
        match self.rng.u8(..8) {
            0 | 1 => votes.extend([votes.clone(), votes.clone()].concat()),
            2 => {
                let elsewhere = self.groups.iter().flat_map(|group| &group.votes);
                votes.extend(elsewhere.filter(|vote| vote.tail == tail).take(4).cloned());
            }
            3 => votes.extend(all.iter().rev().take(4).map(|vote| Vote { tail, ..vote.clone() })),
            4 if !votes.is_empty() => mandate.view.members = vec![votes[0].member],
            _ => {}
        }
        Receipt { mandate, votes }
    }

    fn make_mischief(&mut self) {
        if let Some(stored) = self.rng.choice(&self.entries).cloned() {
            let group = self.group();
            self.ask(group, |endorser| endorser.append(&stored.entry).ok());
        }
        if self.rng.u8(..20) > 0 {
            return;
        }
        let old = *self.activated.last().unwrap();
        let earlier = self.groups[old].mandate.clone();
        let rivals = [(); 2].map(|()| self.enlist(Some(earlier.clone())));
        // One that is left active can still vote for old tails.
        for nth in 0..earlier.view.members.len() {
            let next = self.groups[rivals[usize::from(self.rng.u8(..24) == 0)]].mandate.clone();
            let Group { endorsers, farewells, .. } = &mut self.groups[old];
            if nth < earlier.view.majority() || self.rng.bool() {
                let member = endorsers[nth].public_key();
                farewells
                    .extend(endorsers[nth].finalize(&next).ok().map(|it| (member, it.clone())));
            }
        }
        for attempt in 0..16 {
            let mut farewells = self.groups[old].farewells.clone();
            self.rng.shuffle(&mut farewells);
            farewells.truncate(if attempt < 4 {
                self.rng.usize(1..=3)
            } else {
                earlier.view.majority()
            });
            if attempt < 4 && self.rng.bool() {
                farewells.extend(farewells.first().cloned());
            }
            let state = self.state(&farewells, attempt < 6);
            let testimonies =
                farewells.iter().map(|(member, Farewell { state: own, signature, .. })| {
                    let labels = state
                        .keys()
                        .chain(own.keys())
                        .filter(|label| own.get(label) != state.get(label));
                    let behind =
                        labels.map(|label| (*label, own.get(label).copied().unwrap_or_default()));
                    Testimony { member: *member, behind: behind.collect(), signature: *signature }
                });
            let finalized = Some((earlier.clone(), testimonies.collect()));
            for rival in rivals {
                self.install(rival, &state, finalized.clone());
            }
        }
    }

    /// The highest tails, or if it `cheats` perhaps the first farewell's or any entry's.
    fn state(&mut self, farewells: &[(PublicKey, Farewell)], cheats: bool) -> State {
        let trick = if cheats { self.rng.u8(..3) } else { 0 };
        let mut state = State::new();
        for (label, tail) in
            farewells.iter().take(if trick == 1 { 1 } else { 9 }).flat_map(|it| &it.1.state)
        {
            if state.get(label).is_none_or(|highest| highest.height < tail.height) {
                state.insert(*label, *tail);
            }
        }
        if let Some(Stored { entry, .. }) = self.rng.choice(&self.entries).filter(|_| trick == 2) {
            state.insert(entry.label(self.operator), entry.tail(self.operator));
        }
        state
    }
}

#[async_trait]
impl Service for Malicious {
    async fn mandate(&self) -> Result<Mandate, LedgerError> {
        Ok(self.0.lock().groups[0].mandate.clone())
    }

    async fn append(&self, stored: Stored) -> Result<Receipt, LedgerError> {
        // So that calls overlap.
        tokio::task::yield_now().await;
        let world = &mut *self.0.lock();
        world.entries.push(stored.clone());
        let (group, tail) = (world.group(), stored.entry.tail(world.operator));
        world.ask(group, |endorser| endorser.append(&stored.entry).ok());
        world.make_mischief();
        match world.rng.u8(..24) {
            0..3 => Err(LedgerError::Conflict),
            3 => Err(LedgerError::Refused("nothing has changed".into())),
            _ => Ok(world.receipt(group, tail, |vote| vote.tail == tail)),
        }
    }

    async fn read_latest(&self, label: Label, nonce: Nonce) -> Result<Latest, LedgerError> {
        let world = &mut *self.0.lock();
        world.make_mischief();
        let (group, operator) = (world.group(), world.operator);
        let mut own: Vec<_> =
            world.entries.iter().filter(|it| it.entry.label(operator) == label).cloned().collect();
        // Of rivals, the last is the one that most members have had.
        own.sort_by_cached_key(|Stored { entry, .. }| {
            let (tail, votes) = (entry.tail(operator), &world.groups[group].votes);
            let backers = votes.iter().filter(|vote| vote.tail == tail).map(|vote| vote.member);
            (tail.height, BTreeSet::from_iter(backers).len())
        });
        let skipped = [0, 0, 0, 0, 0, 1, 2, 99][world.rng.usize(..8)];
        let mut stored = own.into_iter().rev().nth(skipped);
        let tail = stored.as_ref().map_or_else(Tail::default, |stored| stored.entry.tail(operator));
        world.ask(group, |endorser| match &stored {
            Some(stored) => endorser.append_with_read_latest(&stored.entry, nonce).ok(),
            None => endorser.read_latest(label, nonce).ok(),
        });
        let trick = world.rng.u8(..12);
        let mut fresh = world.receipt(group, tail, |vote| match trick {
            0..=2 => vote.tail == tail,
            3 => vote.nonce == Some(nonce),
            _ => vote.nonce == Some(nonce) && vote.tail.height <= tail.height,
        });
        match trick {
            0 => fresh.votes.iter_mut().for_each(|vote| vote.nonce = Some(nonce)),
            4 => stored.iter_mut().for_each(|stored| stored.block.push(0)),
            5 => stored.iter_mut().for_each(|stored| stored.tag = None),
            _ => {}
        }
        let other = world.group();
        let endorsed =
            world.rng.bool().then(|| world.receipt(other, tail, |vote| vote.tail == tail));
        Ok(Latest { stored, fresh, endorsed })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Counts {
    updates: usize,
    reads: usize,
    refusals: usize,
    pub(crate) handovers: usize,
    pub(crate) refused_handovers: usize,
}

impl Counts {
    /// Each has happened often.
    pub(crate) fn check(&self) {
        println!("{} seeds: {self:?}", seeds());
        let Self { updates, reads, refusals, handovers, refused_handovers } = *self;
        let all = [updates, reads, refusals, handovers, refused_handovers];
        assert!(all.iter().all(|count| *count as u64 > seeds()));
    }
}

/// Has `clients` read and update, and fails if what they accept is not one history.
pub(crate) async fn one_history(
    seed: u64,
    clients: &[Client; 3],
    counts: &mut Counts,
) -> Result<(), String> {
    let mut rng = Rng::with_seed(!seed);
    // For each ledger, what clients have accepted at each index.
    let mut accepted = [BTreeMap::<u64, Vec<u8>>::new(), BTreeMap::new()];
    let mut refuted = BTreeSet::new();
    for step in 0..60 {
        let (client, ledger) = (&clients[rng.usize(..3)], usize::from(rng.u8(..4) == 0));
        let (name, history) = (["v", "w"][ledger], &mut accepted[ledger]);
        let latest = history.last_key_value().map_or(0, |latest| *latest.0);
        let seen = if rng.bool() {
            let index = latest + [0, 1, 1, 1, 1, 2][rng.usize(..6)];
            let updated = client.update(name, &[step], index).await;
            counts.updates += usize::from(updated.is_ok());
            if matches!(updated, Err(LedgerError::Conflict | LedgerError::Refused(_))) {
                refuted.insert(vec![step]);
            }
            updated.map(|()| (index, vec![step]))
        } else {
            let read = client.read(name).await;
            counts.reads += usize::from(read.is_ok());
            read.map(Option::unwrap_or_default)
        };
        let Ok((index, block)) = seen else {
            counts.refusals += 1;
            continue;
        };
        let flaw = if index < latest {
            "came after a later one"
        } else if block.len() != usize::from(index > 0) {
            "is no client's"
        } else if *history.entry(index).or_insert(block.clone()) != block {
            "is a fork"
        } else if refuted.contains(&block) {
            "was refused, and took effect"
        } else {
            continue;
        };
        return Err(format!("seed {seed}: entry {index}, {block:?}, {flaw}"));
    }
    Ok(())
}

async fn play(seed: u64, counts: &mut Counts) {
    let service = Arc::new(Malicious(Mutex::new(World::new(seed))));
    let identity = service.mandate().await.unwrap().charter.identity();
    let clients = [(); 3].map(|()| Client::new(identity, &OWNER, service.clone()));
    one_history(seed, &clients, counts).await.unwrap();
    let world = service.0.lock();
    let numbers = world.activated.iter().map(|group| world.groups[*group].mandate.view.number);
    assert_eq!(
        BTreeSet::from_iter(numbers).len(),
        world.activated.len(),
        "seed {seed}: rival views"
    );
    counts.handovers += world.activated.len() - 1;
    counts.refused_handovers += world.refused_handovers;
}

pub(crate) fn seeds() -> u64 {
    if std::env::var_os("RBC_SOAK").is_some() { 5000 } else { 150 }
}

#[test]
fn clients_accept_one_history_whatever_the_coordinator_does() {
    let (seeds, mut counts) = (seeds(), Counts::default());
    block_on(async {
        for seed in 0..seeds {
            play(seed, &mut counts).await;
        }
    });
    counts.check();
}

/// Callers append one block at one index, two of them through one client, and repeat a call that
/// is undecided. Returns how many tries each winner took.
async fn race(seed: u64) -> Vec<usize> {
    let service = Arc::new(Malicious(Mutex::new(World::new(seed))));
    let identity = service.mandate().await.unwrap().charter.identity();
    let clients = [(); 2].map(|()| Client::new(identity, &OWNER, service.clone()));
    let mut wins = Vec::new();
    for index in 1..=3 {
        let call = async |nth: usize| {
            for tries in 1..=4 {
                match clients[nth].update("v", b"same", index).await {
                    Ok(()) => return Some(tries),
                    Err(LedgerError::Conflict) => break,
                    Err(LedgerError::Refused(why)) => panic!("seed {seed}: it believed {why:?}"),
                    Err(_) => {}
                }
            }
            None
        };
        let mut outcomes = join_all([0, 0, 1].map(call)).await;
        // A latecomer, perhaps through the winner's client.
        outcomes.push(call(seed as usize % 2).await);
        let winners = Vec::from_iter(outcomes.into_iter().flatten());
        assert!(winners.len() <= 1, "seed {seed}: entry {index} counted for {winners:?}");
        wins.extend(winners);
    }
    wins
}

#[test]
fn an_entry_counts_for_one_caller_whatever_the_coordinator_does() {
    let wins = Vec::from_iter((0..seeds()).flat_map(|seed| block_on(race(seed))));
    let retried = wins.iter().filter(|tries| **tries > 1).count();
    println!("{} seeds: {} wins, {retried} of them by a retry", seeds(), wins.len());
    assert!(wins.len() as u64 > seeds() / 2 && retried as u64 > seeds() / 10);
}
