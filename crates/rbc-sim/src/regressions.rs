//! Scripts for executions that random faults reach too rarely. Seeds vary the timing.

use fastrand::Rng;
use rbc_recovery::Commit;

use crate::campaign::run;
use crate::host::Fault::{self, *};
use crate::world::Shape;

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const PAIR: Shape = Shape { nodes: 2, f: 1, commit: Commit::Disk, block_on_backup_loss: false };

/// Each round is a list of pauses in milliseconds, faults and machines.
#[track_caller]
fn holds(shape: Shape, rounds: [&[(u64, Fault, usize)]; 2]) {
    for seed in 0..200 {
        let outcome = run(shape, Rng::with_seed(seed), |round, _| {
            rounds[round].iter().map(|&(pause, fault, nth)| (pause, fault, [nth; 2])).collect()
        });
        assert!(outcome.is_ok(), "seed {seed}: {}", outcome.unwrap_err());
    }
}

#[test]
fn a_backup_keeps_the_pages_of_a_primary_that_lags() {
    let round = [(500, SlowDisk, A), (2500, Blank, A), (300, Resume, A)];
    holds(Shape { commit: Commit::Memory, ..PAIR }, [&round, &round]);
}

#[test]
fn a_ballot_that_waits_for_a_lost_page_does_not_hold_up_a_stop() {
    let round =
        [(500, SlowDisk, A), (2500, Crash, B), (0, Blank, A), (0, Blank, B), (1500, Stop, A)];
    holds(Shape { commit: Commit::Memory, ..PAIR }, [&round, &round]);
}

#[test]
fn a_scrub_mends_the_journal_so_that_a_later_crash_loses_nothing() {
    holds(Shape { nodes: 1, f: 0, ..PAIR }, [&[(300, RollBackRegions, A)], &[(0, Crash, A)]]);
}

#[test]
fn a_lost_page_is_not_awaited_for_ever_while_flushes_are_held() {
    let shape = Shape { nodes: 3, f: 2, block_on_backup_loss: true, ..PAIR };
    let round = |pause| [(500, SlowDisk, A), (1500, Stop, C), (pause, Blank, A), (0, Blank, B)];
    holds(shape, [&round(150), &round(400)]);
}

/// Two seeds of the campaign. The mutant of the same bug shows whether they still reach it.
#[test]
fn a_node_that_sits_out_a_ballot_stops_waiting_for_a_lost_page() {
    for seed in [34_994, 36_693] {
        crate::run_seed(seed).unwrap();
    }
}

#[test]
fn a_replayed_request_to_join_does_not_take_a_member_back() {
    crate::run_seed(93_351).unwrap();
}
