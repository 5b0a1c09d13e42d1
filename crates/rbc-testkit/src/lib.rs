//! Simulated time, processes and disks. It needs only `rbc-types`, so any crate's tests can use it.

mod clock;
mod disk;
mod plaintext;
mod runtime;

pub use clock::Clock;
pub use disk::{Image, SimDisk};
pub use plaintext::{assert_no_plaintext, mark_as_plaintext};
pub use runtime::{SimRuntime, has_panicked, simulate};
