//! One node's copy of a volume, on a disk that it does not trust.
//!
//! The copy is a Merkle tree of leaves as of the last checkpoint, plus an overlay in memory of
//! the leaves written since, which the journal can rebuild. `docs/format.md` has the layout and
//! the crash argument. The store reaches the world only through [`rbc_types::Disk`],
//! [`rbc_types::Runtime`] and [`Source`].

mod absent;
mod audit;
mod checkpoint;
mod contents;
mod copy;
mod flaws;
mod integrity;
mod journal;
mod journal_writer;
mod layout;
mod overlay;
mod page_cache;
mod placer;
mod read;
mod replay;
mod salvage;
mod scrub;
mod serve;
mod source;
mod spot_check;
mod store;
mod superblock;
mod tree;
mod urgent;
mod watched;
mod write_back;

pub use contents::{Contents, inspect};
pub use layout::{Layout, PageId};
pub use source::{PageRequest, Source, Unreachable};
pub use store::{Health, Options, Sequence, Store, StoreError};
pub use superblock::{MAX_MARKS, checkpointed_ballot};
pub use urgent::Urgent;
