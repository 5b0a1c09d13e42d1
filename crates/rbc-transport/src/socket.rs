//! Making and accepting TLS connections, within limits.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt, future, stream};
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, ClientConfig, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

/// Connections that have not authenticated. Further ones wait in the kernel's queue.
pub(crate) const MAX_HANDSHAKES: usize = 128;
/// The bytes that TLS gathers for one system call. Its default is a quarter of an HTTP/2 frame.
const TLS_BUFFER: Option<usize> = Some(2 * crate::FRAME_BYTES as usize);

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    /// A node speaks gRPC once it has the volume key, and only asks for the key until then.
    #[error("it is waiting for the volume key")]
    OtherProtocol,
    #[error("{0}")]
    Unattested(String),
    #[error("{0}")]
    Failed(io::Error),
}

pub(crate) async fn connect(
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    address: &str,
    limit: Duration,
) -> Result<client::TlsStream<TcpStream>, ConnectError> {
    let connect = async {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let tls = TlsConnector::from(config);
        tls.connect_with(name, socket, |tls| tls.set_buffer_limit(TLS_BUFFER)).await
    };
    let connected = timeout(limit, connect).await.map_err(|_| io::ErrorKind::TimedOut.into());
    connected.flatten().map_err(|error| {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
                ConnectError::OtherProtocol
            }
            Some(rustls::Error::Other(refusal)) => ConnectError::Unattested(refusal.to_string()),
            _ => ConnectError::Failed(error),
        }
    })
}

/// The connections that finish their handshakes within `limit`. It never ends.
pub(crate) fn accept(
    listener: TcpListener,
    config: Arc<ServerConfig>,
    limit: Duration,
) -> impl Stream<Item = server::TlsStream<TcpStream>> {
    let tls = TlsAcceptor::from(config);
    let sockets = stream::unfold(listener, |listener| async move {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => return Some((socket, listener)),
                // Out of descriptors, most likely. The nodes that are connected carry on.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    sockets
        .map(move |socket| {
            // Without this an acknowledgement waits 40 ms. tonic's own setting is not applied to
            // connections that are handed to it.
            socket.set_nodelay(true).ok();
            timeout(limit, tls.accept_with(socket, |tls| tls.set_buffer_limit(TLS_BUFFER)))
        })
        .buffer_unordered(rbc_types::share_of_descriptors(MAX_HANDSHAKES))
        .filter_map(|handshake| future::ready(handshake.ok().and_then(Result::ok)))
}
