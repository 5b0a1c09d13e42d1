//! What a node is started with.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use rbc_attest::Attester;
use rbc_crypto::Keys;
use rbc_ledger::Ledger;
use rbc_node::Settings;
use rbc_transport::{KeyPin, PinnedKey};

use crate::disk::Engine;
use crate::hooks::Commands;
use crate::run_dir::RunDir;
use crate::status::Inspection;
use crate::via::Via;

/// The ledger is opened once there are keys, because they may be what admits the node to it.
type OpenLedger = dyn Fn(&Keys) -> Result<Arc<dyn Ledger>, String> + Send + Sync;

pub struct Options {
    /// What a restart runs.
    pub program: PathBuf,
    pub volume: String,
    /// The device's name in `/dev/rbc`.
    pub link: String,
    pub pin: KeyPin,
    /// Without one, the node waits until it is given the key, which takes an `attester`.
    pub key: Option<PinnedKey>,
    pub attester: Option<Arc<Attester>>,
    pub ledger: Box<OpenLedger>,
    /// Every way to the ledger leads to this machine, which the volume's other nodes are not on.
    pub is_beside_ledger: bool,
    /// `HOST:PORT` by node name, from the configuration.
    pub addresses: BTreeMap<String, String>,
    /// Where to listen, if not at this node's own address.
    pub listen: Option<String>,
    /// Where to serve metrics and health over HTTP.
    pub metrics: Option<String>,
    pub settings: Settings,
    pub store: rbc_store::Options,
    pub disk: PathBuf,
    pub engine: Engine,
    /// Claim a disk that holds something else.
    pub overwrite: bool,
    pub via: Via,
    pub commands: Commands,
    pub run_dir: RunDir,
    /// It is called every second, and may block.
    pub inspect: Arc<dyn Fn() -> Inspection + Send + Sync>,
}
