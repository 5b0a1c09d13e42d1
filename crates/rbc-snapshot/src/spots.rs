//! Follows random paths down a snapshot's tree.

use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use rbc_store::PageId;
use rbc_types::random;

use crate::Repository;
use crate::error::Result;
use crate::tree::{Child, Page};

impl Repository {
    /// Verifies up to `count` blocks of the `subtree` at `id`, and the pages above them.
    pub(crate) fn check_spots(
        &self,
        id: PageId,
        subtree: Child,
        count: usize,
    ) -> BoxFuture<'_, Result<()>> {
        async move {
            if id.level() == 0 {
                let pages = Page::read_all(&self.packs, &[subtree]).await?;
                let all = id.span().zip(pages.iter().flat_map(Page::entries).copied());
                let written = Vec::from_iter(all.filter(|(_, entry)| entry.block().is_some()));
                let chosen = self.choose(written, count).into_iter().map(|(block, _)| block);
                return self.plaintext(&Vec::from_iter(chosen)).await.map(drop);
            }
            let all = id.children().zip(subtree.children(&self.packs).await?);
            let chosen = self.choose(all.filter(|(_, it)| it.blob.is_some()).collect(), count);
            let checks =
                chosen.into_iter().map(|((id, it), count)| self.check_spots(id, it, count));
            try_join_all(Vec::from_iter(checks)).await.map(drop)
        }
        .boxed()
    }

    /// Draws `count` times, and returns the items that have come up, with how often.
    fn choose<T>(&self, items: Vec<T>, count: usize) -> Vec<(T, usize)> {
        let mut times = vec![0; items.len()];
        for _ in 0..if items.is_empty() { 0 } else { count } {
            times[usize::from(u16::from_le_bytes(random(&*self.runtime))) % items.len()] += 1;
        }
        items.into_iter().zip(times).filter(|(_, times)| *times > 0).collect()
    }
}
