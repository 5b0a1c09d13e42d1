//! Accepts connections and spreads them over threads.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rbc_types::BlockDevice;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::handshake::negotiate;
use crate::transmission::transmit;

/// Further connections are closed at once.
const MAX_CONNECTIONS: usize = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Takes many small requests in one system call, and leaves most of a large one uncopied.
const READ_BUFFER_BYTES: usize = 64 << 10;

/// Gives a new connection its device.
pub type Admit = dyn Fn(BorrowedFd) -> io::Result<Arc<dyn BlockDevice>> + Send + Sync;

/// Serves until it is dropped, which also closes every connection.
pub struct NbdServer {
    free_slots: Arc<Semaphore>,
    _stop: DropGuard,
}

impl NbdServer {
    /// Each connection runs on one of `workers`, which does its sealing and its reads.
    pub fn start(listener: UnixListener, admit: Box<Admit>, workers: Vec<Handle>) -> Self {
        let (stop, free_slots) =
            (CancellationToken::new(), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let accepting = accept(listener, admit, workers, free_slots.clone(), stop.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(accepting));
        Self { free_slots, _stop: stop.drop_guard() }
    }

    pub fn connections(&self) -> usize {
        MAX_CONNECTIONS - self.free_slots.available_permits()
    }
}

async fn accept(
    listener: UnixListener,
    admit: Box<Admit>,
    workers: Vec<Handle>,
    slots: Arc<Semaphore>,
    stop: CancellationToken,
) {
    for worker in workers.iter().cycle() {
        let Ok(socket) = listener.accept().await.and_then(|(socket, _)| socket.into_std()) else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(slot) = slots.clone().try_acquire_owned() else {
            tracing::warn!(
                "an NBD client was turned away: {MAX_CONNECTIONS} are connected already"
            );
            continue;
        };
        // Room for a whole 1 MiB reply, if the system allows it, saves a wake-up for each part.
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, 2 << 20).ok();
        let device = match admit(socket.as_fd()) {
            Ok(device) => device,
            Err(error) => {
                tracing::error!("an NBD client was turned away: {error}");
                continue;
            }
        };
        worker.spawn(stop.clone().run_until_cancelled_owned(async move {
            let served = async {
                let mut socket = UnixStream::from_std(socket)?;
                let (reader, writer) = socket.split();
                serve_connection(reader, writer, &*device).await
            };
            if let Some(error) =
                served.await.err().filter(|error| error.kind() == io::ErrorKind::InvalidData)
            {
                tracing::warn!("{error}");
            }
            drop(slot);
        }));
    }
}

/// Speaks NBD to one client until it leaves.
pub async fn serve_connection(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    device: &dyn BlockDevice,
) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, reader);
    let negotiation = negotiate(&mut reader, &mut writer, device);
    if let Some(terms) = tokio::time::timeout(HANDSHAKE_TIMEOUT, negotiation).await?? {
        transmit(reader, writer, device, terms).await?;
    }
    Ok(())
}

pub(crate) fn violation(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("an NBD client was disconnected for sending {what}"),
    )
}
