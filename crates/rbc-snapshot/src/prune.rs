//! Removing snapshots, and freeing what the others do not need.
//!
//! It takes no lock and reads no clock. A run needs only what it has stored itself and what the
//! ledger's newest snapshot has. So it is enough to keep that snapshot, and to leave alone the
//! packs of any run that may yet succeed.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rbc_recovery::Snapshots;
use rbc_types::random;

use crate::error::{Result, SnapshotError, damaged};
use crate::pack::{Blob, Form, PackId, packs_folder, thinned};
use crate::{Catalog, Name, Repository, Verifier};

/// A pack is thinned once more than this percentage of it is unneeded.
const WASTE_PERCENT: u64 = 10;
const DELETES: usize = 16;
const THINNINGS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pruned {
    pub removed: Vec<Name>,
    pub freed_bytes: u64,
}

/// The size of each of a pack's generations.
type Stored = BTreeMap<u32, u64>;

impl Repository {
    /// Removes those of `catalog` that are `unwanted`, but never the newest. `ledger` is what the
    /// catalog was made with. It deletes nothing unless the other snapshots' trees are whole.
    pub async fn prune(
        &self,
        ledger: &Snapshots,
        catalog: &Catalog,
        unwanted: &BTreeSet<Name>,
    ) -> Result<Pruned> {
        if let Some((_, error)) = catalog.unreadable.iter().find(|it| !unwanted.contains(&it.0)) {
            return Err(error.clone());
        }
        let goes = |name: &Name| unwanted.contains(name) && !catalog.must_keep(*name);
        let verifier = Verifier::of_trees(self);
        for snapshot in catalog.snapshots.iter().filter(|it| !goes(&it.name())) {
            verifier.verify(snapshot).await.map_err(|error| match error {
                SnapshotError::Damaged(why) => {
                    damaged(format!("in snapshot {}, {why}", snapshot.name().id))
                }
                error => error,
            })?;
        }
        let needs = verifier.into_needs();
        let highest = catalog.snapshots.last().map_or(0, |it| it.name().number);
        let first_alive = match ledger.running {
            // Without any manifest, this may be half a copy of a repository.
            _ if highest == 0 => 0,
            Some(running) => running,
            None => ledger.last.max(highest).saturating_add(1),
        };
        let stored = self.stored_packs().await?;
        for (pack, need) in &needs {
            let end = need.blobs(*pack).last().map_or(0, |blob| blob.end());
            let has_it = |(generation, size): (&u32, &u64)| *generation > 0 || *size >= end;
            if !stored.get(pack).is_some_and(|stored| stored.iter().any(has_it)) {
                // Another prune may have thinned it during the listing.
                self.packs.read(&need.blobs(*pack), Form::Sealed).await?;
            }
        }

        let known = BTreeSet::from_iter(catalog.names());
        self.list_again(|name| name.number < first_alive && !known.contains(name)).await?;

        // Manifests go first, so that every one that is there is whole.
        let removed = Vec::from_iter(catalog.names().filter(goes));
        for name in &removed {
            self.packs.objects.delete(&name.path()).await?;
        }
        let needed_runs = BTreeSet::from_iter(needs.keys().map(|pack| pack.run));
        let (mut deletes, mut thinnings) = (Vec::new(), Vec::new());
        let mut dead_runs =
            BTreeMap::from_iter(ledger.failed().filter(|run| *run > highest).map(|run| (run, 0)));
        for (pack, stored) in stored.range(..PackId { run: first_alive, salt: [0; 12] }) {
            match needs.get(pack) {
                Some(need) => thinnings.push((*pack, need, stored)),
                None if needed_runs.contains(&pack.run) => deletes.push(self.delete(*pack, stored)),
                None => *dead_runs.entry(pack.run).or_default() += stored.values().sum::<u64>(),
            }
        }
        for (run, bytes) in dead_runs {
            deletes.push(async move { self.clear_run(run).await.map(|()| bytes) }.boxed());
        }
        // A full store has room for the thinned packs only after this.
        let mut freed_bytes = total(deletes, DELETES).await?;
        let thinnings = thinnings.into_iter().map(|(pack, need, stored)| {
            async move { self.thin(pack, need.blobs(pack), stored).await }.boxed()
        });
        freed_bytes += total(Vec::from_iter(thinnings), THINNINGS).await?;
        Ok(Pruned { removed, freed_bytes })
    }

    async fn stored_packs(&self) -> Result<BTreeMap<PackId, Stored>> {
        let mut stored = BTreeMap::<_, Stored>::new();
        for (name, size) in self.packs.objects.list(&packs_folder(self.volume())).await? {
            if let Some((pack, generation)) = PackId::parse(self.volume(), &name) {
                stored.entry(pack).or_default().insert(generation, size.min(u32::MAX.into()));
            }
        }
        Ok(stored)
    }

    /// Returns the bytes that it has freed.
    fn delete<'a>(&'a self, pack: PackId, stored: &'a Stored) -> BoxFuture<'a, Result<u64>> {
        async move {
            for generation in stored.keys() {
                self.packs.objects.delete(&pack.name(self.volume(), *generation)).await?;
            }
            Ok(stored.values().sum())
        }
        .boxed()
    }

    /// Keeps only `blobs` of a pack, if that is worth it, and returns the bytes that it has freed.
    async fn thin(&self, pack: PackId, blobs: Vec<Blob>, stored: &Stored) -> Result<u64> {
        // Each blob may need a line of the table, which has a header.
        let needed = 64 + blobs.iter().map(|blob| u64::from(blob.length) + 8).sum::<u64>();
        // Two prunes seldom choose the same.
        let step = 1 + u32::from(u16::from_le_bytes(random(&*self.runtime)));
        let next = stored.keys().next_back().and_then(|generation| generation.checked_add(step));
        let is_lean = stored.values().sum::<u64>() * (100 - WASTE_PERCENT) <= needed * 100;
        let Some(next) = next.filter(|_| !is_lean) else { return Ok(0) };
        tracing::trace!(mark = "pack-is-thinned");
        let sealed = self.packs.read(&blobs, Form::Sealed).await?;
        let bytes = thinned(&self.packs.keys, &*self.runtime, &blobs, &sealed);
        drop(sealed);
        let (objects, name) = (&self.packs.objects, pack.name(self.volume(), next));
        objects.put(&name, bytes.clone()).await?;
        if objects.get(&name, 0..bytes.len() as u64).await?.as_ref() != Some(&bytes) {
            // Another prune may have replaced it already, with those that were there before.
            for generation in stored.keys() {
                if objects.size(&pack.name(self.volume(), *generation)).await?.is_none() {
                    return Ok(0);
                }
            }
            return Err(SnapshotError::Store(format!("it has taken {name}, but not kept it")));
        }
        Ok(self.delete(pack, stored).await?.saturating_sub(bytes.len() as u64))
    }
}

async fn total(work: Vec<BoxFuture<'_, Result<u64>>>, at_once: usize) -> Result<u64> {
    let each: Vec<u64> = stream::iter(work).buffer_unordered(at_once).try_collect().await?;
    Ok(each.into_iter().sum())
}
