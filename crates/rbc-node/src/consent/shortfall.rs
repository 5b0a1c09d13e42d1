//! What the record shows that a disk lacks.

use rbc_recovery::{BALLOT_MARGIN, Candidate, Record};

/// The warning for a consent to `chosen`, unless it has all that `record` knows of.
pub(super) fn warning(record: &Record, chosen: &Candidate, blocks_flushes: bool) -> Option<String> {
    let active = record.active.as_ref()?;
    // No disk has been in a founding's ballot. It stands for the state that it was founded on.
    let founding = record.rollbacks.iter().find(|it| it.anchor == active.anchor);
    let known = founding.filter(|_| record.is_newly_founded()).map(|it| it.position.ballot);
    let (known, index) = (known.unwrap_or(active.ballot()), active.anchor.index);
    let own = chosen.position.ballot;
    if known.number() == own.number() && known != own {
        return Some("the chosen disk is from before the ledger was founded anew, so all that was written since is lost".into());
    } else if (own, chosen.held) >= (known, index) {
        return None;
    }
    let numbers_since = known.number().saturating_sub(own.number());
    // Then the anchor can be past the last flush. No founding lies between, and no data is missing.
    let has_held_flushes = blocks_flushes
        && active.f > 0
        && !active.is_replicated()
        && !record.is_newly_founded()
        && (1..BALLOT_MARGIN).contains(&numbers_since)
        && chosen.held == chosen.position.index;
    // Each ballot takes an index without writing anything, also one that skips the margin.
    let skips = numbers_since / BALLOT_MARGIN;
    let openings = numbers_since % BALLOT_MARGIN + skips;
    Some(if has_held_flushes {
        format!(
            "the primary went on with too few backups, but held its flushes; no flushed write is lost if node {:?} was the last backup to leave, did not crash, and has its true disk",
            chosen.node.name
        )
    } else if index.0 > chosen.held.0.saturating_add(openings) {
        format!(
            "the chosen disk is behind the anchor at write {index}, so writes are certain to be lost"
        )
    } else {
        format!(
            "the chosen disk is from before ballot {known}, so it lacks whatever was written since"
        )
    })
}

#[cfg(test)]
mod tests {
    use rbc_recovery::{Commit, Configuration, Member};
    use rbc_types::{Ballot, Identity, Position, VolumeId, WriteIndex};

    use super::*;

    const CERTAIN: Option<&str> = Some("certain to be lost");
    const EARLIER: Option<&str> = Some("whatever was written since");

    fn at(ballot: u64, index: u64) -> Position {
        Position { ballot: Ballot(ballot), index: WriteIndex(index), ..Position::default() }
    }

    /// Node a serves without its backup.
    fn anchored(anchor: Position) -> Record {
        let names = vec!["a".into(), "b".into()];
        let primary = Member { name: "a".into(), identity: Identity([1; 32]) };
        let active = Some(Configuration { primary, backups: Vec::new(), f: 1, anchor });
        Record { active, ..Record::new(VolumeId([1; 16]), Some(1), 1, Commit::Disk, names) }
    }

    #[track_caller]
    fn check(record: &Record, disk: (Position, u64), blocks_flushes: bool, words: Option<&str>) {
        let node = Member { name: "b".into(), identity: Identity([2; 32]) };
        let (position, held) = (disk.0, WriteIndex(disk.1));
        let chosen = Candidate { node, position, held, is_flawed: false };
        match (warning(record, &chosen, blocks_flushes), words) {
            (Some(said), Some(words)) => assert!(said.contains(words), "{said}"),
            (said, words) => assert_eq!(said.as_deref(), words),
        }
    }

    #[test]
    fn a_disk_behind_the_anchor_always_has_a_warning() {
        let record = anchored(at(7, 50));
        check(&record, (at(7, 50), 50), false, None);
        check(&record, (at(7, 60), 49), false, CERTAIN);
        check(&record, (at(5, 47), 47), false, CERTAIN);
        check(&record, (at(5, 48), 48), false, EARLIER);
        check(&record, (at(5, 90), 90), false, EARLIER);
    }

    #[test]
    fn the_ballots_that_a_founding_skips_hide_no_loss() {
        let record = anchored(at(1005, 50));
        check(&record, (at(5, 49), 49), false, EARLIER);
        check(&record, (at(5, 48), 48), false, CERTAIN);
    }

    #[test]
    fn a_record_that_was_never_opened_knows_the_state_of_its_founding() {
        let mut record = anchored(at(5, 10));
        record.found(Ballot(1005), "a", at(5, 50), WriteIndex(50));
        for blocks_flushes in [false, true] {
            check(&record, (at(5, 50), 50), blocks_flushes, None);
            check(&record, (at(5, 49), 49), blocks_flushes, CERTAIN);
            check(&record, (at(4, 30), 30), blocks_flushes, CERTAIN);
        }
    }

    #[test]
    fn held_flushes_excuse_neither_missing_data_nor_a_founding() {
        check(&anchored(at(6, 50)), (at(5, 40), 40), true, Some("held its flushes"));
        check(&anchored(at(6, 50)), (at(5, 40), 39), true, CERTAIN);
        check(&anchored(at(1006, 50)), (at(5, 40), 40), true, CERTAIN);
    }
}
