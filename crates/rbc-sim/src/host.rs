//! The hostile host: picks faults, and inflicts them.

use std::time::Duration;

use fastrand::Rng;
use rbc_recovery::Fate;
use rbc_testkit::{Image, SimDisk};
use rbc_types::BLOCK;

use crate::Failure;
use crate::harm::{Cause, Harm, block_at};
use crate::ledger::parse;
use crate::nimble::Nimble;
use crate::succession::Excuses;
use crate::truth::{LIMIT, Truth};
use crate::workload::{GROWN, SIZE};
use crate::world::{LAYOUT, LEDGER_NAME, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Restart,
    Pause,
    /// Also ends a hang of its disk, and failures of its reads.
    Resume,
    Partition,
    /// A partition that gives no errors.
    Silence,
    Noise,
    Reconnect,
    Takeover,
    /// To the second machine. Only rounds with automatic failover have any.
    Switchover,
    Snapshot,
    SlowDisk,
    HangDisk,
    FailReads,
    SkewClock,
    JumpClock,
    Grow,
    /// The ledger answers reads, and takes no appends until the network is mended.
    FillLedger,
    /// The node is cut off from all others and the ledger, without errors.
    Isolate,
    /// The clients rest until a lull or the round has ended.
    Rest,
    /// They rest, and nothing changes, for longer than a status may be wrong.
    Lull,

    Stop,
    /// The same, while its last batches reach nobody.
    StopUnheard,
    /// `rbc restart`, or a stop if that refuses. Only rounds with automatic failover have any.
    Reload,
    Reconfigure,

    Crash,
    /// At one of its next contacts with the outside, or those of its successor.
    CrashSoon,

    RollBack,
    RollBackInPart,
    /// Some of the superblocks, the journal, the tree and the data.
    RollBackRegions,
    Blank,
    Rot,
    /// Every page of the tree, and nothing else.
    RotTree,
    /// A power cut tears blocks that were being written.
    Tear,
    FailDisk,
    CloneDisk,
    SwapDisks,
    Duplicate,
    Vanish,

    Consent,
    /// The ledger is emptied or goes back, whatever still runs. Of Nimble only the store can, which
    /// excuses nothing. It then takes no appends, and is put back when the network is mended.
    LoseRecord,
    /// All goes back to the start of a round, as when a ledger is founded anew from an old store.
    Refound,

    /// Every node stops or crashes, and only then is the record lost. It ends a round.
    Disaster,
}

/// After this many milliseconds, a fault strikes the first machine. Some involve the second.
pub(crate) type Blow = (u64, Fault, [usize; 2]);

/// How bad a fault is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// It makes no node faulty, unless it keeps one out of a configuration.
    Harmless,
    Orderly,
    Honest,
    Tampering,
    Consent,
}

/// Each fault, with its class and how likely it is.
const FAULTS: [(Fault, Class, usize); 39] = [
    (Fault::Restart, Class::Harmless, 6),
    (Fault::Pause, Class::Harmless, 1),
    (Fault::Resume, Class::Harmless, 2),
    (Fault::Partition, Class::Harmless, 1),
    (Fault::Silence, Class::Harmless, 1),
    (Fault::Noise, Class::Harmless, 1),
    (Fault::Reconnect, Class::Harmless, 2),
    (Fault::Takeover, Class::Harmless, 1),
    (Fault::Snapshot, Class::Harmless, 1),
    (Fault::SlowDisk, Class::Harmless, 1),
    (Fault::HangDisk, Class::Harmless, 1),
    (Fault::FailReads, Class::Harmless, 1),
    (Fault::SkewClock, Class::Harmless, 1),
    (Fault::JumpClock, Class::Harmless, 1),
    (Fault::Grow, Class::Harmless, 1),
    (Fault::FillLedger, Class::Harmless, 1),
    (Fault::Isolate, Class::Harmless, 1),
    (Fault::Rest, Class::Harmless, 1),
    (Fault::Lull, Class::Harmless, 1),
    (Fault::Stop, Class::Orderly, 3),
    (Fault::StopUnheard, Class::Orderly, 3),
    (Fault::Reconfigure, Class::Orderly, 1),
    (Fault::Crash, Class::Honest, 3),
    (Fault::CrashSoon, Class::Honest, 3),
    (Fault::RollBack, Class::Tampering, 3),
    (Fault::RollBackInPart, Class::Tampering, 1),
    (Fault::RollBackRegions, Class::Tampering, 1),
    (Fault::Blank, Class::Tampering, 1),
    (Fault::Rot, Class::Tampering, 1),
    (Fault::RotTree, Class::Tampering, 1),
    (Fault::Tear, Class::Tampering, 1),
    (Fault::FailDisk, Class::Tampering, 1),
    (Fault::CloneDisk, Class::Tampering, 1),
    (Fault::SwapDisks, Class::Tampering, 1),
    (Fault::Duplicate, Class::Tampering, 1),
    (Fault::Vanish, Class::Tampering, 1),
    (Fault::Consent, Class::Consent, 3),
    (Fault::LoseRecord, Class::Consent, 1),
    (Fault::Refound, Class::Consent, 2),
];

/// 0 for a superblock, 1 for the journal, 2 for data and 3 for the tree.
fn region(address: u64) -> usize {
    let is_superblock =
        [0, LAYOUT.disk_blocks(SIZE) - 1, LAYOUT.disk_blocks(GROWN) - 1].contains(&address);
    [is_superblock, address <= LAYOUT.journal_blocks, block_at(address).is_some()]
        .iter()
        .position(|is| *is)
        .unwrap_or(3)
}

impl World {
    /// A round of faults: orderly, honest, on at most `f` machines, or without limits.
    pub(crate) fn plan(&mut self) -> Vec<Blow> {
        let mut victims = self.present();
        let (worst, most) = match self.rng.u8(..8) {
            0 => (Class::Orderly, victims.len()),
            1 | 2 => (Class::Honest, victims.len()),
            3 | 4 => (Class::Tampering, self.ledger.record().f.max(1)),
            5 => (Class::Tampering, victims.len()),
            _ => (Class::Consent, victims.len()),
        };
        self.rng.shuffle(&mut victims);
        victims.truncate(most);
        // Leaving some kinds out lets the others pile up.
        let odds = self.rng.u8(2..5);
        let allowed = FAULTS.into_iter().filter(|(fault, class, _)| {
            *class <= worst && (*fault == Fault::Restart || self.rng.u8(..odds) == 0)
        });
        let faults: Vec<_> = allowed.flat_map(|(fault, _, odds)| vec![fault; odds]).collect();

        let mut blows = Vec::new();
        for _ in 0..self.rng.usize(2..16) {
            let mut pause = self.rng.u64(..1500) >> self.rng.u8(..6);
            let fault = faults[self.rng.usize(..faults.len())];
            // Sometimes it strikes several at the same moment.
            for _ in 0..if self.rng.u8(..4) == 0 { victims.len() + 1 } else { 1 } {
                let machines = [(); 2].map(|()| victims[self.rng.usize(..victims.len())]);
                blows.push((std::mem::take(&mut pause), fault, machines));
                // A disk is easiest to get at while its machine is down.
                if matches!(fault, Fault::Stop | Fault::StopUnheard)
                    && worst >= Class::Tampering
                    && self.rng.bool()
                {
                    let spoil =
                        [Fault::RotTree, Fault::Rot, Fault::RollBackRegions][self.rng.usize(..3)];
                    blows.push((self.rng.u64(..200), spoil, machines));
                }
            }
        }
        for _ in 0..if self.failover { self.rng.u8(..3) } else { 0 } {
            let machines = [(); 2].map(|()| self.rng.usize(..self.machines.len()));
            let blow = (self.rng.u64(..500), Fault::Switchover, machines);
            blows.insert(self.rng.usize(..blows.len()), blow);
        }
        let stops = blows.iter_mut().filter(|(_, fault, _)| self.failover && *fault == Fault::Stop);
        stops.filter(|_| self.rng.bool()).for_each(|(_, fault, _)| *fault = Fault::Reload);
        if worst <= Class::Honest && self.rng.u8(..6) == 0 {
            blows.push((0, Fault::Disaster, [victims[0]; 2]));
        }
        blows
    }

    pub(crate) async fn attack(&mut self, blows: Vec<Blow>) -> Result<Harm, Failure> {
        let (mut harm, mut truth, mut has_rested) = (Harm::begin(self), Truth::default(), false);
        let mut excuses = Excuses::default();
        for (pause, fault, [nth, other]) in blows {
            truth.watch(self, Duration::from_millis(pause)).await?;
            tracing::info!("{fault:?} on {}", self.machines[nth].name);
            self.inflict(&mut harm, fault, nth, other).await;
            excuses.note(self, fault, [nth, other]);
            if fault == Fault::Lull {
                let is_first = !std::mem::replace(&mut has_rested, true);
                truth.watch(self, (LIMIT + Duration::from_secs(2)) * u32::from(is_first)).await?;
                self.seen.lock().is_resting = false;
            }
        }
        self.seen.lock().is_resting = false;
        harm.statuses_tested = truth.tested;
        excuses.check(self, &harm).map(|()| harm)
    }

    async fn inflict(&mut self, harm: &mut Harm, fault: Fault, nth: usize, other: usize) {
        let mut rng = self.rng.fork();
        let machine = &mut self.machines[nth];
        let (runtime, disk) = (machine.process.runtime.clone(), machine.process.disk.clone());
        let name = machine.name.clone();
        if matches!(
            fault,
            Fault::Stop | Fault::StopUnheard | Fault::Reload | Fault::Crash | Fault::CrashSoon
        ) {
            harm.struck.insert(name.clone());
            harm.crashed |= matches!(fault, Fault::Crash | Fault::CrashSoon);
        }
        // These can fool a primary about its successor, or the successor about it.
        self.seen.lock().may_read_stale |= matches!(
            fault,
            Fault::SkewClock | Fault::JumpClock | Fault::Duplicate | Fault::Refound
        ) || (fault == Fault::LoseRecord
            && self.nimble.is_none());
        match fault {
            Fault::Restart => (0..self.machines.len())
                .filter(|machine| *machine == nth || rng.bool())
                .for_each(|machine| self.restart(machine)),
            Fault::Pause => {
                runtime.set_paused(true);
                harm.hinder(&name, Cause::Pause);
            }
            Fault::Resume => {
                runtime.set_paused(false);
                disk.hang(false);
                disk.fail_one_read_in(0);
                disk.slow_by(Duration::ZERO);
                harm.relieve(|it| {
                    it.node == name && matches!(it.cause, Cause::Pause | Cause::Disk)
                });
            }
            Fault::Partition | Fault::Silence => {
                self.sever(harm, &name, fault == Fault::Silence, |_, _| rng.u8(..3) == 0);
            }
            Fault::Isolate => self.sever(harm, &name, true, |_, _| true),
            Fault::FillLedger => self.ledger.set_full(true),
            Fault::Rest | Fault::Lull => self.seen.lock().is_resting = true,
            Fault::Noise => {
                self.wires.lock().fault_odds = Some(4 << rng.u8(..6));
                self.machines.iter().for_each(|machine| harm.hinder(&machine.name, Cause::Network));
            }
            Fault::Reconnect => self.reconnect(harm),
            Fault::Switchover => self.switch_over(nth, self.machines[other].name.clone()),
            Fault::Takeover => {
                self.machines[rng.usize(..self.machines.len())].process.set_takeover(true);
                let started = &self.seen.lock().copies.newest;
                let absent = self.machines.iter().filter(|it| !started.contains_key(&it.name));
                absent.for_each(|machine| harm.hinder(&machine.name, Cause::Haste));
                harm.relieve(|it| it.cause == Cause::Haste);
            }
            Fault::Snapshot => machine.snapshots.push(disk.image()),
            Fault::SlowDisk | Fault::HangDisk | Fault::FailReads => {
                match fault {
                    Fault::SlowDisk => {
                        // The quicker ones are slow because requests queue.
                        let millis = rng.u64(2..50);
                        disk.slow_by(Duration::from_millis(millis));
                        disk.limit_to(if millis < 15 { 1 } else { 1024 });
                    }
                    Fault::HangDisk => disk.hang(true),
                    _ => disk.fail_one_read_in(1 << rng.u8(..3)),
                }
                harm.hinder(&name, Cause::Disk);
            }
            Fault::SkewClock => runtime.clock().set(Duration::ZERO, rng.u32(50..200)),
            Fault::JumpClock => {
                runtime.clock().set(Duration::from_millis(rng.u64(..100_000) >> rng.u8(..8)), 100);
                // Every call that is under way seems to have taken too long.
                self.machines.iter().for_each(|machine| harm.hinder(&machine.name, Cause::Clock));
                harm.relieve(|it| it.cause == Cause::Clock);
            }
            Fault::Grow => self.grow(),
            Fault::Stop => machine.process.stop(),
            Fault::Reload => machine.process.reload(),
            Fault::StopUnheard => {
                self.sever(harm, &name, false, |from, to| from == name && to != LEDGER_NAME);
                tokio::time::sleep(Duration::from_millis(rng.u64(..200))).await;
                self.machines[nth].process.stop();
                tokio::time::sleep(Duration::from_millis(700)).await;
                self.reconnect(harm);
            }
            Fault::Reconfigure => harm.struck.extend(self.reconfigure_at_random(&mut rng).await),
            Fault::Crash => runtime.kill(),
            Fault::CrashSoon => {
                self.restart(nth);
                self.machines[nth].process.runtime.kill_after(rng.u32(..200) >> rng.u8(..3));
            }
            Fault::Tear => {
                runtime.kill();
                harm.crashed = true;
                let mut torn = disk.torn(&mut rng);
                torn.retain(|_, _| rng.bool());
                disk.cut_power(&mut rng);
                self.tamper(harm, nth, disk.image().into_iter().chain(torn).collect());
            }
            Fault::FailDisk => {
                disk.fail_one_in(1 << rng.u8(..7));
                harm.damage(self, &name, None);
            }
            Fault::Duplicate if machine.twin.is_none() => {
                let old = rng.choice(&machine.snapshots).cloned().unwrap_or_default();
                let clone = SimDisk::new(self.disk_blocks);
                clone.restore(if rng.bool() { disk.image() } else { old });
                self.machines[nth].twin = Some(self.start(&name, clone));
                self.machines.iter().for_each(|machine| harm.hinder(&machine.name, Cause::Twin));
                harm.damage(self, &name, None);
            }
            Fault::Duplicate => {}
            Fault::Vanish => {
                machine.vanish();
                harm.crashed = true;
                harm.damage(self, &name, None);
            }
            Fault::Consent => {
                harm.was_hasty = true;
                let process =
                    machine.twin.as_ref().filter(|_| rng.bool()).unwrap_or(&machine.process);
                // The consent may then outlast the process that took it.
                drop(process.consent(Default::default(), false, rng.bool()));
            }
            Fault::LoseRecord => {
                let entries = self.older_entries(&mut rng, self.ledger.entries().len());
                if let Some(nimble) = &self.nimble {
                    nimble.roll_back(entries.last());
                    self.ledger.set_full(true);
                } else {
                    (harm.was_hasty, harm.lost_record) = (true, true);
                    self.ledger.restore(entries, true);
                }
            }
            Fault::Refound => {
                (harm.was_hasty, harm.lost_record) = (true, true);
                self.refound(&mut rng).await;
            }
            Fault::Disaster => self.disaster(harm, &mut rng).await,
            Fault::SwapDisks => {
                let images = [other, nth].map(|from| self.machines[from].process.disk.image());
                [nth, other]
                    .into_iter()
                    .zip(images)
                    .for_each(|(to, image)| self.tamper(harm, to, image));
            }
            Fault::CloneDisk => self.tamper(harm, nth, self.machines[other].process.disk.image()),
            Fault::Blank => self.tamper(harm, nth, Image::new()),
            Fault::RollBack
            | Fault::RollBackInPart
            | Fault::RollBackRegions
            | Fault::Rot
            | Fault::RotTree => {
                let old = rng.choice(&machine.snapshots).cloned().unwrap_or_default();
                self.tamper(harm, nth, spoil(fault, disk.image(), old, &mut rng));
            }
        }
    }

    fn tamper(&self, harm: &mut Harm, nth: usize, image: Image) {
        let machine = &self.machines[nth];
        harm.damage(self, &machine.name, Some([&machine.process.disk.image(), &image]));
        machine.process.disk.restore(image);
    }

    /// Severs the ways to and from `name` that `is_severed` picks.
    fn sever(
        &self,
        harm: &mut Harm,
        name: &str,
        is_silent: bool,
        mut is_severed: impl FnMut(&str, &str) -> bool,
    ) {
        let others = self.machines.iter().map(|machine| machine.name.as_str());
        for other in others.chain([LEDGER_NAME]).filter(|other| *other != name) {
            for (from, to) in
                [(name, other), (other, name)].into_iter().filter(|way| is_severed(way.0, way.1))
            {
                let wires = &mut *self.wires.lock();
                let ways = if is_silent { &mut wires.silences } else { &mut wires.severed };
                ways.insert((from.to_owned(), to.to_owned()));
                [from, to].iter().for_each(|end| harm.hinder(end, Cause::Network));
            }
        }
    }

    fn reconnect(&self, harm: &mut Harm) {
        let mut wires = self.wires.lock();
        wires.severed.clear();
        wires.silences.clear();
        wires.fault_odds = None;
        self.ledger.set_full(false);
        self.nimble.iter().for_each(Nimble::put_back_the_true_store);
        harm.relieve(|it| it.cause == Cause::Network);
    }

    /// None of the ledger's entries, or all but fewer than `most`.
    fn older_entries(&self, rng: &mut Rng, most: usize) -> Vec<Vec<u8>> {
        let mut entries = self.ledger.entries();
        let kept = if rng.bool() || most == 0 {
            0
        } else {
            entries.len() - (rng.usize(..most) >> rng.u8(..3))
        };
        entries.truncate(kept);
        // Only its operator could remove a seal that has come back.
        let is_sealed = |entry: &mut Vec<u8>| {
            matches!(parse(entry).and_then(|it| it.fate), Some(Fate::Sealed { .. }))
        };
        while entries.pop_if(is_sealed).is_some() {}
        entries
    }

    async fn refound(&mut self, rng: &mut Rng) {
        let (entries, images) = self.round_starts[rng.usize(..self.round_starts.len())].clone();
        for (nth, machine) in self.machines.iter_mut().enumerate() {
            machine
                .twin
                .iter()
                .chain([&machine.process])
                .for_each(|process| process.runtime.kill());
            machine.snapshots = vec![machine.process.disk.image()];
            images
                .get(nth)
                .into_iter()
                .for_each(|image| machine.process.disk.restore(image.clone()));
        }
        if let Some(nimble) = &self.nimble {
            nimble.found(entries.last()).await;
        }
        self.ledger.refound(entries);
        (0..self.machines.len()).for_each(|nth| self.restart(nth));
    }

    async fn disaster(&mut self, harm: &mut Harm, rng: &mut Rng) {
        self.end_faults(harm);
        let crashes = rng.bool();
        (harm.lost_record, harm.crashed) = (true, harm.crashed || crashes);
        if crashes {
            self.machines.iter().for_each(|machine| machine.process.runtime.kill());
        } else {
            self.stop_all().await;
        }
        // Appends may still be on their way.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let entries = match &self.nimble {
            // An older store would need a consent, so the operator creates another ledger.
            Some(nimble) => {
                nimble.found(None).await;
                Vec::new()
            }
            None => self.older_entries(rng, self.ledger.entries_with_these_nodes()),
        };
        self.ledger.restore(entries, false);
    }

    pub(crate) fn end_faults(&mut self, harm: &mut Harm) {
        self.reconnect(harm);
        harm.relieve(|_| true);
        // A twin does harm for as long as it lives, and may be the one that stays.
        let doubled = self.machines.iter().filter(|machine| machine.twin.is_some());
        doubled.for_each(|machine| harm.damage(self, &machine.name, None));
        for machine in &mut self.machines {
            if let Some(mut twin) = machine.twin.take() {
                if self.rng.bool() {
                    std::mem::swap(&mut twin, &mut machine.process);
                }
                twin.runtime.kill();
                // If the twin had replaced it, it would wait for the operator.
                machine.process.stop();
            }
            let process = &machine.process;
            process.runtime.defuse();
            process.runtime.set_paused(false);
            process.runtime.clock().set(Duration::ZERO, 100);
            process.disk.fail_one_in(0);
            process.disk.fail_one_read_in(0);
            process.disk.hang(false);
            process.disk.slow_by(Duration::ZERO);
            process.set_takeover(false);
        }
    }
}

/// What `fault` makes of `image`, given an `old` one.
fn spoil(fault: Fault, mut image: Image, old: Image, rng: &mut Rng) -> Image {
    match fault {
        Fault::RollBackInPart => {
            let odds = rng.u8(2..8);
            image.extend(old.into_iter().filter(|_| rng.u8(..odds) == 0));
        }
        Fault::RollBackRegions => {
            let is_old = [(); 4].map(|()| rng.u8(..3) == 0);
            image.retain(|address, _| !is_old[region(*address)]);
            image.extend(old.into_iter().filter(|(address, _)| is_old[region(*address)]));
        }
        Fault::Rot => {
            let (odds, spares_the_rest) = (rng.u8(3..30), rng.bool());
            for (address, block) in &mut image {
                if rng.u8(..odds) == 0 && !(spares_the_rest && region(*address) != 2) {
                    let mut bytes = block.to_vec();
                    bytes[rng.usize(..BLOCK) >> rng.u8(..6)] ^= 1;
                    *block = bytes.into();
                }
            }
        }
        Fault::RotTree => image.retain(|address, _| region(*address) != 3),
        _ => return old,
    }
    image
}
