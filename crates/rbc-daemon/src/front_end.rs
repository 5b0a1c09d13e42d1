//! Starts and stops the front end, and keeps `/dev/rbc/NAME` pointing at it.

pub(crate) mod kept;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rbc_loop::LoopDevice;
use rbc_nbd::{Admit, KeptConnection, NbdServer};
use rbc_node::Volume;
use rbc_types::{BlockDevice, VolumeId};
use rbc_ublk::{Server, UblkDevice};
use tokio::net::UnixListener;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::disk::leave_thread;
use crate::holders;
use crate::link::{Link, announce};
use crate::mappings;
use crate::nbd_clients::Clients;
use crate::run_dir::RunDir;
use crate::socket::listen;
use crate::via::Via;
use crate::write_back::write_back;

/// Each front end gives up by itself well before this, unless it is stuck inside the kernel.
const START_PATIENCE: Duration = Duration::from_secs(20);
const CLEAN_UP_PATIENCE: Duration = Duration::from_secs(4);

/// What one node's front ends have in common.
pub(crate) struct Site {
    link: Option<Link>,
    volume: VolumeId,
    run_root: PathBuf,
    mount_point: PathBuf,
    /// Marks this node's devices.
    owner: u64,
    workers: Vec<Handle>,
}

pub(crate) enum FrontEnd {
    Ublk(UblkDevice),
    Loop(LoopDevice),
    Nbd(NbdServer, PathBuf, Arc<Clients>),
}

/// `run_dir` is canonical.
fn owner(run_dir: &RunDir) -> u64 {
    let digest = rbc_crypto::sha256(run_dir.path().as_os_str().as_bytes()).0;
    u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes"))
}

/// By this path it is the running program, and has another name than the processes that `pkill rbc` ends.
fn keeper(id: u32) -> Command {
    let mut keeper = Command::new("/proc/self/exe");
    keeper.args(["keep-device", &id.to_string()]).current_dir("/");
    keeper
}

impl Site {
    /// `run_dir` is canonical and locked, so nothing alive has this site. A device that is
    /// no `volume` gets no link.
    pub(crate) fn new(
        volume: Option<(&str, VolumeId)>,
        run_dir: &RunDir,
        workers: Vec<Handle>,
    ) -> Self {
        Self {
            link: volume.map(|(name, id)| Link::new(name, id)),
            volume: volume.map(|(_, id)| id).unwrap_or_default(),
            run_root: run_dir.path().with_file_name(""),
            mount_point: run_dir.path().join("mount"),
            owner: owner(run_dir),
            workers,
        }
    }

    /// Removes the devices that an earlier process of this node left behind, and no others.
    pub(crate) fn remove_leftovers(&self) {
        let release = |device: &Path| mappings::remove_over(device, self.owner);
        let loops = rbc_loop::remove_leftovers(&self.mount_point, self.owner, release)
            .unwrap_or_else(|error| {
                tracing::warn!("cannot remove a leftover loop device: {error}");
                Vec::new()
            });
        for device in loops.into_iter().chain(rbc_ublk::remove_leftovers(self.owner, release)) {
            tracing::info!("removed the leftover device {}", device.display());
            self.unlink(&device);
        }
    }

    pub(crate) async fn start(
        self: &Arc<Self>,
        via: &Via,
        device: Arc<dyn BlockDevice>,
        volume: Weak<Volume>,
    ) -> io::Result<FrontEnd> {
        if let Via::Nbd(path) = via {
            return self.serve_nbd((listen(path)?, path.clone()), Vec::new(), device, volume);
        }
        let (site, via, (done, started)) = (self.clone(), via.clone(), oneshot::channel());
        spawn_blocking(move || {
            if let Err(Ok(too_late)) = done.send(site.create(&via, device)) {
                too_late.stop().ok();
            }
        });
        let Ok(started) = timeout(START_PATIENCE, started).await else {
            let site = self.clone();
            timeout(CLEAN_UP_PATIENCE, spawn_blocking(move || site.remove_leftovers())).await.ok();
            let hung = format!("it hung for {START_PATIENCE:?}; see the kernel's log");
            return Err(io::Error::new(io::ErrorKind::TimedOut, hung));
        };
        let front_end = started.map_err(io::Error::other)??;
        self.link.iter().for_each(|link| link.point_at(front_end.path()));
        Ok(front_end)
    }

    fn serve_nbd(
        &self,
        (listener, path): (UnixListener, PathBuf),
        kept: Vec<KeptConnection>,
        device: Arc<dyn BlockDevice>,
        volume: Weak<Volume>,
    ) -> io::Result<FrontEnd> {
        let clients = Arc::new(Clients::new((&self.run_root, self.volume), volume, device)?);
        tokio::spawn(Clients::follow_ballots(Arc::downgrade(&clients)));
        let admitting = clients.clone();
        let admit: Box<Admit> = Box::new(move |socket| admitting.admit(socket));
        let server = NbdServer::start(listener, admit, self.workers.clone());
        for connection in kept {
            let device = clients.admit(connection.socket.as_fd())?;
            server.go_on(connection, device)?;
        }
        Ok(FrontEnd::Nbd(server, path, clients))
    }

    fn ublk_server(&self) -> Server {
        let keeper = self.link.is_some().then_some(keeper as _);
        Server { owner: self.owner, farewell: || Box::pin(leave_thread()), keeper }
    }

    fn create(&self, via: &Via, device: Arc<dyn BlockDevice>) -> io::Result<FrontEnd> {
        mappings::check_none_is_left(self.owner)?;
        let over_loop = || {
            Via::Loop.resolve().map_err(io::Error::other)?;
            LoopDevice::start(device.clone(), &self.mount_point, self.owner, self.workers.clone())
                .map(FrontEnd::Loop)
        };
        if via.resolve().map_err(io::Error::other)? != Via::Ublk {
            return over_loop();
        }
        match UblkDevice::start(device.clone(), self.ublk_server(), None) {
            Err(why) if *via == Via::Auto => over_loop()
                .inspect(|_| tracing::warn!("using a loop device, because ublk has failed: {why}"))
                .map_err(|error| {
                    io::Error::new(error.kind(), format!("ublk: {why}. loop: {error}"))
                }),
            started => started.map(FrontEnd::Ublk),
        }
    }

    pub(crate) async fn stop(self: &Arc<Self>, front_end: FrontEnd) -> io::Result<()> {
        let site = self.clone();
        spawn_blocking(move || {
            let device = front_end.path().to_owned();
            site.unlink(&device);
            if matches!(front_end, FrontEnd::Nbd(..)) {
                return front_end.stop();
            }
            mappings::remove_over(&device, site.owner);
            // A loop device stays for as long as it is mounted, and udev must see that it is dead.
            front_end.stop().inspect(|()| announce(&device))
        })
        .await?
    }

    fn unlink(&self, device: &Path) {
        self.link.iter().for_each(|link| link.remove(device));
    }
}

impl FrontEnd {
    fn stop(self) -> io::Result<()> {
        match self {
            Self::Ublk(device) => device.stop(),
            Self::Loop(device) => device.stop(),
            Self::Nbd(_, path, _) => std::fs::remove_file(path),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        match self {
            Self::Ublk(device) => device.path(),
            Self::Loop(device) => device.path(),
            Self::Nbd(_, path, _) => path,
        }
    }

    /// Says how the device is in use, if it is. It blocks.
    pub(crate) fn user(&self) -> Option<String> {
        match self {
            Self::Nbd(server, path, _) => (server.connections() > 0).then(|| {
                format!("{} is open in an NBD client; disconnect it first", path.display())
            }),
            _ => holders::user_of(self.path()),
        }
    }

    /// Has the kernel write back what applications have left in its cache. It blocks.
    pub(crate) fn write_back(&self) -> io::Result<()> {
        match self {
            Self::Nbd(..) => Ok(()),
            _ => write_back(self.path()),
        }
    }

    /// The size that it keeps, if it cannot grow with the volume.
    pub(crate) fn fixed_size(&self) -> Option<u64> {
        match self {
            Self::Ublk(device) => device.fixed_size(),
            _ => None,
        }
    }

    /// Shows the volume's new size, and returns whether that was possible online. It blocks.
    pub(crate) fn resize(&self) -> io::Result<bool> {
        match self {
            Self::Ublk(device) => device.resize(),
            Self::Loop(device) => device.resize().map(|()| true),
            // Each new connection learns the size.
            Self::Nbd(..) => Ok(true),
        }
    }
}
