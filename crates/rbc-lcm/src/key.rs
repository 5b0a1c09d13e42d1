//! Sealing values, in their Borsh encoding, as: version, ciphertext with its tag, nonce.
//!
//! Nonces are random, because a counter would be rolled back with the state. The cipher is
//! AES-256-GCM-SIV, so that even a repeated one would show only whether two values are equal.

use std::io;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use borsh::{BorshDeserialize, BorshSerialize};
use zeroize::Zeroizing;

use crate::Error;

const VERSION: u8 = 1;

/// Seals a server's state or a group's messages. It is wiped when it is dropped.
pub struct Key {
    bytes: Zeroizing<[u8; 32]>,
    cipher: RandomizedNonceKey,
}

/// Nothing that is sealed as one of these opens as another.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Request = 1,
    Reply = 2,
    State = 3,
}

impl Key {
    /// `bytes` must be random.
    pub fn new(bytes: &[u8; 32]) -> Self {
        let cipher = RandomizedNonceKey::new(&AES_256_GCM_SIV, bytes).expect("the length is right");
        Self { bytes: Zeroizing::new(*bytes), cipher }
    }

    /// A new key, from the system's random source.
    pub fn random() -> Self {
        Self::new(&Zeroizing::new(random()))
    }

    /// Its bytes, to keep or hand over in secret.
    pub fn expose(&self) -> &[u8; 32] {
        &self.bytes
    }

    pub(crate) fn seal(&self, kind: Kind, value: &impl BorshSerialize) -> Vec<u8> {
        let mut sealed = encode(value);
        let (nonce, tag) = self
            .cipher
            .seal_in_place_separate_tag(kind.label(), &mut sealed[1..])
            .expect("nothing here has 64 GiB");
        sealed.extend(tag.as_ref());
        sealed.extend(nonce.as_ref());
        sealed
    }

    pub(crate) fn open<T: BorshDeserialize>(&self, kind: Kind, sealed: &[u8]) -> Result<T, Error> {
        let (text, nonce) =
            body(sealed)?.split_last_chunk::<NONCE_LEN>().ok_or(Error::Unreadable)?;
        let mut text = Zeroizing::new(text.to_vec());
        let text = self.cipher.open_in_place(Nonce::from(nonce), kind.label(), &mut text);
        borsh::from_slice(text.map_err(|_| Error::Unreadable)?).map_err(|_| Error::Unreadable)
    }
}

impl Kind {
    fn label(self) -> Aad<[u8; 5]> {
        Aad::from([b'l', b'c', b'm', VERSION, self as u8])
    }
}

impl Clone for Key {
    fn clone(&self) -> Self {
        Self::new(&self.bytes)
    }
}

impl BorshSerialize for Key {
    fn serialize<W: io::Write>(&self, writer: &mut W) -> io::Result<()> {
        self.expose().serialize(writer)
    }
}

impl BorshDeserialize for Key {
    fn deserialize_reader<R: io::Read>(reader: &mut R) -> io::Result<Self> {
        Ok(Self::new(&Zeroizing::new(BorshDeserialize::deserialize_reader(reader)?)))
    }
}

/// The version and `value`. It has room to be sealed, so no move leaves a secret behind.
pub(crate) fn encode(value: &impl BorshSerialize) -> Vec<u8> {
    let length = borsh::object_length(value).expect("the value has a Borsh encoding");
    let mut bytes = Vec::with_capacity(1 + length + AES_256_GCM_SIV.tag_len() + NONCE_LEN);
    borsh::to_writer(&mut bytes, &(VERSION, value)).expect("the value has a Borsh encoding");
    bytes
}

pub(crate) fn decode<T: BorshDeserialize>(bytes: &[u8]) -> Result<T, Error> {
    borsh::from_slice(body(bytes)?).map_err(|_| Error::Unreadable)
}

fn body(bytes: &[u8]) -> Result<&[u8], Error> {
    match bytes {
        [VERSION, body @ ..] => Ok(body),
        [version, ..] if *version > VERSION => Err(Error::Newer(*version)),
        _ => Err(Error::Unreadable),
    }
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system supplies random bytes");
    bytes
}
