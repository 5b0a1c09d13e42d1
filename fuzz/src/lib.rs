//! Each target turns an input into something that a parser meets, and returns whether the parser
//! accepted it. It panics if the parser does, or if what was accepted breaks a limit.
//!
//! Most parsers lie behind a MAC that a fuzzer would never pass, so the targets sign what they make.
//! That tests more than the host can do.

mod disk;
mod evidence;
mod messages;
mod repository;
mod socket;

use std::sync::{Arc, LazyLock};

use rbc_crypto::{Keys, VolumeKey};
use rbc_types::VolumeId;

pub use disk::{journal, superblock};
pub use evidence::{azure, tdx, tpm};
pub use messages::{batch, record};
pub use repository::repository;
pub use socket::nbd;

static KEYS: LazyLock<Arc<Keys>> =
    LazyLock::new(|| Arc::new(VolumeKey::new([7; 32].into()).derive(VolumeId([1; 16]))));

/// After an odd first byte, the input stands for itself. Otherwise it is a list of edits to a valid
/// `sample`, so that the fuzzer needs no corpus to start from.
fn edited(sample: &[u8], input: &[u8]) -> Vec<u8> {
    let (mode, rest) = input.split_first().unwrap_or((&0, &[]));
    if mode % 2 == 1 {
        return rest.to_vec();
    }
    let mut bytes = sample.to_vec();
    for &[low, high, kind, byte] in rest.as_chunks().0 {
        let at = usize::from(u16::from_le_bytes([low, high])) % (bytes.len() + 1);
        let (removed, added) = [(1, 1), (1, 1), (1, 1), (8, 8), (7, 7), (0, 1), (0, 19), (1, 0)]
            [usize::from(kind % 8)];
        bytes.splice(at..bytes.len().min(at + removed), vec![byte; added]);
    }
    bytes
}
