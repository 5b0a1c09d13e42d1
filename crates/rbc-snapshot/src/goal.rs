//! What a run brings its tree towards: a store's checkpoint, or the writes since then.

use bytes::Bytes;
use rbc_crypto::{Extent, Leaf};
use rbc_store::{PageId, PageRequest, Store, StoreError};
use rbc_types::{BLOCK, Digest, RangeMap};

use crate::error::{Result, SnapshotError};
use crate::tree::{Child, Entry};

pub(crate) enum Goal<'a> {
    /// Of a volume that had this many blocks, and is being written meanwhile. The last gives its present size.
    Store(&'a Store, u64, &'a (dyn Fn() -> u64 + Sync)),
    Writes(&'a RangeMap<Extent>),
}

/// What becomes of a subtree.
#[derive(Clone, Copy)]
pub(crate) enum Want {
    /// It is this, with nothing to store.
    Ready(Child),
    /// Something in it changes. A store has it under this hash.
    Changed(Digest),
}

/// A block's number, its new leaf and, if it has data, its ciphertext.
pub(crate) type Edit = (u64, Leaf, Option<Bytes>);

impl Goal<'_> {
    /// For the subtree at `id`, which has that `hash` in a store.
    pub(crate) fn want(&self, id: PageId, have: Child, hash: Digest) -> Result<Want> {
        Ok(match self {
            Self::Store(_, size, present_size) => match Child::uniform(hash) {
                Some(_) if hash != Digest::default() && id.span().start < *size => {
                    return Err(lost(id.span().start));
                }
                Some(uniform) => Want::Ready(uniform),
                // `hash` may be from a newer page, which has writes that followed a growth.
                None if id.span().start >= present_size() => {
                    tracing::trace!(mark = "snapshot-leaves-out-a-page-past-the-end");
                    Want::Ready(Child::past_the_end(hash))
                }
                None if hash == have.or_zeros().hash() => Want::Ready(have),
                None => Want::Changed(hash),
            },
            Self::Writes(writes) => match writes.within(id.span()).next() {
                None => Want::Ready(have),
                Some(it) if it.blocks == id.span() && it.value.leaves.is_empty() => {
                    Want::Ready(Child::default())
                }
                Some(_) => Want::Changed(hash),
            },
        })
    }

    pub(crate) async fn children(
        &self,
        id: PageId,
        have: &[Child],
        hash: Digest,
    ) -> Result<Vec<Want>> {
        let page = match self {
            Self::Store(store, ..) => page(store, id, hash).await?,
            Self::Writes(_) => vec![0; BLOCK].into(),
        };
        let children = id.children().zip(have).zip(bytemuck::cast_slice::<_, Digest>(&page));
        children.map(|((id, have), hash)| self.want(id, *have, *hash)).collect()
    }

    /// For the leaf page `id`. A block that the store has overwritten meanwhile is left out: the
    /// page then has another hash than the store's, until a later round or the writes put that right.
    pub(crate) async fn edits(
        &self,
        id: PageId,
        have: &[Entry],
        hash: Digest,
    ) -> Result<Vec<Edit>> {
        let (store, size) = match self {
            Self::Store(store, size, _) => (store, *size),
            Self::Writes(writes) => return Ok(written(writes, id)),
        };
        let page = page(store, id, hash).await?;
        let (mut edits, mut wanted) = (Vec::new(), Vec::new());
        for ((block, have), &leaf) in id.span().zip(have).zip(bytemuck::cast_slice(&page)) {
            match leaf {
                Leaf::LOST if block < size => return Err(lost(block)),
                _ if leaf == have.leaf() => {}
                Leaf::ZERO | Leaf::LOST => edits.push((block, leaf, None)),
                _ => wanted.push((block, leaf)),
            }
        }
        let sealed = store.sealed(&wanted).await?;
        let read = wanted.into_iter().zip(sealed).filter(|(_, sealed)| sealed.is_some());
        edits.extend(read.map(|((block, leaf), sealed)| (block, leaf, sealed)));
        Ok(edits)
    }
}

fn written(writes: &RangeMap<Extent>, id: PageId) -> Vec<Edit> {
    let mut edits = Vec::new();
    for piece in writes.within(id.span()) {
        let extent = piece.value;
        edits.extend(piece.blocks.clone().zip(piece.skipped..).map(|(block, nth)| {
            match extent.leaves().get(nth) {
                Some(leaf) => {
                    (block, *leaf, Some(extent.data.slice(nth * BLOCK..(nth + 1) * BLOCK)))
                }
                None => (block, Leaf::ZERO, None),
            }
        }));
    }
    edits
}

/// That version of it, or a newer one.
async fn page(store: &Store, id: PageId, hash: Digest) -> Result<Bytes> {
    let request = PageRequest { page: id, hash, checkpoint: None, or_newer: true };
    store.serve_page(request).await?.ok_or_else(|| lost(id.span().start))
}

fn lost(block: u64) -> SnapshotError {
    StoreError::Damaged(block, "its tree page is lost".into()).into()
}
