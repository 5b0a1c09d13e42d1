//! Scripts for executions that random faults reach too rarely. Seeds vary the timing, and a
//! mark shows that some seed has reached the branch in question.

use std::time::Duration;

use fastrand::Rng;
use rbc_recovery::Commit;
use rbc_types::{Digest, Reach, WriteIndex};

use crate::campaign::{run, run_seed_with};
use crate::host::Fault::{self, *};
use crate::marks::reaches;
use crate::workload::SIZE;
use crate::world::{Shape, World};

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const D: usize = 3;
const PAIR: Shape = Shape::PAIR;
const ALONE: Shape = Shape { nodes: 1, f: 0, ..PAIR };

/// Pauses in milliseconds, faults and machines.
type Round<'a> = &'a [(u64, Fault, usize)];

/// Each script is two rounds.
#[track_caller]
fn holds(mark: &str, shape: Shape, seeds: u64, scripts: &[[Round; 2]]) {
    reaches(mark, || {
        for (rounds, seed) in scripts.iter().flat_map(|it| (0..seeds).map(move |seed| (it, seed))) {
            let outcome = run(shape, Rng::with_seed(seed), |round, _| {
                rounds[round].iter().map(|&(pause, fault, nth)| (pause, fault, [nth; 2])).collect()
            });
            assert!(outcome.is_ok(), "seed {seed}: {}", outcome.unwrap_err());
        }
    });
}

#[test]
fn a_backup_keeps_the_pages_of_a_primary_that_lags() {
    let round: Round = &[(500, SlowDisk, A), (2500, Blank, A), (300, Resume, A)];
    let shape = Shape { commit: Commit::Memory, ..PAIR };
    holds("checkpoint-waits-for-the-primary", shape, 50, &[[round; 2]]);
}

#[test]
fn a_ballot_that_waits_for_a_lost_page_does_not_hold_up_a_stop() {
    let round: Round =
        &[(500, Crash, C), (1000, RotTree, A), (0, RotTree, B), (2000, Crash, B), (1500, Stop, A)];
    holds("join-ends-while-waiting", Shape { nodes: 3, ..PAIR }, 30, &[[round; 2]]);
}

#[test]
fn a_scrub_mends_the_journal_so_that_a_later_crash_loses_nothing() {
    holds(
        "scrub-mends-the-journal",
        ALONE,
        200,
        &[[&[(300, RollBackRegions, A)], &[(0, Crash, A)]]],
    );
}

#[test]
fn a_lost_page_is_not_awaited_for_ever_while_a_backup_has_the_volume() {
    let round: Round = &[(500, SlowDisk, A), (1500, RotTree, A), (0, RotTree, B)];
    let closed = "its disk has lost a tree page, so it reopens from a backup";
    holds(closed, Shape { commit: Commit::Memory, ..PAIR }, 50, &[[round; 2]]);
}

#[test]
fn a_node_that_sits_out_a_ballot_stops_waiting_for_a_lost_page() {
    let round = |pause| [(0, SlowDisk, B), (1500, Stop, D), (pause, Blank, B)];
    let shape = Shape { nodes: 4, f: 2, ..PAIR };
    holds("join-gives-up-on-a-page", shape, 100, &[[&round(0), &round(30)]]);
}

#[test]
fn a_damaged_disk_with_the_last_mark_does_not_replace_an_intact_one() {
    let round: Round = &[(900, StopUnheard, A), (0, Stop, B), (200, RotTree, A)];
    holds("source-is-flawed", PAIR, 20, &[[round; 2]]);
}

#[test]
fn a_stale_copy_is_kept_while_the_primary_is_damaged_where_they_differ() {
    let round: Round = &[(900, Stop, B), (900, Blank, A)];
    holds("copy-is-kept", PAIR, 20, &[[round; 2]]);
}

#[test]
fn a_page_that_cannot_be_read_for_a_while_is_not_given_up() {
    holds("merge-lacks-a-page", ALONE, 20, &[[&[(500, FailReads, A), (3000, Resume, A)]; 2]]);
}

#[test]
fn a_journal_that_cannot_be_read_for_a_while_is_read_again() {
    let round: Round = &[(500, Crash, A), (0, FailReads, A), (0, Restart, A), (1000, Resume, A)];
    holds("journal-read-again", ALONE, 100, &[[round; 2]]);
}

#[test]
fn a_disk_that_an_old_record_does_not_know_is_not_overwritten() {
    let round: Round = &[
        (500, Crash, A),
        (0, Takeover, B),
        (1900, Crash, B),
        (0, LoseRecord, A),
        (0, Restart, A),
        (2000, Resume, A),
    ];
    holds("astray-copy-is-kept", Shape { commit: Commit::Ledger, ..PAIR }, 60, &[[round; 2]]);
}

#[test]
fn a_removed_node_is_not_overwritten() {
    let round: Round = &[(500, Reconfigure, A), (1000, Resume, A)];
    holds("removed-node-is-left-alone", Shape { nodes: 3, ..PAIR }, 10, &[[round; 2]]);
}

#[test]
fn a_replayed_request_to_join_does_not_take_a_member_back() {
    let test = async {
        let world = World::new(PAIR, Rng::with_seed(1), Default::default()).await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        let record = world.ledger.record();
        let active = record.active.unwrap();
        assert_eq!(active.ballot().number(), 1);
        let first_request = rbc_recovery::Reconfigure {
            ballot: active.ballot(),
            to: active.backups[0].identity,
            active: None,
            size: SIZE,
            source: record.nodes[A].clone(),
            parent: Reach::default(),
            root: Some(Digest::default()),
        };
        let replay = world.machines[B].process.ask(|node| async move {
            let before = node.status().await.write_index;
            node.service().reconfigure(first_request).await.ok();
            (before, node.service().probe().await.unwrap().report.live.unwrap().head.position.index)
        });
        let (before, after) = replay.await.unwrap();
        assert!(before > WriteIndex(1) && after >= before, "from write {before} to {after}");
    };
    reaches("joined-already", || rbc_testkit::simulate(test));
}

#[test]
fn a_takeover_waits_until_a_primary_that_is_cut_off_holds_its_reads() {
    let round: Round = &[(900, Isolate, A), (0, Takeover, B), (0, Takeover, B), (3000, Resume, A)];
    let anchored = Shape { commit: Commit::Ledger, nodes: 3, ..PAIR };
    for shape in [PAIR, anchored] {
        holds("takeover-waits", shape, 20, &[[round, &[]]]);
    }
}

#[test]
fn a_ballot_does_without_a_backup_whose_disk_hangs() {
    let round = |nth| [(900, HangDisk, nth), (0, Crash, A), (0, Restart, A), (8000, Resume, nth)];
    holds("laggard-is-left", Shape { nodes: 3, ..PAIR }, 10, &[[&round(B), &round(C)]]);
}

#[test]
fn a_block_that_a_power_cut_has_torn_comes_from_the_backup() {
    let round: Round = &[(700, Tear, A), (0, Tear, B)];
    holds("torn-block-is-rescued", Shape { commit: Commit::Ledger, ..PAIR }, 40, &[[round; 2]]);
}

#[test]
fn backups_keep_reads_going_while_the_ledger_is_away() {
    let round: Round = &[(900, Partition, A), (3000, Reconnect, A)];
    holds("backups-renew-the-lease", PAIR, 20, &[[round; 2]]);
}

#[test]
fn an_idle_backup_finds_that_its_disk_is_blank() {
    let round: Round = &[(900, Rest, B), (2000, Blank, B), (0, Lull, B)];
    holds("spot-check-finds-damage", PAIR, 20, &[[round; 2]]);
}

#[test]
fn no_status_stays_green_over_a_hanging_disk_or_a_full_ledger() {
    let round = |fault, nth| [(900, Rest, A), (2000, fault, nth), (0, Lull, A)];
    let scripts = [
        [&round(HangDisk, A)[..], &round(HangDisk, B)],
        [&round(FillLedger, A), &round(FailReads, B)],
    ];
    holds("routine-scrub", PAIR, 20, &scripts);
}

#[test]
fn a_node_leaves_once_the_others_are_complete() {
    let round: Round = &[(500, Reconfigure, A), (300, Blank, A), (1000, Resume, A)];
    holds("leavers-are-removed", Shape { nodes: 3, ..PAIR }, 30, &[[round; 2]]);
}

#[test]
fn a_stop_leaves_its_mark_although_the_journal_is_full() {
    let round: Round = &[
        (500, FailReads, A),
        (0, FailReads, B),
        (2500, Stop, B),
        (0, Stop, A),
        (12_000, Resume, A),
    ];
    holds("stop-with-a-full-journal", PAIR, 30, &[[round, &[]]]);
}

#[test]
fn reads_that_go_to_a_backup_are_fresh_although_it_lags_or_is_rolled_back() {
    let round: Round = &[(300, SlowDisk, A), (700, RollBackRegions, B), (1500, Resume, A)];
    for mark in ["read-spills", "spill-comes-back", "background-work-waits"] {
        holds(mark, Shape { commit: Commit::Memory, nodes: 3, ..PAIR }, 10, &[[round; 2]]);
    }
}

#[test]
fn a_lost_page_whose_blocks_were_all_written_again_needs_no_consent() {
    holds("lost-page-is-written-over", ALONE, 200, &[[&[(300, RotTree, A)], &[(0, Crash, A)]]]);
}

/// The source has a torn block, and its members are at the same write with the block intact.
#[test]
fn a_member_that_refuses_to_join_audits_the_source() {
    reaches("late-audit-finds-a-flaw", || {
        assert_eq!(run_seed_with(849, false).err().map(|it| it.to_string()), None)
    });
}

/// The old primary loses its unflushed writes to a ballot's copy, and stops before it has joined.
#[test]
fn a_disk_that_a_ballot_has_taken_back_raises_no_alarm() {
    let round: Round = &[(500, StopUnheard, A), (100, CrashSoon, A), (600, Restart, A)];
    let shape = Shape { commit: Commit::Ledger, ..PAIR };
    holds("starts-between-copy-and-opening", shape, 150, &[[round; 2]]);
}

/// A node is asked to verify blocks by one that its earlier process had sent.
#[test]
fn an_audit_that_comes_before_the_replay_is_refused() {
    reaches("audit-comes-before-the-replay", || {
        assert_eq!(run_seed_with(26, true).err().map(|it| it.to_string()), None)
    });
}

#[test]
fn two_consents_that_read_the_same_are_both_in_the_history() {
    assert_eq!(
        run_seed_with(58_566, false).map(|run| run.consents).map_err(|it| it.to_string()),
        Ok(2)
    );
}

#[test]
fn an_empty_volume_on_an_unreadable_disk_is_not_protected() {
    let run = run_seed_with(71_583, false).map_err(|it| it.to_string());
    assert_eq!(run.map(|run| run.statuses_tested > 0), Ok(true));
}

#[test]
fn snapshots_are_exact_although_writes_overtake_them_and_a_prune_runs_beside_them() {
    let round: Round = &[(2500, Takeover, B), (2500, Takeover, A), (2500, Resume, A)];
    for mark in [
        "snapshot-meets-a-newer-block",
        "snapshot-slows-writers",
        "pack-is-thinned",
        "reader-looks-for-a-thinned-pack",
    ] {
        holds(mark, Shape { takes_snapshots: true, ..PAIR }, 8, &[[round; 2]]);
    }
}

#[test]
fn a_snapshot_takes_a_damaged_block_from_a_backup() {
    let round: Round = &[(900, Rest, A), (300, RollBackRegions, A), (2000, Resume, A)];
    holds("snapshot-repairs-a-block", Shape { takes_snapshots: true, ..PAIR }, 30, &[[round; 2]]);
}

#[test]
fn a_snapshot_needs_no_page_that_an_unfinished_growth_has_left() {
    reaches("snapshot-leaves-out-a-page-past-the-end", || {
        run_seed_with(931, false).unwrap();
    });
}

#[test]
fn a_snapshot_has_the_blocks_that_a_growth_adds_meanwhile() {
    for seed in [34_183, 41_350] {
        assert!(run_seed_with(seed, false).unwrap().snapshots > 0);
    }
}

/// The founding's disk is rolled back, and another has its opening batch but not the data before.
#[test]
fn a_consent_after_a_founding_takes_the_disk_with_the_most_data() {
    reaches("older-ballot-has-more-data", || {
        assert_eq!(run_seed_with(63_716, false).unwrap().foundings, 1);
    });
}

#[test]
fn an_append_that_was_given_up_raises_no_alarm_once_the_ledger_has_room() {
    reaches("abandoned-append-is-forgotten", || {
        run_seed_with(86_869, false).unwrap();
    });
}
