//! Pooled memory that is aligned for `O_DIRECT`.
//!
//! A confidential VM copies all of a buffer to the host, for a read too. So a [`Buffer`] never
//! holds a secret, not even as stale contents, and a [`Plaintext`] is wiped before it is pooled.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use memmap2::MmapMut;

use crate::{BLOCK, Mutex};

/// Whole blocks of aligned memory that the host may see. They return to a pool on drop.
pub struct Buffer {
    storage: Storage,
    blocks: usize,
}

/// Bytes that the host must not see. They pass for no other bytes, and become a [`Buffer`] only by
/// being encrypted.
pub struct Plaintext {
    buffer: Buffer,
    length: usize,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(4096))]
struct Aligned([u8; BLOCK]);

enum Storage {
    Heap(Vec<Aligned>),
    /// It takes memory only as it is written, and gives that back. The allocator cannot give back
    /// what is locked.
    Mapped(MmapMut),
    /// A part until it is dropped, and the idle parts of its [`Stock`].
    Stocked(Option<Part>, Arc<Mutex<Vec<Part>>>),
}

/// It is boxed, so that a buffer is quick to move.
type Part = Box<BytesMut>;

/// Small buffers from one stretch of memory, which the kernel can pin once for all requests. That
/// memory stays for as long as the stock does.
pub struct Stock {
    idle: Arc<Mutex<Vec<Part>>>,
    addresses: Range<usize>,
    /// What alignment has left over. It keeps the whole.
    _memory: BytesMut,
}

/// Larger buffers (over 1 MiB) are mapped.
const MAX_HEAP_BLOCKS: usize = 256;
/// Class `n` holds buffers of `2^n` blocks, so the largest pooled buffer is 4 MiB.
const CLASSES: usize = 11;
/// The process's pool keeps at most this many idle blocks (64 MiB); the rest are freed.
const MAX_IDLE_BLOCKS: usize = 16_384;
/// Before that, each thread keeps this many (512 KiB) in each class up to 64 KiB, and needs no lock for them.
const THREADS_IDLE_BLOCKS: usize = 128;
const THREADS_CLASSES: usize = 5;

struct Pool {
    classes: [Vec<Storage>; CLASSES],
    /// How many more idle blocks it takes.
    room: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool::new(MAX_IDLE_BLOCKS));

thread_local! {
    static THREADS_POOLS: RefCell<[Pool; THREADS_CLASSES]> =
        const { RefCell::new([const { Pool::new(THREADS_IDLE_BLOCKS) }; THREADS_CLASSES]) };
}

impl Pool {
    const fn new(room: usize) -> Self {
        Self { classes: [const { Vec::new() }; CLASSES], room }
    }

    /// Tries `work` on each pool that has buffers of `class`, the nearest first.
    fn each<T>(class: usize, mut work: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        let own = (class < THREADS_CLASSES)
            .then(|| THREADS_POOLS.try_with(|pools| work(&mut pools.borrow_mut()[class])));
        own.and_then(Result::ok).flatten().or_else(|| work(&mut POOL.lock()))
    }
}

impl Storage {
    const NONE: Self = Self::Heap(Vec::new());

    fn new(blocks: usize) -> Self {
        let mapped = (blocks > MAX_HEAP_BLOCKS).then(|| MmapMut::map_anon(blocks * BLOCK).ok());
        mapped.flatten().map_or_else(|| Self::Heap(bytemuck::zeroed_vec(blocks)), Self::Mapped)
    }

    fn blocks(&self) -> usize {
        match self {
            Self::Heap(blocks) => blocks.len(),
            Self::Mapped(bytes) => bytes.len() / BLOCK,
            Self::Stocked(..) => Stock::BYTES_EACH / BLOCK,
        }
    }
}

impl Stock {
    /// It has this many buffers, of up to two blocks each: 512 KiB.
    const BUFFERS: usize = 64;
    const BYTES_EACH: usize = 2 * BLOCK;

    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    /// Like [`Buffer::dirty`], which it is if the stock has none that fits.
    pub fn dirty(&self, blocks: usize) -> Buffer {
        match (blocks * BLOCK <= Self::BYTES_EACH).then(|| self.idle.lock().pop()).flatten() {
            Some(bytes) => {
                Buffer { storage: Storage::Stocked(Some(bytes), self.idle.clone()), blocks }
            }
            None => Buffer::dirty(blocks),
        }
    }
}

impl Default for Stock {
    fn default() -> Self {
        let bytes = Self::BUFFERS * Self::BYTES_EACH;
        let mut memory = BytesMut::zeroed(bytes + BLOCK);
        memory.advance(memory.as_ptr().align_offset(BLOCK));
        let start = memory.as_ptr().expose_provenance();
        let idle = (0..Self::BUFFERS).map(|_| memory.split_to(Self::BYTES_EACH).into()).collect();
        Self { idle: Arc::new(Mutex::new(idle)), addresses: start..start + bytes, _memory: memory }
    }
}

impl Buffer {
    /// A buffer that may still hold an earlier user's ciphertext. Overwrite all of it.
    pub fn dirty(blocks: usize) -> Self {
        let capacity = blocks.next_power_of_two();
        let class = capacity.ilog2() as usize;
        if class >= CLASSES {
            return Self { storage: Storage::new(blocks), blocks };
        }
        let reused =
            Pool::each(class, |pool| pool.classes[class].pop().inspect(|_| pool.room += capacity));
        let storage = reused.unwrap_or_else(|| Storage::new(capacity));
        Self { storage, blocks }
    }

    pub fn zeroed(blocks: usize) -> Self {
        let mut buffer = Self::dirty(blocks);
        buffer.fill(0);
        buffer
    }

    /// A copy of `bytes`, padded with zeros to a whole block.
    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut buffer = Self::dirty(bytes.len().div_ceil(BLOCK));
        let (body, padding) = buffer.split_at_mut(bytes.len());
        body.copy_from_slice(bytes);
        padding.fill(0);
        buffer
    }

    /// The same as its slice's length, and quicker.
    pub fn bytes(&self) -> usize {
        self.blocks * BLOCK
    }

    /// Makes the buffer shareable without moving it.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl Plaintext {
    /// It may still hold an earlier user's ciphertext. Overwrite all of it.
    pub fn dirty(length: usize) -> Self {
        Self { buffer: Buffer::dirty(length.div_ceil(BLOCK)), length }
    }

    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut plaintext = Self::dirty(bytes.len());
        plaintext.expose_mut().copy_from_slice(bytes);
        plaintext
    }

    pub fn zeroed(length: usize) -> Self {
        Self { buffer: Buffer::zeroed(length.div_ceil(BLOCK)), length }
    }

    pub fn expose(&self) -> &[u8] {
        &self.buffer[..self.length]
    }

    pub fn expose_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.length]
    }

    /// `encrypt` must turn each block into ciphertext. Panics unless it has whole blocks.
    pub fn encrypt(mut self, encrypt: impl FnMut(&mut [u8])) -> Buffer {
        assert_eq!(self.length, self.buffer.len(), "only whole blocks are encrypted");
        self.buffer.chunks_exact_mut(BLOCK).for_each(encrypt);
        std::mem::replace(&mut self.buffer, Buffer { storage: Storage::NONE, blocks: 0 })
    }
}

impl From<Buffer> for Plaintext {
    fn from(buffer: Buffer) -> Self {
        Self { length: buffer.bytes(), buffer }
    }
}

impl Drop for Plaintext {
    fn drop(&mut self) {
        self.buffer.fill(0);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Storage::Stocked(bytes, idle) = &mut self.storage {
            return idle.lock().extend(bytes.take());
        }
        let capacity = self.storage.blocks();
        if !capacity.is_power_of_two() || capacity.ilog2() as usize >= CLASSES {
            return;
        }
        let class = capacity.ilog2() as usize;
        Pool::each(class, |pool| {
            pool.room = pool.room.checked_sub(capacity)?;
            pool.classes[class].push(std::mem::replace(&mut self.storage, Storage::NONE));
            Some(())
        });
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(blocks) => bytemuck::cast_slice(&blocks[..self.blocks]),
            Storage::Mapped(bytes) => &bytes[..self.blocks * BLOCK],
            Storage::Stocked(part, _) => part.as_ref().map_or(&[], |it| &it[..self.blocks * BLOCK]),
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(blocks) => bytemuck::cast_slice_mut(&mut blocks[..self.blocks]),
            Storage::Mapped(bytes) => &mut bytes[..self.blocks * BLOCK],
            Storage::Stocked(part, _) => {
                part.as_mut().map_or(&mut [], |it| &mut it[..self.blocks * BLOCK])
            }
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_of_every_size_are_aligned() {
        for blocks in [0, 1, 3, 256, 257, 1025] {
            let bytes = Buffer::dirty(blocks).freeze();
            assert_eq!(bytes.len(), blocks * BLOCK);
            assert_eq!(bytes.as_ptr() as usize % BLOCK, 0);
        }
    }

    #[test]
    fn plaintext_never_comes_back_from_the_pool() {
        // No other test uses this class, so the same memory returns.
        let plaintext = Plaintext::copy_of(&[0x5A; 32 * BLOCK]);
        let address = plaintext.expose().as_ptr();
        drop(plaintext);
        let reused = Buffer::dirty(32);
        assert_eq!(reused.as_ptr(), address);
        assert!(reused.iter().all(|&byte| byte == 0));
    }

    #[test]
    fn a_stock_lends_each_part_once_and_gets_it_back_wiped() {
        let stock = Stock::default();
        let is_stocked = |it: &Buffer| stock.addresses().contains(&it.as_ptr().addr());
        assert!(!is_stocked(&stock.dirty(3)));
        for _ in 0..2 {
            let mut taken = Vec::from_iter((0..Stock::BUFFERS).map(|_| stock.dirty(2)));
            assert!(!is_stocked(&stock.dirty(1)));
            for buffer in &mut taken {
                assert!(is_stocked(buffer) && buffer.as_ptr().addr().is_multiple_of(BLOCK));
                assert!(buffer.iter().all(|&byte| byte == 0));
                buffer.fill(0x5A);
            }
            taken.into_iter().for_each(|buffer| drop(Plaintext::from(buffer)));
        }
    }

    #[test]
    fn padding_never_shows_an_earlier_users_bytes() {
        Buffer::dirty(2).fill(0xAA);
        let copy = Buffer::copy_of(&[1; BLOCK + 1]);
        assert!(copy[BLOCK + 1..].iter().all(|&byte| byte == 0));
    }
}
