//! Serving connections, a limited number at a time.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

/// Lets a lack of file descriptors pass.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Gives each connection a tokio task, for ever. Past `most`, they wait in the kernel's queue.
pub async fn serve_connections<Socket, Address, Accepted, Served>(
    most: usize,
    accept: impl Fn() -> Accepted,
    serve: impl Fn(Socket) -> Served,
) where
    Accepted: Future<Output = io::Result<(Socket, Address)>>,
    Served: Future + Send + 'static,
{
    let slots = Arc::new(Semaphore::new(most));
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
