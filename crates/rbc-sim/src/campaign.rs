//! One seed: rounds of faults, each followed by a calm in which the promises are checked.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use fastrand::Rng;
use rbc_node::{State, Status};
use rbc_recovery::{Blocked, Commit, Record};
use rbc_types::{Ballot, DeviceError};
use tokio::time::{Instant, sleep, timeout};

use crate::history::{self, Violation};
use crate::host::{Blow, Harm};
use crate::simulate;
use crate::workload::{Client, SIZE};
use crate::world::{Shape, World};

const ROUNDS: usize = 2;
/// How long a volume gets to become whole once the faults have ended. Backoff reaches 30 s.
const PATIENCE: Duration = Duration::from_secs(200);

/// What a run did, which shows that the checks had something to check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub devices: u64,
    pub ballots: u64,
    pub consents: u64,
    /// Rounds with faulty nodes in which Resistance applied.
    pub resisted: u64,
    /// Rounds beyond Resistance in which Outage applied.
    pub outages: u64,
    /// Rounds in which only Detection and One history applied.
    pub overwhelmed: u64,
    /// A hash of the history. The same seed gives the same one.
    pub fingerprint: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("Detection or One history is broken: {0}; the eras are ballots {1:?}")]
    History(Violation, Vec<u64>),
    #[error("{0} is broken: data is damaged")]
    Lost(&'static str),
    #[error("the volume did not become whole after {0}")]
    Stuck(String),
    #[error("a flush neither completes nor fails while some nodes are down")]
    Hung,
}

/// What the promises demand after a round.
#[derive(Clone, Copy, Debug)]
struct Due {
    resistance: bool,
    honest: bool,
    needs_no_consent: bool,
}

struct Campaign {
    world: World,
    summary: Summary,
    /// The consents that must lose nothing, by their place in the record.
    harmless_consents: BTreeSet<usize>,
}

/// Runs everything that `seed` decides.
pub fn run_seed(seed: u64) -> Result<Summary, Failure> {
    let mut rng = Rng::with_seed(seed);
    run(Shape::pick(&mut rng), rng, |_, world| world.plan())
}

/// `plan` gives the faults of each round, by its number.
pub(crate) fn run(
    shape: Shape,
    rng: Rng,
    plan: impl Fn(usize, &mut World) -> Vec<Blow>,
) -> Result<Summary, Failure> {
    simulate(async {
        let world = World::new(shape, rng).await;
        let mut campaign =
            Campaign { world, summary: Summary::default(), harmless_consents: BTreeSet::new() };
        let outcome = campaign.play(plan).await;
        campaign.check_history()?;
        outcome.map(|()| campaign.summary)
    })
}

/// Whether some node tells the operator to take over on `node`.
fn is_advised(node: &Status, statuses: &[Status]) -> bool {
    let advice = Blocked::NewerElsewhere(node.node.clone()).to_string();
    statuses.iter().any(|status| status.reason.as_ref() == Some(&advice))
}

impl Campaign {
    async fn play(&mut self, plan: impl Fn(usize, &mut World) -> Vec<Blow>) -> Result<(), Failure> {
        for round in 0..ROUNDS {
            for machine in &mut self.world.machines {
                machine.snapshots.push(machine.process.disk.image());
            }
            let entries = self.world.ledger.len();
            let blows = plan(round, &mut self.world);
            let harm = self.world.attack(blows).await;
            tracing::info!("calm after {harm:?}");
            self.end_faults();
            self.flush_without_the_dead().await?;
            if !self.mend(&harm, entries).await? {
                break;
            }
            match self.due(&harm, entries) {
                Due { resistance: true, .. } => {
                    self.summary.resisted += u64::from(!harm.struck.is_empty());
                }
                Due { honest: true, .. } => self.summary.outages += 1,
                _ => self.summary.overwhelmed += 1,
            }
        }
        Ok(())
    }

    fn end_faults(&mut self) {
        let world = &mut self.world;
        world.reconnect();
        for machine in &mut world.machines {
            if let Some(mut twin) = machine.twin.take() {
                if world.rng.bool() {
                    std::mem::swap(&mut twin, &mut machine.process);
                }
                twin.runtime.kill();
                // If the twin had replaced it, it would wait for the operator.
                machine.process.stop();
            }
            let process = &machine.process;
            process.runtime.defuse();
            process.runtime.set_paused(false);
            process.disk.fail_one_in(0);
            process.disk.slow_by(Duration::ZERO);
            process.set_takeover(false);
        }
    }

    fn working_device(&self) -> Option<Client> {
        let works =
            |client: &&Client| !client.process.is_dead() && client.volume.failure().is_none();
        self.world.seen.lock().devices.iter().rfind(works).cloned()
    }

    /// A primary that still serves must not need any other node to come back.
    async fn flush_without_the_dead(&mut self) -> Result<(), Failure> {
        let may_check = !self.world.block_on_backup_loss && self.world.rng.bool();
        let Some(client) = self.working_device().filter(|_| may_check) else { return Ok(()) };
        let flush = client.process.clone().run(async move { client.flush().await });
        timeout(PATIENCE, flush).await.map(drop).map_err(|_| Failure::Hung)
    }

    /// The round began when the ledger had this many `entries`.
    fn due(&self, harm: &Harm, entries: usize) -> Due {
        let records = self.world.ledger.records_since(entries);
        let is_left_out = |name: &str| {
            let mut configurations = records.iter().filter_map(|record| record.active.as_ref());
            configurations.any(|active| active.members().all(|member| member.name != name))
        };
        let machines = self.world.machines.iter().enumerate();
        let faulty = machines
            .filter(|(nth, machine)| harm.struck.contains(nth) || is_left_out(&machine.name));
        let Record { f, commit, .. } = records[0];
        let (resistance, honest) = (faulty.count() <= f, !harm.tampered);
        let is_anchored = f == 0 || commit == Commit::Ledger;
        let needs_no_consent = resistance || (honest && (!harm.crashed || is_anchored));
        Due { resistance, honest, needs_no_consent }
    }

    /// Does what the runbook says until the volume is protected. False if it is gone for good.
    async fn mend(&mut self, harm: &Harm, entries: usize) -> Result<bool, Failure> {
        let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_millis(40));
        let mut is_verified = false;
        loop {
            (0..self.world.machines.len()).for_each(|nth| self.world.restart(nth));
            sleep(pause).await;
            pause = (pause * 3 / 2).min(Duration::from_secs(2));
            let statuses = self.statuses().await;
            let due = self.due(harm, entries);
            if Instant::now() > deadline {
                let states = statuses.iter().flatten().map(|status| (status.state, &status.reason));
                return Err(Failure::Stuck(format!(
                    "{harm:?}, {due:?}: {:?}",
                    Vec::from_iter(states)
                )));
            }
            let Some(statuses) = statuses else { continue };
            let all = |holds: fn(&Status) -> bool| statuses.iter().all(holds);
            if let Some(nth) = statuses.iter().position(|status| status.state == State::Failed) {
                self.world.machines[nth].process.stop();
            } else if all(|status| status.state == State::NeedsConsent) && !due.needs_no_consent {
                if !self.consent(due).await {
                    return Ok(false);
                }
            } else if let Some(nth) =
                statuses.iter().position(|status| is_advised(status, &statuses))
            {
                self.world.machines[nth].process.set_takeover(true);
            } else if is_verified && all(|status| status.state == State::Protected) {
                return Ok(true);
            } else if statuses[0].nodes.iter().all(|node| node.member) {
                let verified = timeout(PATIENCE, self.verify(harm, entries, is_verified)).await;
                is_verified |= verified.unwrap_or(Ok(false))?;
            }
        }
    }

    /// `None` unless every node answers.
    async fn statuses(&self) -> Option<Vec<Status>> {
        let processes = self.world.machines.iter().map(|machine| &machine.process);
        let asked = processes
            .filter(|process| !process.stopping)
            .map(|process| process.ask(|node| async move { node.status().await }));
        let statuses: Vec<_> =
            futures::future::join_all(asked).await.into_iter().flatten().collect();
        (statuses.len() == self.world.machines.len()).then_some(statuses)
    }

    /// False if no disk has anything to consent to, and no promise says that one must.
    async fn consent(&mut self, due: Due) -> bool {
        let Record { rollbacks, commit, .. } = self.world.ledger.record();
        let nth = self.world.rng.usize(..self.world.machines.len());
        let accepted = self.world.machines[nth].process.consent().await.flatten();
        if accepted == Some(true) && due.honest && commit != Commit::Memory {
            self.harmless_consents.insert(rollbacks.len());
        }
        accepted.is_some() || due.honest
    }

    /// Reads everything, and has every node scrub. False if the device went away meanwhile.
    async fn verify(&mut self, harm: &Harm, entries: usize, again: bool) -> Result<bool, Failure> {
        let Some(client) = self.working_device() else { return Ok(false) };
        let own = client.clone();
        let read = client.process.run(async move { own.read_all().await.and(own.flush().await) });
        let mut is_damaged = match read.await {
            Some(Ok(())) => false,
            Some(Err(DeviceError::Damaged)) => true,
            _ => return Ok(false),
        };
        let due = self.due(harm, entries);
        let promise = due.resistance.then_some("Resistance").or(due.honest.then_some("Outage"));
        if let Some(promise) = promise.filter(|_| is_damaged) {
            return Err(Failure::Lost(promise));
        }
        for machine in self.world.machines.iter().filter(|_| !again || promise.is_none()) {
            match machine.process.ask(|node| async move { node.scrub().await }).await {
                Some(Ok(damaged)) => is_damaged |= damaged > 0,
                _ => return Ok(false),
            }
        }
        if is_damaged && promise.is_none() {
            let own = client.clone();
            client.process.run(async move { own.zero(0..SIZE, true).await }).await;
        }
        Ok(true)
    }

    fn check_history(&mut self) -> Result<(), Failure> {
        let record = self.world.ledger.record();
        let rollbacks = record.rollbacks.iter().enumerate();
        let excused: Vec<_> = rollbacks
            .filter(|(nth, _)| !self.harmless_consents.contains(nth))
            .map(|(_, rollback)| rollback.anchor.ballot)
            .collect();
        let mut eras = std::mem::take(&mut self.world.seen.lock().eras);
        let mut previous = Ballot(0);
        for (&ballot, era) in &mut eras {
            era.consented = excused.iter().any(|outage| (previous..ballot).contains(outage));
            previous = ballot;
        }
        let (ballots, eras): (Vec<_>, Vec<_>) =
            eras.into_iter().map(|(ballot, era)| (ballot.0, era)).unzip();
        let mut hasher = DefaultHasher::new();
        eras.hash(&mut hasher);
        self.summary = Summary {
            devices: eras.len() as u64,
            ballots: record.highest_ballot().0,
            consents: record.rollbacks.len() as u64,
            fingerprint: hasher.finish(),
            ..self.summary
        };
        history::check(&eras).map_err(|violation| Failure::History(violation, ballots))
    }
}
