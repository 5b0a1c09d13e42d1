//! Serves a block device as a FUSE file under a loop device, for kernels without ublk.

mod bytes;
mod device;
mod file;
mod program;
mod session;

pub use device::{LoopDevice, remove_leftovers};
pub use program::run_program;
