//! Every interleaving of a few ballots, writes, crashes, stops and rollbacks, within bounds.
//!
//! The decisions are the shipped ones: [`Proposer`], [`Acceptor`], [`Record`], [`Quorum`] and [`Barrier`].
//! The model supplies what surrounds them. Any message may be late or lost, any node may take
//! over at any time, and a restarted node's disk may have any state that a disk ever had,
//! with or without the data of its last write. Any copy may turn out to be flawed.
//! With `RBC_SOAK` set, the bounds are wider.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rbc_recovery::{
    Acceptor, Commit, Configuration, Lag, Laggards, Member, Plan, Proposal, Proposer, Record,
    Report, Stage, designate,
};
use rbc_replication::{Barrier, Flush, FlushRule, Quorum};
use rbc_types::{
    Ballot, Digest, FinalMark, Identity, Offer, Position, Reach, Standing, VolumeId, WriteIndex,
};
use stateright::{Checker, Model, Property};

const NAMES: [&str; 3] = ["a", "b", "c"];
/// No promise rests on the clocks.
const NOW: Duration = Duration::ZERO;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Budget {
    ballots: u8,
    writes: u8,
    restarts: u8,
}

struct Volume {
    nodes: usize,
    f: usize,
    commit: Commit,
    budget: Budget,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    record: Record,
    nodes: Vec<Node>,
    budget: Budget,

    // The rest is known only to the checker.
    /// For each ballot that was opened, its parent and its last write.
    chains: BTreeMap<Ballot, (Position, WriteIndex)>,
    marks: Vec<FinalMark>,
    flushed: BTreeMap<Ballot, WriteIndex>,
    faulty: BTreeSet<usize>,
    /// Whether anything but orderly stops has happened.
    has_crashed: bool,
    /// A ballot went on without the data of a flushed write, and whether every member had answered.
    lost_data: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Node {
    restarts: u8,
    acceptor: Acceptor,
    /// `None` while a tree comparison overwrites the disk.
    standing: Option<Standing>,
    marks: Vec<FinalMark>,
    /// Its disk has the record of its last write, but not the data.
    lacks_data: bool,
    is_flawed: bool,
    role: Role,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Role {
    #[default]
    Idle,
    /// With whether it was the primary until it proposed.
    Proposing(Proposer, bool),
    Serving(Configuration, Quorum),
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Write,
    Replicate(usize),
    Flush,
    Propose,
    Fence(usize),
    /// With a node whose disk seems to hang.
    Designate(Option<usize>),
    Join(usize),
    /// Begins a tree comparison, for the ballot or for a catch-up.
    Overwrite(usize),
    Activate,
    Stop,
    Crash {
        disk: Standing,
        has_every_mark: bool,
        lacks_data: bool,
    },
    /// Damage comes to light. It counts as a restart in the budget.
    Flaw,
}

fn at(ballot: Ballot, index: WriteIndex) -> Position {
    Position { ballot, index, ..Position::default() }
}

fn opening(ballot: Ballot, parent: Position) -> Standing {
    let head = Reach::exactly(at(ballot, WriteIndex(parent.index.0 + 1)));
    Standing { head, parent: Some(Reach::exactly(parent)) }
}

/// The source and the auditors agree at once. Each join checks that the source still has its state.
fn settle(mut proposer: Proposer) -> Proposer {
    if let Stage::Settling { plan, .. } = proposer.stage() {
        proposer.settled(Some((Reach::exactly(plan.position), Digest::default())));
    }
    if let Stage::Auditing { .. } = proposer.stage() {
        proposer.audited(false).unwrap();
    }
    proposer
}

impl State {
    fn member(&self, nth: usize) -> Member {
        let identity = Identity([1 + nth as u8 * 16 + self.nodes[nth].restarts; 32]);
        Member { name: NAMES[nth].into(), identity }
    }

    fn report(&self, nth: usize) -> Report {
        let Node { acceptor, standing, marks, lacks_data, is_flawed, .. } = &self.nodes[nth];
        let held = |at: Standing| WriteIndex(at.head.position.index.0 - u64::from(*lacks_data));
        Report {
            node: self.member(nth),
            live: standing.filter(|_| acceptor.has_opened()),
            marks: marks.clone(),
            offer: standing.map(|standing| Offer { standing, held: held(standing) }),
            is_flawed: *is_flawed,
            consent: None,
            capacity: 1,
        }
    }

    fn head(&self, nth: usize) -> Option<Position> {
        Some(self.nodes[nth].standing?.head.position)
    }

    /// Has node `nth` promise the ballot of node `by`. A rival's ends its own term (R12).
    fn promise(&mut self, nth: usize, ballot: Ballot, by: usize) -> Option<()> {
        let node = &mut self.nodes[nth];
        node.acceptor.promise(ballot).ok()?;
        if nth != by && matches!(node.role, Role::Serving(..)) {
            node.role = Role::Idle;
        }
        Some(())
    }

    /// A step of node `me` as the primary.
    fn serve(&mut self, me: usize, action: &Action) -> Option<()> {
        let Role::Serving(active, mut quorum) = self.nodes[me].role.clone() else {
            return None;
        };
        let (ballot, head) = (active.ballot(), self.head(me)?);
        let next = |index: WriteIndex| {
            Some(Standing::at(Reach::exactly(at(ballot, WriteIndex(index.0 + 1)))))
        };
        match *action {
            Action::Write => {
                self.budget.writes = self.budget.writes.checked_sub(1)?;
                self.nodes[me].standing = next(head.index);
                self.chains.get_mut(&ballot)?.1.0 += 1;
                quorum.advance(self.head(me)?.index);
            }
            Action::Replicate(nth) => {
                let backup = active.backups.iter().position(|it| *it == self.member(nth))?;
                self.nodes[nth].acceptor.follows(ballot).ok()?;
                let has = self.head(nth).filter(|has| has.index < head.index)?;
                self.nodes[nth].standing = next(has.index);
                quorum.acknowledge(backup, self.head(nth)?.index, NOW);
            }
            Action::Flush if head != active.anchor => self.flush(head, &active, &quorum)?,
            Action::Overwrite(nth) => self.overwrite(nth, ballot, me, Some(&active))?,
            _ => return None,
        }
        self.nodes[me].role = Role::Serving(active, quorum);
        Some(())
    }

    /// Completes a flush if its barrier lets it. A disk can lose any write here, so each counts as held.
    fn flush(&mut self, position: Position, active: &Configuration, quorum: &Quorum) -> Option<()> {
        let rule = FlushRule { commit: self.record.commit, block_on_backup_loss: false };
        let flush = Flush { position, is_held: true };
        let mut anchored = active.anchor.index;
        if Barrier::of(flush, rule, active, quorum, anchored) == Barrier::Anchor {
            self.record.raise_anchor(active.primary.identity, position).ok()?;
            anchored = position.index;
        }
        (Barrier::of(flush, rule, active, quorum, anchored) == Barrier::Passed).then_some(())?;
        self.flushed.insert(position.ballot, position.index);
        Some(())
    }

    fn overwrite(
        &mut self,
        nth: usize,
        ballot: Ballot,
        by: usize,
        active: Option<&Configuration>,
    ) -> Option<()> {
        self.promise(nth, ballot, by)?;
        (!self.report(nth).is_protected(active)).then_some(())?;
        self.nodes[nth].acceptor.forget();
        let node = &mut self.nodes[nth];
        (node.standing, node.lacks_data, node.is_flawed) = (None, false, false);
        Some(())
    }

    fn propose(&mut self, me: usize) -> Option<()> {
        self.budget.ballots = self.budget.ballots.checked_sub(1)?;
        let (ballot, by) = (Ballot(self.record.highest_ballot().0 + 1), self.member(me));
        let designates_itself = matches!(self.nodes[me].role, Role::Serving(..))
            && self.record.rival_of(by.identity).is_none();
        let seen = self.record.clone();
        self.record.propose(&Proposal { ballot, by: by.clone() }, &seen, 1).ok()?;
        self.promise(me, ballot, me)?;
        let record = self.record.clone().into();
        let proposer = if designates_itself {
            let others = (0..self.nodes.len()).filter(|nth| *nth != me).map(|nth| self.member(nth));
            Proposer::reconfiguring(record, self.head(me)?, Vec::new(), others.collect())
        } else {
            let mut proposer = Proposer::opening(record);
            proposer.promised(self.report(me));
            proposer
        };
        self.nodes[me].role = Role::Proposing(settle(proposer), designates_itself);
        Some(())
    }

    /// A step of node `me` as a proposer.
    fn lead(&mut self, me: usize, action: &Action) -> Option<()> {
        let Role::Proposing(mut proposer, was_primary) = self.nodes[me].role.clone() else {
            return None;
        };
        let (ballot, count) = (proposer.ballot(), self.nodes.len());
        match (proposer.stage().clone(), action) {
            (Stage::Fencing(reports), &Action::Fence(nth)) => {
                reports.iter().all(|report| report.node.name != NAMES[nth]).then_some(())?;
                self.promise(nth, ballot, me)?;
                proposer.promised(self.report(nth));
            }
            (Stage::Fencing(reports), &Action::Designate(stalled)) => {
                let laggards = stalled.map(|nth| (self.member(nth).identity, Lag::Stalled));
                proposer.fenced(NOW, Duration::ZERO, None, &laggards.into_iter().collect()).ok()?;
                self.judge(proposer.record(), proposer.plan(), &reports);
                proposer = settle(proposer);
            }
            (Stage::Joining { plan, .. }, &(Action::Join(nth) | Action::Overwrite(nth))) => {
                let node = self.member(nth);
                let is_asked = nth == me || proposer.backups().any(|backup| *backup == node);
                (is_asked && !proposer.has_joined(&node)).then_some(())?;
                let source = (0..count).find(|nth| self.member(*nth) == plan.source)?;
                self.promise(source, ballot, me)?;
                self.report(source).is_at(plan.position).then_some(())?;
                let request = proposer.join(&node);
                let active = request.active.as_ref();
                if *action == Action::Overwrite(nth) {
                    (nth != source).then(|| self.overwrite(nth, ballot, me, active))??;
                } else {
                    self.join(nth, ballot, me, request.parent.position, active)?;
                    proposer.joined(&node);
                }
            }
            (Stage::Joining { parent, .. }, Action::Activate) => {
                let active =
                    proposer.configuration(opening(ballot, parent.position).head.position, NOW)?;
                let is_absent = |nth: &usize| active.members().all(|it| it.name != NAMES[*nth]);
                self.faulty.extend((0..count).filter(is_absent));
                self.record.activate(&active).ok()?;
                let quorum = Quorum::new(&active, NOW);
                // A flush may have been waiting through the primary's own ballot.
                was_primary.then(|| self.flush(parent.position, &active, &quorum));
                self.nodes[me].role = Role::Serving(active, quorum);
                return Some(());
            }
            _ => return None,
        }
        self.nodes[me].role = Role::Proposing(proposer, was_primary);
        Some(())
    }

    /// Notes a plan that none of its nodes has the flushed data for. One that passes over such a
    /// node is stopped by that node's audit.
    fn judge(&mut self, record: &Record, plan: &Plan, reports: &[Report]) {
        let ballot = plan.position.ballot;
        let Some(&flushed) = self.flushed.get(&ballot) else { return };
        let has_data = |report: &Report| {
            !report.is_flawed && report.supply(ballot).is_some_and(|(_, held)| held >= flushed)
        };
        let is_considered = |report: &&Report| {
            report.node == plan.source
                || report.is_at(plan.position)
                || plan.passed_over.contains(&report.node)
        };
        if !reports.iter().filter(is_considered).any(has_data) {
            let has_answered =
                |member: &Member| reports.iter().any(|it| it.node.name == member.name);
            let all_answered =
                record.active.iter().flat_map(Configuration::members).all(has_answered);
            self.lost_data = Some(all_answered && !reports.iter().any(has_data));
        }
    }

    /// Takes the opening batch, being at its parent already, or by replay, or by a copy.
    fn join(
        &mut self,
        nth: usize,
        ballot: Ballot,
        by: usize,
        parent: Position,
        active: Option<&Configuration>,
    ) -> Option<()> {
        self.promise(nth, ballot, by)?;
        let report = self.report(nth);
        let is_behind =
            report.supply(parent.ballot).is_some_and(|(reach, _)| reach.position < parent);
        (report.is_at(parent)
            || report.offer.is_none()
            || (is_behind && report.is_live_member(active)))
        .then_some(())?;
        let standing = opening(ballot, parent);
        self.chains.entry(ballot).or_insert((parent, standing.head.position.index));
        self.nodes[nth].acceptor.open(ballot);
        (self.nodes[nth].standing, self.nodes[nth].lacks_data) = (Some(standing), false);
        Some(())
    }

    fn restart(&mut self, me: usize, action: &Action) -> Option<()> {
        self.budget.restarts = self.budget.restarts.checked_sub(1)?;
        let Report { node, live, mut marks, .. } = self.report(me);
        let Node { mut standing, mut lacks_data, .. } = self.nodes[me];
        self.faulty.insert(me);
        if *action == Action::Flaw {
            (self.nodes[me].is_flawed, self.has_crashed) = (true, true);
            return Some(());
        } else if let Action::Crash { disk, has_every_mark, lacks_data: lacks } = *action {
            marks = if has_every_mark { self.marks.clone() } else { Vec::new() };
            (standing, lacks_data) = (Some(disk), lacks);
            self.has_crashed = true;
        } else if let Some(standing) = live {
            let mark = FinalMark { identity: node.identity, standing };
            self.marks.push(mark);
            marks.push(mark);
            marks.retain(|mark| self.record.counts(mark));
        }
        let restarts = self.nodes[me].restarts + 1;
        self.nodes[me] = Node { restarts, standing, marks, lacks_data, ..Node::default() };
        self.nodes[me].acceptor.promise(self.record.highest_ballot()).ok()?;
        Some(())
    }

    /// Every state that a disk has had.
    fn disks(&self) -> impl Iterator<Item = Standing> {
        let chains = self.chains.iter().flat_map(|(&ballot, &(parent, last))| {
            let writes =
                (parent.index.0 + 2..=last.0).map(move |index| at(ballot, WriteIndex(index)));
            writes
                .map(|position| Standing::at(Reach::exactly(position)))
                .chain([opening(ballot, parent)])
        });
        chains.chain([Standing::default()])
    }

    fn has_one_history(&self) -> bool {
        self.flushed.iter().all(|(&ballot, &index)| {
            let mut position = at(self.record.anchor().ballot, WriteIndex(u64::MAX));
            while position.ballot > ballot {
                position = self.chains[&position.ballot].0;
            }
            position.ballot == ballot && position.index >= index
        })
    }

    fn can_reopen(&self) -> bool {
        let reports: Vec<_> = (0..self.nodes.len()).map(|nth| self.report(nth)).collect();
        reports.iter().any(|own| designate(&self.record, own, &reports, &Laggards::new()).is_ok())
    }
}

impl Model for Volume {
    type State = State;
    type Action = (usize, Action);

    /// A new volume, and one that has been opened with every node.
    fn init_states(&self) -> Vec<State> {
        let names = NAMES[..self.nodes].iter().map(|name| name.to_string()).collect();
        let node = Node { standing: Some(Standing::default()), ..Node::default() };
        let new = State {
            record: Record::new(VolumeId::default(), Some(1), self.f, self.commit, names),
            nodes: vec![node; self.nodes],
            budget: self.budget,
            chains: BTreeMap::new(),
            marks: Vec::new(),
            flushed: BTreeMap::new(),
            faulty: BTreeSet::new(),
            has_crashed: false,
            lost_data: None,
        };
        let steps = [Action::Propose].into_iter().chain((1..self.nodes).map(Action::Fence));
        let steps = steps.chain([Action::Designate(None)]).chain((0..self.nodes).map(Action::Join));
        let mut steps = steps.chain([Action::Activate]);
        let open = steps.try_fold(new.clone(), |state, step| self.next_state(&state, (0, step)));
        let first = Budget { restarts: 1, ballots: self.budget.ballots.min(2), ..self.budget };
        vec![State { budget: first, ..new }, State { budget: self.budget, ..open.unwrap() }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Self::Action>) {
        let each = |action: fn(usize) -> Action| (0..self.nodes).map(action);
        for (me, node) in state.nodes.iter().enumerate() {
            let mut own: Vec<_> = match &node.role {
                Role::Idle => Vec::new(),
                Role::Proposing(proposer, _) if matches!(proposer.stage(), Stage::Fencing(_)) => {
                    each(Action::Fence)
                        .chain(each(|nth| Action::Designate(Some(nth))))
                        .chain([Action::Designate(None)])
                        .collect()
                }
                Role::Proposing(..) => each(Action::Join)
                    .chain(each(Action::Overwrite))
                    .chain([Action::Activate])
                    .collect(),
                Role::Serving(..) => {
                    let own = [Action::Write, Action::Flush];
                    each(Action::Replicate).chain(each(Action::Overwrite)).chain(own).collect()
                }
            };
            own.extend((state.budget.ballots > 0).then_some(Action::Propose));
            if state.budget.restarts > 0 {
                for disk in state.disks() {
                    let is_write = disk.parent.is_none() && disk != Standing::default();
                    for lacks_data in [false].into_iter().chain(is_write.then_some(true)) {
                        let crash =
                            |has_every_mark| Action::Crash { disk, has_every_mark, lacks_data };
                        own.extend([true, false].map(crash));
                    }
                }
                // An empty copy has nothing to lose.
                let has_pages = node.standing.is_some() && state.record.active.is_some();
                own.extend([Action::Stop].into_iter().chain(has_pages.then_some(Action::Flaw)));
            }
            actions.extend(own.into_iter().map(|action| (me, action)));
        }
    }

    fn next_state(&self, state: &State, (me, action): Self::Action) -> Option<State> {
        let mut state = state.clone();
        match (&action, &state.nodes[me].role) {
            (Action::Stop | Action::Crash { .. } | Action::Flaw, _) => state.restart(me, &action),
            (Action::Propose, _) => state.propose(me),
            (_, Role::Serving(..)) => state.serve(me, &action),
            _ => state.lead(me, &action),
        }?;
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("One history", |_, state: &State| state.has_one_history()),
            Property::always("Resistance", |volume: &Self, state: &State| {
                state.faulty.len() > volume.f || (state.can_reopen() && state.lost_data.is_none())
            }),
            Property::always(
                "flushed data is left only if no member has it",
                |_, state: &State| state.lost_data != Some(false),
            ),
            Property::sometimes("a ballot goes on without flushed data", |_, state: &State| {
                state.lost_data.is_some()
            }),
            Property::always("Outage", |_, state: &State| state.has_crashed || state.can_reopen()),
            Property::sometimes("a flush outlives its primary", |_, state: &State| {
                let active = state.record.anchor().ballot;
                state.nodes[0].restarts > 0 && state.flushed.keys().any(|ballot| *ballot < active)
            }),
            Property::sometimes("freshness cannot be proved", |_, state: &State| {
                !state.can_reopen()
            }),
        ]
    }
}

/// Each budget is the most ballots, writes and restarts.
fn check(nodes: usize, f: usize, commit: Commit, quick: [u8; 3], soak: [u8; 3]) {
    let [ballots, writes, restarts] =
        if std::env::var_os("RBC_SOAK").is_some() { soak } else { quick };
    let budget = Budget { ballots, writes, restarts };
    let checker = Volume { nodes, f, commit, budget }.checker().spawn_dfs().join();
    checker.assert_properties();
    println!(
        "{nodes} nodes, f = {f}, {commit:?}, {budget:?}: {} states",
        checker.unique_state_count()
    );
}

#[test]
fn f_0() {
    check(1, 0, Commit::Disk, [3, 2, 2], [4, 3, 3]);
}

#[test]
fn f_1_with_two_nodes() {
    check(2, 1, Commit::Disk, [2, 1, 2], [3, 1, 1]);
    check(2, 1, Commit::Disk, [1, 2, 2], [2, 2, 2]);
}

#[test]
fn f_1_with_two_nodes_and_anchored_flushes() {
    check(2, 1, Commit::Ledger, [2, 1, 1], [2, 2, 2]);
}

#[test]
fn f_1_with_three_nodes() {
    check(3, 1, Commit::Disk, [1, 1, 2], [2, 1, 1]);
}
