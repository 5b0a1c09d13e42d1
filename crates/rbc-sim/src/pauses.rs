//! How long a backup's trouble holds up flushes. In virtual time, no machine is too slow for that.

use std::time::Duration;

use fastrand::Rng;
use rbc_testkit::simulate;
use tokio::time::{Instant, sleep};

use crate::world::{Process, Shape, TIMEOUT, World};

/// Far less than any wait for a silent node.
const BRIEF: Duration = TIMEOUT.checked_div(2).unwrap();

/// For each seed, the flushes that are more than brief once `trouble` has struck the last node.
fn pauses(nodes: usize, trouble: fn(&mut Process)) -> impl Iterator<Item = Vec<Duration>> {
    let shape = Shape { nodes, ..Shape::PAIR };
    (0..100).map(move |seed| {
        simulate(async {
            let mut world = World::new(shape, Rng::with_seed(seed), Default::default()).await;
            sleep(TIMEOUT).await;
            world.seen.lock().is_resting = true;
            sleep(TIMEOUT).await;
            let client = world.working_device().expect("the volume has opened");
            trouble(&mut world.machines[nodes - 1].process);
            let (end, mut pauses) = (Instant::now() + 4 * TIMEOUT, Vec::new());
            while Instant::now() < end {
                let (began, own) = (Instant::now(), client.clone());
                let flushed = client.process.run(async move { own.flush().await }).await;
                assert_eq!(flushed, Some(Ok(())), "seed {seed}");
                pauses.extend(Some(began.elapsed()).filter(|took| *took > BRIEF));
                sleep(TIMEOUT / 50).await;
            }
            pauses
        })
    })
}

fn freeze(process: &mut Process) {
    process.runtime.set_paused(true);
}

#[test]
fn a_frozen_backup_costs_one_pause_of_at_most_the_timeout() {
    for pauses in pauses(2, freeze) {
        assert!(matches!(pauses[..], [pause] if pause <= TIMEOUT), "{pauses:?}");
    }
}

#[test]
fn an_orderly_stop_costs_no_pause() {
    pauses(2, Process::stop).for_each(|pauses| assert!(pauses.is_empty(), "{pauses:?}"));
}

#[test]
fn of_three_nodes_one_slow_frozen_or_dead_backup_costs_no_pause() {
    let troubles: [fn(&mut Process); 3] =
        [|it| it.disk.slow_by(TIMEOUT / 5), freeze, |it| it.runtime.kill()];
    for pauses in troubles.into_iter().flat_map(|trouble| pauses(3, trouble)) {
        assert!(pauses.is_empty(), "{pauses:?}");
    }
}
