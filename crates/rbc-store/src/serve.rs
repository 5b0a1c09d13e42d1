//! Blocks and pages for another node's repairs.

use bytes::Bytes;
use rbc_crypto::MAX_BATCH_BLOCKS;
use rbc_types::Blocks;

use crate::{PageRequest, Store, StoreError};

impl Store {
    /// The ciphertext of `runs` for another node, which verifies it.
    pub async fn serve_blocks(&self, runs: &[Blocks]) -> Result<Bytes, StoreError> {
        self.check_runs(runs)?;
        let reads = runs.iter().map(|run| async {
            let buffered = self.state.lock().buffered(run);
            self.ciphertext(run.clone(), &buffered).await.0.freeze()
        });
        let pieces = futures::future::join_all(reads).await;
        Ok(if let [only] = &pieces[..] { only.clone() } else { pieces.concat().into() })
    }

    /// Reads `runs` for a node that is about to give up its own version of them. False if one is
    /// damaged here, unless the operator has given it up.
    pub async fn verify_blocks(&self, runs: &[Blocks]) -> Result<bool, StoreError> {
        self.check_runs(runs)?;
        let reads = runs.iter().map(|run| self.read_around_damage(run.clone()));
        let damaged = futures::future::join_all(reads).await.into_iter().flat_map(|read| read.1);
        Ok(self.contest(damaged.flat_map(|damage| damage.blocks)))
    }

    /// A tree page for another node. An error means that this node may have it later.
    pub async fn serve_page(&self, request: PageRequest) -> Result<Option<Bytes>, StoreError> {
        if request.page.span().start >= self.capacity() {
            return Err(StoreError::OutOfRange);
        }
        let failed_reads = self.disk.failed_reads();
        if let Some(page) = self.tree.load_here(request.page, request.hash).await {
            return Ok(Some(page.bytes));
        }
        if request.checkpoint.is_some() && self.disk.failed_reads() != failed_reads {
            return Err(StoreError::PageMissing);
        } else if !request.or_newer {
            return Ok(None);
        }
        loop {
            let root = self.state.lock().root;
            let found = self.tree.find(root, request.page).await;
            if found.is_ok() || self.state.lock().root == root {
                return match self.tree.require(found) {
                    Ok(page) => Ok(Some(page.bytes)),
                    Err(missing) if missing.is_everywhere => Ok(None),
                    Err(_) => Err(StoreError::PageMissing),
                };
            }
        }
    }

    fn check_runs(&self, runs: &[Blocks]) -> Result<(), StoreError> {
        let capacity = self.capacity();
        let is_valid = runs.len() as u64 <= MAX_BATCH_BLOCKS
            && runs.iter().all(|run| !run.is_empty() && run.end <= capacity)
            && runs.iter().map(|run| run.end - run.start).sum::<u64>() <= MAX_BATCH_BLOCKS;
        if is_valid { Ok(()) } else { Err(StoreError::OutOfRange) }
    }
}
