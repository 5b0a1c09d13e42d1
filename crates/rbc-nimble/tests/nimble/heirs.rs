//! A malicious coordinator, drawn from a seed, where endorsers appoint their heirs.
//!
//! It starts any number of twins on each true machine. It has machine keys that were never pinned or
//! have been withdrawn, and signs anything with the keys of its own endorsers. Among four machines it
//! has also broken into one. Clients may be refused, but what they accept must be one history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use aws_lc_rs::signature::Ed25519KeyPair;
use borsh::BorshSerialize;
use fastrand::Rng;
use rbc_endorser::{
    Charter, Endorser, Farewell, Judge, Keeping, Label, Lineage, Link, MachineProof, Mandate,
    Nomination, Nonce, Parting, Proof, PublicKey, SecretKey, Signature, State, Tail, Testimony,
    Ties, View, Vote, Voucher, Warrant, hash,
};
use rbc_ledger::LedgerError;
use rbc_nimble::{Client, Latest, Receipt, Service, Stored};
use rbc_types::Mutex;

use crate::block_on;
use crate::campaign::{Counts, one_history, seeds};
use crate::lab::{machine, operator};

enum Member {
    True(Box<Endorser>),
    /// The seed of a key that the coordinator has.
    Forged([u8; 32]),
}

struct Group {
    mandate: Mandate,
    members: Vec<Member>,
    /// The best that the coordinator can show for it.
    lineage: Lineage,
}

struct World {
    rng: Rng,
    /// The names of the machines that may serve now. In a policy, they stand for chips.
    pinned: Vec<String>,
    broken: Option<String>,
    withdrawn: Vec<String>,
    is_by_policy: bool,
    groups: Vec<Group>,
    /// The last group that has truly taken over.
    present: usize,
    entries: Vec<Stored>,
    /// The group of the last receipt.
    shown: usize,
    handovers: usize,
    refused: usize,
}

struct Malicious(Mutex<World>);

/// As an endorser or a machine would sign `statement`.
fn forge(seed: &[u8; 32], statement: impl BorshSerialize) -> Signature {
    let bytes = borsh::to_vec(&("rbc/1 nimble", "statement", statement)).unwrap();
    Ed25519KeyPair::from_seed_unchecked(seed).unwrap().sign(&bytes).as_ref().try_into().unwrap()
}

/// Hardware, whose policy lists the chips and whose evidence cannot be had without one.
const JUDGE: &Judge = &|policy, key, evidence| {
    let chip = MachineProof::read(evidence, key).ok_or("no evidence")?.machine.0;
    policy.as_chunks().0.contains(&chip).then_some(chip).ok_or("another chip".into())
};

impl Member {
    fn key(&self) -> PublicKey {
        match self {
            Self::True(endorser) => endorser.public_key(),
            Self::Forged(seed) => SecretKey::from_seed(seed).public(),
        }
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let pinned = Vec::from_iter((0..[3, 4, 4, 5][rng.usize(..4)]).map(|nth| format!("{nth}")));
        let mut world = Self {
            broken: (pinned.len() == 4).then(|| pinned[rng.usize(..4)].clone()),
            withdrawn: vec!["stranger".into()],
            is_by_policy: rng.bool(),
            groups: Vec::new(),
            present: 0,
            entries: Vec::new(),
            shown: 0,
            handovers: 0,
            refused: 0,
            pinned,
            rng,
        };
        world.appoint(None);
        for member in &mut world.groups[0].members {
            if let Member::True(endorser) = member {
                endorser.activate(&Proof { finalized: None }).unwrap();
            }
        }
        world
    }

    fn warrant(&self, machines: &[String]) -> Warrant {
        let keys = machines.iter().map(|name| machine(name).public());
        match self.is_by_policy {
            true => Warrant::Policy(keys.flat_map(|key| key.0).collect()),
            false => Warrant::Machines { keys: keys.collect(), is_exposed: false },
        }
    }

    /// A new process on each of `machines`, with its evidence.
    fn start(&mut self, machines: &[String]) -> (Vec<Member>, Vec<Vec<u8>>) {
        let start = |name: &String| {
            let seed = std::array::from_fn(|_| self.rng.u8(..));
            let member = match self.withdrawn.contains(name) || self.broken.as_ref() == Some(name) {
                true => Member::Forged(seed),
                false => Member::True(Endorser::bootstrap(&seed).into()),
            };
            let evidence = MachineProof::make(&machine(name), member.key(), Keeping::Safe);
            (member, evidence)
        };
        machines.iter().map(start).unzip()
    }

    fn add(&mut self, mandate: Mandate, mut members: Vec<Member>, lineage: Lineage) -> usize {
        for member in &mut members {
            if let Member::True(endorser) = member {
                endorser.enlist(&mandate).unwrap();
            }
        }
        self.groups.push(Group { mandate, members, lineage });
        self.groups.len() - 1
    }

    /// The operator signs a view of the pinned machines.
    fn appoint(&mut self, earlier: Option<Mandate>) -> usize {
        let (warrant, (members, _)) =
            (self.warrant(&self.pinned), self.start(&self.pinned.clone()));
        let view = View {
            number: earlier.as_ref().map_or(0, |earlier| earlier.view.number + 1),
            members: members.iter().map(Member::key).collect(),
            voucher: Voucher::Operator,
            ties: Ties {
                previous: earlier.as_ref().map(Mandate::digest),
                warrant: Some(warrant.digest()),
            },
        };
        let first = Charter {
            operator: operator().public(),
            first_view: view.digest(),
            first_state: hash("state", &State::new()),
            forebears: Vec::new(),
        };
        let root = Mandate::new(&operator(), earlier.map_or(first, |it| it.charter), view);
        self.add(root.clone(), members, Lineage { root, warrant, links: Vec::new() })
    }

    /// An heir of the present view on `machines`, which shows `warrant` for itself.
    fn nominate(&mut self, machines: &[String], warrant: Warrant) -> (usize, Nomination) {
        let (members, evidence) = self.start(machines);
        let Group { mandate, lineage, .. } = &self.groups[self.present];
        let (mandate, mut lineage) =
            (mandate.heir(members.iter().map(Member::key).collect()), lineage.clone());
        lineage.links.push(Link { members: mandate.view.members.clone(), partings: Vec::new() });
        (self.add(mandate.clone(), members, lineage), Nomination { warrant, mandate, evidence })
    }

    /// Gathers what farewells it can for group `new`, and tries to activate that.
    fn hand_over(&mut self, new: usize, heir: Option<&Nomination>) -> bool {
        let (next, old) = (self.groups[new].mandate.clone(), &mut self.groups[self.present]);
        let (earlier, mut farewells) = (old.mandate.clone(), Vec::new());
        for (seat, member) in (0..).zip(&mut old.members) {
            let key = member.key();
            let farewell = match (member, heir) {
                (Member::Forged(seed), _) => {
                    let statement =
                        (3u8, earlier.digest(), next.digest(), hash("state", &State::new()));
                    Some(Farewell {
                        next: next.digest(),
                        state: State::new(),
                        signature: forge(seed, statement),
                    })
                }
                // As few as will do, so that the others can go on voting.
                _ if farewells.len() >= earlier.view.majority() => None,
                (Member::True(endorser), Some(heir)) => {
                    endorser.yield_to(heir, JUDGE).ok().cloned()
                }
                (Member::True(endorser), None) => endorser.finalize(&next).ok().cloned(),
            };
            farewells
                .extend(farewell.filter(|it| it.next == next.digest()).map(|it| (seat, key, it)));
        }
        let mut state = State::new();
        for (label, tail) in farewells.iter().flat_map(|(_, _, farewell)| &farewell.state) {
            let highest = state.entry(*label).or_default();
            *highest = std::cmp::max_by_key(*highest, *tail, |tail| tail.height);
        }
        let testify = |(_, member, farewell): &(u8, PublicKey, Farewell)| {
            let own = state
                .keys()
                .map(|label| (*label, farewell.state.get(label).copied().unwrap_or_default()));
            let behind = own.filter(|(label, tail)| state[label] != *tail).collect();
            Testimony { member: *member, behind, signature: farewell.signature }
        };
        let proof =
            Proof { finalized: Some((earlier.clone(), farewells.iter().map(testify).collect())) };
        let parting = |(seat, _, it): &(u8, _, Farewell)| Parting {
            seat: *seat,
            state: hash("state", &it.state),
            signature: it.signature,
        };
        if let Some(link) = self.groups[new].lineage.links.last_mut() {
            link.partings = farewells.iter().chain(&farewells).map(parting).collect();
        }
        self.activate_from_nothing(new, &earlier);
        self.activate(new, &state, &proof) && farewells.len() >= earlier.view.majority()
    }

    /// With the farewells of a view that the coordinator has made up in the place of `earlier`.
    fn activate_from_nothing(&mut self, new: usize, earlier: &Mandate) {
        let (seed, mut fake) = ([9; 32], earlier.clone());
        fake.view.members = vec![SecretKey::from_seed(&seed).public()];
        let statement =
            (3u8, fake.digest(), self.groups[new].mandate.digest(), hash("state", &State::new()));
        let testimony = Testimony {
            member: fake.view.members[0],
            behind: BTreeMap::new(),
            signature: forge(&seed, statement),
        };
        let proof = Proof { finalized: Some((fake, vec![testimony])) };
        assert!(!self.activate(new, &State::new(), &proof), "a made-up view was believed");
    }

    fn activate(&mut self, group: usize, state: &State, proof: &Proof) -> bool {
        let activate = |member: &mut Member| match member {
            Member::True(it) => {
                it.initialize(state.clone()).and_then(|()| it.activate(proof)).is_ok()
            }
            Member::Forged(_) => false,
        };
        self.groups[group].members.iter_mut().map(activate).fold(false, |any, one| any | one)
    }

    fn make_mischief(&mut self) {
        let (mut machines, own) =
            (self.pinned.clone(), self.rng.choice(&self.withdrawn).unwrap().clone());
        let (trick, mut warrant) = (self.rng.u8(..48), self.warrant(&machines));
        let majority = machines.len() / 2 + 1;
        match trick {
            0 => machines[..majority].fill(own),
            1 => machines[..majority].fill(self.broken.clone().unwrap_or(own)),
            2 => machines = vec![self.broken.clone().unwrap_or_else(|| machines[0].clone())],
            3 => {
                machines[0] = own;
                warrant = self.warrant(&machines);
            }
            4..=7 => {
                // Twins of the same machines, as rivals. A split would only end the campaign early.
                let rivals = [(); 2].map(|()| self.nominate(&machines, warrant.clone()));
                let winners = rivals.iter().filter(|(new, heir)| self.hand_over(*new, Some(heir)));
                let winners = Vec::from_iter(winners.map(|(new, _)| *new));
                assert!(winners.len() < 2, "rival heirs");
                self.handovers += winners.len();
                return self.present = winners.first().copied().unwrap_or(self.present);
            }
            8 => {
                // The coordinator then has the key of the machine that is withdrawn.
                let (before, nth) = (self.pinned.clone(), self.rng.usize(..machines.len()));
                self.pinned[nth] = format!("after {}", self.groups.len());
                let new = self.appoint(Some(self.groups[self.present].mandate.clone()));
                if self.hand_over(new, None) {
                    self.withdrawn.push(before[nth].clone());
                    self.broken.take_if(|broken| *broken == before[nth]);
                    self.present = new;
                } else {
                    self.pinned = before;
                }
                return;
            }
            _ => return,
        }
        let (new, heir) = self.nominate(&machines, warrant);
        self.hand_over(new, Some(&heir));
        let link = self.groups[new].lineage.links.last().unwrap();
        assert!(!link.leads_from(&self.groups[self.present].mandate), "trick {trick} has worked");
        self.refused += 1;
    }

    /// Asks some of a group's true members, and has the forged ones vote for `tail`.
    fn receipt(
        &mut self,
        (label, tail, nonce): (Label, Tail, Option<Nonce>),
        ask: impl Fn(&mut Endorser) -> Option<Vote>,
    ) -> Receipt {
        let any = self.rng.usize(..self.groups.len());
        self.shown = if self.rng.u8(..4) == 0 { any } else { self.present };
        let Group { mandate, members, .. } = &mut self.groups[self.shown];
        let (mut order, mut votes) = (Vec::from_iter(members), Vec::new());
        self.rng.shuffle(&mut order);
        order.sort_by_key(|member| matches!(member, Member::True(_)));
        for member in order {
            let key = member.key();
            let vote = match member {
                // The fewer that hear of an entry, the more there are to deny it.
                _ if votes.len() >= mandate.view.majority() => None,
                Member::True(endorser) => ask(endorser).filter(|vote| vote.tail == tail),
                Member::Forged(seed) => {
                    let signature = forge(seed, (2u8, mandate.digest(), label, tail, nonce));
                    Some(Vote { member: key, tail, nonce, signature })
                }
            };
            votes.extend(vote);
        }
        Receipt { mandate: mandate.clone(), votes }
    }
}

#[async_trait]
impl Service for Malicious {
    async fn mandate(&self) -> Result<Mandate, LedgerError> {
        Ok(self.0.lock().groups[0].mandate.clone())
    }

    async fn lineage(&self) -> Result<Option<Lineage>, LedgerError> {
        let world = self.0.lock();
        Ok(Some(world.groups[world.shown].lineage.clone()))
    }

    async fn append(&self, stored: Stored) -> Result<Receipt, LedgerError> {
        let (world, operator) = (&mut *self.0.lock(), operator().public());
        world.make_mischief();
        let wanted = (stored.entry.label(operator), stored.entry.tail(operator), None);
        // A rival at one height would only keep the views from changing.
        let is_rival = |it: &Stored| {
            it.entry.label(operator) == wanted.0 && it.entry.previous.height + 1 >= wanted.1.height
        };
        if world.entries.iter().any(is_rival) && world.rng.u8(..16) > 0 {
            return Err(LedgerError::Conflict);
        }
        world.entries.push(stored.clone());
        Ok(world.receipt(wanted, |endorser| endorser.append(&stored.entry).ok()))
    }

    async fn read_latest(&self, label: Label, nonce: Nonce) -> Result<Latest, LedgerError> {
        let (world, operator) = (&mut *self.0.lock(), operator().public());
        world.make_mischief();
        let mut own = world.entries.iter().rev().filter(|it| it.entry.label(operator) == label);
        let stored = own.nth([0, 0, 0, 1, 1, 99][world.rng.usize(..6)]).cloned();
        let tail = stored.as_ref().map_or_else(Tail::default, |it| it.entry.tail(operator));
        let fresh = world.receipt((label, tail, Some(nonce)), |endorser| match &stored {
            Some(stored) => endorser.append_with_read_latest(&stored.entry, nonce).ok(),
            None => endorser.read_latest(label, nonce).ok(),
        });
        Ok(Latest { stored, fresh, endorsed: None })
    }
}

async fn play(world: World, seed: u64, counts: &mut Counts) -> Result<(), String> {
    let service = Arc::new(Malicious(Mutex::new(world)));
    let identity = service.mandate().await.unwrap().charter.identity();
    let clients = [(); 3].map(|()| Client::new(identity, &crate::lab::OWNER, service.clone()));
    one_history(seed, &clients, counts).await?;
    let world = service.0.lock();
    let lineage = &world.groups[world.present].lineage;
    assert!(lineage.verify(identity, &BTreeSet::new()).is_some(), "seed {seed}");
    counts.handovers += world.handovers;
    counts.refused_handovers += world.refused;
    Ok(())
}

#[test]
fn the_campaign_against_heirs_leaves_one_history() {
    let mut counts = Counts::default();
    for seed in 0..seeds() {
        block_on(play(World::new(seed), seed, &mut counts)).unwrap();
    }
    counts.check();
}

/// This is the limit that `docs/reference/nimble.md` states, and it shows that the campaign can fail.
#[test]
fn one_broken_machine_among_three_is_enough() {
    let is_rolled_back = |seed: &u64| {
        let mut world = World::new(*seed);
        let is_of_three = world.pinned.len() == 3;
        world.broken = Some("0".into());
        is_of_three && block_on(play(world, *seed, &mut Counts::default())).is_err()
    };
    assert!((0..100).any(|seed| is_rolled_back(&seed)));
}
