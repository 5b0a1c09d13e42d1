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

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    // These make no node faulty, unless it is left out of a configuration for them.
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

/// Each round draws from a beginning of this list. Repeats make a fault more likely.
const FAULTS: [Fault; 29] = {
    use Fault::*;
    [
        Restart,
        Restart,
        Restart,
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
        Stop,
        Crash,
        Crash,
        CrashSoon,
        CrashSoon,
        RollBack,
        RollBack,
        RollBackInPart,
        RollBackRegions,
        Blank,
        Rot,
        FailDisk,
        CloneDisk,
        SwapDisks,
        Duplicate,
        Consent,
    ]
};
const ORDERLY: usize = 14;
const HONEST: usize = 18;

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
        let (kinds, most) = match self.rng.u8(..7) {
            0 => (ORDERLY, victims.len()),
            1 | 2 => (HONEST, victims.len()),
            3 | 4 => (FAULTS.len() - 1, self.ledger.record().f.max(1)),
            _ => (FAULTS.len(), victims.len()),
        };
        self.rng.shuffle(&mut victims);
        victims.truncate(most);
        // Leaving some kinds out lets the others pile up.
        let mut faults = FAULTS[..kinds].to_vec();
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
        use Fault::*;
        match fault {
            Restart | Pause | Resume | Partition | Noise | Reconnect | Takeover | Snapshot
            | SlowDisk => return,
            Stop => {}
            Crash | CrashSoon => self.crashed = true,
            RollBack | RollBackInPart | RollBackRegions | Blank | Rot | FailDisk | CloneDisk
            | Duplicate => {
                self.tampered = true;
            }
            SwapDisks => {
                self.tampered = true;
                self.struck.insert(other);
            }
            Consent => {
                self.tampered = true;
                self.struck.extend(0..rbc_recovery::MAX_NODES);
            }
        }
        self.struck.insert(nth);
    }
}
