//! Drives a node on a real machine: threads, the disk, sockets, front ends and signals.

mod control;
mod daemon;
mod disk;
mod front_end;
mod holders;
mod keys;
mod run_dir;
mod runtime;
mod startup;

pub use control::{Attestation, DaemonStatus, Request, call};
pub use daemon::run;
pub use disk::Engine;
pub use front_end::Via;
pub use run_dir::RunDir;
pub use runtime::SystemRuntime;
pub use startup::{Options, StartError};
