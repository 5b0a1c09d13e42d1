//! A batch whose journal record is left for the flush's own thread to write.

use std::sync::Arc;

use crate::{Sequence, Store, StoreError};

/// If it is dropped instead of held, the store's own thread writes the record.
#[must_use]
pub struct Urgent<'a> {
    store: Option<&'a Arc<Store>>,
    sequence: Sequence,
}

impl<'a> Urgent<'a> {
    pub(crate) fn new(store: &'a Arc<Store>, sequence: Sequence) -> Self {
        Self { store: Some(store), sequence }
    }

    /// Waits until the disk [holds](Store::hold) the batch.
    pub async fn hold(mut self) -> Result<(), StoreError> {
        self.store.take().expect("it is there until now").hold(self.sequence).await
    }
}

impl Drop for Urgent<'_> {
    fn drop(&mut self) {
        self.store.inspect(|store| store.want_journaled(self.sequence));
    }
}
