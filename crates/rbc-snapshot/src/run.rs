//! One attempt at a snapshot: it brings a tree in the repository to the volume's, and publishes it.

use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rbc_crypto::Extent;
use rbc_recovery::{Newest, Snapshots};
use rbc_store::{PageId, Store};
use rbc_types::{Ballot, Digest, Mutex, RangeMap};
use tokio::sync::Semaphore;

use crate::error::{Result, SnapshotError};
use crate::goal::{Goal, Want};
use crate::manifest::Manifest;
use crate::pack::run_folder;
use crate::packer::{Kind, Packer};
use crate::tree::{Child, Entry, Page};
use crate::{Facts, Name, Repository, Snapshot};

/// How many groups of 128 leaf pages are open at once, and how many pages have their blocks in memory (16 MiB).
const GROUPS: usize = 16;
const PAGES: usize = 32;
/// How many random blocks of a new snapshot are read back.
const SPOTS: usize = 16;

/// Where a run begins.
pub struct Plan {
    /// The ledger must give the run this number before anything is written or deleted.
    pub number: u64,
    /// What the ledger names as the snapshot that it builds on, under any URL.
    pub replaces: Option<Newest>,
    root: Child,
    /// The run before, if that may have left packs which no snapshot needs.
    unfinished: Option<u64>,
}

pub struct Run<'a> {
    repository: &'a Repository,
    plan: Plan,
    packer: Packer<'a>,
    pages: Semaphore,
    root: Mutex<Child>,
    progress: Mutex<f64>,
}

impl Repository {
    /// With `is_full`, the snapshot shares nothing with others, and does not mind what they lack.
    pub async fn plan(
        &self,
        (ledger, place): (&Snapshots, Digest),
        ballot: Ballot,
        is_full: bool,
    ) -> Result<Plan> {
        let names = Name::list(&*self.packs.objects, Some(self.volume())).await?;
        let replaces = if is_full { None } else { self.newest((ledger, place), &names)? };
        let root = match replaces {
            Some(newest) => self.snapshot(Name::of(self.volume(), &newest)).await?.manifest.root,
            None => Child::default(),
        };
        // A ledger that has gone back does not know of these. Only an authentic one counts.
        let mut seen = 0;
        for name in names.iter().rev().take_while(|name| name.number > ledger.last) {
            match self.snapshot(*name).await {
                Err(error @ (SnapshotError::Store(_) | SnapshotError::Newer(..))) => {
                    return Err(error);
                }
                Err(_) => continue,
                Ok(_) => seen = name.number,
            }
            break;
        }
        let used_up = || SnapshotError::Volume("the volume has used up its snapshots".into());
        let number = ledger.next_number(ballot, seen).ok_or_else(used_up)?;
        let unfinished = ledger.running.or(ledger.failed());
        let unfinished = unfinished.filter(|run| names.iter().all(|name| name.number < *run));
        Ok(Plan { number, replaces, root, unfinished })
    }

    pub(crate) async fn clear_run(&self, run: u64) -> Result<()> {
        self.packs.objects.clear(&run_folder(self.volume(), run)).await
    }
}

impl<'a> Run<'a> {
    /// Call it once the ledger has given out the plan's number, so that no earlier run can succeed.
    pub async fn begin(
        repository: &'a Repository,
        plan: Plan,
        bytes_per_second: Option<u64>,
    ) -> Self {
        // A store may forbid deleting, and still take snapshots.
        if let Some(run) = plan.unfinished
            && let Err(error) = repository.clear_run(run).await
        {
            tracing::warn!("what a failed snapshot has left stays in the repository: {error}");
        }
        let packer = Packer::new(repository, plan.number, bytes_per_second);
        let (root, progress) = (Mutex::new(plan.root), Mutex::default());
        Self { repository, plan, packer, pages: Semaphore::new(PAGES), root, progress }
    }

    pub fn added_bytes(&self) -> u64 {
        self.packer.added_bytes()
    }

    /// How far the present step is, from 0 to 1.
    pub fn progress(&self) -> f64 {
        self.progress.lock().min(1.0)
    }

    /// Stores what differs from the checkpoint with this `root`, as far as that holds still.
    /// `blocks` gives the volume's present size.
    pub async fn copy(
        &self,
        store: &Store,
        blocks: impl Fn() -> u64 + Sync,
        root: Digest,
    ) -> Result<()> {
        self.pursue(&Goal::Store(store, blocks(), &blocks), root).await
    }

    /// Stores `writes`, which are in their order.
    pub async fn apply(&self, writes: Vec<Extent>) -> Result<()> {
        let mut last = RangeMap::default();
        writes.into_iter().for_each(|extent| last.insert(extent.blocks.clone(), extent));
        self.pursue(&Goal::Writes(&last), Digest::default()).await
    }

    pub fn root(&self) -> Digest {
        self.root.lock().hash()
    }

    /// Reads some random blocks back. That shows a store which garbles what it takes, or lets old objects expire.
    pub async fn check_spots(&self) -> Result<()> {
        let root = *self.root.lock();
        self.repository.check_spots(PageId::ROOT, root, SPOTS).await
    }

    /// Writes the manifest.
    pub async fn publish(&self, facts: Facts) -> Result<Snapshot> {
        let (number, added_bytes, root) = (self.plan.number, self.added_bytes(), *self.root.lock());
        self.repository.publish(&Manifest { number, facts, added_bytes, root }).await
    }

    /// Deletes all that it has stored. Call it instead of [`Run::publish`].
    pub async fn discard(&self) -> Result<()> {
        self.repository.clear_run(self.plan.number).await
    }

    async fn pursue(&self, goal: &Goal<'_>, hash: Digest) -> Result<()> {
        *self.progress.lock() = 0.0;
        let have = *self.root.lock();
        let root = match goal.want(PageId::ROOT, have, hash)? {
            Want::Ready(root) => root,
            Want::Changed(hash) => self.visit(goal, (PageId::ROOT, have, hash), 1.0).await?,
        };
        self.packer.flush().await?;
        *self.root.lock() = root;
        Ok(())
    }

    /// Returns the new subtree. It is a `share` of the progress, which its changed children divide.
    fn visit<'b>(
        &'b self,
        goal: &'b Goal<'_>,
        (id, have, hash): (PageId, Child, Digest),
        share: f64,
    ) -> BoxFuture<'b, Result<Child>> {
        async move {
            let packs = &self.repository.packs;
            let mut children = have.children(packs).await?;
            let mut changed = Vec::new();
            for (id, want) in id.children().zip(goal.children(id, &children, hash).await?) {
                match want {
                    Want::Ready(child) => children[id.entry()] = child,
                    Want::Changed(hash) => {
                        changed.push((id, children[id.entry()].or_zeros(), hash))
                    }
                }
            }
            let share = share / changed.len().max(1) as f64;
            let new: Vec<Child> = if id.level() == 1 {
                let old = Vec::from_iter(changed.iter().map(|(_, have, _)| *have));
                let pages = changed.iter().zip(Page::read_all(packs, &old).await?);
                let edits = pages.map(|(subtree, page)| self.edit(goal, *subtree, page, share));
                try_join_all(Vec::from_iter(edits)).await?
            } else {
                let visits = Vec::from_iter(changed.iter().map(|it| self.visit(goal, *it, share)));
                let at_once = if id.level() == 2 { GROUPS } else { 1 };
                stream::iter(visits).buffered(at_once).try_collect().await?
            };
            changed.iter().zip(new).for_each(|((id, ..), new)| children[id.entry()] = new);
            have.with_children(&self.packer, &children).await
        }
        .boxed()
    }

    async fn edit(
        &self,
        goal: &Goal<'_>,
        (id, have, hash): (PageId, Child, Digest),
        mut page: Page,
        share: f64,
    ) -> Result<Child> {
        let _page = self.pages.acquire().await;
        let edits = Box::pin(goal.edits(id, page.entries(), hash)).await?;
        let blocks = Vec::from_iter(edits.iter().filter_map(|(_, _, sealed)| sealed.as_deref()));
        let mut blobs = self.packer.add(Kind::Blocks, &blocks).await?.into_iter();
        for (block, leaf, sealed) in edits {
            page.set(block, Entry::new(leaf, sealed.and_then(|_| blobs.next())));
        }
        *self.progress.lock() += share;
        have.with_page(&self.packer, &page).await
    }
}
