//! One node's copy of a volume, on a disk that it does not trust.
//!
//! The copy is a Merkle tree of leaves as of the last checkpoint, plus an overlay in memory of
//! the leaves written since, which the journal can rebuild. `docs/internals/format.md` has the layout and
//! the crash argument. The store reaches the world only through [`rbc_types::Disk`],
//! [`rbc_types::Runtime`] and [`Source`].
//!
//! [`Store`] delegates to tasks and jobs, which are functions over a shared `Core`. That has the
//! one lock around the `State`, whose parts are `Leaves`, `Journal`, `WriteBack` and `Damage`.
//! Their reads and writes reach the disk through the `Scheduler`.

mod absent;
mod audit;
mod checkpoint;
mod contents;
mod copy;
mod core;
mod damage;
mod error;
mod flaws;
mod hold;
mod holes;
mod integrity;
mod joint_reads;
mod journal;
mod journal_record;
mod journal_writer;
mod lanes;
mod latencies;
mod layout;
mod leaves;
mod overlay;
mod page_cache;
mod placement;
mod placer;
mod read;
mod replay;
mod salvage;
mod scheduler;
mod scrub;
mod sealed;
mod serve;
mod shared;
mod signals;
mod slot_hints;
mod source;
mod sources;
mod spill;
mod spot_check;
mod state;
mod store;
mod superblock;
mod torn;
mod tree;
mod urgent;
mod watched;
mod write_back;

pub use contents::{Contents, inspect};
pub use error::StoreError;
pub use journal_record::Sequence;
pub use layout::{FANOUT, Layout, PageId};
pub use source::{PageRequest, Source, Unreachable};
pub use state::{Duty, Health};
pub use store::{Options, Store};
pub use superblock::{MAX_MARKS, checkpointed_ballot};
pub use tree::{hash_of as page_hash, is_stored};
pub use urgent::Urgent;
