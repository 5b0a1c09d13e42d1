//! Starts and stops the front end, and keeps `/dev/rbc/NAME` pointing at it.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rbc_loop::LoopDevice;
use rbc_nbd::NbdServer;
use rbc_types::BlockDevice;
use rbc_ublk::UblkDevice;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::disk::leave_thread;
use crate::socket::listen;
use crate::{RunDir, Via, holders};

const LINKS: &str = "/dev/rbc";
/// Each front end gives up by itself well before this, unless it is stuck inside the kernel.
const START_PATIENCE: Duration = Duration::from_secs(20);
const CLEAN_UP_PATIENCE: Duration = Duration::from_secs(4);

/// What one node's front ends have in common.
pub(crate) struct Site {
    link: Option<PathBuf>,
    mount_point: PathBuf,
    /// Marks this node's devices.
    owner: u64,
    workers: Vec<Handle>,
}

pub(crate) enum FrontEnd {
    Ublk(UblkDevice),
    Loop(LoopDevice),
    Nbd(NbdServer, PathBuf),
}

impl Site {
    /// `run_dir` is canonical and locked, so nothing alive has this site. A device that is
    /// no `volume` gets no link.
    pub(crate) fn new(volume: Option<&str>, run_dir: &RunDir, workers: Vec<Handle>) -> Self {
        let digest = rbc_crypto::sha256(run_dir.path().as_os_str().as_bytes()).0;
        let owner = u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes"));
        Self {
            link: volume.map(|volume| Path::new(LINKS).join(volume)),
            mount_point: run_dir.path().join("mount"),
            owner,
            workers,
        }
    }

    /// Removes the devices that an earlier process of this node left behind, and no others.
    pub(crate) fn remove_leftovers(&self) {
        let loops =
            rbc_loop::remove_leftovers(&self.mount_point, self.owner).unwrap_or_else(|error| {
                tracing::warn!("cannot remove a leftover loop device: {error}");
                Vec::new()
            });
        for device in loops.into_iter().chain(rbc_ublk::remove_leftovers(self.owner)) {
            tracing::info!("removed the leftover device {}", device.display());
            self.unlink(&device);
        }
    }

    pub(crate) async fn start(
        self: &Arc<Self>,
        via: &Via,
        device: Arc<dyn BlockDevice>,
    ) -> io::Result<FrontEnd> {
        if let Via::Nbd(path) = via {
            return Ok(FrontEnd::Nbd(
                NbdServer::start(listen(path)?, device, self.workers.clone()),
                path.clone(),
            ));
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
        if let Err(error) = self.link(front_end.path()) {
            tracing::warn!("cannot create a link in {LINKS}: {error}");
        }
        Ok(front_end)
    }

    fn create(&self, via: &Via, device: Arc<dyn BlockDevice>) -> io::Result<FrontEnd> {
        match via.resolve().map_err(io::Error::other)? {
            Via::Ublk => UblkDevice::start(device, self.owner, || Box::pin(leave_thread()))
                .map(FrontEnd::Ublk),
            _ => LoopDevice::start(device, &self.mount_point, self.owner, self.workers.clone())
                .map(FrontEnd::Loop),
        }
    }

    /// Stops a front end. A kernel device first writes back what the kernel has cached for it.
    pub(crate) async fn stop(self: &Arc<Self>, front_end: FrontEnd) -> io::Result<()> {
        let site = self.clone();
        spawn_blocking(move || {
            site.unlink(front_end.path());
            front_end.stop()
        })
        .await?
    }

    fn link(&self, device: &Path) -> io::Result<()> {
        let Some(link) = &self.link else { return Ok(()) };
        std::fs::create_dir_all(LINKS)?;
        std::fs::remove_file(link).ok();
        std::os::unix::fs::symlink(device, link).map(|()| announce(device))
    }

    /// Another node on this machine may have taken the link over.
    fn unlink(&self, device: &Path) {
        let own = |link: &&PathBuf| link.read_link().is_ok_and(|target| target == device);
        if let Some(link) = self.link.as_ref().filter(own) {
            std::fs::remove_file(link).ok();
            announce(device);
        }
    }
}

/// Has udev look at the links again. Its rule tells systemd, which mounts no device unannounced.
fn announce(device: &Path) {
    let name = device.file_name().unwrap_or_default();
    // The device may be gone, and a container may not write there.
    std::fs::write(Path::new("/sys/block").join(name).join("uevent"), "change").ok();
}

impl FrontEnd {
    fn stop(self) -> io::Result<()> {
        match self {
            Self::Ublk(device) => device.stop(),
            Self::Loop(device) => device.stop(),
            Self::Nbd(_, path) => std::fs::remove_file(path),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        match self {
            Self::Ublk(device) => device.path(),
            Self::Loop(device) => device.path(),
            Self::Nbd(_, path) => path,
        }
    }

    /// Says how the device is in use, if it is. It blocks.
    pub(crate) fn user(&self) -> Option<String> {
        match self {
            Self::Nbd(server, path) => (server.connections() > 0).then(|| {
                format!("{} is open in an NBD client; disconnect it first", path.display())
            }),
            _ => holders::user_of(self.path()),
        }
    }

    /// Shows the volume's new size, and returns whether that was possible online. It blocks.
    pub(crate) fn resize(&self) -> io::Result<bool> {
        match self {
            Self::Ublk(_) => Ok(false),
            Self::Loop(device) => device.resize().map(|()| true),
            // Each new connection learns the size.
            Self::Nbd(..) => Ok(true),
        }
    }
}
