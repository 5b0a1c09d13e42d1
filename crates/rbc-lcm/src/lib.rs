//! Lightweight Collective Memory (Brandenburger et al., DSN 2017).
//!
//! A [`Server`] runs an [`Application`] in trusted memory, and seals its state for a host that may
//! roll it back or run several copies. Each [`Client`] remembers the point in the history at which
//! it last saw the server, so a server that lacks that point is found out. This crate does no I/O.
//!
//! ```
//! use borsh::{BorshDeserialize, BorshSerialize};
//! use rbc_lcm::{Application, Error, Key, Server, found};
//!
//! #[derive(BorshSerialize, BorshDeserialize)]
//! struct Counter(u8);
//!
//! impl Application for Counter {
//!     fn execute(&mut self, _operation: &[u8]) -> Vec<u8> {
//!         self.0 += 1;
//!         vec![self.0]
//!     }
//! }
//!
//! let sealing = Key::random();
//! let (first_state, _admin, mut clients) = found(Counter(0), 1, &sealing)?;
//! let mut count = || {
//!     // The host brings back the first state every time.
//!     let mut server = Server::<Counter>::open(&sealing, &first_state)?;
//!     clients[0].invoke(b"count")?;
//!     let mut replies = server.process(clients[0].request(), |_state| Ok::<_, Error>(()))?;
//!     clients[0].complete(&replies.remove(0)?)
//! };
//! assert_eq!(count()?.result, [1]);
//! assert_eq!(count(), Err(Error::Forked));
//! # Ok::<_, Error>(())
//! ```
//!
//! `examples/kv` is a whole program, and `docs/reference/lcm.md` has the rules for using it.

#![warn(missing_docs)]

mod admin;
mod client;
mod error;
mod group;
mod key;
mod message;
mod server;

pub use admin::{Admin, found};
pub use client::{Client, Completed};
pub use error::Error;
pub use key::Key;
pub use server::{Application, Server};

/// The most clients in a group.
pub const MAX_CLIENTS: usize = 4096;
/// The largest operation that [`Client::invoke`] takes.
pub const MAX_OPERATION_BYTES: usize = 1 << 20;
