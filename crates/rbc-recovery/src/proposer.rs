//! One ballot, from the ledger's answer to its proposal until its activation.
//!
//! The caller makes the requests of each [`Stage`], and brings back the answers. Any of them may be
//! late or lost. Bringing one to the wrong stage is the caller's bug, and panics.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rbc_types::{Ballot, Digest, Identity, Position, Reach};

use crate::lease::may_linger;
use crate::{
    Audit, Blocked, Configuration, Laggards, Member, Plan, Reconfigure, Record, Report, Settle,
    designate,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Proposer {
    me: Member,
    /// From MatchB.
    record: Arc<Record>,
    stage: Stage,
    not_before: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    /// With the answers so far.
    Fencing(Vec<Report>),
    /// The source puts the designated state on its disk. The newcomers join only if it does.
    Settling { plan: Plan, newcomers: Vec<Member> },
    /// The nodes that are passed over check the source (R16).
    Auditing { plan: Plan, parent: Reach, root: Digest },
    /// With the processes whose disks hold the opening batch.
    Joining { plan: Plan, parent: Reach, root: Option<Digest>, joined: BTreeSet<Identity> },
}

impl Proposer {
    /// For a process that is to become the primary. `record` is the one that took its proposal.
    pub fn opening(record: Arc<Record>) -> Self {
        let me = record.proposed.as_ref().expect("the record has the proposal").by.clone();
        Self { me, record, stage: Stage::Fencing(Vec::new()), not_before: Duration::ZERO }
    }

    /// For the live primary, paused at `position`. No flush is beyond that, so it needs no fence and
    /// is its own source. The backups that it has `kept` follow it, and `newcomers` need its root.
    pub fn reconfiguring(
        record: Arc<Record>,
        position: Position,
        kept: Vec<Member>,
        newcomers: Vec<Member>,
    ) -> Self {
        let proposer = Self::opening(record);
        let plan = Plan {
            source: proposer.me.clone(),
            position,
            floor: position.index,
            backups: kept,
            passed_over: Vec::new(),
            leaves_a_state: false,
            ignores_own_mark: false,
        };
        let stage = match newcomers.is_empty() {
            true => Stage::joining(plan, Reach::exactly(position), None),
            false => Stage::Settling { plan, newcomers },
        };
        Self { stage, ..proposer }
    }

    pub fn ballot(&self) -> Ballot {
        self.record.highest_ballot()
    }

    pub fn record(&self) -> &Arc<Record> {
        &self.record
    }

    pub fn stage(&self) -> &Stage {
        &self.stage
    }

    /// Takes the report that came with a promise of this ballot.
    pub fn promised(&mut self, report: Report) {
        let Stage::Fencing(reports) = &mut self.stage else { self.out_of_turn() };
        reports.push(report);
    }

    /// Designates a state from the promises so far. `lease` is the last primary's, unless the record
    /// has that, and `predecessor` is a process that is known to have ended.
    pub fn fenced(
        &mut self,
        now: Duration,
        lease: Duration,
        predecessor: Option<Identity>,
        laggards: &Laggards,
    ) -> Result<(), Blocked> {
        let Stage::Fencing(reports) = &self.stage else { self.out_of_turn() };
        let own = reports.iter().find(|report| report.node == self.me).ok_or(Blocked::Unusable)?;
        let plan = designate(&self.record, own, reports, laggards)?;
        if may_linger(&self.record, reports, predecessor) {
            self.not_before = now + self.record.lease.map_or(lease, Duration::from_millis);
        }
        self.stage = Stage::Settling { plan, newcomers: Vec::new() };
        Ok(())
    }

    pub fn plan(&self) -> &Plan {
        match &self.stage {
            Stage::Fencing(_) => self.out_of_turn(),
            Stage::Settling { plan, .. }
            | Stage::Auditing { plan, .. }
            | Stage::Joining { plan, .. } => plan,
        }
    }

    /// The designated state, as its source has settled it.
    pub fn parent(&self) -> Reach {
        let Stage::Joining { parent, .. } = self.stage else { self.out_of_turn() };
        parent
    }

    /// The request for the plan's source.
    pub fn settle(&self) -> Settle {
        let Plan { ref source, position, floor, leaves_a_state: check_tree, .. } = *self.plan();
        let size = self.record().size();
        Settle { ballot: self.ballot(), to: source.identity, position, floor, check_tree, size }
    }

    /// Takes the source's answer. Only a live primary can go on without one, and without its newcomers.
    pub fn settled(&mut self, answer: Option<(Reach, Digest)>) {
        let Stage::Settling { mut plan, newcomers } = self.stage.clone() else {
            self.out_of_turn()
        };
        let Some((parent, root)) = answer else {
            assert!(!newcomers.is_empty(), "a ballot would open from a state that no disk holds");
            let parent = Reach::exactly(plan.position);
            return self.stage = Stage::joining(plan, parent, None);
        };
        plan.backups.extend(newcomers);
        self.stage = match plan.passed_over.is_empty() {
            true => Stage::joining(plan, parent, Some(root)),
            false => Stage::Auditing { plan, parent, root },
        };
    }

    /// The request for a node that the plan passes over, or that has refused to join.
    pub fn audit(&self, node: &Member) -> Audit {
        let (Stage::Auditing { ref plan, root, .. }
        | Stage::Joining { ref plan, root: Some(root), .. }) = self.stage
        else {
            self.out_of_turn()
        };
        let (size, source) = (self.record.size(), self.record.entry(&plan.source.name));
        Audit { ballot: self.ballot(), to: node.identity, size, source, root }
    }

    /// Ends the audits. If they have shown up the source, the next ballot prefers another.
    pub fn audited(&mut self, is_source_flawed: bool) -> Result<(), Blocked> {
        let Stage::Auditing { plan, parent, root } = self.stage.clone() else { self.out_of_turn() };
        if is_source_flawed {
            return Err(Blocked::Flawed(plan.source.name));
        }
        self.stage = Stage::joining(plan, parent, Some(root));
        Ok(())
    }

    /// The other nodes that are asked to join.
    pub fn backups(&self) -> impl Iterator<Item = &Member> {
        self.plan().backups.iter().filter(|backup| self.record.has_node(&backup.name))
    }

    /// The request for one of them, or for the proposer itself.
    pub fn join(&self, node: &Member) -> Reconfigure {
        let Stage::Joining { ref plan, parent, root, .. } = self.stage else { self.out_of_turn() };
        let is_exempt = plan.ignores_own_mark && *node == self.me;
        Reconfigure {
            ballot: self.ballot(),
            to: node.identity,
            active: self.record.active.clone().filter(|_| !is_exempt),
            size: self.record.size(),
            source: self.record.entry(&plan.source.name),
            parent,
            root,
        }
    }

    /// Notes that the disk of `node` holds the opening batch.
    pub fn joined(&mut self, node: &Member) {
        let Stage::Joining { joined, .. } = &mut self.stage else { self.out_of_turn() };
        joined.insert(node.identity);
    }

    pub fn has_joined(&self, node: &Member) -> bool {
        matches!(&self.stage, Stage::Joining { joined, .. } if joined.contains(&node.identity))
    }

    /// Whether a flush would need one more backup than have joined.
    pub fn needs_backup(&self) -> bool {
        self.backups().filter(|backup| self.has_joined(backup)).count() < self.record.next_f()
    }

    /// The ballot may not be activated before this time (R17).
    pub fn not_before(&self) -> Duration {
        self.not_before
    }

    /// What to activate, once the proposer itself has joined. `opening` is the end of the opening batch.
    pub fn configuration(&self, opening: Position, now: Duration) -> Option<Configuration> {
        assert_eq!(opening.ballot, self.ballot());
        assert!(now >= self.not_before, "the last primary may still be serving reads");
        self.has_joined(&self.me).then(|| Configuration {
            primary: self.me.clone(),
            backups: self.backups().filter(|backup| self.has_joined(backup)).cloned().collect(),
            f: self.record.next_f(),
            anchor: opening,
        })
    }

    #[track_caller]
    fn out_of_turn(&self) -> ! {
        panic!("ballot {} cannot do this in the stage {:?}", self.ballot(), self.stage)
    }
}

impl Stage {
    fn joining(plan: Plan, parent: Reach, root: Option<Digest>) -> Self {
        Self::Joining { plan, parent, root, joined: BTreeSet::new() }
    }
}
