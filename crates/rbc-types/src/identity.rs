//! Fixed-size byte strings, written in hex.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! byte_string {
    ($(#[$doc:meta])* $name:ident, $length:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(#[serde(with = "hex")] pub [u8; $length]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&hex::encode(&self.0[..4]))
            }
        }
    };
}

byte_string!(
    /// Drawn at random by `rbc init`. Every key depends on it.
    VolumeId,
    16
);

byte_string!(
    /// The public key that one process made when it started. A restart is a new identity.
    Identity,
    32
);

byte_string!(
    /// A SHA-256 hash or HMAC.
    Digest,
    32
);

byte_string!(
    /// The first half of the hash of a snapshot's manifest.
    SnapshotId,
    16
);

impl SnapshotId {
    pub fn of(hash: Digest) -> Self {
        Self(*hash.0.first_chunk().expect("a hash is twice as long"))
    }
}
