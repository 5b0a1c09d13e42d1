//! The hostile host: picks faults, inflicts them, and keeps account of which promises still apply.

use std::collections::BTreeSet;
use std::time::Duration;

use rbc_types::BLOCK;

use crate::workload::{AREAS, SIZE};
use crate::world::{LAYOUT, LEDGER_HOST, World};
use crate::{Image, SimDisk};

/// What has been done since the volume was last whole.
#[derive(Debug, Default)]
pub(crate) struct Harm {
    /// The machines that crashed, stopped or had their disks changed.
    pub(crate) struck: BTreeSet<usize>,
    pub(crate) crashed: bool,
    /// Some disk was not honest, or the operator consented without waiting for every node.
    pub(crate) tampered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Restart,
    Pause,
    Resume,
    Partition,
    Noise,
    Reconnect,
    Takeover,
    Snapshot,
    SlowDisk,

    Stop,

    Crash,
    /// At one of its next contacts with the outside, or those of its successor.
    CrashSoon,

    RollBack,
    RollBackInPart,
    /// Some of the superblocks, the journal, the tree and the data.
    RollBackRegions,
    Blank,
    Rot,
    FailDisk,
    CloneDisk,
    SwapDisks,
    Duplicate,

    Consent,
}

/// After this many milliseconds, a fault strikes the first machine. Some involve the second.
pub(crate) type Blow = (u64, Fault, [usize; 2]);

/// How bad a fault is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// It makes no node faulty, unless one is left out of a configuration for it.
    Harmless,
    Orderly,
    Honest,
    Tampering,
    Consent,
}

/// Each fault, with its class and how likely it is.
const FAULTS: [(Fault, Class, usize); 22] = [
    (Fault::Restart, Class::Harmless, 4),
    (Fault::Pause, Class::Harmless, 1),
    (Fault::Resume, Class::Harmless, 1),
    (Fault::Partition, Class::Harmless, 1),
    (Fault::Noise, Class::Harmless, 1),
    (Fault::Reconnect, Class::Harmless, 1),
    (Fault::Takeover, Class::Harmless, 1),
    (Fault::Snapshot, Class::Harmless, 1),
    (Fault::SlowDisk, Class::Harmless, 1),
    (Fault::Stop, Class::Orderly, 2),
    (Fault::Crash, Class::Honest, 2),
    (Fault::CrashSoon, Class::Honest, 2),
    (Fault::RollBack, Class::Tampering, 2),
    (Fault::RollBackInPart, Class::Tampering, 1),
    (Fault::RollBackRegions, Class::Tampering, 1),
    (Fault::Blank, Class::Tampering, 1),
    (Fault::Rot, Class::Tampering, 1),
    (Fault::FailDisk, Class::Tampering, 1),
    (Fault::CloneDisk, Class::Tampering, 1),
    (Fault::SwapDisks, Class::Tampering, 1),
    (Fault::Duplicate, Class::Tampering, 1),
    (Fault::Consent, Class::Consent, 1),
];

/// 0 for a superblock, 1 for the journal, 2 for data and 3 for the tree.
fn region(address: u64) -> usize {
    let is_data = AREAS.into_iter().flatten().any(|block| LAYOUT.data(block) == address);
    let is_superblock = [0, LAYOUT.disk_blocks(SIZE) - 1].contains(&address);
    [is_superblock, address <= LAYOUT.journal_blocks, is_data]
        .iter()
        .position(|is| *is)
        .unwrap_or(3)
}

impl World {
    /// A round of faults: orderly, honest, on at most `f` machines, or without limits.
    pub(crate) fn plan(&mut self) -> Vec<Blow> {
        let mut victims: Vec<_> = (0..self.machines.len()).collect();
        let (worst, most) = match self.rng.u8(..7) {
            0 => (Class::Orderly, victims.len()),
            1 | 2 => (Class::Honest, victims.len()),
            3 | 4 => (Class::Tampering, self.ledger.record().f.max(1)),
            _ => (Class::Consent, victims.len()),
        };
        self.rng.shuffle(&mut victims);
        victims.truncate(most);
        let allowed = FAULTS.into_iter().filter(|(_, class, _)| *class <= worst);
        let mut faults: Vec<_> = allowed.flat_map(|(fault, _, odds)| vec![fault; odds]).collect();
        // Leaving some kinds out lets the others pile up.
        faults.retain(|fault| matches!(fault, Fault::Restart) || self.rng.u8(..3) > 0);

        let mut blows = Vec::new();
        for _ in 0..self.rng.usize(2..16) {
            let mut pause = self.rng.u64(..1500) >> self.rng.u8(..6);
            let fault = faults[self.rng.usize(..faults.len())];
            // Sometimes it strikes several at the same moment.
            for _ in 0..if self.rng.u8(..4) == 0 { victims.len() + 1 } else { 1 } {
                let machines = [(); 2].map(|()| victims[self.rng.usize(..victims.len())]);
                blows.push((std::mem::take(&mut pause), fault, machines));
            }
        }
        blows
    }

    pub(crate) async fn attack(&mut self, blows: Vec<Blow>) -> Harm {
        let mut harm = Harm::default();
        for (pause, fault, [nth, other]) in blows {
            if pause > 0 {
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            tracing::info!("{fault:?} on {}", self.machines[nth].name);
            harm.note(fault, nth, other);
            self.inflict(fault, nth, other);
        }
        harm
    }

    fn inflict(&mut self, fault: Fault, nth: usize, other: usize) {
        let mut rng = self.rng.fork();
        let other_disk = self.machines[other].process.disk.clone();
        let machine = &mut self.machines[nth];
        let (runtime, disk) = (machine.process.runtime.clone(), machine.process.disk.clone());
        let old = rng.choice(&machine.snapshots).cloned().unwrap_or_default();
        match fault {
            Fault::Restart => (0..self.machines.len())
                .filter(|machine| *machine == nth || rng.bool())
                .for_each(|machine| self.restart(machine)),
            Fault::Pause => runtime.set_paused(true),
            Fault::Resume => runtime.set_paused(false),
            Fault::Partition => {
                let name = machine.name.clone();
                let hosts = self.machines.iter().map(|machine| machine.name.as_str());
                for host in hosts.chain([LEDGER_HOST]) {
                    let ways = [(name.clone(), host.to_owned()), (host.to_owned(), name.clone())];
                    self.wires.lock().cuts.extend(ways.into_iter().filter(|_| rng.u8(..3) == 0));
                }
            }
            Fault::Noise => self.wires.lock().fault_odds = Some(4 << rng.u8(..6)),
            Fault::Reconnect => self.reconnect(),
            Fault::Takeover => {
                self.machines[rng.usize(..self.machines.len())].process.set_takeover(true)
            }
            Fault::Snapshot => machine.snapshots.push(disk.image()),
            Fault::SlowDisk => disk.slow_by(Duration::from_millis(rng.u64(2..50))),
            Fault::Stop => machine.process.stop(),
            Fault::Crash => runtime.kill(),
            Fault::CrashSoon => {
                self.restart(nth);
                self.machines[nth].process.runtime.kill_after(rng.u32(..200) >> rng.u8(..3));
            }
            Fault::RollBack => disk.restore(old),
            Fault::RollBackInPart => {
                let mut image = disk.image();
                let odds = rng.u8(2..8);
                image.extend(old.into_iter().filter(|_| rng.u8(..odds) == 0));
                disk.restore(image);
            }
            Fault::RollBackRegions => {
                let is_old = [(); 4].map(|()| rng.u8(..3) == 0);
                let mut image = disk.image();
                image.retain(|address, _| !is_old[region(*address)]);
                image.extend(old.into_iter().filter(|(address, _)| is_old[region(*address)]));
                disk.restore(image);
            }
            Fault::Blank => disk.restore(Image::new()),
            Fault::Rot => {
                let mut image = disk.image();
                let odds = rng.u8(3..30);
                for block in image.values_mut() {
                    if rng.u8(..odds) == 0 {
                        let mut bytes = block.to_vec();
                        bytes[rng.usize(..BLOCK) >> rng.u8(..6)] ^= 1;
                        *block = bytes.into();
                    }
                }
                disk.restore(image);
            }
            Fault::FailDisk => disk.fail_one_in(1 << rng.u8(..7)),
            Fault::CloneDisk => disk.restore(other_disk.image()),
            Fault::SwapDisks => {
                let image = disk.image();
                disk.restore(other_disk.image());
                other_disk.restore(image);
            }
            Fault::Duplicate if machine.twin.is_none() => {
                let (name, clone) = (machine.name.clone(), SimDisk::new(LAYOUT.disk_blocks(SIZE)));
                clone.restore(if rng.bool() { disk.image() } else { old });
                self.machines[nth].twin = Some(self.start(&name, clone));
            }
            Fault::Duplicate => {}
            Fault::Consent => drop(machine.process.consent()),
        }
    }

    pub(crate) fn reconnect(&self) {
        let mut wires = self.wires.lock();
        wires.cuts.clear();
        wires.fault_odds = None;
    }
}

impl Harm {
    fn note(&mut self, fault: Fault, nth: usize, other: usize) {
        let (_, class, _) = FAULTS.iter().find(|row| row.0 == fault).expect("each fault is listed");
        match class {
            Class::Harmless => return,
            Class::Orderly => {}
            Class::Honest => self.crashed = true,
            Class::Tampering | Class::Consent => self.tampered = true,
        }
        match fault {
            Fault::SwapDisks => self.struck.extend([nth, other]),
            Fault::Consent => self.struck.extend(0..rbc_recovery::MAX_NODES),
            _ => self.struck.extend([nth]),
        }
    }
}
