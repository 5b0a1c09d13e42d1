//! A marker in the blocks that a test writes, which must never reach the host.

use rbc_types::BLOCK;

/// In the middle of every block that a client writes.
const SECRET: &[u8; 16] = b"the PIN is 1234!";
const SECRET_AT: usize = BLOCK / 2;

pub fn mark_as_plaintext(block: &mut [u8; BLOCK]) {
    block[SECRET_AT..][..SECRET.len()].copy_from_slice(SECRET);
}

/// `bytes` are whole blocks that the host is about to see.
pub fn assert_no_plaintext(bytes: &[u8]) {
    let is_secret = |block: &[u8]| block[SECRET_AT..].starts_with(SECRET);
    assert!(!bytes.chunks_exact(BLOCK).any(is_secret), "the host sees plaintext");
}
