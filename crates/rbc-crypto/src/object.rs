//! AES-256-GCM for the objects of a repository. Each object has a key of its own, from a random
//! salt, and each of its pieces has its offset as the nonce (R1).

use ring::aead::{Aad, LessSafeKey, Nonce};

pub struct ObjectKey(pub(crate) LessSafeKey);

impl ObjectKey {
    pub const TAG_BYTES: usize = 16;

    /// Seals `piece` onto the end of the `object` that this is the key of.
    pub fn append(&self, object: &mut Vec<u8>, piece: &[u8]) {
        let offset = object.len();
        let nonce = nonce(offset.try_into().expect("an object has under 4 GiB"));
        object.extend_from_slice(piece);
        let tag = self.0.seal_in_place_separate_tag(nonce, Aad::empty(), &mut object[offset..]);
        object.extend_from_slice(tag.expect("a piece is within GCM's length limit").as_ref());
    }

    /// `None` unless `sealed` is the piece that was appended at `offset`.
    pub fn open(&self, offset: u32, sealed: &[u8]) -> Option<Vec<u8>> {
        let mut piece = sealed.to_vec();
        let length = self.0.open_in_place(nonce(offset), Aad::empty(), &mut piece).ok()?.len();
        piece.truncate(length);
        Some(piece)
    }
}

fn nonce(offset: u32) -> Nonce {
    let mut nonce = [0; 12];
    nonce[8..].copy_from_slice(&offset.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}
