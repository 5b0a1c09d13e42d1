//! Limits on a walk that compares two trees across the network.
//!
//! Each level has its own, in order of arrival. So dense differences are worked off in the order of
//! their blocks, and scattered ones share their round trips.

use tokio::sync::Semaphore;

use crate::PageId;

/// The pages of each level, from the leaves up, that are open at once.
const PAGES: [usize; 5] = [128, 128, 64, 1, 1];
/// The blocks that are asked for at once (8 MiB). A request counts for at least its share of 128.
const BLOCKS: usize = 2048;

pub(crate) struct Lanes {
    pages: [Semaphore; 5],
    blocks: Semaphore,
}

impl Lanes {
    pub(crate) fn new() -> Self {
        Self { pages: PAGES.map(Semaphore::new), blocks: Semaphore::new(BLOCKS) }
    }

    pub(crate) async fn page(&self, id: PageId) -> impl Sized {
        self.pages[usize::from(id.level())].acquire().await
    }

    /// For at most the blocks of one leaf page.
    pub(crate) async fn blocks(&self, count: usize) -> impl Sized {
        self.blocks.acquire_many(count.max(BLOCKS / PAGES[0]) as u32).await
    }
}
