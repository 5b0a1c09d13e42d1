//! One node's copy of a volume, on a disk that it does not trust.
//!
//! The copy is a Merkle tree of leaves as of the last checkpoint, plus an overlay in memory of
//! the leaves written since, which the journal can rebuild. `docs/format.md` has the layout and
//! the crash argument. The store reaches the world only through [`rbc_types::Disk`],
//! [`rbc_types::Runtime`] and [`Source`].
//!
//! [`Store`] delegates to tasks and jobs, which are functions over a shared `Core`. That has the
//! one lock around the `State`, whose parts are `Leaves`, `Journal`, `WriteBack` and `Damage`.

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
mod journal;
mod journal_record;
mod journal_writer;
mod lanes;
mod layout;
mod leaves;
mod overlay;
mod page_cache;
mod placer;
mod read;
mod replay;
mod salvage;
mod scrub;
mod serve;
mod signals;
mod source;
mod sources;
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
pub use layout::{Layout, PageId};
pub use source::{PageRequest, Source, Unreachable};
pub use state::Health;
pub use store::{Options, Store};
pub use superblock::{MAX_MARKS, checkpointed_ballot};
pub use urgent::Urgent;
