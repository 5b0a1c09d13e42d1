//! Which policy a node runs with, as seen from a machine that has the key but no report.
//!
//! The node will refuse such a client, but TLS 1.3 has it prove its own certificate first. The
//! report in that is not judged, because its image may be one that the present policy refuses.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rbc_attest::stated_configuration;
use rbc_crypto::Keys;
use rbc_types::Digest;
use rustls::{ClientConfig, RootCertStore};
use tokio::time::sleep;

use crate::TlsError;
use crate::authority::issuer;
use crate::socket::{ConnectError, connect};
use crate::tls::{client_builder, server_name};

const RETRY: Duration = Duration::from_millis(200);

/// Believes only certificates from the volume's authority.
pub struct Lookout(Arc<ClientConfig>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sighting {
    /// With the fingerprint of its policy, if it has one.
    Running(Option<Digest>),
    /// Nothing listens there, or only a node that waits for the key.
    NotRunning,
    /// It may be running. Says why that is not known.
    Silent(String),
}

impl Lookout {
    pub fn new(keys: &Keys) -> Result<Self, TlsError> {
        let mut roots = RootCertStore::empty();
        roots.add(issuer(keys)?.der().clone())?;
        let mut config = client_builder().with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.resumption = rustls::client::Resumption::disabled();
        Ok(Self(config.into()))
    }

    /// Tries until `limit`, because a node that has just got the key drops its connections.
    pub async fn look(&self, node: &str, address: &str, limit: Duration) -> Sighting {
        let began = Instant::now();
        loop {
            match self.glance(node, address, limit.saturating_sub(began.elapsed())).await {
                Sighting::Silent(_) if began.elapsed() + 2 * RETRY < limit => sleep(RETRY).await,
                sighting => return sighting,
            }
        }
    }

    async fn glance(&self, node: &str, address: &str, limit: Duration) -> Sighting {
        let silent = |why: String| Sighting::Silent(format!("{address}: {why}"));
        match connect(self.0.clone(), server_name(node), address, limit).await {
            Ok(stream) => {
                let own = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
                match stated_configuration(own.map_or(&[], |certificate| certificate)) {
                    Ok(policy) => Sighting::Running(policy.map(Digest)),
                    Err(error) => silent(error.to_string()),
                }
            }
            Err(ConnectError::OtherProtocol) => Sighting::NotRunning,
            Err(ConnectError::Failed(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                Sighting::NotRunning
            }
            Err(error) => silent(error.to_string()),
        }
    }
}
