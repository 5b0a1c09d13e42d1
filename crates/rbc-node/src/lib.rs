//! One node: a store, the primary's data path and ballots, joined.
//!
//! It has no socket, clock, thread or random source of its own. The daemon and the simulator each
//! supply a [`rbc_types::Runtime`], a disk, a ledger and a [`Network`].

mod assess;
mod ballot;
mod catch_up;
mod consent;
mod departure;
mod entry;
mod error_log;
mod follow;
mod founding;
mod join;
mod lease;
mod ledger;
mod link;
mod node;
mod operator;
mod outage;
mod patrol;
mod peer;
mod register;
mod scrubber;
mod service;
mod source;
mod stall;
mod status;
mod stopping;
mod supervisor;
mod verdict;
mod volume;

pub use node::{Node, Settings, Surroundings};
pub use outage::{DiskState, Founding, Outage, Terms};
pub use peer::{
    Ack, Audit, CatchUp, Condition, Consent, Frame, Network, Peer, PeerError, Prepare, Probed,
    Reconfigure, WireBatch,
};
pub use register::{Register, RegisterError};
pub use status::{CatchUpStatus, NodeStatus, Role, State, Status};
pub use volume::Volume;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release whose nodes do not say which they are.
pub const FIRST_VERSION: &str = "0.1.0";
