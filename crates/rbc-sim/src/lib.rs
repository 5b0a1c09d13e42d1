//! A deterministic simulator for rbc's own node, replication, recovery, store and Nimble code.
//!
//! Except in [`run_on_threads`], everything runs on one thread, on tokio's paused clock, and draws from one seed.
//! `docs/internals/testing.md` says what it inflicts and what it checks.

mod backups;
mod campaign;
mod chronicle;
mod copies;
mod harm;
mod history;
mod host;
mod ledger;
mod lineage;
mod marks;
mod moves;
mod network;
mod nimble;
mod objects;
mod operator;
#[cfg(test)]
mod pauses;
#[cfg(test)]
mod regressions;
#[cfg(test)]
mod repositories;
mod sectors;
mod succession;
#[cfg(test)]
mod successions;
mod threads;
mod truth;
mod workload;
mod world;

pub use campaign::{Failure, Summary, run_on_threads, run_seed};
pub use ledger::SimLedger;
pub use marks::watch;
pub use objects::SimObjects;
pub use truth::Ill;
