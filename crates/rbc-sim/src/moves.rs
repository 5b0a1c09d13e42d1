//! Moves to another ledger, by commands that die, lose replies and race for other destinations.
//!
//! The ledger itself asserts that no second record goes live.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rbc_node::{MoveError, Slot, relocate};
use rbc_recovery::Fate;
use rbc_testkit::SimRuntime;
use tokio::time::sleep;

use crate::harm::Harm;
use crate::ledger::{Remote, Site};
use crate::network::Route;
use crate::world::{LEDGER_NAME, World};

const SITES: Site = 3;

impl World {
    /// Leaves every node stopped, and the record at another site unless that has a later one.
    pub(crate) async fn move_ledger(&mut self) -> Result<Harm, MoveError> {
        let (mut harm, from) = (Harm::begin(self), self.ledger.home());
        harm.struck.extend(self.machines.iter().map(|machine| machine.name.clone()));
        // The host can hide running nodes from the command.
        if self.rng.u8(..4) > 0 {
            self.stop_all().await;
        }
        self.wires.lock().fault_odds = Some(4 << self.rng.u8(..3));
        let other = |world: &mut Self| (from + world.rng.u8(1..SITES)) % SITES;
        for _ in 0..self.rng.u8(..5) {
            let rivals = (0..self.rng.u8(1..4)).map(|_| {
                let (process, to) = (SimRuntime::new(self.rng.u64(..)), other(self));
                process.kill_after(self.rng.u32(..40));
                process.run(self.mover(&process, from, to))
            });
            join_all(Vec::from_iter(rivals)).await;
        }
        self.wires.lock().fault_odds = None;
        self.stop_all().await;
        // Appends may still be on their way.
        sleep(Duration::from_secs(1)).await;
        let process = SimRuntime::new(self.rng.u64(..));
        let to = match self.site(&process, from).record().await.map_err(MoveError::Source)?.fate {
            Some(Fate::Sealed { to, .. }) => to.parse().expect("a site's URL is its number"),
            _ => other(self),
        };
        let home = match self.mover(&process, from, to).await {
            Err(MoveError::Taken) if self.has_a_later_record(&process, from, to).await => from,
            moved => moved.map(|()| to)?,
        };
        assert_eq!(self.ledger.home(), home, "a move has ended without a live record");
        Ok(harm)
    }

    /// A founding over blank disks counts its ballots anew, so an earlier home can have higher ones.
    /// That looks like a ledger that was rolled back, and the move must refuse before it seals anything.
    async fn has_a_later_record(&self, process: &Arc<SimRuntime>, from: Site, to: Site) -> bool {
        let [here, there] = [from, to].map(|site| self.site(process, site));
        let (Ok(here), Ok(there)) = (here.record().await, there.record().await) else {
            return false;
        };
        here.fate.is_none() && there.highest_ballot() > here.highest_ballot()
    }

    pub(crate) async fn stop_all(&mut self) {
        self.machines.iter_mut().for_each(|machine| machine.process.stop());
        while self.machines.iter().any(|machine| !machine.process.runtime.is_dead()) {
            sleep(Duration::from_millis(50)).await;
        }
    }

    fn mover(
        &self,
        process: &Arc<SimRuntime>,
        from: Site,
        to: Site,
    ) -> impl Future<Output = Result<(), MoveError>> + use<> {
        let slots = [from, to].map(|site| self.site(process, site));
        async move {
            let moved = relocate(&slots[0], &slots[1], &to.to_string()).await;
            tracing::info!("the move from {from} to {to}: {moved:?}");
            moved
        }
    }

    fn site(&self, process: &Arc<SimRuntime>, site: Site) -> Slot {
        let (wires, process) = (self.wires.clone(), process.clone());
        let route = Route { wires, process, from: "operator".into(), to: LEDGER_NAME.into() };
        let ledger = Arc::new(Remote(self.ledger.clone(), route.clone(), site));
        Slot { ledger, ..self.slot(Some(route)) }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use rbc_node::{Register, RegisterError};
    use rbc_testkit::simulate;

    use super::*;
    use crate::world::Shape;

    async fn stopped_volume() -> World {
        let mut world = World::new(Shape::PAIR, Rng::with_seed(1), Default::default()).await;
        sleep(Duration::from_secs(2)).await;
        world.stop_all().await;
        world
    }

    async fn run(world: &World, to: Site) -> Result<(), MoveError> {
        world.mover(&SimRuntime::new(7), 0, to).await
    }

    async fn open(world: &World, site: Site) -> Result<(), RegisterError> {
        Register::open(world.site(&SimRuntime::new(8), site)).await.map(drop)
    }

    #[test]
    fn a_move_that_dies_at_any_contact_is_finished_or_refused() {
        let mut outcomes = std::collections::BTreeSet::new();
        for (contacts, wipes) in (0..40).flat_map(|contacts| [(contacts, false), (contacts, true)])
        {
            simulate(async {
                let (world, process) = (stopped_volume().await, SimRuntime::new(1));
                process.kill_after(contacts);
                process.run(world.mover(&process, 0, 1)).await;
                let fate = world.site(&SimRuntime::new(2), 0).record().await.unwrap().fate;
                let is_done = matches!(fate, Some(Fate::Sealed { arrival: Some(_), .. }));
                assert!(is_done || open(&world, 1).await.is_err());
                if fate.is_some() {
                    assert_eq!(open(&world, 0).await, Err(RegisterError::Moved("1".into())));
                    assert!(matches!(
                        run(&world, 2).await,
                        Err(MoveError::Source(RegisterError::Moved(_)))
                    ));
                }
                match (wipes, world.ledger.home()) {
                    (true, 1) => world.ledger.restore(Vec::new(), false),
                    (true, _) => world.ledger.wipe(1),
                    (false, _) => {}
                }
                match run(&world, 1).await {
                    Err(MoveError::Lost) if wipes && is_done => {
                        assert_eq!(open(&world, 1).await, Err(RegisterError::NotFound));
                    }
                    Ok(()) if !(wipes && is_done) => open(&world, 1).await.unwrap(),
                    other => panic!("after {contacts} contacts: {other:?}"),
                }
                outcomes.insert((fate.is_some(), is_done));
            });
        }
        assert_eq!(outcomes.len(), 3);
    }

    #[test]
    fn a_move_leaves_a_later_record_of_the_volume_alone() {
        simulate(async {
            let mut world = stopped_volume().await;
            let earlier = world.ledger.entries();
            (0..2).for_each(|nth| world.restart(nth));
            sleep(Duration::from_secs(2)).await;
            world.stop_all().await;
            run(&world, 1).await.unwrap();
            world.ledger.restore(earlier, false);

            let process = SimRuntime::new(9);
            assert!(world.has_a_later_record(&process, 1, 0).await);
            assert!(matches!(world.mover(&process, 1, 0).await, Err(MoveError::Taken)));
            assert_eq!(open(&world, 0).await, Err(RegisterError::Moved("1".into())));
            assert_eq!(open(&world, 1).await, Ok(()));
        });
    }

    #[test]
    fn a_mover_that_wakes_late_brings_no_lost_record_back() {
        for awake in 0..60 {
            simulate(async {
                let (world, sleeper) = (stopped_volume().await, SimRuntime::new(1));
                let mut late = Box::pin(world.mover(&sleeper, 0, 1));
                if tokio::time::timeout(Duration::from_millis(awake), &mut late).await.is_ok() {
                    return;
                }
                run(&world, 1).await.unwrap();
                world.ledger.restore(Vec::new(), false);
                late.await.ok();
                run(&world, 1).await.unwrap_err();
                assert!(open(&world, 1).await.unwrap_err().is_loss());
            });
        }
    }
}
