//! A slice of the campaign that `make soak` runs.

use rbc_sim::{Summary, run_on_threads, run_seed};

fn run(seed: u64) -> Summary {
    run_seed(seed).unwrap_or_else(|failure| panic!("seed {seed}: {failure}"))
}

#[test]
fn the_promises_hold_in_the_first_seeds() {
    let runs: Vec<_> = (0..600).map(run).collect();
    // Each promise had its turn.
    let counts: [fn(&Summary) -> u64; 13] = [
        |run| run.switchovers,
        |run| run.failovers,
        |run| run.moves,
        |run| run.old_disks,
        |run| run.snapshots,
        |run| run.on_nimble,
        |run| run.statuses_tested,
        |run| run.resisted,
        |run| run.outages,
        |run| run.salvaged,
        |run| run.overwhelmed,
        |run| run.consents,
        |run| run.foundings,
    ];
    for count in counts {
        assert!(runs.iter().map(count).sum::<u64>() >= 20);
    }
    // Few restarts are followed by their own node's next process, with no other fault in between.
    assert!(runs.iter().map(|run| run.restarts).sum::<u64>() >= 10);
}

#[test]
fn the_promises_hold_on_real_threads() {
    for seed in 0..4 {
        let run = run_on_threads(seed).unwrap_or_else(|failure| panic!("seed {seed}: {failure}"));
        assert!(run.devices >= 1);
    }
}

#[test]
fn a_seed_replays_exactly() {
    let runs = || Vec::from_iter((0..24).map(run));
    let first = runs();
    assert_eq!(first, runs());
    assert!(first.iter().any(|run| run.on_nimble > 0 && run.devices > 0));
    assert_ne!(run(1).fingerprint, run(2).fingerprint);
}
