//! [`rbc_node::Peer`] over gRPC and mutual TLS 1.3.

mod client;
mod server;
mod tls;
mod wire;

pub use client::GrpcNetwork;
pub use server::serve;
pub use tls::{Credentials, TlsError, authority_public_key};

#[allow(unreachable_pub)]
mod proto {
    tonic::include_proto!("rbc.v1");
}

/// The largest message. A batch or a reply of blocks is a little over 2 MiB at most, and a list of
/// batches a little over 3 MiB.
const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// HTTP/2's defaults of 64 KiB and 16 KiB would halve the stream's throughput.
const WINDOW_BYTES: u32 = 4 << 20;
const FRAME_BYTES: u32 = 256 << 10;
/// The bytes that TLS gathers for one system call. Its default is a quarter of a frame.
const TLS_BUFFER: Option<usize> = Some(2 * FRAME_BYTES as usize);
/// How often an idle connection is checked.
const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(1);
