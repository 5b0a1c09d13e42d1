//! The rollback-proof register that ballots are matched in, and its back ends.

#![warn(missing_docs)]

#[cfg(feature = "bucket")]
mod bucket;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(feature = "etcd")]
mod etcd_cluster;
mod file;
mod line;

use async_trait::async_trait;

#[cfg(feature = "bucket")]
pub use bucket::BucketLedger;
#[cfg(feature = "etcd")]
pub use etcd::{Compaction, EtcdLedger, EtcdOptions};
#[cfg(feature = "etcd")]
pub use etcd_cluster::{EtcdLogin, EtcdTls};
pub use file::FileLedger;
pub use line::{LONGEST_PATIENCE, Line};

/// The largest entry that every back end takes.
pub const MAX_ENTRY_BYTES: usize = 1 << 20;
/// The largest that a [`Backend`] takes, which leaves room to wrap such an entry.
const MAX_STORED_BYTES: usize = MAX_ENTRY_BYTES + (64 << 10);
/// The most labels that a remote back end lists.
#[cfg(any(feature = "bucket", feature = "etcd"))]
const MAX_LABELS: usize = 1 << 22;

/// Linearizable, durable registers, one for each label. Entries are opaque and count from 1.
///
/// A label is a valid file name.
#[async_trait]
pub trait Ledger: Send + Sync + 'static {
    /// Starts a label with its first entry, or fails with `Conflict` if it exists.
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError>;

    /// Adds entry number `index`, if the latest is the one before. Otherwise fails with `Conflict`.
    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError>;

    /// The same, but only on top of `previous`. A backend that was emptied or restored gives an index
    /// out twice, and an append from its former life must not land in the new one. A back end that
    /// cannot go back needs no more than the index.
    async fn append_after(
        &self,
        label: &str,
        _previous: &[u8],
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        self.append(label, entry, index).await
    }

    /// The latest entry and its index. A back end that signs its answers covers the fresh `nonce`.
    async fn read_latest(
        &self,
        label: &str,
        nonce: [u8; 16],
    ) -> Result<(u64, Vec<u8>), LedgerError>;

    /// Fails if an append to `label` would now be turned away, as by a full or read-only backend that
    /// still answers reads. It changes no label.
    async fn try_append(&self, label: &str) -> Result<(), LedgerError>;

    /// Repairs what earlier calls have found broken, where that needs no operator. Call it now and then.
    async fn mend(&self) {}

    /// What changes when the ledger is founded anew, if anything shows that.
    fn identity(&self) -> Option<[u8; 32]> {
        None
    }

    /// What an operator should mend, although calls still work.
    fn warning(&self) -> Option<String> {
        None
    }
}

/// A back end that keeps the entries itself, and so can lie beneath Nimble.
#[async_trait]
pub trait Backend: Ledger {
    /// The labels that begin with `prefix`.
    async fn labels(&self, prefix: &str) -> Result<Vec<String>, LedgerError>;

    /// Fails with `Refused` if a trial shows that two rivals can both append one entry. It removes
    /// its trial object if it may.
    async fn try_conditions(&self) -> Result<(), LedgerError> {
        Ok(())
    }

    /// Why old entries will pile up, and what to do, if it refuses to drop them. It changes nothing.
    async fn try_compaction(&self) -> Option<String> {
        None
    }
}

/// Why a call has failed, and so whether its change may have happened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LedgerError {
    /// The entry does not follow the latest one.
    #[error("another entry is already there")]
    Conflict,
    /// The label has no entry.
    #[error("it has no record of this volume")]
    NotFound,
    /// A change that ends this way may or may not have happened, and may yet happen.
    #[error("{0}")]
    Unavailable(String),
    /// The same, and no wait will mend it: the ledger cannot show that its answer is the latest.
    #[error("{0}")]
    Unproved(String),
    /// Nothing has changed, and the same call will always fail.
    #[error("{0}")]
    Refused(String),
}
