//! How writes are ordered and replicated, and what a flush waits for.
//!
//! These are plain state machines, without locks or I/O. `rbc-node` brings the time and makes the calls.
//!
//! **A write** waits until the [`Leader`] [admits](Leader::admits) it. [`Leader::push`] gives it the
//! next index and puts it into the open batch, and it completes. [`Leader::cut`] signs that batch and
//! keeps it in the [`Window`]. From there a [`Flow`] sends it to each backup, as far as the backup's
//! [`Grant`] gives credit. On every node a [`ConflictTree`] then orders the writes to the disk that overlap.
//!
//! **A flush** (PREFLUSH) cuts the open batch, even an empty one. A FUA write does so right after its
//! push. Either completes when [`Leader::barrier`] is [`Barrier::Passed`] for the end of that batch.
//! Three things move a barrier: the primary's disk, [`Leader::acknowledge`] and [`Leader::note_anchor`].
//!
//! **A ballot** of the primary's own [pauses](Leader::pause) its leader, and ends with a new one.

mod barrier;
mod conflict;
mod credit;
mod leader;
mod quorum;
mod sequencer;
#[cfg(test)]
mod tests;
mod window;

pub use barrier::{Barrier, Flush, FlushRule};
pub use conflict::{ConflictTree, Ticket};
pub use credit::{Ack, Flow, Grant};
pub use leader::{Leader, Review};
pub use quorum::{Dropout, Quorum};
pub use sequencer::{MAX_EXTENT_BLOCKS, Sequencer};
pub use window::Window;
