//! Everything that can refuse a start. The disk is written only after every check has passed.

use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::Keys;
use rbc_node::{Node, Register, RegisterError, Settings, Slot, Status};
use rbc_recovery::{NodeEntry, Record};
use rbc_store::{Contents, Layout, Store};
use rbc_transport::{Credentials, GrpcNetwork, KeyGiver, PinnedKey, ProcessKey};
use rbc_types::{BLOCK_BYTES, Backoff, Ballot, Digest, Disk, Runtime};

use crate::bequest::Bequest;
use crate::disk::{Engine, FileDisk, check_io_uring};
use crate::error::StartError;
use crate::keys::{Gate, await_key, offer_key};
use crate::options::Options;
use crate::runtime::SystemRuntime;
use crate::socket::bind;
use crate::via::Via;
use crate::wipe::Custody;

pub(crate) struct Started {
    pub(crate) node: Arc<Node>,
    pub(crate) key: PinnedKey,
    /// Where it listens.
    pub(crate) address: String,
}

/// Why a node has not started yet.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Wait {
    pub(crate) reason: String,
    is_for_ledger: bool,
    /// The ledger cannot prove that it is fresh.
    unproved: bool,
}

impl Wait {
    pub(crate) fn status(&self, node: &str) -> Status {
        Status {
            node: node.to_owned(),
            reason: Some(self.reason.clone()),
            ledger_error: self.is_for_ledger.then(|| self.reason.clone()),
            unproved: self.unproved,
            ..Status::default()
        }
    }
}

impl Default for Wait {
    fn default() -> Self {
        "this node is starting".to_owned().into()
    }
}

impl From<String> for Wait {
    fn from(reason: String) -> Self {
        Self { reason, is_for_ledger: false, unproved: false }
    }
}

/// Claims the disk, and refuses what can be refused before any wait.
pub(crate) async fn open_disk(options: &Options) -> Result<Arc<FileDisk>, StartError> {
    let disk = FileDisk::open(&options.disk, options.engine).await?;
    // `auto` may never need a device, and is settled when it does.
    if options.via != Via::Auto && !options.settings.keeps_device {
        options.via.resolve().map_err(StartError::FrontEnd)?;
    }
    Ok(Arc::new(disk))
}

/// Starts the node and its server. Without the key or the ledger it waits, and tells `waiting` why.
pub(crate) async fn start_node(
    options: &Options,
    disk: Arc<FileDisk>,
    process: &ProcessKey,
    custody: &Custody,
    waiting: impl Fn(Wait),
) -> Result<Started, StartError> {
    let system = SystemRuntime::current();
    let (runtime, name): (Arc<dyn Runtime>, _) = (system.clone(), &options.settings.name);
    let refuse = |reason: String| StartError::Disk(options.disk.clone(), reason);
    let layout = Layout { journal_blocks: options.store.journal_blocks };
    let key = match &options.key {
        Some(key) => key.clone(),
        None => await_key(options, process, |reason| waiting(reason.into())).await?,
    };
    let keys = key.keys.clone();
    custody.watch(&keys);

    // One that is too small for any volume is refused below, with the size that this one needs.
    let held = match check_size(&*disk, layout, None) {
        Ok(()) => rbc_store::checkpointed_ballot(&*disk, &keys).await,
        Err(_) => Ok(None),
    };
    let held = held.map_err(|error| refuse(error.to_string()))?;
    let register =
        Arc::new(open_register(options, &keys, &runtime, held.is_some(), &waiting).await?);
    waiting(Wait::default());
    let record = register.record();
    let address = own_address(options, &record, held.unwrap_or_default())?;
    for overruled in record.nodes.iter().filter_map(|node| node.overrules(&options.addresses)) {
        tracing::warn!("{overruled}");
    }
    check_size(&*disk, layout, record.blocks).map_err(refuse)?;
    check_contents(&*disk, &keys, options.overwrite).await.map_err(refuse)?;
    if record.primary_name() == name && !options.settings.keeps_device {
        options.via.resolve().map_err(StartError::FrontEnd)?;
    }
    let listener = bind(&address).await?;
    let credentials = Credentials::new(&keys, name, process)?;

    // Checkpoints and writes in place would otherwise hold up the stream to the backups.
    let beside = system.on_new_thread(&custody.threads, "rbc-store")?;
    let store = Store::open(disk, keys.clone(), beside, options.store).await;
    let store = store.map_err(|error| refuse(error.to_string()))?;
    let timeout = options.settings.timeout;
    let network =
        Arc::new(GrpcNetwork::new(credentials.clone(), options.addresses.clone(), timeout));
    if let Some(attester) = &options.attester {
        let gate = Gate {
            register: register.clone(),
            policy: Digest(attester.configuration),
            held: held.unwrap_or_default(),
            limit: timeout,
        };
        tokio::spawn(offer_key(KeyGiver::new(key.clone(), attester.clone()), options, gate));
    }
    let node = Node::start(
        Settings {
            policy: options.attester.as_ref().map(|it| Digest(it.configuration)),
            disk: options.disk.display().to_string(),
            predecessor: options.run_dir.succeed(credentials.identity),
            ..options.settings.clone()
        },
        credentials.identity,
        keys.clone(),
        runtime,
        store,
        register,
        network,
    );
    tokio::spawn(rbc_transport::serve(listener, credentials, node.service(), timeout));
    Ok(Started { node, key, address })
}

/// Fails unless a process with these `options` could take the place of the one that has left `bequest`.
pub async fn check_restart(options: Options, bequest: Bequest) -> Result<(), StartError> {
    bequest.terms.fixed.check(&options).map_err(StartError::Restart)?;
    let keys = options.key.as_ref().expect("a bequest has the key").keys.clone();
    let slot = slot(&options, &keys, &(SystemRuntime::current() as _))?;
    let (register, last) = (Register::open(slot).await?, &bequest.terms);
    if register.record().highest_ballot() < last.ballot {
        let old = "the ledger's record is older than the running node's; check `ledger` in the configuration";
        return Err(StartError::Restart(old.into()));
    }
    register.try_append(Duration::ZERO).await?;
    let address = own_address(&options, &register.record(), Ballot::default())?;
    // Each address of the last process will be free, once.
    let (mut freed, mut listeners) = (last.addresses.clone(), Vec::new());
    for address in options.metrics.iter().chain([&address]) {
        match freed.iter().position(|it| it == address) {
            Some(nth) => drop(freed.remove(nth)),
            None => listeners.push(bind(address).await?),
        }
    }
    if options.engine == Engine::IoUring {
        check_io_uring().map_err(|error| StartError::Disk(options.disk, error.to_string()))?;
    }
    Ok(())
}

fn slot(
    options: &Options,
    keys: &Arc<Keys>,
    runtime: &Arc<dyn Runtime>,
) -> Result<Slot, StartError> {
    let ledger = (options.ledger)(keys).map_err(StartError::LedgerSettings)?;
    Ok(Slot { ledger, label: options.volume.clone(), keys: keys.clone(), runtime: runtime.clone() })
}

/// A node whose disk `holds_volume` starts even if the record is lost, for `rbc recover` to use.
async fn open_register(
    options: &Options,
    keys: &Arc<Keys>,
    runtime: &Arc<dyn Runtime>,
    holds_volume: bool,
    waiting: impl Fn(Wait),
) -> Result<Register, StartError> {
    let slot = slot(options, keys, runtime)?;
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
    loop {
        match Register::open(slot.clone()).await {
            Err(error @ (RegisterError::Unavailable(_) | RegisterError::Unproved(_))) => {
                let unproved = matches!(error, RegisterError::Unproved(_));
                waiting(Wait { reason: error.to_string(), is_for_ledger: true, unproved });
            }
            Err(error) if error.is_loss() && holds_volume => {
                let Settings { name, nodes, .. } = &options.settings;
                let nodes = nodes.iter().chain((!nodes.contains(name)).then_some(name));
                tracing::error!(event = "record_lost", "{error}; see `rbc status`");
                return Ok(Register::without_record(slot, nodes.cloned().collect()));
            }
            opened => return Ok(opened?),
        }
        backoff.wait(&**runtime).await;
    }
}

/// A record that is older than the ballot `held` on the disk may be from before this node was added.
fn own_address(options: &Options, record: &Record, held: Ballot) -> Result<String, StartError> {
    let name = &options.settings.name;
    let unlisted = NodeEntry::named(name);
    let is_outdated = held > record.highest_ballot();
    let entry = record.nodes.iter().find(|node| node.name == *name);
    let Some(entry) = entry.or(is_outdated.then_some(&unlisted)) else {
        let names = record.nodes.iter().map(|node| node.name.clone());
        return Err(StartError::UnknownNode(name.clone(), names.collect()));
    };
    let address = options.listen.as_ref().or(entry.locate(&options.addresses));
    address.cloned().ok_or_else(|| StartError::NoAddress(name.clone()))
}

/// A volume has no size until its first primary has given it one.
pub(crate) fn check_size(
    disk: &dyn Disk,
    layout: Layout,
    blocks: Option<u64>,
) -> Result<(), String> {
    let (has, needs) = (
        disk.blocks().map_err(|error| error.to_string())?,
        layout.disk_blocks(blocks.unwrap_or(1)),
    );
    if has < needs {
        return Err(format!(
            "it is too small: it has {} bytes, and the volume needs {}; enlarge it",
            has * BLOCK_BYTES,
            needs * BLOCK_BYTES
        ));
    }
    Ok(())
}

pub(crate) async fn check_contents(
    disk: &dyn Disk,
    keys: &Keys,
    overwrite: bool,
) -> Result<(), String> {
    let holds = match rbc_store::inspect(disk, keys).await.map_err(|error| error.to_string())? {
        Contents::Blank | Contents::ThisVolume => return Ok(()),
        Contents::NewerFormat(version) => {
            return Err(format!("it has format version {version}, which needs a newer rbc"));
        }
        _ if overwrite => return Ok(()),
        Contents::OtherVolume(volume) => {
            format!("it is foreign: it belongs to another rbc volume ({volume})")
        }
        Contents::Foreign => {
            "it is foreign: it is not blank, and holds data that is not this volume's".to_owned()
        }
    };
    Err(format!("{holds}; to destroy that data, use --overwrite"))
}
