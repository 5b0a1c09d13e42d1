//! Real nodes called a, b and so on, on a [`Wire`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::{Keys, VolumeKey};
use rbc_node::{Node, Register, Settings, Slot};
use rbc_recovery::{Commit, Record};
use rbc_store::{Layout, Options, Store};
use rbc_testkit::{SimDisk, SimRuntime};
use rbc_types::{BLOCK, DeviceError, Identity, Plaintext, VolumeId, random};
use tokio::task::JoinHandle;

use crate::wire::{End, LEDGER, Wire, settle};

pub(crate) const SIZE: u64 = 64;
const LABEL: &str = "volume";
const OPTIONS: Options = Options { journal_blocks: 64, ..Options::DEFAULT };
/// So long that no script meets a timeout unless it waits for one.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Cast {
    pub(crate) wire: Arc<Wire>,
    pub(crate) disks: BTreeMap<char, SimDisk>,
    nodes: BTreeMap<char, (Arc<SimRuntime>, Arc<Node>)>,
    keys: Arc<Keys>,
    starts: u64,
}

pub(crate) fn blank_disk() -> SimDisk {
    SimDisk::new(Layout { journal_blocks: OPTIONS.journal_blocks }.disk_blocks(2 * SIZE))
}

impl Cast {
    /// A volume with `f = 1` that a serves.
    pub(crate) async fn new(names: &str, commit: Commit) -> Self {
        let nodes = names.chars().map(String::from).collect();
        let record = Record::new(VolumeId([1; 16]), Some(SIZE), 1, commit, nodes);
        let keys = Arc::new(VolumeKey::new([7; 32].into()).derive(record.volume));
        let (wire, disks, nodes) = Default::default();
        let mut cast = Self { wire, disks, nodes, keys, starts: 0 };
        let (ledger, keys) = (Arc::new(cast.wire.ledger.clone()), cast.keys.clone());
        let slot = Slot { ledger, label: LABEL.into(), keys, runtime: SimRuntime::new(0) };
        slot.create(&record).await.unwrap();
        for name in names.chars().rev() {
            cast.restart(name).await;
        }
        cast.serves('a').await;
        cast
    }

    /// Kills the node's process, and starts another on a blank disk.
    pub(crate) async fn restart(&mut self, name: char) {
        self.crash(name);
        self.start(name, name, blank_disk()).await;
    }

    pub(crate) fn crash(&mut self, name: char) {
        self.nodes.remove(&name).inspect(|(process, _)| process.kill());
        self.wire.nodes.lock().remove(&name);
    }

    /// Starts a process that calls itself `name`. A test, and the wire, know it as `at`.
    pub(crate) async fn start(&mut self, at: char, name: char, disk: SimDisk) {
        self.starts += 1;
        let (process, keys) = (SimRuntime::new(self.starts), self.keys.clone());
        let store =
            Store::open(disk.attach(&process), keys.clone(), process.clone(), OPTIONS).await;
        let end = Arc::new(End(self.wire.clone(), at, LEDGER));
        let (ledger, runtime) = (end.clone(), process.clone());
        let register =
            Register::open(Slot { ledger, label: LABEL.into(), keys: keys.clone(), runtime }).await;
        let settings = Settings {
            name: name.into(),
            nodes: Vec::new(),
            disk: name.into(),
            sector_size: Default::default(),
            predecessor: None,
            keeps_device: false,
            policy: None,
            timeout: TIMEOUT,
            block_on_backup_loss: false,
            failover: false,
            backlog_bytes: OPTIONS.buffer_bytes,
            scrub_interval: Duration::MAX,
            scrub_bytes_per_second: None,
            catch_up_bytes_per_second: None,
        };
        let (identity, register) = (Identity(random(&*process)), register.unwrap().into());
        let node =
            Node::start(settings, identity, keys, process.clone(), store.unwrap(), register, end);
        self.wire.nodes.lock().insert(at, node.service());
        self.disks.insert(at, disk);
        self.nodes.insert(at, (process, node));
    }

    pub(crate) fn node(&self, name: char) -> &Node {
        &self.nodes[&name].1
    }

    pub(crate) async fn serves(&self, name: char) {
        tokio::time::timeout(TIMEOUT * 10, self.node(name).serving())
            .await
            .expect("it never serves");
        settle().await;
    }

    /// Begins a write of `byte` to the first block, and lets it get as far as it can.
    pub(crate) async fn write(
        &self,
        name: char,
        byte: u8,
        fua: bool,
    ) -> JoinHandle<Result<(), DeviceError>> {
        let (volume, data) =
            (self.node(name).volume().unwrap(), Plaintext::copy_of(&[byte; BLOCK]));
        let write = tokio::spawn(async move { volume.write(0, data, fua).await });
        settle().await;
        write
    }

    pub(crate) async fn read(&self, name: char) -> u8 {
        self.node(name).volume().unwrap().read(0, BLOCK).await.unwrap().expose()[0]
    }
}
