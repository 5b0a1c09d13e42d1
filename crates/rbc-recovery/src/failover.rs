//! When a backup may replace its primary without being told to.
//!
//! A ballot is safe whenever it starts, so no promise rests on this. But it is a power cut for the
//! application, so every doubt is settled in the primary's favour.

use std::time::Duration;

use crate::{Member, Record, Report};

/// In times `timeout`. It outlasts the wait of a primary whose successor has hung in a switchover.
const PRIMARYS_TURN: u32 = 8;

/// What a probe has shown of one node.
#[derive(Clone, Copy, Debug)]
pub struct Sighted<'a> {
    pub report: &'a Report,
    pub is_serving: bool,
    pub is_proposing: bool,
    /// Its disk hangs, or its ledger fails.
    pub is_hindered: bool,
    /// It would replace a dead primary.
    pub is_standby: bool,
    /// The primary has told it that it does not want to be replaced.
    pub spares_primary: bool,
    /// How long it has heard nothing from the primary.
    pub silence: Option<Duration>,
}

/// One backup's case against its primary.
pub struct Suspicion<'a> {
    pub me: &'a Member,
    pub silence: Duration,
    /// Since it learnt of the newest ballot that is not its own.
    pub rival_age: Duration,
    /// The ballots that it has proposed against this primary's already.
    pub attempts: u32,
    pub timeout: Duration,
}

/// Why a backup does not go ahead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Restraint {
    #[error("it is not a member, and so cannot tell that the primary is gone")]
    Stranger,
    #[error("the primary has not been silent for long")]
    Early,
    #[error("node {0:?} serves the volume")]
    Served(String),
    #[error("node {0:?} has lately heard the primary")]
    Heard(String),
    #[error("the primary has stopped in order, or lacks `failover = \"auto\"`")]
    Spared,
    #[error("a consent is being carried out")]
    Consent,
    #[error("node {0:?} is opening the volume")]
    Rival(String),
    #[error("it is the turn of node {0:?}")]
    Outranked(String),
}

impl Suspicion<'_> {
    /// The least silence. It is twice what a primary takes to drop a backup that it cannot reach,
    /// and leaves time for a probe and for the lease (R17) within three times `timeout`.
    pub fn delay(timeout: Duration) -> Duration {
        timeout * 3 / 2
    }

    /// Whether it may propose against the active ballot of `record`, given all the nodes that
    /// answer. That ballot is what it suspects, and [`Record::propose`] holds it to that.
    pub fn judge(&self, record: &Record, nodes: &[Sighted]) -> Result<(), Restraint> {
        let members = || nodes.iter().filter(|it| it.report.is_live_member(record.active.as_ref()));
        let name = |node: &Sighted| node.report.node.name.clone();
        let is_me = |node: &&Sighted| node.report.node == *self.me;
        let has_heard = |node: &&Sighted| node.silence.is_some_and(|it| it < self.timeout);
        let is_primary = record.primary_name() == self.me.name;
        if is_primary || !record.has_node(&self.me.name) || !members().any(|it| is_me(&it)) {
            return Err(Restraint::Stranger);
        } else if let Some(node) = nodes.iter().find(|it| it.is_serving) {
            return Err(Restraint::Served(name(node)));
        }
        // What the primary's own process has heard is from its time as a backup.
        let backups = || members().filter(|it| it.report.node.name != record.primary_name());
        if backups().any(|it| it.spares_primary) {
            Err(Restraint::Spared)
        } else if let Some(node) = backups().find(has_heard) {
            Err(Restraint::Heard(name(node)))
        } else if self.silence < Self::delay(self.timeout) {
            Err(Restraint::Early)
        } else if record.consent().is_some_and(|it| it.anchor.ballot == record.anchor().ballot) {
            Err(Restraint::Consent)
        } else {
            self.yield_to_rival(record, nodes).and_then(|()| self.await_turn(record, nodes))
        }
    }

    /// A rival that is silent gets twice as long after each attempt, so that one of the two finishes.
    fn yield_to_rival(&self, record: &Record, nodes: &[Sighted]) -> Result<(), Restraint> {
        let Some(rival) = record.unfinished_rival_of(self.me.identity) else {
            return Ok(());
        };
        let is_at_work = match nodes.iter().find(|it| it.report.node.name == rival.by.name) {
            Some(node) => node.report.node == rival.by && node.is_opening(record),
            // Unlike the primary, a backup may have a lease to wait out.
            None => {
                let doublings = self.attempts + u32::from(rival.by.name != record.primary_name());
                self.rival_age < Self::delay(self.timeout) * (1 << doublings.min(8))
            }
        };
        if is_at_work { Err(Restraint::Rival(rival.by.name.clone())) } else { Ok(()) }
    }

    /// A primary that is opening the volume again comes first. Then each standby gets half of
    /// `timeout`, in the record's order, with those that are leaving last.
    fn await_turn(&self, record: &Record, nodes: &[Sighted]) -> Result<(), Restraint> {
        let primary = record.primary_name();
        let is_back = |it: &Sighted| it.report.node.name == primary && it.is_opening(record);
        if nodes.iter().any(is_back) && self.silence < self.timeout * PRIMARYS_TURN {
            return Err(Restraint::Rival(primary.to_owned()));
        }
        let rank = |name: &str| {
            let place = record.nodes.iter().position(|node| node.name == name);
            (record.leaving.contains(name), place)
        };
        let is_ahead =
            |it: &&Sighted| it.is_standby && rank(&it.report.node.name) < rank(&self.me.name);
        let mut ahead = nodes.iter().filter(is_ahead);
        let turn = Self::delay(self.timeout) + self.timeout / 2 * ahead.clone().count() as u32;
        match ahead.next().filter(|_| self.silence < turn) {
            Some(first) => Err(Restraint::Outranked(first.report.node.name.clone())),
            None => Ok(()),
        }
    }
}

impl Sighted<'_> {
    /// A node whose disk has failed or hangs goes on trying for ever, and does not count.
    fn is_opening(&self, record: &Record) -> bool {
        self.is_proposing && self.report.fits(record) && !self.is_hindered
    }
}
