//! Which snapshots to keep.

use std::collections::BTreeSet;

use chrono::{DateTime, Datelike, Utc};

use crate::{Name, Snapshot};

/// A snapshot stays if any rule keeps it. Periods are in UTC, and those without a snapshot do not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// This many of the newest.
    pub last: usize,
    /// The newest of each of this many days.
    pub daily: usize,
    /// The same for weeks, which begin on Monday.
    pub weekly: usize,
    pub monthly: usize,
}

impl Retention {
    /// Those of `snapshots` that no rule keeps. The oldest comes first.
    pub fn unwanted(self, snapshots: &[Snapshot]) -> BTreeSet<Name> {
        let kept = self.kept(&Vec::from_iter(snapshots.iter().map(|it| it.facts().time)));
        let rest = snapshots.iter().enumerate().filter(|(nth, _)| !kept.contains(nth));
        rest.map(|(_, snapshot)| snapshot.name()).collect()
    }

    fn kept(self, times: &[u64]) -> BTreeSet<usize> {
        type Period = fn(DateTime<Utc>) -> (i32, u32);
        let rules: [(usize, Period); 3] = [
            (self.daily, |time| (time.year(), time.ordinal())),
            (self.weekly, |time| (time.iso_week().year(), time.iso_week().week())),
            (self.monthly, |time| (time.year(), time.month())),
        ];
        let mut kept = BTreeSet::from_iter((0..times.len()).rev().take(self.last));
        for (count, period) in rules {
            let mut seen = BTreeSet::new();
            let is_first = |nth: &usize| {
                let time = DateTime::from_timestamp(times[*nth].cast_signed(), 0);
                seen.insert(period(time.unwrap_or_default()))
            };
            kept.extend((0..times.len()).rev().filter(is_first).take(count));
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_keeps_the_newest_of_its_periods() {
        let times = [
            "2026-10-31T23:59:59Z",
            "2026-11-30T12:00:00Z",
            "2026-12-27T23:00:00Z", // A Sunday.
            "2026-12-28T01:00:00Z",
            "2026-12-31T10:00:00Z",
            "2027-01-01T09:00:00Z",
            "2027-01-01T10:00:00Z",
        ];
        let times = times.map(|time| time.parse::<DateTime<Utc>>().unwrap().timestamp() as u64);
        let none = Retention::default();
        for (retention, kept) in [
            (none, &[][..]),
            (Retention { last: 2, ..none }, &[5, 6]),
            (Retention { last: usize::MAX, ..none }, &[0, 1, 2, 3, 4, 5, 6]),
            (Retention { daily: 3, ..none }, &[3, 4, 6]),
            (Retention { weekly: 3, ..none }, &[1, 2, 6]),
            (Retention { monthly: 3, ..none }, &[1, 4, 6]),
            (Retention { last: 2, weekly: 2, monthly: 9, ..none }, &[0, 1, 2, 4, 5, 6]),
        ] {
            assert_eq!(Vec::from_iter(retention.kept(&times)), kept, "{retention:?}");
        }
    }
}
