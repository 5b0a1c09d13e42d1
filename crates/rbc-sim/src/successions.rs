//! What moves the primary and what does not. In virtual time, no machine is too slow for the limits.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rbc_node::Node;
use rbc_recovery::{Commit, Written};
use rbc_testkit::simulate;
use tokio::time::{Instant, sleep};

use crate::marks::reaches;
use crate::succession::LIMIT;
use crate::world::{LEDGER_NAME, Shape, TIMEOUT, World};

const PAIR: Shape = Shape { failover: true, ..Shape::PAIR };
const TRIO: Shape = Shape { nodes: 3, f: 2, ..PAIR };
/// Longer than anything that the nodes wait for.
const LONG: Duration = Duration::from_secs(12);

/// Plays `script` with several seeds, each on a volume that node a serves with all its backups.
fn each(shapes: &[Shape], script: impl AsyncFn(&mut World)) {
    for (shape, seed) in shapes.iter().flat_map(|it| (0..8).map(move |seed| (*it, seed))) {
        println!("seed {seed} of {shape:?}");
        simulate(async {
            let mut world = World::new(shape, Rng::with_seed(seed), Default::default()).await;
            sleep(TIMEOUT * 2 + Duration::from_millis(world.rng.u64(..500))).await;
            world.seen.lock().is_resting = world.rng.bool();
            assert_eq!(world.ledger.record().active.unwrap().members().count(), shape.nodes);
            script(&mut world).await;
        });
    }
}

/// The node of each device that there has been.
fn primaries(world: &World) -> String {
    let devices = &world.seen.lock().devices;
    devices.iter().map(|(client, _)| client.volume.configuration().primary.name).collect()
}

fn cut(world: &World, is_silent: bool, ways: &[(&str, &str)]) {
    let wires = &mut *world.wires.lock();
    let all = if is_silent { &mut wires.silences } else { &mut wires.severed };
    all.extend(ways.iter().map(|(from, to)| ((*from).to_owned(), (*to).to_owned())));
}

async fn switch_over(world: &World, from: usize, to: &str) -> Result<(), String> {
    let to = to.to_owned();
    world.machines[from]
        .process
        .ask(|node| async move { node.switch_over(to).await })
        .await
        .unwrap()
}

#[test]
fn the_first_backup_replaces_a_dead_primary_in_time_and_that_comes_back_as_a_backup() {
    each(&[PAIR, TRIO, Shape { f: 1, ..TRIO }], async |world| {
        world.lose_primary().await.unwrap().unwrap();
        world.restart(0);
        sleep(LONG).await;
        assert_eq!(primaries(world), "ab");
        assert_eq!(world.ledger.record().active.unwrap().backups.len(), world.machines.len() - 1);
    });
}

#[test]
fn the_second_backup_needs_no_longer_if_the_first_has_died_too() {
    each(&[TRIO], async |world| {
        world.machines[..2].iter().for_each(|machine| machine.process.runtime.kill());
        sleep(LIMIT).await;
        assert_eq!(primaries(world), "ac");
    });
}

#[test]
fn backups_that_cannot_reach_each_other_do_not_fight() {
    each(&[TRIO], async |world| {
        cut(world, true, &[("b", "c"), ("c", "b")]);
        world.machines[0].process.runtime.kill();
        sleep(LIMIT).await;
        assert_eq!(primaries(world).len(), 2);
        sleep(LONG).await;
        assert_eq!(primaries(world).len(), 2);
    });
}

#[test]
fn a_broken_link_moves_nothing() {
    for ways in [&[("a", "b")][..], &[("b", "a")], &[("a", "b"), ("b", "a")]] {
        each(&[PAIR, TRIO], async |world| {
            let is_silent = world.rng.bool();
            cut(world, is_silent, ways);
            sleep(LONG).await;
            assert_eq!(primaries(world), "a");
            assert!(world.working_device().is_some());
        });
    }
}

#[test]
fn a_broken_link_moves_nothing_when_the_ledger_comes_back_first() {
    each(&[PAIR], async |world| {
        cut(world, false, &[("a", "b"), ("b", "a")]);
        world.ledger.set_full(true);
        sleep(TIMEOUT * 3 + Duration::from_millis(world.rng.u64(..1000))).await;
        world.ledger.set_full(false);
        sleep(LONG).await;
        assert_eq!(primaries(world), "a");
        assert!(world.working_device().is_some());
    });
}

#[test]
fn a_paused_backup_and_a_short_pause_of_the_primary_move_nothing() {
    for (nth, pause) in [(1, LONG), (0, TIMEOUT * 5 / 4)] {
        each(&[PAIR, TRIO], async |world| {
            world.machines[nth].process.runtime.set_paused(true);
            sleep(pause).await;
            world.machines[nth].process.runtime.set_paused(false);
            sleep(LONG).await;
            assert_eq!(primaries(world), "a");
            assert!(world.working_device().is_some());
        });
    }
}

#[test]
fn an_orderly_stop_moves_nothing_even_in_the_middle_of_a_ballot() {
    each(&[PAIR, TRIO, Shape { nodes: 4, ..TRIO }], async |world| {
        if let Some(last) = world.machines.get_mut(2) {
            last.process.stop();
            sleep(Duration::from_millis(world.rng.u64(..60))).await;
        }
        world.machines[0].process.stop();
        sleep(LONG).await;
        assert_eq!(primaries(world), "a");
        world.restart(0);
        sleep(LONG).await;
        assert_eq!(primaries(world), "aa");
    });
}

#[test]
fn a_primary_that_is_cut_off_or_whose_disk_fails_or_hangs_is_replaced() {
    let troubles: [fn(&World); 3] = [
        |world| {
            cut(world, true, &[("a", "b"), ("a", "c"), ("b", "a"), ("c", "a"), ("a", LEDGER_NAME)])
        },
        |world| world.machines[0].process.disk.fail_one_in(1),
        |world| world.machines[0].process.disk.hang(true),
    ];
    for trouble in troubles {
        each(&[PAIR, TRIO], async |world| {
            world.seen.lock().is_resting = false;
            trouble(world);
            sleep(LONG).await;
            assert_eq!(primaries(world), "ab");
        });
    }
}

#[test]
fn no_backup_goes_ahead_where_that_would_take_a_consent() {
    each(&[Shape { f: 1, ..TRIO }], async |world| {
        world.machines[..2].iter().for_each(|machine| machine.process.runtime.kill());
        let before = world.ledger.record().proposed;
        sleep(LONG).await;
        assert_eq!(world.ledger.record().proposed, before);
    });
}

#[test]
fn a_switchover_from_any_node_is_quick_and_copies_nothing() {
    each(&[Shape::PAIR, TRIO], async |world| {
        let copied = |world: &World| {
            let processes = &world.seen.lock().copies.processes;
            processes.values().map(|it| it.store.health().copied_blocks).sum::<u64>()
        };
        sleep(LONG).await;
        let before = copied(world);
        for (from, to) in [(0, "b"), (0, "a"), (1, "a"), (1, "b")] {
            let began = Instant::now();
            assert_eq!(switch_over(world, from, to).await, Ok(()));
            assert!(began.elapsed() < TIMEOUT / 2, "{:?}", began.elapsed());
            assert_eq!(
                world.ledger.record().active.unwrap().backups.len(),
                world.machines.len() - 1
            );
            sleep(TIMEOUT).await;
        }
        assert_eq!((primaries(world).as_str(), copied(world)), ("abab", before));
    });
}

#[test]
fn whenever_the_successor_dies_the_old_primary_serves_again() {
    reaches("switchover-is-called-off", || {
        for contacts in (0..40).step_by(3) {
            each(&[Shape::PAIR], async |world| {
                world.machines[1].process.runtime.kill_after(contacts);
                if switch_over(world, 0, "b").await.is_err() {
                    sleep(LIMIT).await;
                    let has_moved = world.ledger.record().primary_name() == "b";
                    assert!(has_moved || world.working_device().is_some(), "after {contacts}");
                }
            });
        }
    });
}

#[test]
fn the_old_primary_serves_again_if_its_successors_disk_hangs() {
    each(&[Shape::PAIR, TRIO], async |world| {
        world.machines[1].process.disk.hang(true);
        let began = Instant::now();
        assert!(switch_over(world, 0, "b").await.is_err());
        assert!(began.elapsed() < TIMEOUT * 5, "{:?}", began.elapsed());
        sleep(LONG).await;
        assert_eq!(primaries(world), "aa");
    });
}

#[test]
fn a_successor_that_is_stopped_at_any_moment_causes_no_failover() {
    reaches("stopping-node-does-not-activate", || {
        for millis in (0..100).step_by(7) {
            each(&[TRIO], async |world| {
                world.switch_over(0, "b".into());
                sleep(Duration::from_millis(millis)).await;
                world.machines[1].process.stop();
                sleep(LIMIT * 2).await;
                let record = world.ledger.record();
                let has_moved = primaries(world).contains('b');
                assert_eq!(record.primary_name(), if has_moved { "b" } else { "a" }, "{millis} ms");
            });
        }
    });
}

#[test]
fn a_successor_that_proposes_late_does_not_end_the_next_device() {
    reaches("switchover-comes-late", || {
        each(&[Shape::PAIR], async |world| {
            let client = world.working_device().unwrap();
            let (ballot, active) = (client.volume.ballot(), client.volume.configuration());
            assert!(switch_over(world, 0, "b").await.is_ok());
            sleep(TIMEOUT).await;
            assert!(switch_over(world, 0, "a").await.is_ok());
            let late = async move |node: Arc<Node>| {
                node.service().succeed(ballot, active.backups[0].identity).await
            };
            assert!(world.machines[1].process.ask(late).await.unwrap().is_err());
            sleep(LIMIT).await;
            assert_eq!(primaries(world), "aba");
            assert!(world.working_device().is_some());
        });
    });
}

/// Has node a go through the first half of a restart, and returns its last write.
async fn bequeath(world: &mut World) -> Written {
    world.machines[0].process.reload();
    while !world.machines[0].process.runtime.is_dead() {
        sleep(Duration::from_millis(10)).await;
    }
    world.seen.lock().bequests.last().unwrap().1
}

/// Starts node a, and returns whether its device would go on from that write.
async fn goes_on(world: &mut World, last: Written) -> bool {
    world.restart(0);
    loop {
        let sequel = async move |node: Arc<Node>| node.sequel(last).await.is_ok();
        match world.machines[0].process.ask(sequel).await {
            Some(goes_on) => return goes_on,
            None => sleep(Duration::from_millis(10)).await,
        }
    }
}

#[test]
fn a_device_goes_on_from_a_restart_in_every_commit_mode() {
    let alone = Shape { nodes: 1, f: 0, ..PAIR };
    let modes = [Commit::Memory, Commit::Ledger].map(|commit| Shape { commit, ..PAIR });
    each(&[PAIR, TRIO, alone, modes[0], modes[1]], async |world| {
        for _ in 0..3 {
            let last = bequeath(world).await;
            assert!(goes_on(world, last).await);
            sleep(TIMEOUT).await;
        }
        assert_eq!((primaries(world).as_str(), world.seen.lock().restarts), ("aaaa", 3));
    });
}

#[test]
fn a_device_does_not_go_on_after_another_primary() {
    each(&[PAIR, TRIO], async |world| {
        let last = bequeath(world).await;
        world.machines[1].process.set_takeover(true);
        sleep(LIMIT).await;
        assert!(!goes_on(world, last).await);
        sleep(LONG).await;
        assert_eq!(switch_over(world, 0, "a").await, Ok(()));
        sleep(TIMEOUT).await;
        assert!(!goes_on(world, last).await);
        assert_eq!(primaries(world), "aba");
    });
}

#[test]
fn a_standby_takes_over_if_no_process_comes_after_a_restart() {
    each(&[PAIR, TRIO], async |world| {
        bequeath(world).await;
        sleep(LIMIT).await;
        assert_eq!(primaries(world), "ab");
    });
}

#[test]
fn a_restart_is_refused_without_the_ledger() {
    each(&[PAIR], async |world| {
        world.ledger.set_full(true);
        sleep(TIMEOUT).await;
        let begin = async |node: Arc<Node>| node.begin_restart().await.err();
        let refusal = world.machines[0].process.ask(begin).await.flatten();
        assert!(refusal.unwrap().contains("would need the ledger"));
    });
}
