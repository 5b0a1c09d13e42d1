//! One seed: rounds of faults, each followed by a calm in which the promises are checked.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use fastrand::Rng;
use futures::future::{join_all, try_join_all};
use rbc_node::{State, Status};
use rbc_testkit::simulate;
use rbc_types::SectorSize;
use tokio::time::{Instant, sleep, timeout};

use crate::backups::{Backups, Seen};
use crate::chronicle;
use crate::harm::{Due, Harm};
use crate::history::{self, Violation};
use crate::host::{Blow, Fault};
use crate::lineage::Lineage;
use crate::operator::Step;
use crate::threads::{Threads, on_threads};
use crate::truth::Ill;
use crate::workload::Observations;
use crate::world::{LAYOUT, Shape, World};

const ROUNDS: usize = 2;
/// One seed in this many runs on Nimble, whose signatures cost time.
const NIMBLE_EVERY: u64 = 8;
/// One in this many takes snapshots, and one in that many has small sectors.
const SNAPSHOTS_EVERY: u64 = 3;
const SECTORS_EVERY: u64 = 5;
/// One in this many moves to other ledgers, unless it is on Nimble.
const MOVES_EVERY: u64 = 7;
/// Runs of this many seeds take turns at having automatic failover.
const FAILOVER_RUN: u64 = NIMBLE_EVERY;
/// How long a volume gets to become whole once the faults have ended. Backoff reaches 30 s.
const PATIENCE: Duration = Duration::from_secs(200);
/// How long the operator gives passing trouble before consenting to anything.
const HESITATION: Duration = Duration::from_secs(2);

/// What a run did, which shows that the checks had something to check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub devices: u64,
    pub ballots: u64,
    pub consents: u64,
    pub foundings: u64,
    /// Rounds with faulty nodes in which Resistance applied.
    pub resisted: u64,
    /// Rounds beyond Resistance in which Outage applied.
    pub outages: u64,
    /// Rounds beyond both, in which some node had kept every flushed write.
    pub salvaged: u64,
    /// Rounds in which only Detection and One history applied.
    pub overwhelmed: u64,
    /// Statuses that were checked against a fault which had lasted long enough to be known.
    pub statuses_tested: u64,
    /// Snapshots that were read back and checked against the history.
    pub snapshots: u64,
    /// Moves to another ledger.
    pub moves: u64,
    /// Disks that a node found to have come back older.
    pub old_disks: u64,
    /// Dead primaries that were replaced in time.
    pub failovers: u64,
    pub switchovers: u64,
    /// Devices that went on under a new process.
    pub restarts: u64,
    /// 1 if the ledger was the real Nimble.
    pub on_nimble: u64,
    /// A hash of the history. The same seed gives the same one.
    pub fingerprint: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("Detection or One history is broken: {0}; the eras are ballots {1:?}")]
    History(Violation, Vec<u64>),
    #[error("{0} is broken: data is damaged")]
    Lost(&'static str),
    #[error("block {0} is lost, although node {1:?} had an intact copy throughout")]
    Wasted(u64, String),
    #[error("no disk has the volume, although one had all of it throughout")]
    Destroyed,
    #[error("the volume did not become whole after {0}")]
    Stuck(String),
    #[error("a flush neither completes nor fails while some nodes are down")]
    Hung,
    #[error("node {0:?} shows {1} long after {2:?}")]
    Green(String, &'static str, Ill),
    #[error("the device of ballot {0} has served a read that began after a later one had opened")]
    StaleRead(u64),
    #[error("node {1:?} has proposed against the healthy primary {0:?}")]
    Deposed(String, String),
    #[error("the dead primary {0:?} was not replaced in time")]
    Unreplaced(String),
    #[error("the snapshots have failed: {0}")]
    Snapshots(String),
    #[error("a move to another ledger has failed: {0:?}")]
    Move(rbc_node::MoveError),
    #[error("the volume's history is wrong: {0}")]
    Chronicle(String),
}

struct Campaign {
    world: World,
    summary: Summary,
}

/// Runs everything that `seed` decides.
pub fn run_seed(seed: u64) -> Result<Summary, Failure> {
    run_seed_with(seed, seed / FAILOVER_RUN % 2 == 1)
}

pub(crate) fn run_seed_with(seed: u64, failover: bool) -> Result<Summary, Failure> {
    let mut rng = Rng::with_seed(seed);
    let shape = Shape {
        on_nimble: seed % NIMBLE_EVERY == NIMBLE_EVERY - 1,
        takes_snapshots: seed % SNAPSHOTS_EVERY == 1,
        sector_size: if seed % SECTORS_EVERY == 1 { SectorSize::Small } else { SectorSize::Block },
        moves: seed % MOVES_EVERY == 2,
        failover,
        ..Shape::pick(&mut rng)
    };
    run(shape, rng, |_, world| world.plan())
}

/// Runs the workload in real time on real threads, which `seed` does not decide. One node is faulty
/// at a time, so that no promise depends on how fast they are.
pub fn run_on_threads(seed: u64) -> Result<Summary, Failure> {
    let mut rng = Rng::with_seed(seed);
    let shape = Shape { block_on_backup_loss: false, ..Shape::pick(&mut rng) };
    let plan = |_, world: &mut World| {
        let victim = [world.rng.usize(..world.machines.len()); 2];
        let faults =
            [Fault::Takeover, [Fault::Stop, Fault::Crash][world.rng.usize(..2)], Fault::Restart];
        Vec::from_iter(faults.map(|fault| (world.rng.u64(200..700), fault, victim)))
    };
    on_threads(async |threads| play(World::new(shape, rng, threads).await, plan).await)
}

/// `plan` gives the faults of each round, by its number.
pub(crate) fn run(
    shape: Shape,
    rng: Rng,
    plan: impl Fn(usize, &mut World) -> Vec<Blow>,
) -> Result<Summary, Failure> {
    simulate(async { play(World::new(shape, rng, Threads::default()).await, plan).await })
}

async fn play(
    world: World,
    plan: impl Fn(usize, &mut World) -> Vec<Blow>,
) -> Result<Summary, Failure> {
    let summary = Summary { on_nimble: world.nimble.is_some().into(), ..Summary::default() };
    let mut campaign = Campaign { world, summary };
    let outcome = campaign.play(plan).await;
    let backups = campaign.world.seen.lock().backups.clone();
    let snapshots = match backups {
        Some(backups) => backups.conclude().await.map_err(Failure::Snapshots)?,
        None => Vec::new(),
    };
    campaign.check_history(&snapshots)?;
    if let Some(ballot) = campaign.world.seen.lock().stale_read {
        return Err(Failure::StaleRead(ballot.number()));
    }
    outcome.map(|()| campaign.summary)
}

impl Campaign {
    async fn play(&mut self, plan: impl Fn(usize, &mut World) -> Vec<Blow>) -> Result<(), Failure> {
        let mut were_disks_honest = true;
        for round in 0..ROUNDS {
            let world = &mut self.world;
            let images = Vec::from_iter(world.machines.iter().map(|it| it.process.disk.image()));
            world
                .machines
                .iter_mut()
                .zip(&images)
                .for_each(|(it, image)| it.snapshots.push(image.clone()));
            world.round_starts.push((world.ledger.entries(), images));
            world.seen.lock().is_waiting = false;
            let blows = plan(round, world);
            let mut harm = world.attack(blows).await?;
            self.summary.statuses_tested += harm.statuses_tested;
            world.end_faults(&mut harm);
            tracing::info!("calm");
            self.flush_without_the_dead(&harm).await?;
            if !self.mend(&harm).await? {
                return if harm.has_witness(&self.world) {
                    Err(Failure::Destroyed)
                } else {
                    Ok(())
                };
            }
            let summary = &mut self.summary;
            match harm.due(&self.world) {
                Due { resistance: true, .. } => {
                    summary.resisted += u64::from(!harm.struck.is_empty())
                }
                Due { honest: true, .. } => summary.outages += 1,
                _ if harm.has_witness(&self.world) => summary.salvaged += 1,
                _ => summary.overwhelmed += 1,
            }
            let record = self.world.ledger.record();
            let removed = self.world.machines.iter_mut().filter(|it| !record.has_node(&it.name));
            removed.for_each(|machine| machine.vanish());
            were_disks_honest &= !harm.tampered;
            if self.world.moves {
                let harm = self.world.move_ledger().await.map_err(Failure::Move)?;
                self.summary.moves += 1;
                if !self.mend(&harm).await? {
                    return Err(Failure::Destroyed);
                }
            }
        }
        if self.world.failover
            && let Some(harm) = self.world.lose_primary().await?
        {
            self.summary.failovers += 1;
            if !self.mend(&harm).await? {
                return Err(Failure::Destroyed);
            }
        }
        self.take_a_last_snapshot().await?;
        let old_disks = chronicle::check(&self.world, were_disks_honest).await;
        self.summary.old_disks = old_disks.map_err(Failure::Chronicle)?;
        Ok(())
    }

    /// Whatever has gone before, a protected volume can be backed up while it is written.
    async fn take_a_last_snapshot(&mut self) -> Result<(), Failure> {
        let Some(backups) = self.world.seen.lock().backups.clone() else { return Ok(()) };
        backups.end();
        self.world.seen.lock().is_waiting = false;
        let (began, mut why) = (Instant::now(), String::new());
        while began.elapsed() < PATIENCE {
            if let Some(client) = self.world.working_device() {
                let node = self.world.seen.lock().copies.processes[&client.primary].node.clone();
                let (backups, process) = (backups.clone(), client.process.clone());
                let mut order = Backups::order(client.era);
                order.is_full = self.world.ledger.has_lost_entries();
                let take = async move { backups.take(&node, &process, order, 0).await };
                match timeout(PATIENCE, client.process.run(take)).await {
                    Ok(Some(Ok(()))) => return Ok(()),
                    other => why = format!("{other:?}"),
                }
            }
            sleep(HESITATION).await;
        }
        Err(Failure::Snapshots(format!("none can be taken: {why}")))
    }

    /// A primary that still serves must not need any other node to come back, unless the host has
    /// destroyed a tree page or the record.
    async fn flush_without_the_dead(&mut self, harm: &Harm) -> Result<(), Failure> {
        let may_check =
            !self.world.block_on_backup_loss && !harm.lost_record && self.world.rng.bool();
        let Some(client) = self.world.working_device().filter(|_| may_check) else { return Ok(()) };
        let store = self.world.seen.lock().copies.processes[&client.primary].store.clone();
        let mut flush = Box::pin(client.process.clone().run(async move { client.flush().await }));
        for _ in 0..PATIENCE.as_secs() {
            let has_ended = timeout(Duration::from_secs(1), &mut flush).await.is_ok();
            if has_ended || (harm.tampered && store.health().awaits_page) {
                return Ok(());
            }
        }
        Err(Failure::Hung)
    }

    /// Does what the runbook says until the volume is protected. False if it is gone for good.
    async fn mend(&mut self, harm: &Harm) -> Result<bool, Failure> {
        let (began, mut pause) = (Instant::now(), Duration::from_millis(40));
        let mut is_verified = false;
        loop {
            (0..self.world.machines.len()).for_each(|nth| self.world.restart(nth));
            sleep(pause).await;
            pause = (pause * 3 / 2).min(Duration::from_secs(2));
            self.world.seen.lock().is_waiting = began.elapsed() > HESITATION / 2;
            let statuses = self.statuses().await;
            if began.elapsed() > PATIENCE {
                let states =
                    statuses.iter().flatten().map(|(_, it)| (&it.node, it.state, &it.reason));
                let (struck, due) = (&harm.struck, harm.due(&self.world));
                return Err(Failure::Stuck(format!(
                    "faults on {struck:?}, {due:?}: {:?}",
                    Vec::from_iter(states)
                )));
            }
            let Some(statuses) = statuses else { continue };
            if statuses.is_empty() {
                return Ok(false);
            }
            match self.world.follow_runbook(&statuses, harm, began.elapsed() > HESITATION).await {
                Step::Acted => continue,
                Step::Hopeless => return Ok(false),
                Step::NothingToDo => {}
            }
            let is_settled = |status: &Status| {
                status.state == State::Protected
                    && status
                        .nodes
                        .iter()
                        .all(|it| !it.leaving || status.primary.as_ref() == Some(&it.name))
            };
            if is_verified && statuses.iter().all(|(_, status)| is_settled(status)) {
                return Ok(true);
            }
            // Lost pages may have to be given up before this can end.
            if statuses[0].1.nodes.iter().all(|node| node.member) {
                let verified = timeout(PATIENCE / 10, self.verify(harm, is_verified)).await;
                is_verified |= verified.unwrap_or(Ok(false))?;
            }
        }
    }

    /// `None` unless every present node answers.
    async fn statuses(&self) -> Option<Vec<(usize, Status)>> {
        let ask = async |nth: usize| {
            let process = Some(&self.world.machines[nth].process).filter(|it| !it.stopping)?;
            Some((nth, process.ask(|node| async move { node.status().await }).await?))
        };
        join_all(self.world.present().into_iter().map(ask)).await.into_iter().collect()
    }

    /// Reads everything, and has every node scrub. False if the device went away meanwhile.
    async fn verify(&mut self, harm: &Harm, again: bool) -> Result<bool, Failure> {
        let Some(client) = self.world.working_device() else { return Ok(false) };
        let own = client.clone();
        let Some(Ok(damaged)) = client.process.run(async move { own.read_all().await }).await
        else {
            return Ok(false);
        };
        let due = harm.due(&self.world);
        let promise = due.resistance.then_some("Resistance").or(due.honest.then_some("Outage"));
        if let Some(promise) = promise.filter(|_| !damaged.is_empty()) {
            return Err(Failure::Lost(promise));
        }
        for &block in &damaged {
            if let Some(keeper) = harm.keeper_of(&self.world, block) {
                return Err(Failure::Wasted(block, keeper));
            }
        }
        let own = client.clone();
        if client.process.run(async move { own.flush().await }).await != Some(Ok(())) {
            return Ok(false);
        }
        let mut is_damaged = !damaged.is_empty();
        for nth in self.world.present().into_iter().filter(|_| !again || promise.is_none()) {
            match self.world.machines[nth]
                .process
                .ask(|node| async move { node.scrub().await })
                .await
            {
                Some(Ok(damaged)) => is_damaged |= damaged > 0,
                _ => return Ok(false),
            }
        }
        if is_damaged && promise.is_none() {
            let own = client.clone();
            let discard = async move {
                own.zero(0..own.blocks(), true, None).await?;
                // Enough for a checkpoint, which finds the pages that must still be given up.
                try_join_all((0..LAYOUT.journal_blocks).map(|_| own.flush())).await
            };
            client.process.run(discard).await;
            return Ok(false);
        }
        Ok(true)
    }

    fn check_history(&mut self, snapshots: &[Seen]) -> Result<(), Failure> {
        let (log, grants) = (self.world.ledger.log(), self.world.grants.lock());
        let devices = self.world.seen.lock().devices.clone();
        let (terms, mut eras): (Vec<_>, Vec<_>) =
            devices.into_iter().map(|(client, era)| (client.term(), era)).unzip();
        let lineage = Lineage::new(&log, &terms, &grants);
        for (era, term) in eras.iter_mut().zip(&terms) {
            era.origins = lineage.origins(*term.ballots.start());
        }
        snapshots.iter().for_each(|it| eras[it.era].snapshot(it.index, &it.values));
        let mut hasher = DefaultHasher::new();
        eras.hash(&mut hasher);
        let proposals =
            log.windows(2).filter(|pair| pair[0].record.proposed != pair[1].record.proposed);
        let Observations { switchovers, restarts, .. } = *self.world.seen.lock();
        self.summary = Summary {
            devices: eras.len() as u64,
            ballots: proposals.count() as u64,
            consents: grants.len() as u64,
            foundings: grants.iter().filter(|grant| grant.outage.is_none()).count() as u64,
            snapshots: snapshots.len() as u64,
            switchovers,
            restarts,
            fingerprint: hasher.finish(),
            ..self.summary
        };
        let ballots = terms.iter().map(|term| term.ballots.start().number()).collect();
        history::check(&eras).map_err(|violation| Failure::History(violation, ballots))
    }
}
