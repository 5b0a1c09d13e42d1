//! Which snapshots a repository has, and whether the ledger bears that out.

use futures::{StreamExt, stream};
use rbc_recovery::{Newest, Snapshots};
use rbc_types::Digest;

use crate::error::{Result, SnapshotError};
use crate::{Name, Repository, Snapshot};

const READS: usize = 16;

#[derive(Debug, Default)]
pub struct Catalog {
    /// The oldest first. One whose run has failed at its very end is whole, and is among them.
    pub snapshots: Vec<Snapshot>,
    /// Manifests that do not open, and why.
    pub unreadable: Vec<(Name, SnapshotError)>,
    /// The one of `snapshots` that the ledger names.
    pub proved: Option<Name>,
}

impl Repository {
    /// The snapshot that must be among `names`, by a `ledger` that was read before they were listed.
    pub(crate) fn newest(
        &self,
        (ledger, place): (&Snapshots, Digest),
        names: &[Name],
    ) -> Result<Option<Newest>> {
        let is_here = |it: &&Newest| names.contains(&Name::of(self.volume(), it));
        if let Some(own) = ledger.repositories.get(&place).filter(|own| !is_here(own)) {
            return Err(SnapshotError::Hidden(own.id().to_string()));
        }
        // One repository can have several URLs.
        Ok(ledger.repositories.values().filter(is_here).max_by_key(|it| it.number).copied())
    }

    /// With a `ledger` that has just been read, and this repository's place in it, it fails if the
    /// newest snapshot is hidden. At a place that the ledger does not know, that is the newest of all.
    pub async fn catalog(&self, ledger: Option<(&Snapshots, Digest)>) -> Result<Catalog> {
        let names = Name::list(&*self.packs.objects, Some(self.volume())).await?;
        let newest = ledger.map(|ledger| self.newest(ledger, &names)).transpose()?.flatten();
        if let Some((ledger, place)) = ledger
            && let Some(overall) = ledger.newest()
            && !ledger.repositories.contains_key(&place)
            && newest != Some(overall)
        {
            return Err(SnapshotError::Hidden(overall.id().to_string()));
        }
        let proved = newest.map(|newest| Name::of(self.volume(), &newest));
        let mut catalog = Catalog { proved, ..Catalog::default() };
        let mut gone = Vec::new();
        let reads = Vec::from_iter(names.iter().map(|name| self.snapshot(*name)));
        let read: Vec<_> = stream::iter(reads).buffered(READS).collect().await;
        for (name, snapshot) in names.into_iter().zip(read) {
            match snapshot {
                Ok(it) if Some(name) == proved && Some(it.as_newest()) != newest => {
                    return Err(SnapshotError::Hidden(name.id.to_string()));
                }
                Ok(snapshot) => catalog.snapshots.push(snapshot),
                Err(error @ SnapshotError::Store(_)) => return Err(error),
                Err(error) if Some(name) == proved => return Err(error),
                Err(SnapshotError::Gone(_)) => gone.push(name),
                Err(error) => catalog.unreadable.push((name, error)),
            }
        }
        if !gone.is_empty() {
            self.list_again(|name| gone.contains(name)).await?;
        }
        Ok(catalog)
    }

    /// Fails if the store now shows a snapshot that it `has_denied`.
    pub(crate) async fn list_again(&self, has_denied: impl Fn(&Name) -> bool) -> Result<()> {
        let names = Name::list(&*self.packs.objects, Some(self.volume())).await?;
        names.iter().find(|name| has_denied(name)).map_or(Ok(()), |name| {
            let why =
                format!("it has denied snapshot {}, and then shown it; run this again", name.id);
            Err(SnapshotError::Store(why))
        })
    }
}

impl Catalog {
    /// Of the snapshots, and then of those that do not open.
    pub fn names(&self) -> impl Iterator<Item = Name> {
        let unreadable = self.unreadable.iter().map(|(name, _)| *name);
        self.snapshots.iter().map(Snapshot::name).chain(unreadable)
    }

    /// Whether it is the newest, which the next snapshot may build on.
    pub fn must_keep(&self, name: Name) -> bool {
        [self.snapshots.last().map(Snapshot::name), self.proved].contains(&Some(name))
    }
}
