//! Why a snapshot cannot be taken, read or removed.

use rbc_store::StoreError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SnapshotError {
    #[error("the store has failed: {0}")]
    Store(String),
    #[error("the repository is damaged: {0}")]
    Damaged(String),
    #[error("{0} has format version {1}, which needs a newer rbc")]
    Newer(String, u64),
    #[error("{0} does not open with this key; give the key of the volume that it was taken from")]
    WrongKey(String),
    #[error(
        "the repository lacks snapshot {0}, which the ledger names as the newest. It has been rolled back or emptied, or is another one"
    )]
    Hidden(String),
    #[error("snapshot {0} has been removed meanwhile")]
    Gone(String),
    /// The fault is on the volume's side.
    #[error("{0}")]
    Volume(String),
}

pub(crate) type Result<T> = std::result::Result<T, SnapshotError>;

pub(crate) fn damaged(what: impl Into<String>) -> SnapshotError {
    SnapshotError::Damaged(what.into())
}

impl From<StoreError> for SnapshotError {
    fn from(error: StoreError) -> Self {
        Self::Volume(match error {
            StoreError::Damaged(..) => {
                format!("{error}; start any node that is down, or overwrite that block")
            }
            _ => format!("{error}; see `rbc status`"),
        })
    }
}
