//! A connection to the control socket that goes on after its request: each frame is a head in JSON, and some bytes.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

/// The longest head is a listing, and this has the packs of 16 TiB.
const MAX_HEAD_BYTES: usize = 256 << 20;
const MAX_BODY_BYTES: usize = 16 << 20;
/// With the usual one, a pack takes dozens of turns between the two processes.
const SOCKET_BUFFER_BYTES: usize = 2 << 20;

pub(crate) struct Incoming(pub(crate) BufReader<OwnedReadHalf>);

pub(crate) struct Outgoing(pub(crate) OwnedWriteHalf);

pub(crate) fn split(socket: UnixStream) -> (Incoming, Outgoing) {
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES).ok();
    let (reader, writer) = socket.into_split();
    (Incoming(BufReader::new(reader)), Outgoing(writer))
}

impl Incoming {
    /// The next frame's head, and the length of the body that must be read next.
    pub(crate) async fn head<T: DeserializeOwned>(&mut self) -> io::Result<(T, usize)> {
        let (head, body) = (self.0.read_u32_le().await?, self.0.read_u32_le().await?);
        if head as usize > MAX_HEAD_BYTES || body as usize > MAX_BODY_BYTES {
            return Err(io::Error::other("a message is over the limit"));
        }
        Ok((serde_json::from_slice(&self.body(head as usize).await?)?, body as usize))
    }

    pub(crate) async fn body(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut body = vec![0; length];
        self.0.read_exact(&mut body).await.map(|_| body)
    }
}

impl Outgoing {
    pub(crate) async fn send(&mut self, head: &impl Serialize, body: &[u8]) -> io::Result<()> {
        let head = serde_json::to_vec(head)?;
        let lengths = [head.len(), body.len()].map(|it| u32::try_from(it).unwrap_or(u32::MAX));
        self.0.write_all(&[lengths.map(u32::to_le_bytes).as_flattened(), &head].concat()).await?;
        self.0.write_all(body).await
    }
}
