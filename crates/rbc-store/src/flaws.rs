//! Damage that keeps a copy from going on, or from replacing another.
//!
//! A flaw is a needed tree page that cannot be had, a journal that cannot be read, or a damaged
//! block that another node has a version of. It is tried again for as long as it lasts. Only the
//! operator gives one up.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use rbc_crypto::MAX_BATCH_BLOCKS;
use rbc_types::{Backoff, Blocks, MAX_BLOCKS, RangeMap, overlap};

use crate::layout::runs;
use crate::overlay::Overlay;
use crate::replay::Replay;
use crate::store::State;
use crate::tree::{MergeError, Page, Stake};
use crate::{PageId, Store, StoreError};

const RETRY: Duration = Duration::from_millis(500);
const FIRST_REREAD: Duration = Duration::from_secs(2);
const LAST_REREAD: Duration = Duration::from_secs(60);
/// The pages that [`Store::check_top`] reads, at most: the whole tree over 500 MiB of data, and
/// all that is above the leaves over 63 GiB.
const TOP_PAGES: usize = 1024;
const PARALLEL_PAGES: usize = 32;

impl State {
    pub(crate) fn has_unread_journal(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| replay.is_partial)
    }

    fn first_contested(&self) -> Option<Blocks> {
        self.contested.within(0..MAX_BLOCKS).find(|piece| !piece.value).map(|piece| piece.blocks)
    }
}

impl Store {
    pub fn is_flawed(&self) -> bool {
        let state = self.state.lock();
        state.has_unread_journal()
            || (state.missing_page.is_some() && state.stake == Stake::Followed)
            || state.first_contested().is_some()
            || self.tree.absent(|absent| absent.needed().next().is_some())
    }

    /// How many of the first `size` blocks [`Store::waive`] would give up.
    pub fn blocks_at_stake(&self, size: u64) -> u64 {
        let mut lost = RangeMap::default();
        let state = self.state.lock();
        state.damaged.within(0..size).for_each(|piece| lost.insert(piece.blocks, ()));
        let pages =
            self.tree.absent(|absent| absent.at_stake(|id| state.damaged.touches(id.span())));
        pages.into_iter().for_each(|(id, _)| lost.insert(id.span(), ()));
        state.overlays().flat_map(Overlay::blocks).for_each(|replaced| lost.remove(&replaced));
        lost.covered(0..size)
    }

    /// Gives up the damage that is known now, and no other. What turns up after all is still used.
    pub fn waive(&self) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let contested = state.contested.within(0..MAX_BLOCKS).map(|piece| piece.blocks);
        let damaged = state.damaged.within(0..MAX_BLOCKS).map(|piece| piece.blocks);
        for blocks in Vec::from_iter(contested.chain(damaged)) {
            state.contested.insert(blocks, true);
        }
        state.replay.iter_mut().for_each(|replay| replay.is_partial = false);
        state.has_waived = true;
        self.tree.absent(|absent| absent.waive(|id| state.damaged.touches(id.span())));
    }

    /// Whether a checkpoint waits for a page that has been given up, because a backup may have it.
    pub fn awaits_waived_page(&self) -> bool {
        let missing = self.state.lock().missing_page;
        missing.is_some_and(|it| self.tree.absent(|absent| absent.is_waived(&it.page)))
    }

    /// Says whether backups follow this copy, and so must have the same tree.
    pub fn set_followed(&self, is_followed: bool) {
        self.state.lock().stake = if is_followed { Stake::Followed } else { Stake::Alone };
    }

    /// Notes that another node has a version of these `damaged` blocks, which are in order. True
    /// if they have all been given up.
    pub(crate) fn contest(&self, damaged: impl Iterator<Item = u64>) -> bool {
        let mut state = self.state.lock();
        let is_waived =
            |block: &u64| state.contested.within(*block..block + 1).any(|piece| *piece.value);
        let open = runs(damaged.filter(|block| !is_waived(block)));
        open.iter().for_each(|run| state.contested.insert(run.clone(), false));
        open.is_empty()
    }

    /// Reads the tree from the root down, as far as is quick. That is where a lost page costs most.
    pub async fn check_top(&self) -> Result<(), StoreError> {
        let _writer = self.tree_writer.lock().await;
        let root = self.state.lock().root;
        let (mut level, mut budget) = (vec![(PageId::ROOT, root.hash)], TOP_PAGES);
        let mut outcome = Ok(());
        while !level.is_empty() {
            budget -= level.len();
            // Not from the cache, which may be all that still has a page.
            let load = |(id, hash)| async move {
                (id, self.tree.restore(root, id, hash, &self.integrity).await)
            };
            let loads = Vec::from_iter(level.drain(..).map(load));
            for (id, page) in stream::iter(loads).buffered(PARALLEL_PAGES).collect::<Vec<_>>().await
            {
                let page = match page {
                    Ok(page) => Ok(page),
                    Err(MergeError::Missing(missing)) => Err(missing),
                    Err(MergeError::Disk(error)) => return Err(self.fail(error)),
                };
                match self.tree.require(page) {
                    Ok(page) if id.level() > 0 => {
                        let children = id.children().zip(page.hashes().iter().copied());
                        let stored = children.filter(|(_, hash)| Page::uniform(*hash).is_none());
                        level.extend(stored.take(budget - level.len()));
                    }
                    Ok(_) => {}
                    Err(_) => {
                        tracing::trace!(mark = "source-is-flawed");
                        outcome = Err(StoreError::PageMissing);
                    }
                }
            }
        }
        outcome
    }

    pub(crate) async fn retry_flaws(self: Arc<Self>) {
        while self.state.lock().failure.is_none() {
            self.runtime.sleep(RETRY).await;
            self.retry_pages().await;
            self.retry_blocks().await;
        }
    }

    /// A disk that returns garbage for a while reports no error, so a journal is read again for as
    /// long as it has not been replayed.
    pub(crate) async fn reread_journal(self: Arc<Self>) {
        let mut backoff = Backoff::new(FIRST_REREAD, LAST_REREAD);
        loop {
            if self.state.lock().has_unread_journal() {
                self.runtime.sleep(RETRY).await;
            } else {
                backoff.wait(&*self.runtime).await;
            }
            if self.state.lock().replay.is_none() {
                return;
            }
            let superblock = self.superblock.lock().await.clone();
            let again = Replay::read(&*self.disk, &self.keys, &self.cipher, &superblock).await;
            let mut state = self.state.lock();
            let is_better = |first: &Replay| {
                again.held() > first.held() || (first.is_partial && !again.is_partial)
            };
            if state.replay.as_ref().is_some_and(is_better) {
                tracing::trace!(mark = "journal-read-again");
                (state.standing, state.replay) = (again.standing, Some(again));
            }
        }
    }

    async fn retry_pages(&self) {
        while let Some((id, hash)) = self.tree.absent(|absent| absent.needed().next()) {
            let root = self.state.lock().root;
            let is_obsolete = self.tree.hash(root, id).await.is_ok_and(|now| now != hash);
            if !is_obsolete && self.tree.load(root, id, hash).await.is_err() {
                return;
            }
            self.tree.absent(|absent| absent.forget(&(id, hash)));
        }
    }

    async fn retry_blocks(&self) {
        while let Some(run) = { self.state.lock().first_contested() } {
            let run = overlap(&run, &(0..run.start + MAX_BATCH_BLOCKS));
            if self.read(run.clone()).await.is_err() {
                return;
            }
            self.state.lock().contested.remove(&run);
        }
    }
}
