//! Ledgers that the host cannot roll back, after Nimble (Angel et al., OSDI 2023).
//!
//! An application keeps its state, or a hash of it, in a ledger through a [`Client`], which trusts
//! only the instance's identity. A [`Coordinator`] does the work for it, between an untrusted backend
//! and the endorsers, and returns their signatures as [`Receipt`]s.
//!
//! ```no_run
//! # use std::sync::Arc;
//! # use rbc_nimble::{Client, Coordinator, GrpcNetwork};
//! # async fn run(identity: [u8; 32], secret: [u8; 32]) -> Result<(), rbc_ledger::LedgerError> {
//! let backend = Arc::new(rbc_ledger::FileLedger::new("/var/lib/store".into()));
//! let coordinator = Coordinator::new(identity, backend, Arc::new(GrpcNetwork::default()));
//! let client = Client::new(identity, &secret, Arc::new(coordinator));
//!
//! let (index, state) = client.read("attempts").await?.unwrap_or((0, vec![0]));
//! client.update("attempts", &[state[0] + 1], index + 1).await?;
//! # Ok(()) }
//! ```
//!
//! `examples/counter.rs` is a whole program, and `docs/internals/nimble.md` has the protocol.

#![warn(missing_docs)]

mod claims;
mod client;
mod coordinator;
mod evidence;
mod founding;
mod grpc;
mod handover;
mod messages;
mod panel;
mod receipt;
mod runtime;
mod seat;
mod stored;

pub use client::Client;
pub use coordinator::{Coordinator, Service};
pub use evidence::Evidence;
pub use founding::{Salvage, found};
pub use grpc::{GrpcNetwork, serve};
pub use messages::{Answer, Failure, Held, Request};
pub use panel::{Candidate, Network, Panel, Recruits};
pub use receipt::{Latest, Receipt};
pub use seat::Seat;
pub use stored::{Roster, Stored, Tag};

#[allow(unreachable_pub)]
mod proto {
    tonic::include_proto!("rbc.nimble.v1");
}

type Result<T, E = rbc_ledger::LedgerError> = std::result::Result<T, E>;
