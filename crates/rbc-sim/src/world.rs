//! A volume's machines, with the processes that run on them.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fastrand::Rng;
use rbc_crypto::{Keys, VolumeKey};
use rbc_node::{Node, Register, Settings};
use rbc_recovery::{Commit, Record};
use rbc_store::{Layout, Options, Store};
use rbc_types::{BLOCK_BYTES, Identity, Mutex, Position, Runtime, VolumeId, random};

use crate::ledger::Remote;
use crate::network::{Route, Wires};
use crate::workload::{Observations, SIZE, use_devices};
use crate::{Image, SimDisk, SimLedger, SimRuntime};

/// Small enough that the journal wraps, and a checkpoint falls, every few flushes.
pub(crate) const LAYOUT: Layout = Layout { journal_blocks: 32 };
pub(crate) const LEDGER_HOST: &str = "ledger";
const LABEL: &str = "volume";
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) nodes: usize,
    pub(crate) f: usize,
    pub(crate) commit: Commit,
    pub(crate) block_on_backup_loss: bool,
}

pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) machines: Vec<Machine>,
    pub(crate) wires: Arc<Mutex<Wires>>,
    pub(crate) ledger: SimLedger,
    pub(crate) seen: Arc<Mutex<Observations>>,
    keys: Arc<Keys>,
    pub(crate) block_on_backup_loss: bool,
}

pub(crate) struct Machine {
    pub(crate) name: String,
    pub(crate) process: Process,
    /// A second process under the same name, on a clone of the disk.
    pub(crate) twin: Option<Process>,
    pub(crate) snapshots: Vec<Image>,
}

pub(crate) struct Process {
    pub(crate) runtime: Arc<SimRuntime>,
    pub(crate) disk: SimDisk,
    pub(crate) stopping: bool,
    node: Arc<OnceLock<Arc<Node>>>,
}

impl Shape {
    pub(crate) fn pick(rng: &mut Rng) -> Self {
        let (nodes, f) =
            [(1, 0), (2, 1), (2, 1), (2, 1), (3, 1), (3, 1), (3, 2), (4, 2)][rng.usize(..8)];
        let commit = [Commit::Disk, Commit::Disk, Commit::Memory, Commit::Ledger][rng.usize(..4)];
        Self { nodes, f, commit, block_on_backup_loss: rng.u8(..6) == 0 }
    }
}

impl World {
    /// A new volume, with every node started.
    pub(crate) async fn new(shape: Shape, mut rng: Rng) -> Self {
        tracing::info!("{shape:?}");
        let Shape { nodes, f, commit, block_on_backup_loss } = shape;
        let names: Vec<_> = ('a'..).take(nodes).map(String::from).collect();
        let record = Record::new(VolumeId([1; 16]), Some(SIZE), f, commit, names.clone());
        let mut world = Self {
            machines: Vec::new(),
            wires: Arc::new(Mutex::new(Wires::new(rng.u64(..)))),
            ledger: SimLedger::default(),
            seen: Arc::default(),
            keys: Arc::new(VolumeKey::new([7; 32].into()).derive(record.volume)),
            block_on_backup_loss,
            rng,
        };
        let created =
            Register::create(&world.ledger, LABEL, &world.keys, &*SimRuntime::new(0), &record)
                .await;
        created.expect("the ledger is new");
        for name in names {
            let process = world.start(&name, SimDisk::new(LAYOUT.disk_blocks(SIZE)));
            world.machines.push(Machine { name, process, twin: None, snapshots: Vec::new() });
        }
        world
    }

    /// Starts a process as node `name`. It ends if it cannot open its disk.
    pub(crate) fn start(&mut self, name: &str, disk: SimDisk) -> Process {
        let runtime = SimRuntime::new(self.rng.u64(..));
        let route = Route {
            wires: self.wires.clone(),
            process: runtime.clone(),
            from: name.to_owned(),
            to: LEDGER_HOST.to_owned(),
        };
        let buffer_bytes = BLOCK_BYTES << self.rng.u8(3..7);
        let options = Options {
            cache_bytes: BLOCK_BYTES << self.rng.u8(..5),
            buffer_bytes,
            journal_blocks: LAYOUT.journal_blocks,
        };
        let settings = Settings {
            name: name.to_owned(),
            nodes: Vec::new(),
            policy: None,
            timeout: TIMEOUT,
            block_on_backup_loss: self.block_on_backup_loss,
            backlog_bytes: buffer_bytes,
            scrub_bytes_per_second: self.rng.bool().then_some(200_000),
            catch_up_bytes_per_second: self.rng.bool().then_some(100_000),
        };
        let ledger = Arc::new(Remote(self.ledger.clone(), route.clone()));
        let process = Process { runtime, disk, stopping: false, node: Arc::default() };
        let (keys, seen, slot) = (self.keys.clone(), self.seen.clone(), process.node.clone());
        let (runtime, disk) = (process.runtime.clone(), process.disk.attach(&process.runtime));
        let life = async move {
            let register = loop {
                match Register::open(ledger.clone(), LABEL, keys.clone(), runtime.clone()).await {
                    Ok(register) => break Arc::new(register),
                    Err(_) => runtime.sleep(TIMEOUT / 10).await,
                }
            };
            let Ok(store) = Store::open(disk, keys.clone(), runtime.clone(), options).await else {
                return runtime.kill();
            };
            let (identity, network) = (Identity(random(&*runtime)), Arc::new(route.clone()));
            let Position { ballot, index, .. } = store.standing().head.position;
            let held = store.offer().map(|offer| offer.held.0);
            tracing::info!("starts at write {index} of ballot {ballot}, and holds {held:?}");
            let node =
                Node::start(settings, identity, keys, runtime.clone(), store, register, network);
            route.wires.lock().listen(&route.from, (runtime.clone(), node.service()));
            use_devices(slot.get_or_init(|| node).clone(), runtime, seen).await;
        };
        process.runtime.set_span(tracing::info_span!("node", "{name}"));
        process.runtime.spawn(Box::pin(life));
        process
    }

    /// Starts machine number `nth` again if its process has ended, mostly after a power cut.
    pub(crate) fn restart(&mut self, nth: usize) {
        let Machine { name, process, .. } = &self.machines[nth];
        if process.runtime.is_dead() {
            let (name, disk) = (name.clone(), process.disk.clone());
            if self.rng.u8(..4) > 0 {
                disk.cut_power(&mut self.rng);
            }
            self.machines[nth].process = self.start(&name, disk);
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.wires.lock().close();
        self.seen.lock().devices.clear();
    }
}

impl Process {
    /// Has the node do `work`, unless it has not started or dies first.
    pub(crate) fn ask<T: Send + 'static, F: Future<Output = T> + Send + 'static, W>(
        &self,
        work: W,
    ) -> impl Future<Output = Option<T>> + use<T, F, W>
    where
        W: FnOnce(Arc<Node>) -> F,
    {
        let running = self.node.get().map(|node| self.runtime.run(work(node.clone())));
        async move { running?.await }
    }

    pub(crate) fn set_takeover(&self, wanted: bool) {
        self.node.get().inspect(|node| node.set_takeover(wanted));
    }

    /// Does what `rbc recover` suggests. `None` unless there was a token.
    pub(crate) fn consent(&self) -> impl Future<Output = Option<Option<bool>>> + use<> {
        self.ask(|node| async move {
            let token = node.outage(&Default::default()).await.ok()?.token?;
            Some(node.accept_rollback(&Default::default(), &token).await.is_ok())
        })
    }

    /// Like SIGTERM.
    pub(crate) fn stop(&mut self) {
        if std::mem::replace(&mut self.stopping, true) {
            return;
        }
        let (node, runtime) = (self.node.clone(), self.runtime.clone());
        self.runtime.spawn(Box::pin(async move {
            if let Some(node) = node.get() {
                let stopped = node.stop().await;
                tracing::info!("has stopped: {stopped:?}");
            }
            runtime.kill();
        }));
    }
}
