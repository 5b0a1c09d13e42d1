//! Serves a block device as `/dev/ublkbN`, with a queue and a thread for each core.

mod device;
mod queue;
mod run_dir;
mod running;

pub use device::{UblkDevice, is_available, remove_leftovers};
