//! The tree pages that neither this disk nor another node has supplied.

use std::collections::BTreeMap;

use rbc_types::Digest;

use crate::PageId;

/// Past this many, a page is remembered only once it is needed.
const MAX_NOTICED: usize = 1 << 18;

/// With its hash, so that nothing here applies to a later version.
type Version = (PageId, Digest);

#[derive(Default)]
pub(crate) struct AbsentPages {
    fates: BTreeMap<Version, Fate>,
    needed: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// Only reads have missed it.
    Noticed,
    /// A checkpoint, a ballot or another node's copy waits for it.
    Needed,
    /// The operator has given it up.
    Waived,
}

impl AbsentPages {
    pub(crate) fn notice(&mut self, page: Version) {
        if self.fates.len() < MAX_NOTICED {
            self.fates.entry(page).or_insert(Fate::Noticed);
        }
    }

    /// False if it has been given up.
    pub(crate) fn need(&mut self, page: Version) -> bool {
        let fate = self.fates.entry(page).or_insert(Fate::Noticed);
        if *fate == Fate::Noticed {
            (*fate, self.needed) = (Fate::Needed, self.needed + 1);
        }
        *fate == Fate::Needed
    }

    /// Takes back [`AbsentPages::notice`], for a reader that was looking at an old checkpoint.
    pub(crate) fn overlook(&mut self, page: &Version) {
        if self.fates.get(page) == Some(&Fate::Noticed) {
            self.fates.remove(page);
        }
    }

    pub(crate) fn forget(&mut self, page: &Version) {
        self.needed -= usize::from(self.fates.remove(page) == Some(Fate::Needed));
    }

    pub(crate) fn needed(&self) -> impl Iterator<Item = Version> {
        let needed = self.fates.iter().filter(|(_, fate)| **fate == Fate::Needed);
        needed.map(|(page, _)| *page).take(self.needed)
    }

    /// Those that are needed, and those that reads have missed and that still `cost` something.
    pub(crate) fn at_stake(&self, cost: impl Fn(PageId) -> bool) -> Vec<Version> {
        let is_at_stake = |(page, fate): &(&Version, &Fate)| match fate {
            Fate::Noticed => cost(page.0),
            Fate::Needed => true,
            Fate::Waived => false,
        };
        self.fates.iter().filter(is_at_stake).map(|(page, _)| *page).collect()
    }

    pub(crate) fn has_noticed(&self) -> bool {
        self.fates.values().any(|fate| *fate == Fate::Noticed)
    }

    pub(crate) fn contains(&self, page: &Version) -> bool {
        self.fates.contains_key(page)
    }

    pub(crate) fn is_waived(&self, page: &Version) -> bool {
        self.fates.get(page) == Some(&Fate::Waived)
    }

    pub(crate) fn waive(&mut self, cost: impl Fn(PageId) -> bool) {
        self.fates.extend(self.at_stake(cost).into_iter().map(|page| (page, Fate::Waived)));
        self.needed = 0;
    }

    pub(crate) fn revoke_waivers(&mut self) {
        self.fates.retain(|_, fate| *fate != Fate::Waived);
    }
}
