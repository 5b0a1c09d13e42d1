//! A process's certificate, and its settings for TLS.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rbc_attest::{AttestError, Attester, EXTENSION_OID};
use rbc_crypto::{Keys, sha256};
use rbc_types::Identity;
use rcgen::{CertificateParams, CustomExtension, KeyPair, PKCS_ED25519};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, ring};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::time_provider::TimeProvider;
use rustls::version::TLS13;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier};

use crate::authority::{issuer, public_key};
use crate::verifier::Member;

/// aws-lc has the post-quantum key exchange, and ring the faster AES-GCM.
pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let cipher_suites = vec![ring::cipher_suite::TLS13_AES_256_GCM_SHA384];
    Arc::new(CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() })
});

/// One process's key pair, made when it starts and never stored, and the report that binds it.
pub struct ProcessKey {
    pub(crate) key: KeyPair,
    pub(crate) attester: Option<Arc<Attester>>,
    pub(crate) evidence: Option<Vec<u8>>,
    /// What the operator should know of the evidence.
    pub warning: Option<String>,
}

/// A process's certificate from the volume's authority, and what it demands of its peers'.
#[derive(Clone)]
pub struct Credentials {
    pub identity: Identity,
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) server: Arc<ServerConfig>,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("this node cannot attest: {0}")]
    Attest(#[from] AttestError),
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

impl ProcessKey {
    /// With an `attester`, it blocks, and fails unless this machine passes the policy.
    pub fn new(attester: Option<Arc<Attester>>) -> Result<Self, TlsError> {
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let evidence = attester.as_ref().map(|attester| attester.prove(key.public_key_raw()));
        let (evidence, warning) = evidence.transpose()?.unzip();
        Ok(Self { key, attester, evidence, warning: warning.flatten() })
    }

    /// The same for a node, which measures its configuration once all else passes.
    pub fn measuring(attester: Option<Arc<Attester>>) -> Result<Self, TlsError> {
        match (Self::new(attester.clone()), &attester) {
            (Err(TlsError::Attest(AttestError::Unmeasured)), Some(own)) => {
                own.measure()?;
                Self::new(attester)
            }
            (made, _) => made,
        }
    }

    pub(crate) fn self_signed(
        &self,
    ) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), TlsError> {
        Ok((vec![self.params(Vec::new())?.self_signed(&self.key)?.into()], self.private()))
    }

    fn params(&self, names: Vec<String>) -> Result<CertificateParams, TlsError> {
        let mut params = CertificateParams::new(names)?;
        let extension = |evidence| CustomExtension::from_oid_content(EXTENSION_OID, evidence);
        params.custom_extensions.extend(self.evidence.clone().map(extension));
        Ok(params)
    }

    fn private(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.serialize_der().into())
    }
}

impl Credentials {
    pub fn new(keys: &Keys, node: &str, process: &ProcessKey) -> Result<Self, TlsError> {
        let authority = issuer(keys)?;
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;
        let own = process.params(vec![host_name(node)])?.signed_by(&process.key, &authority)?;
        let (roots, chain) = (Arc::new(roots), vec![own.der().clone()]);

        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), PROVIDER.clone());
        let clients = Member { authority: clients.build()?, attester: process.attester.clone() };
        let mut server = server_builder()
            .with_client_cert_verifier(Arc::new(clients))
            .with_single_cert(chain.clone(), process.private())?;
        let servers = WebPkiServerVerifier::builder_with_provider(roots, PROVIDER.clone());
        let servers = Member { authority: servers.build()?, attester: process.attester.clone() };
        let mut client = client_builder()
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(servers))
            .with_client_auth_cert(chain, process.private())?;
        server.alpn_protocols = vec![b"h2".to_vec()];
        client.alpn_protocols = vec![b"h2".to_vec()];
        // A resumed session would skip the certificates.
        (server.send_tls13_tickets, client.resumption) = (0, Resumption::disabled());
        Ok(Self {
            identity: Identity(public_key(&process.key)),
            client: client.into(),
            server: server.into(),
        })
    }
}

pub(crate) fn client_builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_details(PROVIDER.clone(), Arc::new(FixedTime));
    builder.with_protocol_versions(&[&TLS13]).expect("the provider has a suite for TLS 1.3")
}

pub(crate) fn server_builder() -> ConfigBuilder<ServerConfig, WantsVerifier> {
    let builder = ServerConfig::builder_with_details(PROVIDER.clone(), Arc::new(FixedTime));
    builder.with_protocol_versions(&[&TLS13]).expect("the provider has a suite for TLS 1.3")
}

/// A node's name as a DNS name, which not every node name is.
fn host_name(node: &str) -> String {
    format!("n{}.rbc.invalid", hex::encode(&sha256(node.as_bytes()).0[..16]))
}

pub(crate) fn server_name(node: &str) -> ServerName<'static> {
    host_name(node).try_into().expect("hex digits make a valid DNS name")
}
