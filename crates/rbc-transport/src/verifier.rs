//! Whom a handshake accepts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rbc_attest::{AttestError, Attester};
use rbc_types::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::verify_tls13_signature;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, OtherError, PeerIncompatible, SignatureScheme,
};

use crate::tls::PROVIDER;

/// Refused clients are logged at most this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// A node that the volume's authority vouches for and, if there is a policy, the hardware too.
#[derive(Debug)]
pub(crate) struct Member<V: ?Sized> {
    pub(crate) authority: Arc<V>,
    pub(crate) attester: Option<Arc<Attester>>,
}

/// A node that has no key yet, so that only the hardware can vouch for it.
#[derive(Debug)]
pub(crate) struct Recipient(pub(crate) Arc<Attester>);

/// The peer proves that it has its certificate's key, without which evidence could be replayed.
macro_rules! proof_of_key {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &PROVIDER.signature_verification_algorithms;
            verify_tls13_signature(message, certificate, signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }
    };
}

impl<V: ?Sized> Member<V> {
    fn check_evidence(&self, certificate: &CertificateDer<'_>) -> Result<(), AttestError> {
        self.attester.as_ref().map_or(Ok(()), |attester| attester.check(certificate).map(drop))
    }
}

impl<V: ServerCertVerifier> ServerCertVerifier for Member<V> {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verified =
            self.authority.verify_server_cert(certificate, intermediates, name, ocsp, now)?;
        self.check_evidence(certificate).map(|()| verified).map_err(refusal)
    }

    proof_of_key!();
}

impl ClientCertVerifier for Member<dyn ClientCertVerifier> {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.authority.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.authority.verify_client_cert(certificate, intermediates, now)?;
        self.check_evidence(certificate).map(|()| verified).inspect_err(log).map_err(refusal)
    }

    proof_of_key!();
}

impl ServerCertVerifier for Recipient {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.0.check_recipient(certificate).map_err(refusal)?;
        Ok(ServerCertVerified::assertion())
    }

    proof_of_key!();
}

fn refusal(error: AttestError) -> Error {
    Error::Other(OtherError(Arc::new(error)))
}

/// Nobody waits for a server's handshake, so only the log can tell why it failed.
fn log(error: &AttestError) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock();
    if last.is_none_or(|last| last.elapsed() >= LOG_INTERVAL) {
        *last = Some(Instant::now());
        tracing::warn!("refused a connection: {error}");
    }
}
