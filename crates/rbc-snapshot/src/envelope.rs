//! A versioned value that is sealed by itself: a manifest, or the table of a thinned pack.

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_crypto::Keys;
use rbc_types::{Runtime, random};

use crate::error::{Result, SnapshotError, damaged};

const VERSION: u64 = 1;
/// The magic, the version and the salt.
const HEADER_BYTES: usize = 32;

pub(crate) fn seal(
    keys: &Keys,
    runtime: &dyn Runtime,
    magic: &[u8; 8],
    value: &impl BorshSerialize,
) -> Vec<u8> {
    let mut sealed = [&magic[..], &VERSION.to_le_bytes(), &random::<16>(runtime)].concat();
    keys.envelope_key(&sealed).append(&mut sealed, &encode(value));
    sealed
}

/// `None` if it is not authentic. `name` is for errors.
pub(crate) fn open<T: BorshDeserialize>(
    keys: &Keys,
    magic: &[u8; 8],
    name: &str,
    sealed: &[u8],
) -> Result<Option<T>> {
    let parts = sealed.split_first_chunk::<HEADER_BYTES>().filter(|it| it.0.starts_with(magic));
    let Some((header, body)) = parts else { return Ok(None) };
    let version = u64::from_le_bytes(header[8..16].try_into().expect("those are 8 bytes"));
    if version > VERSION {
        return Err(SnapshotError::Newer(name.to_owned(), version));
    }
    let plain = keys.envelope_key(header).open(HEADER_BYTES as u32, body);
    plain.map(|plain| decode(name, &plain)).transpose()
}

pub(crate) fn encode(value: &impl BorshSerialize) -> Vec<u8> {
    borsh::to_vec(value).expect("no list is too long to count")
}

pub(crate) fn decode<T: BorshDeserialize>(name: &str, plain: &[u8]) -> Result<T> {
    borsh::from_slice(plain).map_err(|error| damaged(format!("{name} is malformed ({error})")))
}
