//! The volume's certificate authority. It is derived from the key, so there is no PKI to run.

use std::sync::Arc;

use rbc_crypto::{Keys, VolumeKey};
use rbc_types::{Digest, VolumeId};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use zeroize::Zeroizing;

use crate::TlsError;

/// The DER of a PKCS#8 Ed25519 key up to its 32-byte seed (RFC 8410).
const PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// What a configuration pins, to tell the volume's key from any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyPin {
    pub volume: VolumeId,
    /// The public key of the volume's certificate authority.
    pub authority: Digest,
}

/// A volume key that has matched its pin, and the keys that are derived from it.
#[derive(Clone)]
pub struct PinnedKey {
    pub key: VolumeKey,
    pub keys: Arc<Keys>,
}

impl KeyPin {
    pub fn of(keys: &Keys) -> Result<Self, TlsError> {
        Ok(Self { volume: keys.volume, authority: Digest(public_key(&authority_key(keys)?)) })
    }

    /// `None` unless `key` is the pinned one.
    pub fn open(&self, key: VolumeKey) -> Option<PinnedKey> {
        let keys = Arc::new(key.derive(self.volume));
        Self::of(&keys).is_ok_and(|pin| pin == *self).then_some(PinnedKey { key, keys })
    }
}

/// A certificate and its private key, in PEM, that show a ledger that the caller has the volume key.
///
/// The ledger trusts this very certificate, which can sign no other: trusting the authority would
/// let the key's holder be any user. So its bytes must be the same in every process and release.
pub fn ledger_identity(keys: &Keys, user: &str) -> Result<(String, String), TlsError> {
    let (mut params, key) = (CertificateParams::default(), key_pair(&keys.client_seed())?);
    params.distinguished_name.push(DnType::CommonName, user);
    params.is_ca = IsCa::ExplicitNoCa;
    let authority = issuer(keys)?;
    Ok((params.signed_by(&key, &authority)?.pem(), key.serialize_pem()))
}

pub(crate) fn issuer(keys: &Keys) -> Result<CertifiedIssuer<'static, KeyPair>, rcgen::Error> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("rbc volume {}", keys.volume));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    CertifiedIssuer::self_signed(params, authority_key(keys)?)
}

fn authority_key(keys: &Keys) -> Result<KeyPair, rcgen::Error> {
    key_pair(&keys.authority_seed())
}

fn key_pair(seed: &[u8; 32]) -> Result<KeyPair, rcgen::Error> {
    let der = Zeroizing::new([&PKCS8_PREFIX[..], seed].concat());
    KeyPair::from_pkcs8_der_and_sign_algo(&PrivatePkcs8KeyDer::from(&der[..]), &PKCS_ED25519)
}

pub(crate) fn public_key(key: &KeyPair) -> [u8; 32] {
    key.public_key_raw().try_into().expect("an Ed25519 public key has 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If a library changes these bytes, every etcd that trusts them turns its volumes away.
    #[test]
    fn the_certificate_for_etcd_never_changes() {
        let keys = VolumeKey::new([7; 32].into()).derive(VolumeId([1; 16]));
        let (certificate, _) = ledger_identity(&keys, "rbc-pg").unwrap();
        assert_eq!(
            rbc_crypto::sha256(certificate.as_bytes()).to_string(),
            "c424ebb8c0233c9da078fa7775683098a664272e1e5c928ddaf586729dd61847"
        );
    }
}
