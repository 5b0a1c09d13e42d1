//! One volume's node and device: start, serve a device whenever the node is the primary, and stop.

mod devices;
mod reservation;
mod restart;
pub(crate) mod tenancy;

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rbc_node::{Fill, Node, State, Surroundings, Tenant, VERSION, Volume};
use rbc_types::{Mutex, Runtime, Signal};
use tokio::runtime::Handle;
use tokio::sync::OwnedMutexGuard;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::bequest::{Fixed, Heritage};
use crate::error::StartError;
use crate::front_end::{FrontEnd, Site};
use crate::hooks::Hooks;
use crate::keys::attest;
use crate::lent::Lent;
use crate::options::Options;
use crate::request::Grown;
use crate::runtime::SystemRuntime;
use crate::socket::remove_dead_socket;
use crate::startup::{Started, Wait, open_disk, start_node};
use crate::status::{Attestation, DaemonStatus, Exposure, Inspection, word};
use crate::timed::Timings;
use crate::via::Via;
use crate::wipe::Custody;

/// From the start of a stop: until the kernel must have written back, and until the final mark must
/// be on the disk. With the last wait for the device, that makes the 70 s that service managers allow.
const WRITE_BACK_PATIENCE: Duration = Duration::from_secs(45);
const MARK_PATIENCE: Duration = Duration::from_secs(65);
/// The `--on-demote` command gets this much of the first.
const DEMOTE_PATIENCE: Duration = Duration::from_secs(30);
/// How long a stop waits for the kernel to let go of the device.
const FRONT_END_PATIENCE: Duration = Duration::from_secs(5);
const INSPECTION_INTERVAL: Duration = Duration::from_secs(1);
const WATCH_INTERVAL: Duration = Duration::from_secs(5);
/// Longer than a status takes, because `rbc attach` renews a takeover after each.
const TAKEOVER_LEASE: Duration = Duration::from_secs(4);
const FILLING: &str = "the volume is closed until it has been filled; run the `rbc import` or `rbc snapshot restore` to its end, without --more";

pub(crate) struct Instance {
    options: Options,
    fixed: Fixed,
    custody: Arc<Custody>,
    site: Arc<Site>,
    /// Requests are measured only if someone can ask.
    timings: Option<Timings>,
    started: OnceLock<Started>,
    hooks: Arc<Hooks>,
    /// Held by a fill, by a switchover, and while a device is created.
    gate: Arc<tokio::sync::Mutex<()>>,
    /// Held while a front end starts, stops or is looked at.
    front_end: Arc<tokio::sync::Mutex<Option<FrontEnd>>>,
    state: Mutex<InstanceState>,
    changed: Signal,
}

#[derive(Default)]
struct InstanceState {
    via: Via,
    /// While a takeover is wanted, the task that ends it.
    takeover: Option<JoinHandle<()>>,
    device: Option<PathBuf>,
    /// What that device serves.
    lent: Option<Arc<Lent>>,
    /// The thread for snapshots and fills, once there has been one.
    bulk_thread: Option<Handle>,
    device_error: Option<String>,
    /// Why it could make none.
    front_end_error: Option<String>,
    /// The size of a device that cannot grow.
    fixed_size: Option<u64>,
    inspection: Inspection,
    waiting: Wait,
    /// The state that was last seen, and since when.
    since: Option<(State, u64)>,
    has_attested: bool,
    /// A restart has left it a device, which neither works yet nor has been cleared away.
    is_succeeding: bool,
    /// Why that device is not to be waited for.
    abandoned: Option<String>,
    stopping: bool,
    stopped: Option<Result<(), String>>,
}

impl Instance {
    /// `options.run_dir` is canonical and locked. Call it inside a tokio runtime.
    pub(crate) fn new(
        options: Options,
        custody: Arc<Custody>,
        timings: Option<Timings>,
    ) -> io::Result<Arc<Self>> {
        let volume = Some((options.link.as_str(), options.pin.volume));
        let site = Site::new(volume, &options.run_dir, custody.threads.start_workers()?);
        let (via, inspection) = (options.via.clone(), (options.inspect)());
        let instance = Arc::new(Self {
            hooks: Hooks::new(options.commands.clone(), &options.volume, &options.settings.name),
            fixed: Fixed::of(&options),
            options,
            custody,
            site: Arc::new(site),
            timings,
            started: OnceLock::new(),
            gate: Arc::default(),
            front_end: Arc::default(),
            state: Mutex::new(InstanceState {
                front_end_error: via.check().err(),
                via,
                inspection,
                ..InstanceState::default()
            }),
            changed: Signal::default(),
        });
        tokio::spawn(instance.clone().keep_inspecting());
        tokio::spawn(instance.clone().keep_watching());
        Ok(instance)
    }

    /// Returns only if the node cannot start, or with the reason why it may no longer run.
    pub(crate) async fn start(
        self: &Arc<Self>,
        tenant: Box<dyn Tenant>,
        heritage: Option<Heritage>,
    ) -> Result<String, StartError> {
        if !self.options.settings.keeps_device {
            self.remove_leftovers().await;
        }
        let heir = heritage.map(|heritage| self.begin_as_heir(heritage));
        tokio::spawn(self.clone().serve_devices(heir));
        let waiting = |wait: Wait| {
            let before = std::mem::replace(&mut self.state.lock().waiting, wait.clone());
            if wait != before && wait != Wait::default() {
                tracing::warn!(event = "waiting", "waiting: {}", wait.reason);
            }
        };
        let started = {
            let disk = open_disk(&self.options).await?;
            let process = attest(&self.options, |reason| waiting(reason.into())).await?;
            self.state.lock().has_attested = true;
            start_node(&self.options, disk, &process, &self.custody, &waiting).await?
        };
        let node = &self.started.get_or_init(|| started).node;
        node.set_tenant(tenant);
        node.set_takeover(self.state.lock().takeover.is_some());
        if let Via::Nbd(path) = &self.options.via
            && !self.options.settings.keeps_device
        {
            remove_dead_socket(path).ok();
        }
        tracing::info!(
            "node {:?} of volume {:?} runs on {}",
            self.options.settings.name,
            self.options.volume,
            self.options.disk.display()
        );
        self.changed.notify();
        Ok(node.dismissed().await)
    }

    /// Removes the device of a volume that may be filled. There is none until the guard is dropped.
    pub(crate) async fn begin_fill(&self) -> Result<(Fill, OwnedMutexGuard<()>), String> {
        let fill = self.node()?.fill().await?;
        let gate = self.gate.clone().lock_owned().await;
        self.withdraw_device().await?;
        Ok((fill, gate))
    }

    /// Removes the device unless it is in use, although the volume goes on. The caller has the gate.
    async fn withdraw_device(&self) -> Result<(), String> {
        self.check_unused().await?;
        let lent = self.state.lock().lent.take();
        lent.inspect(|lent| lent.recall());
        self.state.lock().device = None;
        self.remove_device().await;
        self.changed.notify();
        Ok(())
    }

    /// Whether a load balancer should send clients here.
    pub(crate) fn is_serving(&self) -> bool {
        self.state.lock().device.is_some()
            && self.hooks.is_promoted()
            && self.started_node().is_some_and(|node| node.is_sure_primary())
    }

    pub(crate) fn bulk_thread(&self) -> io::Result<Handle> {
        let slot = &mut self.state.lock().bulk_thread;
        let started = slot.take().map_or_else(|| self.custody.threads.start("rbc-bulk".into()), Ok);
        Ok(slot.insert(started?).clone())
    }

    /// Of the last process.
    async fn remove_leftovers(&self) {
        self.options.run_dir.end_reservation();
        let site = self.site.clone();
        spawn_blocking(move || site.remove_leftovers()).await.ok();
    }

    async fn remove_device(&self) {
        // A restart that keeps the device never lets go of this.
        let mut slot = self.front_end.lock().await;
        self.options.run_dir.end_reservation();
        if let Some(front_end) = slot.take()
            && let Err(error) = self.site.stop(front_end).await
        {
            tracing::warn!("cannot remove the device: {error}");
        }
    }

    pub(crate) async fn stop(self: &Arc<Self>) -> Result<(), StartError> {
        self.state.lock().stopping = true;
        let was_succeeding = self.state.lock().is_succeeding;
        self.abandon_device("the node is stopping".into()).await;
        let kept = match was_succeeding && self.state.lock().device.is_none() {
            true => Err("the stop came in the middle of a restart".to_owned()),
            false => Ok(()),
        };
        let Some(node) = self.started_node() else { return kept.map_err(StartError::WriteBack) };
        tracing::info!("stopping");
        let (began, volume) = (Instant::now(), node.volume());
        self.hooks.end_promotions();
        if timeout(DEMOTE_PATIENCE, self.hooks.demote()).await.is_err() {
            tracing::warn!("the stop does not wait any longer for --on-demote");
        }
        let written_back = match &volume {
            Some(volume) => self.write_back(volume, began + WRITE_BACK_PATIENCE).await,
            None => Ok(()),
        };
        // Removing the device may flush. If that hangs, stopping the node fails the flush.
        let instance = self.clone();
        let mut removal = std::pin::pin!(futures::FutureExt::fuse(tokio::spawn(async move {
            instance.remove_device().await
        })));
        let removed =
            written_back.is_ok() && timeout(FRONT_END_PATIENCE, &mut removal).await.is_ok();
        let stopped = timeout_at(began + MARK_PATIENCE, node.stop()).await;
        if !removed {
            timeout(FRONT_END_PATIENCE, removal).await.ok();
        }
        match stopped {
            Ok(Ok(())) => tracing::info!("stopped in order"),
            Ok(Err(error)) if volume.is_some() => return Err(StartError::Stop(error.to_string())),
            // The other nodes already do without this disk.
            Ok(Err(error)) => {
                tracing::warn!("stopped, but the disk lacks its last writes: {error}")
            }
            Err(_) => {
                return Err(StartError::Stop(format!(
                    "{} does not answer",
                    self.options.disk.display()
                )));
            }
        }
        kept.and(written_back).map_err(StartError::WriteBack)
    }

    async fn write_back(&self, volume: &Volume, deadline: Instant) -> Result<(), String> {
        let flushed = timeout_at(deadline, self.on_front_end(FrontEnd::write_back)).await;
        let outcome = match flushed {
            Err(_) => Err(format!("that took over {} s", WRITE_BACK_PATIENCE.as_secs())),
            Ok(None) => Ok(()),
            Ok(Some(Err(error))) => Err(error.to_string()),
            // The kernel does not report the writes that failed.
            Ok(Some(Ok(()))) => volume.failure().map_or(Ok(()), Err),
        };
        outcome.inspect_err(|why| {
            tracing::error!(
                event = "write_back_failed",
                "the kernel has not written back its cache: {why}"
            );
        })
    }

    /// On another thread, because it reads files.
    async fn keep_inspecting(self: Arc<Self>) {
        let mut logged = Vec::new();
        loop {
            let exposures = self.state.lock().inspection.exposures.clone();
            for Exposure { what, detail } in exposures.iter().filter(|it| !logged.contains(*it)) {
                tracing::warn!(
                    event = "exposed",
                    "the {} is in the host's reach: {detail}",
                    word(what)
                );
            }
            logged = exposures;
            self.tell_node();
            sleep(INSPECTION_INTERVAL).await;
            let inspect = self.options.inspect.clone();
            // With ublk the check makes an io_uring, and a device that works needs none.
            let via =
                Some(self.state.lock()).filter(|it| it.device.is_none()).map(|it| it.via.clone());
            let look = move || (inspect(), via.and_then(|via| via.check().err()));
            if let Ok(looked) = spawn_blocking(look).await {
                let mut state = self.state.lock();
                (state.inspection, state.front_end_error) = looked;
            }
        }
    }

    /// So that a status can say since when, although nobody has asked meanwhile.
    async fn keep_watching(self: Arc<Self>) {
        loop {
            let is_settled = self.status().await.node.state == State::Protected;
            sleep(if is_settled { WATCH_INTERVAL } else { INSPECTION_INTERVAL }).await;
        }
    }

    /// Gives the node what other nodes should show too.
    fn tell_node(&self) {
        let state = self.state.lock();
        let exposed =
            BTreeSet::from_iter(state.inspection.exposures.iter().map(|it| word(it.what)));
        let surroundings = Surroundings {
            exposed: Vec::from_iter(exposed),
            device_error: state.device_error.clone(),
            front_end_error: state.front_end_error.clone(),
            disk_error: state.inspection.disk_error.clone(),
        };
        self.started_node().inspect(|node| node.set_surroundings(surroundings));
    }

    fn started_node(&self) -> Option<&Arc<Node>> {
        self.started.get().map(|started| &started.node)
    }

    /// The node, or why there is none yet.
    pub(crate) fn node(&self) -> Result<&Arc<Node>, String> {
        let waiting = || format!("the node is waiting: {}", self.state.lock().waiting.reason);
        self.started_node().ok_or_else(waiting)
    }

    pub(crate) async fn grow(&self, blocks: Option<u64>) -> Result<Grown, String> {
        let blocks = self.node()?.grow(blocks).await?;
        match self.on_front_end(FrontEnd::resize).await.unwrap_or(Ok(false)) {
            Ok(is_shown) => Ok(Grown(blocks, is_shown)),
            Err(error) => Err(format!("the volume has grown, but its device has not: {error}")),
        }
    }

    pub(crate) fn attach(
        self: &Arc<Self>,
        takeover: bool,
        via: Option<String>,
    ) -> Result<(), String> {
        if let Some(via) = via.filter(|_| self.state.lock().device.is_none()) {
            let via: Via = via.parse()?;
            if via != self.state.lock().via {
                via.resolve()?;
                self.state.lock().via = via;
            }
        }
        self.state.lock().device_error = None;
        self.changed.notify();
        if takeover {
            // Better to refuse now than to fence the old primary and then have no device.
            let via = self.state.lock().via.clone();
            if self.state.lock().device.is_none() && !matches!(via, Via::Nbd(_)) {
                via.resolve()?;
            }
            self.set_takeover(true);
        }
        Ok(())
    }

    pub(crate) fn set_takeover(self: &Arc<Self>, wanted: bool) {
        let instance = self.clone();
        let lapse = wanted.then(|| {
            tokio::spawn(async move {
                sleep(TAKEOVER_LEASE).await;
                instance.set_takeover(false);
            })
        });
        if let Some(earlier) = std::mem::replace(&mut self.state.lock().takeover, lapse) {
            earlier.abort();
        }
        self.started_node().inspect(|node| node.set_takeover(wanted));
    }

    async fn check_unused(&self) -> Result<(), String> {
        // A client that has just left, or udev's look at a new device, is gone in a moment.
        for attempt in (0..10).rev() {
            match self.user().await {
                Some(user) if attempt == 0 => return Err(user),
                Some(_) => sleep(Duration::from_millis(50)).await,
                None => break,
            }
        }
        Ok(())
    }

    pub(crate) async fn detach(&self) -> Result<(), String> {
        self.succeeded().await;
        self.check_unused().await?;
        self.state.lock().stopping = true;
        self.changed.notify();
        self.changed.wait_for(|| self.state.lock().stopped.clone()).await
    }

    /// Ends once a `detach` wants the node stopped.
    pub(crate) async fn detached(&self) {
        self.changed.wait_until(|| self.is_stopping()).await;
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.state.lock().stopping
    }

    /// Gives each `detach` its answer.
    pub(crate) fn end_with(&self, outcome: &Result<(), StartError>) {
        self.state.lock().stopped = Some(outcome.as_ref().copied().map_err(ToString::to_string));
        self.changed.notify();
    }

    async fn on_front_end<T: Send + 'static>(&self, work: fn(&FrontEnd) -> T) -> Option<T> {
        let front_end = self.front_end.clone().lock_owned().await;
        spawn_blocking(move || front_end.as_ref().map(work)).await.ok()?
    }

    /// The node's status, amended by what it cannot see: the device, and what else runs here.
    pub(crate) async fn status(&self) -> DaemonStatus {
        self.tell_node();
        let mut node = match self.started_node() {
            Some(node) => node.status().await,
            None => self.state.lock().waiting.status(&self.options.settings.name),
        };
        let is_primary = self.started_node().is_some_and(|node| node.volume().is_some());
        let mut state = self.state.lock();
        let device_error = state.device_error.clone().filter(|_| is_primary);
        if is_primary && state.device.is_none() && node.state != State::Failed {
            node.state = State::Waiting;
            let usual = if node.filling { FILLING } else { "the device is being created" };
            node.reason = device_error.clone().or_else(|| Some(usual.into()));
        }
        let Inspection { exposures, mut restart_for, .. } = state.inspection.clone();
        if self.options.is_beside_ledger && node.safe_to_stop {
            let why = "the ledger runs on this machine too, so the volume would wait until it is back. No data would be lost";
            (node.safe_to_stop, node.stop_reason) = (false, Some(why.into()));
        }
        let own = exposures.iter().map(|exposure| word(exposure.what));
        let exposed = node.nodes.iter().flat_map(|it| it.exposed.clone()).chain(own).collect();
        if state.device.is_some() && state.fixed_size.is_some_and(|size| Some(size) < node.size) {
            restart_for.push("size".into());
        }
        state.since.take_if(|(before, _)| *before != node.state);
        let (_, since) = *state.since.get_or_insert((node.state, SystemRuntime::current().date()));
        let mut status = DaemonStatus {
            since: Some(since),
            timeout_seconds: self.options.settings.timeout.as_secs_f64(),
            volume: self.options.volume.clone(),
            id: Some(self.options.pin.volume),
            version: VERSION.to_owned(),
            exposed,
            exposures,
            restart_for,
            pid: std::process::id(),
            disk: self.options.disk.clone(),
            device: state.device.clone().filter(|_| is_primary),
            device_error,
            hook_errors: self.hooks.errors(),
            awaits_fill: is_primary && node.filling,
            ready: false,
            attestation: match &self.options.attester {
                None => Attestation::None,
                Some(_) if !state.has_attested => Attestation::Pending,
                Some(attester) if attester.is_hardware() => Attestation::Hardware,
                Some(_) => Attestation::TestRoot,
            },
            node,
        };
        status.ready = status.has_copy_and_device() && status.node.has_sound_ledger();
        status
    }
}
