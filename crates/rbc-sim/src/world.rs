//! A volume's machines, with the processes that run on them.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fastrand::Rng;
use futures::future::OptionFuture;
use rbc_crypto::{Keys, VolumeKey};
use rbc_ledger::Ledger;
use rbc_node::{Node, Register, Settings, Slot, Terms};
use rbc_recovery::{Commit, Record};
use rbc_store::{Layout, Options, Store};
use rbc_testkit::{Image, SimDisk, SimRuntime};
use rbc_types::{BLOCK_BYTES, Identity, Mutex, Position, Runtime, SectorSize, VolumeId, random};

use crate::SimLedger;
use crate::backups::Backups;
use crate::copies::Running;
use crate::ledger::Remote;
use crate::lineage::Grant;
use crate::network::{Route, Wires};
use crate::nimble::Nimble;
use crate::succession::{Clients, bequeath};
use crate::threads::Threads;
use crate::workload::{Client, Observations, SIZE, use_devices};

/// Small enough that the journal wraps, and a checkpoint falls, every few flushes.
pub(crate) const LAYOUT: Layout = Layout { journal_blocks: 32 };
pub(crate) const LEDGER_NAME: &str = "ledger";
pub(crate) const LABEL: &str = "volume";
pub(crate) const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) nodes: usize,
    pub(crate) f: usize,
    pub(crate) commit: Commit,
    pub(crate) block_on_backup_loss: bool,
    pub(crate) on_nimble: bool,
    pub(crate) sector_size: SectorSize,
    pub(crate) takes_snapshots: bool,
    /// It goes to another ledger after each round.
    pub(crate) moves: bool,
    /// Backups replace a dead primary, and the operator has switchovers to hand.
    pub(crate) failover: bool,
}

pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) machines: Vec<Machine>,
    pub(crate) wires: Arc<Mutex<Wires>>,
    pub(crate) ledger: SimLedger,
    /// If there is one, nodes and the operator reach `ledger` only through it.
    pub(crate) nimble: Option<Nimble>,
    pub(crate) seen: Arc<Mutex<Observations>>,
    pub(crate) grants: Arc<Mutex<Vec<Grant>>>,
    /// The ledger's entries and every disk, as each round began.
    pub(crate) round_starts: Vec<(Vec<Vec<u8>>, Vec<Image>)>,
    pub(crate) disk_blocks: u64,
    pub(crate) keys: Arc<Keys>,
    threads: Threads,
    pub(crate) block_on_backup_loss: bool,
    pub(crate) moves: bool,
    pub(crate) failover: bool,
}

pub(crate) struct Machine {
    pub(crate) name: String,
    pub(crate) process: Process,
    /// A second process under the same name, on a clone of the disk.
    pub(crate) twin: Option<Process>,
    pub(crate) snapshots: Vec<Image>,
    /// It never starts again.
    pub(crate) is_gone: bool,
}

pub(crate) struct Process {
    pub(crate) runtime: Arc<SimRuntime>,
    pub(crate) disk: SimDisk,
    pub(crate) stopping: bool,
    node: Arc<OnceLock<(Arc<Node>, Identity)>>,
    seen: Arc<Mutex<Observations>>,
    grants: Arc<Mutex<Vec<Grant>>>,
}

impl Shape {
    pub(crate) const PAIR: Self = Self {
        nodes: 2,
        f: 1,
        commit: Commit::Disk,
        block_on_backup_loss: false,
        on_nimble: false,
        sector_size: SectorSize::Block,
        takes_snapshots: false,
        moves: false,
        failover: false,
    };

    pub(crate) fn pick(rng: &mut Rng) -> Self {
        let shapes = [(1, 0), (2, 1), (2, 1), (2, 1), (3, 1), (3, 1), (3, 2), (4, 1), (4, 2)];
        let (nodes, f) = shapes[rng.usize(..shapes.len())];
        let commit = [Commit::Disk, Commit::Disk, Commit::Memory, Commit::Ledger][rng.usize(..4)];
        Self { nodes, f, commit, block_on_backup_loss: rng.u8(..6) == 0, ..Self::PAIR }
    }
}

impl World {
    /// A new volume, with every node started.
    pub(crate) async fn new(shape: Shape, mut rng: Rng, threads: Threads) -> Self {
        tracing::info!("{shape:?}");
        let Shape { nodes, f, commit, block_on_backup_loss, on_nimble, .. } = shape;
        let names: Vec<_> = ('a'..).take(nodes).map(String::from).collect();
        let mut record = Record::new(VolumeId([1; 16]), Some(SIZE), f, commit, names.clone());
        record.set_sector_size(shape.sector_size);
        let mut world = Self {
            machines: Vec::new(),
            wires: Arc::new(Mutex::new(Wires::new(rng.u64(..)))),
            ledger: SimLedger::default(),
            nimble: None,
            seen: Arc::default(),
            keys: Arc::new(VolumeKey::new([7; 32].into()).derive(record.volume)),
            grants: Arc::default(),
            round_starts: Vec::new(),
            disk_blocks: LAYOUT.disk_blocks(SIZE),
            block_on_backup_loss,
            moves: shape.moves && !on_nimble,
            failover: shape.failover,
            threads,
            rng,
        };
        world.seen.lock().copies.ledger = world.ledger.clone();
        world.seen.lock().heavy_requests = if world.rng.u8(..20) == 0 { 3 } else { 0 };
        if on_nimble {
            world.nimble = Some(Nimble::new(world.ledger.clone()).await);
        }
        world.slot(None).create(&record).await.expect("the ledger is new");
        world.seen.lock().sector_size = shape.sector_size;
        world.seen.lock().backups = shape
            .takes_snapshots
            .then(|| Backups::start(world.keys.clone(), world.ledger.clone(), world.rng.fork()));
        names.into_iter().for_each(|name| world.add_machine(name));
        world
    }

    /// The volume's record, for a process that has this `route` to the ledger, or else for the operator.
    pub(crate) fn slot(&self, route: Option<Route>) -> Slot {
        let runtime = route.as_ref().map_or_else(|| SimRuntime::new(0), |it| it.process.clone());
        let ledger: Arc<dyn Ledger> = match (&self.nimble, route) {
            (Some(nimble), route) => nimble.client(&self.keys, route),
            (None, Some(route)) => Arc::new(Remote(self.ledger.clone(), route, self.ledger.home())),
            (None, None) => Arc::new(self.ledger.clone()),
        };
        Slot { ledger, label: LABEL.into(), keys: self.keys.clone(), runtime }
    }

    pub(crate) fn add_machine(&mut self, name: String) {
        let process = self.start(&name, SimDisk::new(self.disk_blocks));
        self.machines.push(Machine {
            name,
            process,
            twin: None,
            snapshots: Vec::new(),
            is_gone: false,
        });
    }

    /// The machines that are nodes of the volume, and have not gone.
    pub(crate) fn present(&self) -> Vec<usize> {
        let record = self.ledger.record();
        let is_present = |machine: &Machine| !machine.is_gone && record.has_node(&machine.name);
        (0..self.machines.len()).filter(|nth| is_present(&self.machines[*nth])).collect()
    }

    pub(crate) fn working_device(&self) -> Option<Client> {
        let works =
            |client: &Client| !client.process.is_dead() && client.volume.failure().is_none();
        self.seen.lock().devices.iter().map(|(client, _)| client).rfind(|it| works(it)).cloned()
    }

    /// Starts a process as node `name`. It ends if it cannot open its disk.
    pub(crate) fn start(&mut self, name: &str, disk: SimDisk) -> Process {
        let runtime = SimRuntime::new(self.rng.u64(..)).on(self.threads.node());
        let route = Route {
            wires: self.wires.clone(),
            process: runtime.clone(),
            from: name.to_owned(),
            to: LEDGER_NAME.to_owned(),
        };
        let buffer_bytes = BLOCK_BYTES << self.rng.u8(3..7);
        let options = Options {
            cache_bytes: BLOCK_BYTES << self.rng.u8(..5),
            buffer_bytes,
            journal_blocks: LAYOUT.journal_blocks,
        };
        // Its configuration names the first nodes, and has been brought up to date.
        let listed = [self.ledger.log()[0].record.clone(), self.ledger.last_taken()];
        let listed = listed.into_iter().flat_map(|record| record.nodes).map(|node| node.name);
        let nodes = Vec::from_iter(BTreeSet::from_iter(listed.chain([name.to_owned()])));
        let settings = Settings {
            name: name.to_owned(),
            nodes,
            disk: format!("of {name}"),
            sector_size: self.seen.lock().sector_size,
            predecessor: None,
            keeps_device: false,
            policy: None,
            timeout: TIMEOUT,
            block_on_backup_loss: self.block_on_backup_loss,
            failover: self.failover,
            backlog_bytes: buffer_bytes,
            scrub_interval: TIMEOUT * [3, 1000][self.rng.usize(..2)],
            scrub_bytes_per_second: self.rng.bool().then_some(200_000),
            catch_up_bytes_per_second: self.rng.bool().then_some(100_000),
        };
        let record = self.slot(Some(route.clone()));
        let (seen, grants, threads) =
            (self.seen.clone(), self.grants.clone(), self.threads.clone());
        let process =
            Process { runtime, disk, stopping: false, node: Arc::default(), seen, grants };
        let (keys, seen, slot) = (self.keys.clone(), self.seen.clone(), process.node.clone());
        let (runtime, disk) = (process.runtime.clone(), process.disk.attach(&process.runtime));
        let life = async move {
            let register = loop {
                match Register::open(record.clone()).await {
                    Ok(register) => break Arc::new(register),
                    Err(error) if error.is_loss() => {
                        break Arc::new(Register::without_record(record, settings.nodes.clone()));
                    }
                    Err(_) => runtime.sleep(TIMEOUT / 10).await,
                }
            };
            let Ok(store) =
                Store::open(disk, keys.clone(), runtime.on(threads.store()), options).await
            else {
                return runtime.kill();
            };
            let (identity, network) = (Identity(random(&*runtime)), Arc::new(route.clone()));
            let Position { ballot, index, .. } = store.standing().head.position;
            let held = store.offer().map(|offer| offer.held.0);
            tracing::info!("starts at write {index} of ballot {ballot}, and holds {held:?}");
            let node = Node::start(
                settings,
                identity,
                keys,
                runtime.clone(),
                store.clone(),
                register,
                network,
            );
            node.set_tenant(Box::new(Clients(seen.clone(), identity)));
            let running = Running {
                name: route.from.clone(),
                runtime: runtime.clone(),
                node: node.clone(),
                store,
                has_stopped: false,
            };
            seen.lock().copies.processes.insert(identity, running);
            seen.lock().copies.newest.insert(route.from.clone(), identity);
            route.wires.lock().listen(&route.from, (runtime.clone(), node.service()));
            use_devices(slot.get_or_init(|| (node, identity)).0.clone(), runtime, threads, seen)
                .await;
        };
        process.runtime.set_span(tracing::info_span!("node", "{name}"));
        process.runtime.spawn(Box::pin(life));
        process
    }

    /// Starts machine number `nth` again if its process has ended, mostly after a power cut.
    pub(crate) fn restart(&mut self, nth: usize) {
        let Machine { name, process, is_gone, .. } = &self.machines[nth];
        if process.runtime.is_dead() && !is_gone {
            process.runtime.await_quiet();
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
        let backups = self.seen.lock().backups.take();
        backups.inspect(|backups| backups.end());
        self.machines.iter_mut().for_each(Machine::vanish);
        self.machines.iter().for_each(|machine| machine.process.runtime.await_quiet());
        *self.seen.lock() = Observations::default();
    }
}

impl Machine {
    pub(crate) fn vanish(&mut self) {
        self.twin.take().iter().chain([&self.process]).for_each(|process| process.runtime.kill());
        self.is_gone = true;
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
        let running = self.node.get().map(|(node, _)| self.runtime.run(work(node.clone())));
        async move { running?.await }
    }

    pub(crate) fn set_takeover(&self, wanted: bool) {
        self.node.get().inspect(|(node, _)| node.set_takeover(wanted));
    }

    /// Does what `rbc recover` suggests, and with `then_crash` kills the chosen node at once. The
    /// answer is whether there was anything to consent to.
    pub(crate) fn consent(
        &self,
        terms: Terms,
        is_harmless: bool,
        then_crash: bool,
    ) -> impl Future<Output = Option<bool>> + use<> {
        let (seen, grants) = (self.seen.clone(), self.grants.clone());
        self.ask(move |node| async move {
            let outage =
                node.outage(&terms).await.inspect_err(|refusal| tracing::info!("{refusal}"));
            let Ok(outage) = outage else { return true };
            let Some(token) = &outage.token else {
                return outage.reason.is_none() || outage.chosen.is_some();
            };
            let is_chosen =
                |it: &&Running| Some(&it.name) == outage.chosen.as_ref() && !it.runtime.is_dead();
            let chosen = Vec::from_iter(
                seen.lock()
                    .copies
                    .processes
                    .values()
                    .filter(is_chosen)
                    .map(|it| it.runtime.clone()),
            );
            tracing::info!("consents to {outage:?}");
            if outage.blocks_at_stake.is_none() {
                let outage = outage.founding.is_none().then_some(outage.ballot);
                grants.lock().push(Grant { outage, chosen: chosen.clone(), is_harmless });
            }
            let accepted = node.accept_rollback(&terms, token).await;
            chosen
                .iter()
                .filter(|_| then_crash && accepted.is_ok())
                .for_each(|process| process.kill());
            true
        })
    }

    /// Like SIGTERM.
    pub(crate) fn stop(&mut self) {
        self.end(false);
    }

    /// The same as the first half of a restart.
    pub(crate) fn reload(&mut self) {
        self.end(true);
    }

    fn end(&mut self, is_restart: bool) {
        if std::mem::replace(&mut self.stopping, true) {
            return;
        }
        let (node, runtime, seen) = (self.node.clone(), self.runtime.clone(), self.seen.clone());
        self.runtime.spawn(Box::pin(async move {
            if let Some(running @ (node, identity)) = node.get() {
                let restart =
                    OptionFuture::from(is_restart.then(|| bequeath(running, &seen))).await;
                // A refusal holds nothing up.
                let _restart =
                    restart.and_then(|it| it.inspect_err(|why| tracing::info!("{why}")).ok());
                let stopped = node.stop().await;
                tracing::info!("has stopped: {stopped:?}");
                seen.lock()
                    .copies
                    .processes
                    .entry(*identity)
                    .and_modify(|it| it.has_stopped = stopped.is_ok());
            }
            runtime.kill();
        }));
    }
}
