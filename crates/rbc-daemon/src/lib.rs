//! Drives a node on a real machine: threads, the disk, sockets, front ends and signals.

mod control;
mod daemon;
mod disk;
mod front_end;
mod holders;
mod http;
mod keys;
mod lent;
mod link;
mod metrics;
mod nbd_clients;
mod run_dir;
mod runtime;
mod socket;
mod startup;
mod status;
mod systemd;
mod timed;
mod trial;
mod via;
mod wipe;
mod write_back;

pub use control::{Request, call};
pub use daemon::run;
pub use disk::{Engine, check_io_uring};
pub use run_dir::RunDir;
pub use runtime::SystemRuntime;
pub use startup::{Options, StartError};
pub use status::{Attestation, DaemonStatus, Exposed, Exposure, Inspection, word};
pub use trial::{try_device, try_disk};
pub use via::Via;
