//! What a node says about itself, to a probe or with a promise (P1b).

use rbc_types::{Ballot, FinalMark, Offer, Position, Reach, Standing, WriteIndex};

use crate::{Configuration, Member, Rollback};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Report {
    pub node: Member,
    /// The newest batch that this process took as a member. `None` for a stranger.
    pub live: Option<Standing>,
    /// The answers of earlier processes, from its disk.
    pub marks: Vec<FinalMark>,
    pub offer: Option<Offer>,
    /// It has found damage that keeps it from supplying `offer`, such as a lost tree page.
    pub is_flawed: bool,
    /// The operator's consent to reopen from this process's copy. It ends with the process, so it
    /// never reaches a later outage (R14).
    pub consent: Option<Rollback>,
    /// The largest volume that its disk can take, in blocks. Zero if the disk has failed.
    pub capacity: u64,
}

impl Report {
    /// Whether its disk works, and has room for the volume.
    pub fn fits(&self, record: &crate::Record) -> bool {
        self.capacity >= record.blocks.unwrap_or(1)
    }

    /// The answers in this report that count in `active`, each with the member that gave it.
    pub(crate) fn answers(&self, active: &Configuration) -> impl Iterator<Item = FinalMark> {
        let own = self.live.map(|standing| FinalMark { identity: self.node.identity, standing });
        own.into_iter()
            .chain(self.marks.iter().copied())
            .filter(|answer| active.lists(answer.identity))
    }

    /// What it can supply in `ballot`, and how far it has the data.
    pub fn supply(&self, ballot: Ballot) -> Option<(Reach, WriteIndex)> {
        let offer = self.offer?;
        let reach = offer.standing.within(ballot)?;
        Some((reach, offer.held.min(reach.whole)))
    }

    pub fn is_live_member(&self, active: Option<&Configuration>) -> bool {
        self.live.is_some() && active.is_some_and(|active| active.lists(self.node.identity))
    }

    /// Whether its disk has the state behind an answer that still counts. Such a disk is never
    /// overwritten by tree comparison (R10). A flawed one has only part of that state.
    pub fn is_protected(&self, active: Option<&Configuration>) -> bool {
        let Some(configuration) = active.filter(|_| !self.is_flawed) else { return false };
        let ballot = configuration.ballot();
        let has_state = |answer: FinalMark| {
            let both = answer.standing.within(ballot).zip(self.supply(ballot));
            both.is_some_and(|(answered, (reach, _))| reach.position >= answered.position)
        };
        self.is_live_member(active) || self.answers(configuration).any(has_state)
    }

    /// The last ballot that its copy has been in.
    pub fn newest_ballot(&self) -> Ballot {
        let standings = self.offer.map(|offer| offer.standing).into_iter().chain(self.live);
        standings.map(|standing| standing.head.position.ballot).max().unwrap_or_default()
    }

    /// Whether its copy has been in a ballot that `record` does not know of.
    pub fn is_ahead_of(&self, record: &crate::Record) -> bool {
        self.newest_ballot() > record.highest_ballot() || self.has_gone_past(record.anchor().ballot)
    }

    /// Whether its copy has gone on in a ballot that cannot have come before `active`.
    pub fn has_gone_past(&self, active: Ballot) -> bool {
        let mut standings = self.offer.map(|offer| offer.standing).into_iter().chain(self.live);
        standings.any(|it| !it.parent.unwrap_or(it.head).position.ballot.may_lead_to(active))
    }

    /// Whether its copy is at `position`, or at an opening batch that ranks as it.
    pub fn is_at(&self, position: Position) -> bool {
        self.supply(position.ballot).is_some_and(|(reach, _)| reach.position == position)
    }

    /// Whether it can get to `position` from the batches that `source` has kept.
    pub(crate) fn can_replay(
        &self,
        source: &Self,
        position: Position,
        active: Option<&Configuration>,
    ) -> bool {
        let behind = self
            .supply(position.ballot)
            .is_some_and(|(reach, _)| reach.position.index < position.index);
        behind && self.is_live_member(active) && source.is_live_member(active)
    }
}
