//! Serving connections, a limited number at a time.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::sync::Semaphore;

/// Lets a lack of file descriptors pass.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// `wanted`, or a quarter of the descriptors that this process may have if that is less. Strangers
/// can fill two ports at once, and must leave enough for the ledger, the peers and the operator.
pub fn share_of_descriptors(wanted: usize) -> usize {
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| usize::try_from(limit).ok());
    limit.map_or(wanted, |limit| wanted.min(limit.div_ceil(4)))
}

/// Gives each connection a tokio task, for ever. Past `most`, or its [`share_of_descriptors`], they
/// wait in the kernel's queue.
pub async fn serve_connections<Socket, Address, Accepted, Served>(
    most: usize,
    accept: impl Fn() -> Accepted,
    serve: impl Fn(Socket) -> Served,
) where
    Accepted: Future<Output = io::Result<(Socket, Address)>>,
    Served: Future + Send + 'static,
{
    let slots = Arc::new(Semaphore::new(share_of_descriptors(most)));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((socket, _)) = accept().await else {
            tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            continue;
        };
        let served = serve(socket);
        tokio::spawn(async move {
            served.await;
            drop(slot);
        });
    }
}
