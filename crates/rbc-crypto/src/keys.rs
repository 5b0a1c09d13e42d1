//! Every key is HKDF-SHA256 of (volume key, volume id, purpose), and serves one purpose (R1).

use std::fmt;

use rbc_types::{Digest, VolumeId};
use ring::{aead, digest, hkdf, hmac};
use zeroize::Zeroizing;

use crate::ObjectKey;

/// The one secret of a volume. It is boxed, so that moving it leaves no copies.
#[derive(Clone)]
pub struct VolumeKey(Box<Zeroizing<[u8; 32]>>);

/// The keys derived from a [`VolumeKey`].
pub struct Keys {
    pub volume: VolumeId,
    pub batch: MacKey,
    pub journal: MacKey,
    pub superblock: MacKey,
    pub ledger: MacKey,
    pub image: MacKey,
    root: hkdf::Prk,
}

/// An HMAC-SHA256 key.
pub struct MacKey(hmac::Key);

impl VolumeKey {
    pub fn new(bytes: Zeroizing<[u8; 32]>) -> Self {
        Self(Box::new(bytes))
    }

    /// Zeros, to be filled in place through [`VolumeKey::expose_mut`].
    pub fn blank() -> Self {
        Self(Box::default())
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn expose_mut(&mut self) -> &mut [u8; 32] {
        &mut self.0
    }

    pub fn derive(&self, volume: VolumeId) -> Keys {
        let root = hkdf::Salt::new(hkdf::HKDF_SHA256, &volume.0).extract(self.expose());
        let mac = |purpose: &[u8]| MacKey(expand(&root, &[purpose], hmac::HMAC_SHA256).into());
        Keys {
            volume,
            batch: mac(b"rbc/1 batch"),
            journal: mac(b"rbc/1 journal"),
            superblock: mac(b"rbc/1 superblock"),
            ledger: mac(b"rbc/1 ledger"),
            image: mac(b"rbc/1 image"),
            root,
        }
    }
}

impl fmt::Debug for VolumeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("VolumeKey(secret)")
    }
}

impl Keys {
    /// The Ed25519 seed of the volume's certificate authority.
    pub fn authority_seed(&self) -> Zeroizing<[u8; 32]> {
        self.seed(b"rbc/1 authority")
    }

    /// The Ed25519 seed of the key that owns the volume's record in a Nimble ledger.
    pub fn owner_seed(&self) -> Zeroizing<[u8; 32]> {
        self.seed(b"rbc/1 owner")
    }

    /// The Ed25519 seed of the volume's client certificate for etcd.
    pub fn client_seed(&self) -> Zeroizing<[u8; 32]> {
        self.seed(b"rbc/1 client")
    }

    fn seed(&self, purpose: &[u8]) -> Zeroizing<[u8; 32]> {
        let mut seed = Zeroizing::new([0; 32]);
        expand(&self.root, &[purpose], hkdf::HKDF_SHA256)
            .fill(&mut *seed)
            .expect("the seed is as long as a SHA-256 hash");
        seed
    }

    pub(crate) fn block_key(&self, salt: &[u8; 12]) -> aead::LessSafeKey {
        self.aead_key(b"rbc/1 block", salt)
    }

    /// For the pack with this `id`, which has a random salt.
    pub fn pack_key(&self, id: &[u8]) -> ObjectKey {
        ObjectKey(self.aead_key(b"rbc/1 pack", id))
    }

    /// For the manifest or table with this `header`, which has one too.
    pub fn envelope_key(&self, header: &[u8]) -> ObjectKey {
        ObjectKey(self.aead_key(b"rbc/1 envelope", header))
    }

    /// For a bucket's credentials in a configuration. The `header` has a random salt.
    pub fn credentials_key(&self, header: &[u8]) -> ObjectKey {
        ObjectKey(self.aead_key(b"rbc/1 credentials", header))
    }

    fn aead_key(&self, purpose: &[u8], salt: &[u8]) -> aead::LessSafeKey {
        aead::LessSafeKey::new(expand(&self.root, &[purpose, salt], &aead::AES_256_GCM).into())
    }
}

fn expand<'a, L: hkdf::KeyType>(
    root: &'a hkdf::Prk,
    purpose: &'a [&'a [u8]],
    length: L,
) -> hkdf::Okm<'a, L> {
    root.expand(purpose, length).expect("32 bytes are within HKDF's limit")
}

impl MacKey {
    pub fn sign(&self, message: &[u8]) -> Digest {
        to_digest(hmac::sign(&self.0, message).as_ref())
    }

    /// Compares in constant time.
    #[must_use]
    pub fn verify(&self, message: &[u8], tag: &[u8]) -> bool {
        hmac::verify(&self.0, message, tag).is_ok()
    }

    /// The message in `signed`, if its last 32 bytes are that message's tag.
    pub fn open<'a>(&self, signed: &'a [u8]) -> Option<&'a [u8]> {
        let (message, tag) = signed.split_last_chunk::<32>()?;
        self.verify(message, tag).then_some(message)
    }
}

pub fn sha256(bytes: &[u8]) -> Digest {
    to_digest(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn to_digest(bytes: &[u8]) -> Digest {
    Digest(bytes.try_into().expect("SHA-256 gives 32 bytes"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_key_serves_two_purposes_or_two_volumes() {
        let key = VolumeKey::new([7; 32].into());
        let mut tags = HashSet::new();
        for volume in [VolumeId([1; 16]), VolumeId([2; 16])] {
            let keys = key.derive(volume);
            let as_mac = |bytes: &[u8]| MacKey(hmac::Key::new(hmac::HMAC_SHA256, bytes));
            let mut block_key = [0; 32];
            expand(&keys.root, &[b"rbc/1 block", &[0; 12]], hkdf::HKDF_SHA256)
                .fill(&mut block_key)
                .unwrap();
            let others = [
                block_key,
                *keys.authority_seed(),
                *keys.owner_seed(),
                *keys.client_seed(),
                [7; 32],
            ]
            .map(|key| as_mac(&key));
            let macs = [&keys.batch, &keys.journal, &keys.superblock, &keys.ledger, &keys.image];
            tags.extend(macs.into_iter().chain(&others).map(|mac| mac.sign(b"probe")));
            let objects = [keys.pack_key(&[]), keys.envelope_key(&[]), keys.credentials_key(&[])];
            tags.extend(objects.map(|key| {
                let mut sealed = Vec::new();
                key.append(&mut sealed, &[]);
                crate::sha256(&sealed)
            }));
        }
        // Twelve derived keys for each volume, and the volume key itself.
        assert_eq!(tags.len(), 25);
    }

    #[test]
    fn debug_output_hides_the_key() {
        assert_eq!(format!("{:?}", VolumeKey::new([7; 32].into())), "VolumeKey(secret)");
    }
}
