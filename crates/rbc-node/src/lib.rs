//! One node: it carries out the rules of `rbc-replication` and `rbc-recovery` on a store.
//!
//! It has no socket, clock, thread or random source of its own. The daemon and the simulator each
//! supply a [`rbc_types::Runtime`], a disk, a ledger and a [`Network`].
//!
//! A node's own tasks share one thread, and rely on it. Front ends call its [`Volume`] from theirs.
//! Locks are taken in the order replica, volume, window, store.

mod archive;
mod ballot;
mod consent;
mod context;
mod entry;
mod flush_waits;
mod growth;
mod handover;
mod ledger;
mod node;
mod old_disks;
mod peer;
mod peers;
mod primary;
mod register;
mod relocation;
mod replica;
mod restart;
mod scrubber;
mod sectors;
mod service;
mod slot;
mod status;
mod timeouts;

pub use archive::{Chronicle, SEGMENT_PREFIX};
pub use consent::outage::{DiskState, Founding, Outage, Terms};
pub use context::Settings;
pub use flush_waits::FlushWaitSeconds;
pub use handover::{Tenant, Vacancy};
pub use node::Node;
pub use old_disks::Sighting;
pub use peer::{CatchUp, Condition, Consent, Frame, Network, Peer, PeerError, Probed, WireBatch};
pub use primary::fill::Fill;
pub use primary::snapshot::{SnapshotOrder, SnapshotProgress};
pub use primary::volume::Volume;
pub use register::{Register, RegisterError};
pub use relocation::{MoveError, relocate};
pub use restart::Restart;
pub use sectors::with_sectors;
pub use slot::Slot;
pub use status::Surroundings;
pub use status::shown::{CatchUpStatus, NodeStatus, Role, State, Status};
pub use timeouts::Timeouts;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release whose nodes do not say which they are.
pub const FIRST_VERSION: &str = "0.1.0";
