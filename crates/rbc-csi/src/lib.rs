//! rbc under Kubernetes. Neither part is on the data path or has a key: both only talk to this
//! machine's nodes, over their control sockets, and to the API server.

mod api;
mod driver;
mod guard;

pub use driver::{DriverOptions, drive};
pub use guard::{GuardOptions, guard};

/// The messages of CSI, for tests that play the kubelet.
pub mod proto {
    tonic::include_proto!("csi.v1");
}
