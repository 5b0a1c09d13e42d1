//! Puts a node's parts together, and is their face to the program around it.

use std::sync::{Arc, Weak};

use rbc_crypto::Keys;
use rbc_recovery::{Intent, Member, Record, Written};
use rbc_snapshot::{Objects, Snapshot};
use rbc_store::{Store, StoreError};
use rbc_types::{Identity, Runtime, Signal};

use crate::ballot::Supervisor;
use crate::consent::Consents;
use crate::context::Context;
use crate::handover::{self, Handover};
use crate::peers::Peers;
use crate::primary::snapshot;
use crate::replica::Replica;
use crate::restart::{self, Restart};
use crate::scrubber::Scrubber;
use crate::service::Service;
use crate::status::Monitor;
use crate::{
    Fill, Network, Outage, Peer, Register, Settings, SnapshotOrder, SnapshotProgress, Status,
    Surroundings, Tenant, Terms, Timeouts, Volume, archive, growth, ledger, old_disks,
};

/// One process's part in a volume.
pub struct Node {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    scrubber: Arc<Scrubber>,
    supervisor: Arc<Supervisor>,
    monitor: Arc<Monitor>,
    handover: Arc<Handover>,
    service: Arc<Service>,
    /// A growth erases the new blocks, which another that overtook it could have put into use.
    growing: tokio::sync::Mutex<()>,
}

impl Node {
    /// Starts the node's tasks. `identity` must never have been used before.
    pub fn start(
        settings: Settings,
        identity: Identity,
        keys: Arc<Keys>,
        runtime: Arc<dyn Runtime>,
        store: Arc<Store>,
        register: Arc<Register>,
        network: Arc<dyn Network>,
    ) -> Arc<Self> {
        let mut parts = None;
        let service = Arc::new_cyclic(|service: &Weak<Service>| {
            let cx = Arc::new(Context {
                me: Member { name: settings.name.clone(), identity },
                timeouts: Timeouts::new(settings.timeout),
                peers: Peers::new(
                    settings.name.clone(),
                    service.clone(),
                    network,
                    register.clone(),
                ),
                changed: Signal::default(),
                flush_waits: Default::default(),
                sightings: Default::default(),
                settings,
                keys,
                runtime,
                store,
                register,
            });
            let replica = Replica::new(&cx);
            let scrubber = Scrubber::new(&cx, &replica);
            let supervisor = Supervisor::new(&cx, &replica, &scrubber);
            let monitor = Monitor::new(&cx, &replica, &scrubber, &supervisor);
            let handover = Handover::new(&cx, &replica);
            let service = Service::new(&cx, &replica, &scrubber, &supervisor, &monitor, &handover);
            parts = Some((cx, replica, scrubber, supervisor, monitor, handover));
            service
        });
        let (cx, replica, scrubber, supervisor, monitor, handover) =
            parts.expect("they have been made");
        replica.observe();
        cx.spawn(ledger::watch(cx.clone(), replica.clone()));
        cx.spawn(ledger::try_appends(cx.clone(), replica.clone()));
        cx.spawn(ledger::mend(cx.clone(), replica.clone()));
        cx.spawn(archive::keep(cx.clone(), replica.clone()));
        cx.spawn(old_disks::check(cx.clone()));
        cx.spawn(supervisor.clone().run());
        cx.spawn(scrubber.clone().run());
        cx.spawn(scrubber.clone().check_spots());
        cx.spawn(replica.clone().outlive_disk());
        cx.spawn(monitor.clone().log_disk_stalls());
        Arc::new(Self {
            cx,
            replica,
            scrubber,
            supervisor,
            monitor,
            handover,
            service,
            growing: ().into(),
        })
    }

    /// What other nodes call.
    pub fn service(&self) -> Arc<dyn Peer> {
        self.service.clone()
    }

    /// The device, while this node is the primary and it works.
    pub fn volume(&self) -> Option<Arc<Volume>> {
        self.replica.volume()
    }

    /// Waits until this node is the primary.
    pub async fn serving(&self) -> Arc<Volume> {
        self.cx.changed.wait_for(|| self.volume()).await
    }

    /// Waits until the record no longer lets this process run, and returns why. The caller must then
    /// [stop](Node::stop) it, and let go of the key.
    pub async fn dismissed(&self) -> String {
        self.cx.changed.wait_for(|| self.replica.dismissal()).await
    }

    /// Works out the status afresh, from the ledger and every node.
    pub async fn status(&self) -> Status {
        self.monitor.status().await
    }

    pub fn set_surroundings(&self, surroundings: Surroundings) {
        self.monitor.set_surroundings(surroundings);
    }

    /// Whether a tree comparison is overwriting this copy, or is about to.
    pub fn is_copying(&self) -> bool {
        self.replica.copying().is_some()
    }

    /// Makes this node try to become the primary, or stop trying.
    pub fn set_takeover(&self, wanted: bool) {
        self.supervisor.intend(Intent::Takeover, wanted && self.volume().is_none());
    }

    /// Names what has its devices, once. Until then it refuses a switchover.
    pub fn set_tenant(&self, tenant: Box<dyn Tenant>) {
        self.handover.tenant.set(tenant).ok();
    }

    /// Has the primary, whichever node that is, give its place to the node called `to`.
    pub async fn switch_over(&self, to: String) -> Result<(), String> {
        handover::request(&self.cx, to).await
    }

    /// How the primary's device is in use, if it answers and it is.
    pub async fn primary_user(&self) -> Option<String> {
        let primary = self.cx.peers.named(self.record().primary_name());
        self.cx.call(self.cx.timeouts.survey, primary.user()).await.ok()?
    }

    /// Whether it is the primary, and knows of itself that it has not been replaced (R17).
    pub fn is_sure_primary(&self) -> bool {
        self.volume().is_some_and(|volume| volume.may_read_at(self.cx.now()))
    }

    /// Scrubs now, without `scrub_rate`, and returns the number of blocks that remain damaged.
    pub async fn scrub(&self) -> Result<u64, StoreError> {
        self.scrubber.scrub_now().await
    }

    /// Grows the volume to `blocks`, or to what its smallest disk holds, and returns the new size.
    pub async fn grow(&self, blocks: Option<u64>) -> Result<u64, String> {
        let _turn = self.growing.lock().await;
        growth::grow(&self.cx, &self.replica, blocks).await
    }

    /// The newest record that it has seen.
    pub fn record(&self) -> Arc<Record> {
        self.cx.register.record()
    }

    /// Stores one instant of the volume in `objects`. Any thread may run it, and dropping it harms nothing else.
    pub async fn snapshot(
        &self,
        objects: Arc<dyn Objects>,
        order: SnapshotOrder,
        report: impl Fn(SnapshotProgress) + Send + Sync,
    ) -> Result<Snapshot, String> {
        snapshot::take(&self.cx, self.served()?, objects, order, report).await
    }

    /// Begins a restore or an import.
    pub async fn fill(&self) -> Result<Fill, String> {
        Fill::begin(&self.cx, self.served()?).await
    }

    /// Whether the authenticated tree says that no block holds data.
    pub async fn is_blank(&self) -> Result<bool, String> {
        Fill::is_blank(&self.cx, &*self.served()?).await
    }

    fn served(&self) -> Result<Arc<Volume>, &'static str> {
        self.volume().ok_or("this node does not serve the volume; see `rbc status`")
    }

    /// Looks at the ledger and at every disk. It changes nothing.
    pub async fn outage(&self, terms: &Terms) -> Result<Outage, String> {
        Consents::new(&self.cx, &self.replica, &self.supervisor).outage(terms).await
    }

    /// Carries out the consent, if `token` names what would be offered now.
    pub async fn accept_rollback(&self, terms: &Terms, token: &str) -> Result<Outage, String> {
        Consents::new(&self.cx, &self.replica, &self.supervisor).accept(terms, token).await
    }

    /// Fails if a new process of this node might not take its place at once.
    pub async fn begin_restart(&self) -> Result<Restart, String> {
        Restart::begin(&self.cx, &self.replica, &self.supervisor, self.status().await).await
    }

    /// Waits for the volume on which a device may go on whose `last` write a restart has flushed.
    /// It fails once there can be none.
    pub async fn sequel(&self, last: Written) -> Result<Arc<Volume>, String> {
        restart::sequel(&self.cx, &self.replica, last).await
    }

    /// Stops for good, and leaves a final mark so that the volume can reopen without this process.
    /// It needs neither the ledger nor any peer. An error means that the disk lacks its last writes.
    pub async fn stop(&self) -> Result<(), StoreError> {
        self.supervisor.await_activation().await;
        let stopped = self.replica.stop().await;
        old_disks::note_own(&self.cx).await;
        stopped
    }
}
