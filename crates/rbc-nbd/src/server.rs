//! Accepts connections and spreads them over threads.

use std::io::{self, Cursor, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rbc_types::{BlockDevice, Mutex, Pause, Worker};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::handshake::{Terms, negotiate};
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
    shared: Arc<Shared>,
    _stop: DropGuard,
}

/// A connection between two requests, for another server to go on with.
pub struct KeptConnection {
    pub socket: OwnedFd,
    /// A socket that has the bytes which were read ahead, and then ends.
    pub unread: OwnedFd,
    pub terms: Terms,
}

struct Shared {
    listener: UnixListener,
    workers: Vec<Handle>,
    next_worker: AtomicUsize,
    free_slots: Arc<Semaphore>,
    stop: CancellationToken,
    /// Its workers are the connections, and the task that accepts them.
    pause: Arc<Pause>,
    resting: Mutex<Vec<Weak<Resting>>>,
}

/// A connection during a pause, unless descriptors were short, with the bytes that it has read ahead.
struct Resting(Option<OwnedFd>, Vec<u8>, Terms);

impl NbdServer {
    /// Each connection runs on one of `workers`, which does its sealing and its reads.
    pub fn start(listener: UnixListener, admit: Box<Admit>, workers: Vec<Handle>) -> Self {
        let free_slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let (next_worker, stop, pause, resting) = Default::default();
        let shared = Shared { listener, workers, next_worker, free_slots, stop, pause, resting };
        let shared = Arc::new(shared);
        let accepting = shared.clone().accept(admit, Worker::new(shared.pause.clone()));
        tokio::spawn(shared.stop.clone().run_until_cancelled_owned(accepting));
        Self { _stop: shared.stop.clone().drop_guard(), shared }
    }

    /// Goes on with a connection that another server has kept.
    pub fn go_on(&self, kept: KeptConnection, device: Arc<dyn BlockDevice>) -> io::Result<()> {
        let mut unread = Vec::new();
        net::UnixStream::from(kept.unread)
            .take(READ_BUFFER_BYTES as u64)
            .read_to_end(&mut unread)?;
        let slot = self.shared.free_slots.clone().try_acquire_owned().map_err(io::Error::other)?;
        self.shared.spawn((kept.socket.into(), slot), Some((unread, kept.terms)), device);
        Ok(())
    }

    pub fn connections(&self) -> usize {
        MAX_CONNECTIONS - self.shared.free_slots.available_permits()
    }

    /// Once it has begun, every request that was taken has its answer, and no other is taken.
    pub fn pause(&self) -> &Pause {
        &self.shared.pause
    }

    /// The listener and the connections, during a pause.
    pub fn keep(&self) -> io::Result<(OwnedFd, Vec<KeptConnection>)> {
        let keep = |resting: Arc<Resting>| {
            let (Resting(socket, bytes, terms), (mut writer, unread)) =
                (&*resting, net::UnixStream::pair()?);
            writer.set_nonblocking(true)?;
            writer.write_all(bytes)?;
            let socket = socket.as_ref().ok_or(rustix::io::Errno::MFILE)?.try_clone()?;
            Ok(KeptConnection { socket, unread: unread.into(), terms: *terms })
        };
        let resting = self.shared.resting.lock();
        let kept = resting.iter().filter_map(Weak::upgrade).map(keep).collect::<io::Result<_>>()?;
        Ok((self.shared.listener.as_fd().try_clone_to_owned()?, kept))
    }
}

impl Shared {
    async fn accept(self: Arc<Self>, admit: Box<Admit>, _working: Worker<Arc<Pause>>) {
        loop {
            self.pause.rest().await;
            let accepted = tokio::select! {
                accepted = self.listener.accept() => accepted,
                () = self.pause.wanted() => continue,
            };
            let Ok(socket) = accepted.and_then(|(socket, _)| socket.into_std()) else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Ok(slot) = self.free_slots.clone().try_acquire_owned() else {
                tracing::warn!(
                    "an NBD client was turned away: {MAX_CONNECTIONS} are connected already"
                );
                continue;
            };
            // Room for a whole 1 MiB reply, if the system allows it, saves a wake-up for each part.
            rustix::net::sockopt::set_socket_send_buffer_size(&socket, 2 << 20).ok();
            match admit(socket.as_fd()) {
                Ok(device) => self.spawn((socket, slot), None, device),
                Err(error) => tracing::error!("an NBD client was turned away: {error}"),
            }
        }
    }

    fn spawn(
        self: &Arc<Self>,
        (socket, slot): (net::UnixStream, OwnedSemaphorePermit),
        kept: Option<(Vec<u8>, Terms)>,
        device: Arc<dyn BlockDevice>,
    ) {
        let nth = self.next_worker.fetch_add(1, Ordering::Relaxed) % self.workers.len();
        let (shared, working) = (self.clone(), Worker::new(self.pause.clone()));
        self.workers[nth].spawn(self.stop.clone().run_until_cancelled_owned(async move {
            let served = shared.serve(socket, kept, &*device).await;
            if let Some(error) = served.err().filter(|it| it.kind() == io::ErrorKind::InvalidData) {
                tracing::warn!("{error}");
            }
            drop((slot, working));
        }));
    }

    async fn serve(
        &self,
        socket: net::UnixStream,
        kept: Option<(Vec<u8>, Terms)>,
        device: &dyn BlockDevice,
    ) -> io::Result<()> {
        let mut socket = UnixStream::from_std(socket)?;
        let ((reader, mut writer), (unread, terms)) = (socket.split(), kept.unzip());
        let unread = Cursor::new(unread.unwrap_or_default());
        let has_unread = !unread.get_ref().is_empty();
        let mut reader =
            BufReader::with_capacity(READ_BUFFER_BYTES, AsyncReadExt::chain(unread, reader));
        // From here on, only the buffer has bytes that were read ahead.
        if has_unread {
            reader.fill_buf().await?;
        }
        let terms = match terms {
            None => {
                timeout(HANDSHAKE_TIMEOUT, negotiate(&mut reader, &mut writer, device)).await??
            }
            kept => kept,
        };
        let Some(terms) = terms else { return Ok(()) };
        while transmit(&mut reader, &mut writer, device, terms, &self.pause).await? {
            let socket = writer.as_ref().as_fd().try_clone_to_owned().ok();
            let resting = Arc::new(Resting(socket, reader.buffer().to_vec(), terms));
            self.note_resting(&resting);
            self.pause.rest().await;
        }
        Ok(())
    }

    fn note_resting(&self, resting: &Arc<Resting>) {
        let mut all = self.resting.lock();
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(resting));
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
    if let Some(terms) = timeout(HANDSHAKE_TIMEOUT, negotiation).await?? {
        transmit(reader, writer, device, terms, &Pause::default()).await?;
    }
    Ok(())
}

pub(crate) fn violation(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("an NBD client was disconnected for sending {what}"),
    )
}
