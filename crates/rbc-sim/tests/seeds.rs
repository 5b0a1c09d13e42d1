//! A slice of the campaign that `make soak` runs.

use rbc_sim::{Summary, run_seed};

#[test]
fn the_promises_hold_in_the_first_seeds() {
    let run = |seed| run_seed(seed).unwrap_or_else(|failure| panic!("seed {seed}: {failure}"));
    let runs: Vec<_> = (0..400).map(run).collect();
    // Each promise had its turn.
    let counts: [fn(&Summary) -> u64; 4] =
        [|run| run.resisted, |run| run.outages, |run| run.overwhelmed, |run| run.consents];
    for count in counts {
        assert!(runs.iter().map(count).sum::<u64>() >= 20);
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(run_seed(seed).ok(), run_seed(seed).ok());
    }
    assert_ne!(run_seed(1).unwrap().fingerprint, run_seed(2).unwrap().fingerprint);
}
