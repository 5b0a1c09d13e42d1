//! Hands the volume key to a node that has none.
//!
//! That node listens at its usual address, with a certificate that only its report vouches for.
//! Whoever has the key connects, checks the report, and sends 32 bytes. The node answers with one.
//! It need not know the sender, because it takes no key but the one that its configuration pins.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use rbc_attest::Attester;
use rbc_crypto::VolumeKey;
use rustls::ClientConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;

use crate::socket::{ConnectError, MAX_HANDSHAKES, accept, connect};
use crate::tls::{client_builder, server_builder, server_name};
use crate::verifier::Recipient;
use crate::{KeyPin, PinnedKey, ProcessKey, TlsError};

const PROTOCOL: &[u8] = b"rbc-key/1";
const TAKEN: u8 = 1;
const NOT_PINNED: u8 = 0;

/// The volume key, and the policy that it is given by.
pub struct KeyGiver {
    key: PinnedKey,
    config: Arc<ClientConfig>,
}

/// A connection to a node that has passed the policy. Dropping it sends nothing.
pub struct Handover<'a> {
    key: &'a VolumeKey,
    stream: TlsStream<TcpStream>,
    address: &'a str,
    limit: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GiveError {
    #[error("it is not waiting for a key")]
    NotWanted,
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unreachable(String),
}

impl KeyGiver {
    pub fn new(key: PinnedKey, attester: Arc<Attester>) -> Self {
        let verifier = Arc::new(Recipient(attester));
        let mut config = client_builder()
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_no_client_auth();
        config.alpn_protocols = vec![PROTOCOL.to_vec()];
        // A resumed session would skip the report.
        config.resumption = rustls::client::Resumption::disabled();
        Self { key, config: config.into() }
    }

    /// Checks the node's report. Each step gets `limit`.
    pub async fn greet<'a>(
        &'a self,
        node: &str,
        address: &'a str,
        limit: Duration,
    ) -> Result<Handover<'a>, GiveError> {
        let connected = connect(self.config.clone(), server_name(node), address, limit).await;
        let stream = connected.map_err(|error| match error {
            ConnectError::OtherProtocol => GiveError::NotWanted,
            ConnectError::Unattested(why) => GiveError::Refused(why),
            ConnectError::Failed(error) => unreachable(address, &error),
        })?;
        Ok(Handover { key: &self.key.key, stream, address, limit })
    }

    /// On the operator's own authority. A node must ask the ledger between the two steps.
    pub async fn give(&self, node: &str, address: &str, limit: Duration) -> Result<(), GiveError> {
        self.greet(node, address, limit).await?.give().await
    }
}

impl Handover<'_> {
    pub async fn give(mut self) -> Result<(), GiveError> {
        let exchange = async {
            self.stream.write_all(self.key.expose()).await?;
            self.stream.flush().await?;
            self.stream.read_u8().await
        };
        match timeout(self.limit, exchange).await.map_err(io::Error::from).flatten() {
            Ok(TAKEN) => Ok(()),
            Ok(_) => Err(GiveError::Refused("its configuration pins another key".into())),
            Err(error) => Err(unreachable(self.address, &error)),
        }
    }
}

fn unreachable(address: &str, error: &io::Error) -> GiveError {
    GiveError::Unreachable(format!("cannot reach {address}: {error}"))
}

/// Waits until someone sends the pinned key. A connection gets `limit` for each step.
pub async fn receive_key(
    listener: TcpListener,
    process: &ProcessKey,
    pin: &KeyPin,
    limit: Duration,
    on_wrong_key: impl Fn(),
) -> Result<PinnedKey, TlsError> {
    let (chain, private) = process.self_signed()?;
    let mut config = server_builder().with_no_client_auth().with_single_cert(chain, private)?;
    config.alpn_protocols = vec![PROTOCOL.to_vec()];
    config.send_tls13_tickets = 0;
    let on_wrong_key = &on_wrong_key;
    let offers = accept(listener, config.into(), limit).map(|mut stream| {
        timeout(limit, async move {
            let mut key = VolumeKey::blank();
            stream.read_exact(key.expose_mut()).await.ok()?;
            let pinned = pin.open(key);
            if pinned.is_none() {
                on_wrong_key();
            }
            stream.write_u8(if pinned.is_some() { TAKEN } else { NOT_PINNED }).await.ok();
            stream.shutdown().await.ok();
            pinned
        })
    });
    let mut offers = pin!(offers.buffer_unordered(rbc_types::share_of_descriptors(MAX_HANDSHAKES)));
    loop {
        if let Some(Ok(Some(key))) = offers.next().await {
            return Ok(key);
        }
    }
}
