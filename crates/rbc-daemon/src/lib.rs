//! Drives a node on a real machine: threads, the disk, sockets, front ends and signals.

mod control;
mod disk;
mod error;
mod front_end;
mod holders;
mod http;
mod instance;
mod keys;
mod lent;
mod link;
mod metrics;
mod nbd_clients;
mod options;
pub mod request;
mod run;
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

pub use control::call;
pub use disk::{Engine, check_io_uring};
pub use error::StartError;
pub use options::Options;
pub use run::{raise_descriptor_limit, run, stop_signal};
pub use run_dir::RunDir;
pub use runtime::SystemRuntime;
pub use status::{Attestation, DaemonStatus, Exposed, Exposure, Inspection, word};
pub use trial::{try_device, try_disk};
pub use via::Via;
