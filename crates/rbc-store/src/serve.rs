//! Blocks and pages for another node's repairs.

use bytes::Bytes;
use rbc_crypto::MAX_BATCH_BLOCKS;
use rbc_types::Blocks;

use crate::tree::Missing;
use crate::{PageRequest, Store, StoreError};

impl Store {
    /// The ciphertext of `runs` for another node, which verifies it.
    pub async fn serve_blocks(&self, runs: &[Blocks]) -> Result<Bytes, StoreError> {
        let capacity = self.capacity();
        let valid = runs.len() as u64 <= MAX_BATCH_BLOCKS
            && runs.iter().all(|run| !run.is_empty() && run.end <= capacity);
        if !valid || runs.iter().map(|run| run.end - run.start).sum::<u64>() > MAX_BATCH_BLOCKS {
            return Err(StoreError::OutOfRange);
        }
        let reads = runs.iter().map(|run| async {
            let buffered = self.state.lock().buffered(run);
            self.ciphertext(run.clone(), &buffered).await.freeze()
        });
        let pieces = futures::future::join_all(reads).await;
        Ok(if let [only] = &pieces[..] { only.clone() } else { pieces.concat().into() })
    }

    /// A tree page for another node. An error means that this node may have it later.
    pub async fn serve_page(&self, request: PageRequest) -> Result<Option<Bytes>, StoreError> {
        if request.page.span().start >= self.capacity() {
            return Err(StoreError::OutOfRange);
        }
        if let Some(page) = self.tree.load_here(request.page, request.hash).await {
            return Ok(Some(page.bytes));
        }
        if !request.or_newer {
            return Ok(None);
        }
        loop {
            let root = self.state.lock().root;
            match self.tree.find(root, request.page).await {
                Ok(page) => return Ok(Some(page.bytes)),
                Err(_) if self.state.lock().root != root => {}
                Err(Missing::Everywhere) => return Ok(None),
                Err(Missing::ForNow) => return Err(StoreError::PageMissing),
            }
        }
    }
}
