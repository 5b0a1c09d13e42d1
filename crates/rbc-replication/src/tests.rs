//! Tables for the barrier, the leader and credit.

use std::time::Duration;

use rbc_crypto::{Extent, Keys, VolumeKey};
use rbc_recovery::Commit::{self, Disk, Ledger, Memory};
use rbc_recovery::{Configuration, Member, Record};
use rbc_types::{Ballot, Identity, Position, VolumeId, WriteIndex};

use crate::*;

const BALLOT: Ballot = Ballot(2);
const NOW: Duration = Duration::ZERO;
const SECOND: Duration = Duration::from_secs(1);

fn keys() -> Keys {
    VolumeKey::new([7; 32].into()).derive(VolumeId([1; 16]))
}

fn member(nth: usize) -> Member {
    Member { name: format!("n{nth}"), identity: Identity([nth as u8; 32]) }
}

fn at(ballot: Ballot, index: u64) -> Position {
    Position { ballot, index: WriteIndex(index), ..Position::default() }
}

/// Its opening batch is write 1.
pub(crate) fn configuration(backups: usize, f: usize) -> Configuration {
    let backups = (1..=backups).map(member).collect();
    Configuration { primary: member(0), backups, f, anchor: at(BALLOT, 1) }
}

/// A leader with the window that it shares.
struct Primary(Leader, Window);

impl Primary {
    fn new(backups: usize, f: usize, commit: Commit, backlog_bytes: u64) -> Self {
        let rule = FlushRule { commit, block_on_backup_loss: false };
        Self(Leader::new(configuration(backups, f), rule, backlog_bytes, NOW), Window::default())
    }

    fn write(&mut self) -> Flush {
        self.0.push(Extent::zeros(0..1));
        Flush { position: self.0.cut(&keys(), false, &mut self.1).position(), is_held: true }
    }

    fn acknowledge(&mut self, ballot: Ballot, backup: usize, index: u64) -> bool {
        self.0.acknowledge((ballot, backup), WriteIndex(index), NOW, &mut self.1)
    }
}

fn batch_cost() -> u64 {
    let mut primary = Primary::new(1, 1, Disk, 1);
    primary.write();
    primary.1.bytes_after(WriteIndex(0))
}

#[test]
fn what_a_flush_of_write_5_waits_for() {
    use Barrier::{Anchor, Backups, Blocked, Passed};
    let (now, earlier) = (BALLOT, Ballot(1));
    // f, the backups' acknowledgements, commit mode, "block", its ballot, held, anchored.
    #[rustfmt::skip]
    let table: [(usize, &[u64], _, _, _, _, u64, _); 20] = [
        (1, &[5], Disk, false, now, false, 1, Barrier::Disk),
        (1, &[4], Disk, false, now, true, 1, Backups),
        (1, &[5], Disk, false, now, true, 1, Passed),
        (1, &[4, 9], Disk, false, now, true, 1, Passed),
        (2, &[4, 9], Disk, false, now, true, 1, Backups),
        (1, &[4], Memory, false, now, false, 1, Backups),
        (1, &[5], Memory, false, now, false, 1, Passed),
        (1, &[5], Ledger, false, now, false, 5, Barrier::Disk),
        (1, &[4], Ledger, false, now, true, 5, Backups),
        (1, &[5], Ledger, false, now, true, 4, Anchor),
        (1, &[5], Ledger, false, now, true, 5, Passed),
        // With too few backups, the disk and the ledger vouch, and so do the backups that are left.
        (1, &[], Memory, false, now, false, 5, Barrier::Disk),
        (1, &[], Memory, false, now, true, 4, Anchor),
        (2, &[4], Disk, false, now, true, 5, Backups),
        (0, &[], Disk, true, now, true, 5, Passed),
        (1, &[], Disk, true, now, true, 5, Blocked),
        (1, &[5], Disk, true, now, true, 1, Passed),
        (1, &[1], Ledger, false, earlier, false, 1, Passed),
        (1, &[], Disk, false, earlier, false, 1, Passed),
        (1, &[], Disk, true, earlier, false, 1, Blocked),
    ];
    for row @ (f, acks, commit, block_on_backup_loss, ballot, is_held, anchored, expected) in table
    {
        let active = configuration(acks.len(), f);
        let mut quorum = Quorum::new(&active, NOW);
        quorum.advance(WriteIndex(9));
        (0..).zip(acks).for_each(|(nth, ack)| quorum.acknowledge(nth, WriteIndex(*ack), NOW));
        let flush = Flush { position: at(ballot, 5), is_held };
        let rule = FlushRule { commit, block_on_backup_loss };
        let barrier = Barrier::of(flush, rule, &active, &quorum, WriteIndex(anchored));
        assert_eq!(barrier, expected, "{row:?}");
    }
}

#[test]
fn when_a_writer_is_admitted() {
    // Backups, batches cut, acknowledged up to, paused. Two batches are the backlog.
    let table = [
        (1, 1, 1, false, true),
        (1, 2, 1, false, false),
        (1, 2, 2, false, true),
        (2, 3, 4, false, true),
        (1, 0, 1, true, false),
    ];
    for row @ (backups, batches, acknowledged, is_paused, expected) in table {
        let mut primary = Primary::new(backups, 1, Disk, 2 * batch_cost());
        (0..batches).for_each(|_| _ = primary.write());
        primary.acknowledge(BALLOT, 0, acknowledged);
        is_paused.then(|| primary.0.pause());
        assert_eq!(primary.0.admits(&primary.1), expected, "{row:?}");
    }
}

#[test]
fn news_of_another_ballot_changes_nothing() {
    let record = Record::new(VolumeId::default(), None, 1, Ledger, vec!["n0".into(), "n1".into()]);
    for (ballot, counts) in [(Ballot(1), false), (BALLOT, true), (Ballot(3), false)] {
        let mut primary = Primary::new(1, 1, Ledger, u64::MAX / 4);
        let flush = primary.write();
        assert_eq!(primary.acknowledge(ballot, 0, 2), counts);
        assert_eq!(primary.1.after(WriteIndex(0)).count(), usize::from(!counts));
        primary.acknowledge(BALLOT, 0, 2);
        assert_eq!(primary.0.released(ballot), WriteIndex(if counts { 2 } else { 0 }));
        assert_eq!(primary.0.want_anchor(at(ballot, 2)), counts);
        primary.0.note_anchor(at(ballot, 2));
        assert_eq!(primary.0.barrier(flush) == Barrier::Passed, counts);
        primary.0.give_up((ballot, 0), "gone".into());
        assert_eq!(primary.0.review(&record, NOW, SECOND).kept.is_empty(), counts);
    }
}

#[test]
fn flushes_share_the_highest_anchor() {
    let mut primary = Primary::new(0, 0, Disk, u64::MAX / 4);
    let (first, second) = (primary.write(), primary.write());
    let leader = &mut primary.0;
    assert_eq!([second, first].map(|it| leader.want_anchor(it.position)), [true, false]);
    assert_eq!(leader.wanted_anchor(), Some(second.position));
    leader.note_anchor(second.position);
    assert_eq!((leader.barrier(first), leader.wanted_anchor()), (Barrier::Passed, None));
}

#[test]
fn why_a_backup_is_dropped() {
    // Batches that only the first backup takes, the nodes in the record, and the second's silence.
    let table = [
        (4, 3, NOW, None),
        (5, 3, NOW, Some(Dropout::FellBehind)),
        (1, 2, NOW, Some(Dropout::Removed)),
        (1, 3, 8 * SECOND, Some(Dropout::Silent)),
    ];
    for (batches, nodes, silence, expected) in table {
        let mut primary = Primary::new(2, 1, Disk, batch_cost());
        let names = (0..nodes).map(|nth| member(nth).name).collect();
        let record = Record::new(VolumeId::default(), None, 1, Disk, names);
        (0..batches).for_each(|_| _ = primary.write());
        primary.0.acknowledge((BALLOT, 0), WriteIndex(1 + batches), silence, &mut primary.1);
        let times = (0..=silence.as_secs() as u32).map(|second| second * SECOND);
        let review = times.map(|now| primary.0.review(&record, now, 8 * SECOND)).last().unwrap();
        assert_eq!(review.dropped, Vec::from_iter(expected.map(|why| (member(2), why))));
    }
}

#[test]
#[should_panic = "during a ballot"]
fn nothing_takes_an_index_while_paused() {
    let mut primary = Primary::new(1, 1, Disk, 1);
    primary.0.pause();
    primary.write();
}

#[test]
fn what_a_flow_sends_of_writes_2_to_4() {
    let cost = batch_cost();
    /// An acknowledgement, as its index and credit.
    type Heard = (u64, u64);
    let table: [(_, &[Heard], &[u64]); 7] = [
        (BALLOT, &[], &[]),
        (BALLOT, &[(1, 0)], &[]),
        (BALLOT, &[(1, 1)], &[2]),
        (BALLOT, &[(1, cost + 1), (1, 0)], &[2, 3]),
        (BALLOT, &[(2, 9 * cost), (3, 9 * cost)], &[3, 4]),
        (BALLOT, &[(0, 9 * cost)], &[]),
        (Ballot(1), &[(1, 9 * cost)], &[]),
    ];
    for row @ (ballot, acks, expected) in table {
        let (mut primary, mut flow) = (Primary::new(1, 1, Disk, 9 * cost), Flow::default());
        (0..3).for_each(|_| _ = primary.write());
        for &(index, credit) in acks {
            flow.credit(Ack { index: WriteIndex(index), credit, journaled: WriteIndex(0) });
        }
        let sent = std::iter::from_fn(|| flow.send(ballot, &primary.1));
        assert_eq!(Vec::from_iter(sent.map(|it| it.position().index.0)), expected, "{row:?}");
    }
}

#[test]
fn a_grant_counts_what_it_has_received_and_speaks_up_while_room_is_short() {
    const MIB: u64 = 1 << 20;
    let batch = Sequencer::new(at(BALLOT, 1)).cut(&keys(), false);
    // The buffer, and what is free of it.
    let table = [(32 * MIB, 16 * MIB, None), (32 * MIB, MIB, Some(3 * MIB)), (400, 0, Some(100))];
    for (buffer, free, awaited) in table {
        let mut grant = Grant::default();
        assert_eq!((grant.has_begun(), grant.awaited_room(buffer)), (false, None));
        grant.receive(&batch);
        assert_eq!(
            grant.acknowledge(WriteIndex(2), WriteIndex(1), free).credit,
            batch.cost() + free
        );
        assert_eq!((grant.has_begun(), grant.awaited_room(buffer)), (true, awaited));
    }
}

#[test]
fn what_a_window_of_writes_2_to_4_keeps() {
    // Released up to, asked for after, and the batches.
    let table: [(_, _, &[u64]); 5] =
        [(0, 0, &[2, 3, 4]), (0, 3, &[4]), (3, 0, &[4]), (4, 0, &[]), (0, 9, &[])];
    for row @ (released, after, expected) in table {
        let mut primary = Primary::new(1, 1, Disk, 9 * batch_cost());
        (0..3).for_each(|_| _ = primary.write());
        primary.1.release(WriteIndex(released));
        let kept = primary.1.after(WriteIndex(after)).map(|batch| batch.position().index.0);
        assert_eq!(Vec::from_iter(kept), expected, "{row:?}");
        assert_eq!(primary.1.bytes_after(WriteIndex(after)), expected.len() as u64 * batch_cost());
    }
}
