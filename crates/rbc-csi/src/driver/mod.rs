//! The CSI driver: a node service for volumes that exist already.
//!
//! The kubelet finds it through Kubernetes' node-driver-registrar. It could not call a registration
//! service here, because it sends the socket's path as the authority, which HTTP/2 forbids.

mod access;
mod file_system;
mod local_node;
mod revival;
mod service;
mod shared;
mod staging;
mod volume;

use std::fs;
use std::sync::Arc;

use anyhow::Context;
use rbc_types::Mutex;
use tonic::codegen::http;
use tonic::codegen::tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tower::ServiceExt;
use tower::util::service_fn;

pub use self::shared::DriverOptions;
use self::shared::{Driver, Shared};
use crate::api::Api;
use crate::proto::identity_server::IdentityServer;
use crate::proto::node_server::NodeServer;

/// Serves until SIGTERM or SIGINT, and leaves every mount as it is.
pub async fn drive(options: DriverOptions) -> anyhow::Result<()> {
    let (signalled, api) = (rbc_daemon::stop_signal()?, Api::of_this_pod()?);
    let notes = options.run_root.join(format!(".csi-{}-{}", options.name, options.node));
    fs::create_dir_all(&notes).with_context(|| format!("cannot create {}", notes.display()))?;
    let listener = rbc_daemon::listen(&options.socket);
    let listener =
        listener.with_context(|| format!("cannot listen on {}", options.socket.display()))?;
    tracing::info!("the CSI driver {} serves node {:?}", options.name, options.node);
    let driver = Driver(Arc::new(Shared { options, notes, busy: Mutex::default() }));
    tokio::spawn(revival::watch(driver.clone(), api));

    let (identity, node) = (IdentityServer::new(driver.clone()), NodeServer::new(driver.clone()));
    let route = service_fn(move |request: http::Request<tonic::body::Body>| {
        let (identity, node) = (identity.clone(), node.clone());
        async move {
            match request.uri().path().starts_with("/csi.v1.Identity/") {
                true => identity.oneshot(request).await,
                false => node.oneshot(request).await,
            }
        }
    });
    let incoming = UnixListenerStream::new(listener);
    Server::builder().serve_with_incoming_shutdown(route, incoming, signalled).await?;
    // A call that the kubelet has given up may still be making a file system.
    while !driver.0.busy.lock().is_empty() {
        tokio::time::sleep(local_node::POLL).await;
    }
    Ok(())
}
