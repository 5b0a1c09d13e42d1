//! Simulated time and disks, for running rbc's own code deterministically.
//!
//! Everything runs on one thread, on tokio's paused clock, and draws from one seed.

mod disk;
mod runtime;

pub use disk::{Image, SimDisk};
pub use runtime::{SimRuntime, simulate};
