//! AES-256-GCM for blocks.
//!
//! A block's key comes from a random salt and its nonce from a counter. Both live only in this
//! process's memory until they are used, so no rollback can make a pair repeat (R1).

use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::sync::Arc;

use bytes::Bytes;
use lru::LruCache;
use rbc_types::{BLOCK, Buffer, Plaintext, Runtime, random};
use ring::aead::{Aad, LessSafeKey, Nonce, Tag};
use thread_local::ThreadLocal;

use crate::Keys;

pub const LEAF_BYTES: usize = size_of::<Leaf>();

/// A salt seals at most this many blocks (64 GiB), far below the limits of GCM and the counter.
const BLOCKS_PER_SALT: u32 = 1 << 24;
/// Each lane remembers the keys of this many salts, in 2.5 MiB. A start adds one for each thread.
const CACHED_KEYS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// All that is needed to open and authenticate one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Leaf {
    salt: [u8; 12],
    counter: [u8; 4],
    tag: [u8; 16],
}

/// Seals and opens blocks. Threads work in parallel, each in a lane of its own.
pub struct Cipher {
    keys: Arc<Keys>,
    runtime: Arc<dyn Runtime>,
    /// A thread that ends leaves its lane to the next.
    lanes: ThreadLocal<RefCell<Lane>>,
}

struct Lane {
    salt: [u8; 12],
    counter: u32,
    /// By salt, as numbers, which are quicker to hash.
    keys: LruCache<(u32, u32, u32), LessSafeKey>,
}

impl Leaf {
    /// Reads as zeros, whatever the disk has.
    pub const ZERO: Self = Self { salt: [0; 12], counter: [0; 4], tag: [0; 16] };

    /// Stands for a leaf that no node has any more. No block verifies against it.
    pub const LOST: Self = Self { salt: [0xFF; 12], counter: [0xFF; 4], tag: [0xFF; 16] };

    fn nonce(&self) -> Nonce {
        let mut nonce = [0; 12];
        nonce[8..].copy_from_slice(&self.counter);
        Nonce::assume_unique_for_key(nonce)
    }
}

impl Cipher {
    pub fn new(keys: Arc<Keys>, runtime: Arc<dyn Runtime>) -> Self {
        Self { keys, runtime, lanes: ThreadLocal::new() }
    }

    /// Encrypts the blocks from number `start` in place, and returns them after their leaves.
    pub fn seal(&self, start: u64, data: Plaintext) -> (Bytes, Bytes) {
        let mut leaves = Vec::with_capacity(data.expose().len() / BLOCK * LEAF_BYTES);
        let sealed = self.with_lane(|lane| {
            data.encrypt(|block| {
                if lane.counter == BLOCKS_PER_SALT {
                    lane.salt = random(&*self.runtime);
                    lane.counter = 0;
                }
                let number = start + (leaves.len() / LEAF_BYTES) as u64;
                let counter = lane.counter.to_be_bytes();
                lane.counter += 1;
                let mut leaf = Leaf { salt: lane.salt, counter, tag: [0; 16] };
                let tag = lane
                    .key(&self.keys, &leaf)
                    .seal_in_place_separate_tag(leaf.nonce(), associated(number), block)
                    .expect("a block is within GCM's length limit");
                leaf.tag.copy_from_slice(tag.as_ref());
                leaves.extend_from_slice(bytemuck::bytes_of(&leaf));
            })
        });
        (leaves.into(), sealed.freeze())
    }

    /// Decrypts the blocks from number `start` in place, and returns them with the numbers of those
    /// that are not authentic. Those are zeroed, so the host's bytes never reach a caller (R2).
    #[must_use]
    pub fn open(&self, start: u64, leaves: &[Leaf], sealed: Buffer) -> (Plaintext, Vec<u64>) {
        let mut plaintext = Plaintext::from(sealed);
        let forged = self.open_in_place(start, leaves, plaintext.expose_mut());
        (plaintext, forged)
    }

    fn open_in_place(&self, start: u64, leaves: &[Leaf], data: &mut [u8]) -> Vec<u64> {
        assert_eq!(leaves.len() * BLOCK, data.len(), "one leaf for each block");
        let mut forged = Vec::new();
        self.with_lane(|lane| {
            for ((number, leaf), block) in (start..).zip(leaves).zip(data.chunks_exact_mut(BLOCK)) {
                if *leaf == Leaf::ZERO {
                    block.fill(0);
                    continue;
                }
                let (nonce, tag) = (leaf.nonce(), Tag::from(leaf.tag));
                let key = lane.key(&self.keys, leaf);
                if key
                    .open_in_place_separate_tag(nonce, associated(number), tag, block, 0..)
                    .is_err()
                {
                    block.fill(0);
                    forged.push(number);
                }
            }
        });
        forged
    }

    /// Whether `sealed` is the ciphertext that `leaf` names for block `number`.
    pub fn verifies(&self, number: u64, leaf: Leaf, sealed: &[u8]) -> bool {
        <[u8; BLOCK]>::try_from(sealed)
            .is_ok_and(|mut copy| self.open_in_place(number, &[leaf], &mut copy).is_empty())
    }

    fn with_lane<T>(&self, work: impl FnOnce(&mut Lane) -> T) -> T {
        let lane = self.lanes.get_or(|| {
            let salt = random(&*self.runtime);
            RefCell::new(Lane { salt, counter: 0, keys: LruCache::sparse(CACHED_KEYS) })
        });
        work(&mut lane.borrow_mut())
    }
}

impl Lane {
    fn key(&mut self, keys: &Keys, leaf: &Leaf) -> &LessSafeKey {
        let salt = bytemuck::cast::<_, [u32; 3]>(leaf.salt).into();
        // Mostly it is the last one again, which takes no search.
        if self.keys.peek_mru().is_none_or(|(last, _)| *last != salt) {
            self.keys.get_or_insert(salt, || keys.block_key(&leaf.salt));
        }
        self.keys.peek_mru().expect("it has just been used").1
    }
}

fn associated(block: u64) -> Aad<[u8; 8]> {
    Aad::from(block.to_le_bytes())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
    use rbc_testkit::SimRuntime;
    use rbc_types::VolumeId;
    use ring::hkdf;

    use super::*;
    use crate::VolumeKey;

    fn cipher(seed: u64) -> Cipher {
        let keys = VolumeKey::new([7; 32].into()).derive(VolumeId([1; 16]));
        Cipher::new(Arc::new(keys), SimRuntime::new(seed))
    }

    fn seal(cipher: &Cipher, number: u64) -> (Leaf, [u8; BLOCK]) {
        let (leaf, sealed) = cipher.seal(number, Plaintext::copy_of(&[0x5A; BLOCK]));
        (*bytemuck::from_bytes(&leaf), sealed[..].try_into().unwrap())
    }

    #[tokio::test]
    async fn another_aes_gcm_agrees_on_ciphertext_and_tag() {
        let (leaf, sealed) = seal(&cipher(1), 9);
        let mut key = [0; 32];
        let root = hkdf::Salt::new(hkdf::HKDF_SHA256, &[1; 16]).extract(&[7; 32]);
        let purpose: [&[u8]; 2] = [b"rbc/1 block", &leaf.salt];
        root.expand(&purpose, hkdf::HKDF_SHA256).unwrap().fill(&mut key).unwrap();

        let mut block = [0x5A; BLOCK];
        let nonce = *leaf.nonce().as_ref();
        let tag = Aes256Gcm::new(&key.into())
            .encrypt_inout_detached(&nonce.into(), &9u64.to_le_bytes(), (&mut block[..]).into())
            .unwrap();
        assert_eq!(block, sealed);
        assert_eq!(tag[..], leaf.tag);
    }

    #[tokio::test]
    async fn rewriting_one_block_never_repeats_a_nonce_even_after_a_restart() {
        let mut pairs = HashSet::new();
        for process in [cipher(1), cipher(2)] {
            for _ in 0..100 {
                let (leaf, _) = seal(&process, 0);
                assert!(pairs.insert((leaf.salt, leaf.counter)));
            }
        }
    }

    #[tokio::test]
    async fn a_worn_salt_is_replaced() {
        let cipher = cipher(1);
        cipher.with_lane(|lane| lane.counter = BLOCKS_PER_SALT - 1);
        let (last, _) = seal(&cipher, 0);
        let (next, sealed) = seal(&cipher, 0);
        assert_ne!(last.salt, next.salt);
        assert!(cipher.verifies(0, next, &sealed));
    }

    #[tokio::test]
    async fn changed_moved_and_stale_blocks_are_refused_and_wiped() {
        let cipher = cipher(1);
        let (_, stale) = seal(&cipher, 3);
        let (leaf, sealed) = seal(&cipher, 3);
        let mut flipped = sealed;
        flipped[100] ^= 1;
        let attacks =
            [(3, leaf, flipped), (4, leaf, sealed), (3, leaf, stale), (3, Leaf::LOST, sealed)];
        for (number, leaf, block) in attacks {
            let (opened, forged) = cipher.open(number, &[leaf], Buffer::copy_of(&block));
            assert_eq!((opened.expose(), forged), (&[0; BLOCK][..], vec![number]));
        }
        let (opened, forged) = cipher.open(3, &[leaf], Buffer::copy_of(&sealed));
        assert_eq!((opened.expose(), forged), (&[0x5A; BLOCK][..], vec![]));
    }
}
