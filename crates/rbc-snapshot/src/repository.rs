//! One volume's part of a store.

use std::sync::Arc;

use rbc_crypto::{Cipher, Keys, Leaf};
use rbc_types::{BLOCK, Buffer, Plaintext, Runtime, VolumeId};

use crate::Objects;
use crate::error::{Result, damaged};
use crate::pack::{Form, Packs};
use crate::tree::Entry;

/// Blocks are read this many at a time (4 MiB).
pub(crate) const CHUNK_BLOCKS: usize = 1024;

pub struct Repository {
    pub(crate) packs: Packs,
    pub(crate) runtime: Arc<dyn Runtime>,
    cipher: Cipher,
}

impl Repository {
    /// `keys` are those of the volume that the snapshots are of.
    pub fn new(objects: Arc<dyn Objects>, keys: Arc<Keys>, runtime: Arc<dyn Runtime>) -> Self {
        let cipher = Cipher::new(keys.clone(), runtime.clone());
        Self { packs: Packs::new(objects, keys), runtime, cipher }
    }

    pub fn volume(&self) -> VolumeId {
        self.packs.keys.volume
    }

    /// The runs of `blocks`, which ascend, each by its first block. All are verified against their leaves.
    pub(crate) async fn plaintext(&self, blocks: &[(u64, Entry)]) -> Result<Vec<(u64, Plaintext)>> {
        let wrong = |block: u64| damaged(format!("block {block} does not match its leaf"));
        let blobs = blocks.iter().map(|(block, entry)| entry.block().ok_or_else(|| wrong(*block)));
        let read = self.packs.read(&blobs.collect::<Result<Vec<_>>>()?, Form::Opened).await?;
        let mut read = read.into_iter();
        let runs = blocks.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| {
            let mut sealed = Buffer::dirty(run.len());
            for (place, block) in sealed.chunks_exact_mut(BLOCK).zip(&mut read) {
                place.copy_from_slice(&block);
            }
            let leaves: Vec<Leaf> = run.iter().map(|(_, entry)| entry.leaf()).collect();
            let (data, forged) = self.cipher.open(run[0].0, &leaves, sealed);
            forged.first().map_or(Ok((run[0].0, data)), |block| Err(wrong(*block)))
        });
        runs.collect()
    }
}
