//! Scripts for executions that random faults reach too rarely. Seeds vary the timing.

use std::time::Duration;

use fastrand::Rng;
use rbc_node::Reconfigure;
use rbc_recovery::Commit;
use rbc_types::{Digest, Reach, WriteIndex};

use crate::campaign::run;
use crate::host::Fault::{self, *};
use crate::workload::SIZE;
use crate::world::{Shape, World};

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const D: usize = 3;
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
    // Few seeds get there, so look at its mutant after any change to the store's timing.
    for (slow, stop, blank) in [(500, 400, 20), (1500, 100, 60)] {
        let round = [(slow, SlowDisk, A), (stop, Stop, C), (blank, Blank, A), (0, Blank, B)];
        holds(shape, [&round, &round]);
    }
}

#[test]
fn a_node_that_sits_out_a_ballot_stops_waiting_for_a_lost_page() {
    let round = |pause| [(0, SlowDisk, B), (1500, Stop, D), (pause, Blank, B)];
    holds(Shape { nodes: 4, f: 2, ..PAIR }, [&round(0), &round(30)]);
}

#[test]
fn a_replayed_request_to_join_does_not_take_a_member_back() {
    crate::simulate(async {
        let world = World::new(PAIR, Rng::with_seed(1), Default::default()).await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        let record = world.ledger.record();
        let active = record.active.unwrap();
        assert_eq!(active.ballot().number(), 1);
        let first_request = Reconfigure {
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
    });
}
