//! [`rbc_node::Peer`] over gRPC and mutual TLS 1.3, and the release of the volume key.

mod authority;
mod client;
mod release;
mod server;
mod sighting;
mod socket;
#[cfg(test)]
mod tests;
mod tls;
mod verifier;
mod wire;

pub use authority::{KeyPin, PinnedKey, ledger_identity};
pub use client::GrpcNetwork;
pub use release::{GiveError, Handover, KeyGiver, receive_key};
pub use server::serve;
pub use sighting::{Lookout, Sighting};
pub use tls::{Credentials, ProcessKey, TlsError};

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
/// How often an idle connection is checked.
const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(1);
