//! A repository of snapshots, in a store that is not trusted. `docs/internals/format.md` has the bytes.
//!
//! A snapshot is a *manifest*, which names a copy of the volume's Merkle tree. The tree's pages and
//! the blocks are *blobs* in *packs*, and snapshots share those that have not changed. Each attempt
//! at a snapshot is a *run*, with a number from the ledger, and writes packs under that number.
//!
//! The crate reaches the world only through [`Objects`] and [`rbc_types::Runtime`].

mod catalog;
mod changes;
mod envelope;
mod error;
mod goal;
mod manifest;
mod needs;
mod objects;
mod pack;
mod packer;
mod prune;
mod repository;
mod retention;
mod run;
mod spots;
mod tree;

pub use catalog::Catalog;
pub use changes::Change;
pub use error::SnapshotError;
pub use manifest::{Facts, Name, Snapshot};
pub use needs::Verifier;
pub use objects::{MAX_LISTED, Objects};
pub use prune::Pruned;
pub use repository::Repository;
pub use retention::Retention;
pub use run::{Plan, Run};
