//! Checks failovers, switchovers and restarts: a healthy primary stays, a dead one is replaced in
//! time, the other two keep every write, and only the very next device goes on from a restart.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rbc_node::{Node, Restart, Tenant, Vacancy, Volume};
use rbc_types::{Identity, Mutex};
use tokio::time::{Instant, sleep};

use crate::Failure;
use crate::harm::Harm;
use crate::host::Fault;
use crate::workload::Observations;
use crate::world::{LEDGER_NAME, TIMEOUT, World};

/// From the primary's death until another node has a device.
pub(crate) const LIMIT: Duration = TIMEOUT.checked_mul(3).unwrap();
const STEP: Duration = Duration::from_millis(10);

/// They go on through a switchover, which keeps the writes that they had made when it began.
pub(crate) struct Clients(pub(crate) Arc<Mutex<Observations>>, pub(crate) Identity);

#[async_trait]
impl Tenant for Clients {
    async fn user(&self) -> Option<String> {
        None
    }

    async fn move_in(&self) -> Result<(), String> {
        Ok(())
    }

    async fn vacate(&self) -> Result<Vacancy, String> {
        let mut seen = self.0.lock();
        let own = seen.devices.iter().rposition(|(client, _)| client.primary == self.1);
        let era = own.ok_or("the device is being created")?;
        seen.vacated = Some((era, seen.devices[era].1.begin()));
        Ok(Box::new(()))
    }
}

/// Does what a restart does before the node stops. Unlike real ones, its clients do not pause.
pub(crate) async fn bequeath(
    (node, identity): &(Arc<Node>, Identity),
    seen: &Mutex<Observations>,
) -> Result<Restart, String> {
    let mut restart = node.begin_restart().await?;
    let own = seen.lock().devices.iter().rposition(|(client, _)| client.primary == *identity);
    let began = own.map(|era| (era, seen.lock().devices[era].1.begin()));
    if let Some((last, (era, began))) = restart.flush().await?.zip(began) {
        let mut seen = seen.lock();
        seen.devices[era].1.flushed(began);
        seen.bequests.push((era, last));
        restart.keep_device();
    }
    Ok(restart)
}

impl Observations {
    /// Counts the devices that a restart would go on with on the `volume` that has just opened.
    pub(crate) fn check_sequel(&mut self, volume: &Volume) {
        for (era, _) in self.bequests.iter().filter(|(_, last)| volume.continues(*last)) {
            // A ledger that lies can hide a primary.
            let is_next = *era + 1 == self.devices.len() || self.may_read_stale;
            assert!(is_next, "the device of era {era} goes on after another primary's");
            self.restarts += 1;
        }
    }
}

/// The nodes that one round has given a cause to be replaced as the primary.
#[derive(Default)]
pub(crate) struct Excuses {
    unhealthy: BTreeSet<String>,
    stopped: BTreeSet<String>,
    /// Those that a switchover was meant for.
    invited: BTreeSet<String>,
    /// The clocks, the ledger or the whole network misbehave, or the operator has named a primary.
    are_for_all: bool,
}

impl Excuses {
    /// Call it once `fault` has struck machine number `nth`.
    pub(crate) fn note(&mut self, world: &World, fault: Fault, [nth, other]: [usize; 2]) {
        use Fault::*;
        let name = |nth: usize| world.machines[nth].name.clone();
        match fault {
            Restart | Resume | Reconnect | Snapshot | Grow | Rest | Lull | Reconfigure => {}
            // Only being cut off from the ledger counts, which `check` sees for itself.
            Partition | Silence => {}
            Switchover => self.invited.extend([name(other)]),
            // Its next process comes only with a later fault.
            Reload => self.unhealthy.extend([name(nth)]),
            Stop => self.stopped.extend([name(nth)]),
            Pause | SlowDisk | HangDisk | FailReads | Isolate | StopUnheard | Crash | CrashSoon
            | RollBack | RollBackInPart | RollBackRegions | Blank | Rot | RotTree | Tear
            | FailDisk | CloneDisk | Vanish => self.unhealthy.extend([name(nth)]),
            SwapDisks => self.unhealthy.extend([name(nth), name(other)]),
            Noise | Takeover | SkewClock | JumpClock | FillLedger | Duplicate | Consent
            | LoseRecord | Refound | Disaster => self.are_for_all = true,
        }
        let wires = world.wires.lock();
        for (from, to) in wires.severed.iter().chain(&wires.silences) {
            self.unhealthy.extend((to == LEDGER_NAME).then(|| from.clone()));
            self.unhealthy.extend((from == LEDGER_NAME).then(|| to.clone()));
        }
    }

    /// Fails if a node has proposed against a primary for which there is no excuse.
    pub(crate) fn check(&self, world: &World, harm: &Harm) -> Result<(), Failure> {
        if self.are_for_all {
            return Ok(());
        }
        for pair in world.ledger.log()[harm.first_entry..].windows(2) {
            let (before, after) = (&pair[0].record, &pair[1].record);
            let proposal = after.proposed.as_ref().filter(|_| after.proposed != before.proposed);
            let (Some(proposal), primary) = (proposal, before.primary_name()) else { continue };
            // A stop may go unheard.
            let is_deaf = harm.hindrances.iter().any(|it| it.node == proposal.by.name);
            let is_excused =
                self.unhealthy.contains(primary) || (self.stopped.contains(primary) && is_deaf);
            if proposal.by.name != primary
                && !is_excused
                && !self.invited.contains(&proposal.by.name)
            {
                return Err(Failure::Deposed(primary.to_owned(), proposal.by.name.clone()));
            }
        }
        Ok(())
    }
}

impl World {
    /// Has machine number `nth` ask for a switchover. One that succeeds counts as a flush.
    pub(crate) fn switch_over(&self, nth: usize, to: String) {
        let seen = self.seen.clone();
        // With one at a time, it is known whose writes it must keep.
        let Ok(turn) = seen.lock().switchover.clone().try_lock_owned() else { return };
        drop(self.machines[nth].process.ask(move |node| async move {
            let (_turn, before) = (turn, seen.lock().vacated);
            let switched = node.switch_over(to.clone()).await;
            tracing::info!("the switchover to {to} has ended: {switched:?}");
            let mut seen = seen.lock();
            if let Some((era, began)) =
                seen.vacated.filter(|it| switched.is_ok() && Some(*it) != before)
            {
                seen.devices[era].1.flushed(began);
                seen.switchovers += 1;
            }
        }));
    }

    /// Kills the primary of a protected volume, and waits for its successor. `None` if there is no backup.
    pub(crate) async fn lose_primary(&mut self) -> Result<Option<Harm>, Failure> {
        let Some(client) = self.working_device() else { return Ok(None) };
        let active = client.volume.configuration();
        let nth = self.machines.iter().position(|it| it.name == active.primary.name);
        let Some(nth) = nth.filter(|_| !active.backups.is_empty()) else { return Ok(None) };
        let mut blows = vec![(self.rng.u64(..300), Fault::Crash, [nth; 2])];
        // A machine that has died refuses no connection.
        blows.extend(self.rng.bool().then_some((0, Fault::Isolate, [nth; 2])));
        let mut harm = self.attack(blows).await?;
        let died = Instant::now();
        while self.working_device().is_none() {
            if died.elapsed() >= LIMIT {
                return Err(Failure::Unreplaced(active.primary.name));
            }
            sleep(STEP).await;
        }
        self.end_faults(&mut harm);
        Ok(Some(harm))
    }
}
