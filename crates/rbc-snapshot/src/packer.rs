//! Seals one run's blobs into packs, and uploads each pack when it is full.

use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use rbc_crypto::ObjectKey;
use rbc_types::{Throttle, random};
use tokio::sync::{Mutex, Semaphore};

use crate::Repository;
use crate::error::{Result, SnapshotError};
use crate::pack::{Blob, PACK_BYTES, PackId};

const UPLOADS: usize = 4;

/// Each has packs of its own, so that a tree is read in few requests.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Tree,
    Blocks,
}

struct Open {
    id: PackId,
    key: ObjectKey,
    bytes: Vec<u8>,
}

pub(crate) struct Packer<'a> {
    repository: &'a Repository,
    run: u64,
    open: [Mutex<Option<Open>>; 2],
    uploads: Semaphore,
    throttle: Throttle,
    added: AtomicU64,
}

impl<'a> Packer<'a> {
    pub(crate) fn new(repository: &'a Repository, run: u64, bytes_per_second: Option<u64>) -> Self {
        let (open, added, throttle): (_, _, Throttle) = Default::default();
        throttle.set(bytes_per_second);
        Self { repository, run, open, uploads: Semaphore::new(UPLOADS), throttle, added }
    }

    pub(crate) fn added_bytes(&self) -> u64 {
        self.added.load(Ordering::Relaxed)
    }

    /// Puts `pieces`, which fit into a pack, side by side. They can be read after [`Packer::flush`].
    pub(crate) async fn add(&self, kind: Kind, pieces: &[&[u8]]) -> Result<Vec<Blob>> {
        let (keys, runtime) = (&self.repository.packs.keys, &*self.repository.runtime);
        let length: usize = pieces.iter().map(|piece| piece.len() + ObjectKey::TAG_BYTES).sum();
        if length == 0 {
            return Ok(Vec::new());
        }
        self.throttle.admit(runtime, length as u64).await;
        self.added.fetch_add(length as u64, Ordering::Relaxed);
        let mut slot = self.open[kind as usize].lock().await;
        let full = match slot.take_if(|open| open.bytes.len() + length > PACK_BYTES) {
            // Waiting under the lock bounds the packs in memory.
            Some(full) => Some((full, self.uploads.acquire().await)),
            None => None,
        };
        let Open { id, key, bytes } = slot.get_or_insert_with(|| {
            let id = PackId { run: self.run, salt: random(runtime) };
            Open { id, key: id.key(keys), bytes: Vec::with_capacity(PACK_BYTES) }
        });
        let blobs = Vec::from_iter(pieces.iter().map(|piece| {
            let offset = bytes.len() as u32;
            key.append(bytes, piece);
            Blob { pack: *id, offset, length: bytes.len() as u32 - offset }
        }));
        drop(slot);
        if let Some((full, _upload)) = full {
            self.upload(full).await?;
        }
        Ok(blobs)
    }

    /// Call it when no [`Packer::add`] is under way.
    pub(crate) async fn flush(&self) -> Result<()> {
        for slot in &self.open {
            let open = slot.lock().await.take();
            if let Some(open) = open {
                self.upload(open).await?;
            }
        }
        Ok(())
    }

    async fn upload(&self, Open { id, bytes, .. }: Open) -> Result<()> {
        let packs = &self.repository.packs;
        let (name, length) = (id.name(packs.keys.volume, 0), bytes.len() as u64);
        packs.objects.put(&name, Bytes::from(bytes)).await?;
        if packs.objects.size(&name).await? != Some(length) {
            return Err(SnapshotError::Store(format!(
                "it has taken {name}, but not kept all of it"
            )));
        }
        Ok(())
    }
}
