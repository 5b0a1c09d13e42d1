//! The bookkeeping of replication: who has which write, and what a flush waits for.
//!
//! These are plain state machines. The caller brings the time and does the I/O.

mod conflict;
mod quorum;
mod sequencer;
mod window;

pub use conflict::{ConflictTree, Ticket};
pub use quorum::{Loss, Quorum};
pub use sequencer::{MAX_EXTENT_BLOCKS, Sequencer};
pub use window::Window;
