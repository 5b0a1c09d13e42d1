//! Works out what each era may start from: the ledger shows which ballot followed which, and the
//! operator's consents show where one may have gone back.

use std::collections::BTreeMap;
use std::sync::Arc;

use rbc_testkit::SimRuntime;
use rbc_types::{Ballot, Identity};

use crate::history::Origin;
use crate::ledger::Logged;

/// A consent that the operator has given.
pub(crate) struct Grant {
    /// The number of the ballot whose outage it is for. `None` for a founding.
    pub(crate) outage: Option<u64>,
    /// The processes that it may be about. It ends with them.
    pub(crate) chosen: Vec<Arc<SimRuntime>>,
    /// A promise says that it loses no flushed write.
    pub(crate) is_harmless: bool,
}

/// The ballots that one device served in.
pub(crate) struct Term {
    pub(crate) primary: Identity,
    pub(crate) ballots: std::ops::RangeInclusive<Ballot>,
}

pub(crate) struct Lineage<'a> {
    /// The record in which each ballot was proposed.
    proposals: BTreeMap<Ballot, &'a Logged>,
    terms: &'a [Term],
    grants: &'a [Grant],
}

impl<'a> Lineage<'a> {
    /// `terms` are those of the eras, in order.
    pub(crate) fn new(log: &'a [Arc<Logged>], terms: &'a [Term], grants: &'a [Grant]) -> Self {
        let proposals = log.iter().rev().map(|it| (it.record.highest_ballot(), &**it)).collect();
        Self { proposals, terms, grants }
    }

    /// What `ballot` may have opened from.
    pub(crate) fn origins(&self, ballot: Ballot) -> Vec<Origin> {
        let Logged { at, record, follows, is_rolled_back } = self.proposals[&ballot];
        let outage = record.anchor().ballot.number();
        let excuses = |grant: &Grant| {
            grant.outage.map_or(record.is_newly_founded(), |given| given == outage)
                && grant.chosen.iter().any(|process| process.died().is_none_or(|died| died >= *at))
                && !grant.is_harmless
        };
        let consent = record.consent().filter(|_| self.grants.iter().any(excuses));
        let mut origins = Vec::new();
        if let Some(consent) = consent {
            origins = self.state(consent.position.ballot, Some(consent.held.0));
        }
        if *is_rolled_back && !record.is_newly_founded() {
            // A background anchor can be ahead of the backups.
            let is_exact =
                record.active.as_ref().is_some_and(|it| it.anchors_flushes(record.commit));
            origins.extend(
                self.state(*follows, Some(if is_exact { record.anchor().index.0 } else { 0 })),
            );
        } else if consent.is_none() || !record.is_newly_founded() {
            origins.extend(self.state(*follows, None));
        }
        origins
    }

    /// What a copy in `ballot` may have: after a crash, or if it `held` only so much.
    fn state(&self, ballot: Ballot, held: Option<u64>) -> Vec<Origin> {
        if ballot == Ballot(0) {
            return vec![Origin::Empty];
        }
        let proposer = self.proposals[&ballot].record.proposed.as_ref().map(|it| it.by.identity);
        let is_its = |term: &Term| Some(term.primary) == proposer && term.ballots.contains(&ballot);
        match (self.terms.iter().position(is_its), held) {
            (Some(era), None) => vec![Origin::Crash(era)],
            (Some(era), Some(held)) => vec![Origin::Rollback(era, held)],
            // Nothing was written in it, but the copy may lack data from before.
            (None, _) => {
                let origins = self.origins(ballot);
                let earlier = origins.iter().filter_map(|origin| match *origin {
                    Origin::Crash(era) | Origin::Rollback(era, _) => {
                        Some(Origin::Rollback(era, held?))
                    }
                    Origin::Empty => None,
                });
                earlier.chain(origins.iter().copied()).collect()
            }
        }
    }
}
