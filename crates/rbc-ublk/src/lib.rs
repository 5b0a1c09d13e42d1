//! Serves a block device as `/dev/ublkbN`, with a queue and a thread for each core.

mod device;
mod keeper;
mod queue;
mod run_dir;
mod running;

pub use device::{KeptUblk, Server, UblkDevice, is_available, remove_leftovers, stop_leftovers};
pub use keeper::{Keeper, keep};
