//! A batch whose journal record is left for the flush's own thread to write.

use std::sync::Arc;

use crate::core::Core;
use crate::hold::hold;
use crate::{Sequence, StoreError};

/// If it is dropped instead of held, the store's own thread writes the journal record.
#[must_use]
pub struct Urgent<'a> {
    core: Option<&'a Arc<Core>>,
    sequence: Sequence,
}

impl<'a> Urgent<'a> {
    pub(crate) fn new(core: &'a Arc<Core>, sequence: Sequence) -> Self {
        Self { core: Some(core), sequence }
    }

    /// Waits until the disk [holds](crate::Store::hold) the batch.
    pub async fn hold(mut self) -> Result<(), StoreError> {
        hold(self.core.take().expect("it is there until now"), self.sequence).await
    }
}

impl Drop for Urgent<'_> {
    fn drop(&mut self) {
        self.core.inspect(|core| core.lock().journal_mut().want(self.sequence));
    }
}
