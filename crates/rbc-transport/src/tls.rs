//! Certificates. The authority is derived from the volume key, so there is no PKI to run.

use std::sync::Arc;
use std::time::Duration;

use rbc_crypto::{Keys, sha256};
use rbc_types::{Digest, Identity};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519,
};
use rustls::crypto::{CryptoProvider, aws_lc_rs, ring};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::time_provider::TimeProvider;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use zeroize::Zeroizing;

/// The DER of a PKCS#8 Ed25519 key up to its 32-byte seed (RFC 8410).
const PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// One process's key pair, made when it starts and never stored, and its certificate.
#[derive(Clone)]
pub struct Credentials {
    pub identity: Identity,
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) server: Arc<ServerConfig>,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("cannot set up TLS: {0}")]
    Verifier(#[from] rustls::server::VerifierBuilderError),
}

/// Nothing expires and the host owns the clock, so certificates are checked at one fixed time.
#[derive(Debug)]
struct FixedTime;

impl TimeProvider for FixedTime {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(Duration::from_secs(1 << 31)))
    }
}

impl Credentials {
    pub fn new(keys: &Keys, node: &str) -> Result<Self, TlsError> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("rbc volume {}", keys.volume));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(params, authority_key(keys)?)?;
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;

        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let chain = vec![
            CertificateParams::new([host_name(node)])?.signed_by(&key, &authority)?.der().clone(),
        ];
        let private = || PrivateKeyDer::Pkcs8(key.serialize_der().into());

        // aws-lc has the post-quantum key exchange, and ring the faster AES-GCM.
        let cipher_suites = vec![ring::cipher_suite::TLS13_AES_256_GCM_SHA384];
        let provider = Arc::new(CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() });
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone())
                .build()?;
        let mut server = ServerConfig::builder_with_details(provider.clone(), Arc::new(FixedTime))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), private())?;
        let mut client = ClientConfig::builder_with_details(provider, Arc::new(FixedTime))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, private())?;
        server.alpn_protocols = vec![b"h2".to_vec()];
        client.alpn_protocols = vec![b"h2".to_vec()];
        server.send_tls13_tickets = 0;
        Ok(Self {
            identity: Identity(public_key(&key)),
            client: client.into(),
            server: server.into(),
        })
    }
}

/// What a configuration pins, to tell the volume's key from any other.
pub fn authority_public_key(keys: &Keys) -> Result<Digest, TlsError> {
    Ok(Digest(public_key(&authority_key(keys)?)))
}

fn authority_key(keys: &Keys) -> Result<KeyPair, rcgen::Error> {
    let der = Zeroizing::new([&PKCS8_PREFIX[..], &*keys.authority_seed()].concat());
    KeyPair::from_pkcs8_der_and_sign_algo(&PrivatePkcs8KeyDer::from(&der[..]), &PKCS_ED25519)
}

fn public_key(key: &KeyPair) -> [u8; 32] {
    key.public_key_raw().try_into().expect("an Ed25519 public key has 32 bytes")
}

/// A node's name as a DNS name, which not every node name is.
fn host_name(node: &str) -> String {
    format!("n{}.rbc.invalid", hex::encode(&sha256(node.as_bytes()).0[..16]))
}

pub(crate) fn server_name(node: &str) -> ServerName<'static> {
    host_name(node).try_into().expect("hex digits make a valid DNS name")
}
