//! Chooses, starts and stops the front end, and keeps `/dev/rbc/NAME` pointing at it.

use std::fmt;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::sync::Arc;

use rbc_loop::LoopDevice;
use rbc_nbd::NbdServer;
use rbc_types::BlockDevice;
use rbc_ublk::UblkDevice;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use crate::disk::leave_thread;
use crate::run_dir::{check_socket_path, listen};
use crate::{RunDir, holders};

const LINKS: &str = "/dev/rbc";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Via {
    /// ublk if the kernel has it, and otherwise loop.
    Auto,
    Ublk,
    Loop,
    Nbd(PathBuf),
}

/// What one node's front ends have in common.
pub(crate) struct Site {
    link: PathBuf,
    mount_point: PathBuf,
    /// Marks this node's ublk devices.
    owner: u64,
    workers: Vec<Handle>,
}

pub(crate) enum FrontEnd {
    Ublk(UblkDevice),
    Loop(LoopDevice),
    Nbd(NbdServer, PathBuf),
}

impl FromStr for Via {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, path) = text.split_once(':').unwrap_or((text, ""));
        match (kind.to_ascii_lowercase().as_str(), path) {
            ("auto", "") => Ok(Self::Auto),
            ("ublk", "") => Ok(Self::Ublk),
            ("loop", "") => Ok(Self::Loop),
            ("nbd", path) if !path.is_empty() => {
                std::path::absolute(path).map(Self::Nbd).map_err(|error| error.to_string())
            }
            _ => Err("expected auto, ublk, loop or nbd:SOCKET_PATH".into()),
        }
    }
}

impl fmt::Display for Via {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Ublk => f.write_str("ublk"),
            Self::Loop => f.write_str("loop"),
            Self::Nbd(path) => write!(f, "nbd:{}", path.display()),
        }
    }
}

impl Via {
    /// Settles `Auto`, and checks what can be checked without making a device.
    pub fn resolve(&self) -> Result<Self, String> {
        let has_ublk = || {
            let load =
                || Command::new("modprobe").arg("ublk_drv").stderr(Stdio::null()).status().is_ok();
            rbc_ublk::is_available() || (load() && rbc_ublk::is_available())
        };
        match self {
            Self::Nbd(path) => match check_socket_path(path) {
                Ok(()) => Ok(self.clone()),
                Err(error) => Err(format!("cannot listen at {}: {error}; choose another path", path.display())),
            },
            _ if !rustix::process::geteuid().is_root() => Err("a kernel device needs root; run as root, or use --via nbd:SOCKET_PATH".into()),
            Self::Auto | Self::Ublk if has_ublk() => Ok(Self::Ublk),
            Self::Ublk => Err("this kernel has no ublk driver; use --via loop".into()),
            _ if !Path::new("/dev/fuse").exists() || !Path::new("/dev/loop-control").exists() => {
                Err("this system lacks /dev/fuse or /dev/loop-control; load the fuse and loop modules, or use --via nbd:SOCKET_PATH".into())
            }
            Self::Auto | Self::Loop => Ok(Self::Loop),
        }
    }
}

impl Site {
    /// `run_dir` is canonical and locked, so nothing alive has this site.
    pub(crate) fn new(volume: &str, run_dir: &RunDir, workers: Vec<Handle>) -> Self {
        let digest = rbc_crypto::sha256(run_dir.path().as_os_str().as_bytes()).0;
        let owner = u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes"));
        Self {
            link: Path::new(LINKS).join(volume),
            mount_point: run_dir.path().join("volume"),
            owner,
            workers,
        }
    }

    /// Removes the devices that an earlier process of this node left behind, and no others.
    pub(crate) fn remove_leftovers(&self) {
        let loops = rbc_loop::remove_leftovers(&self.mount_point).unwrap_or_else(|error| {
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
        let (site, via) = (self.clone(), via.resolve().map_err(io::Error::other)?);
        spawn_blocking(move || {
            let front_end = match via {
                Via::Ublk => FrontEnd::Ublk(UblkDevice::start(device, site.owner, || {
                    Box::pin(leave_thread())
                })?),
                _ => FrontEnd::Loop(LoopDevice::start(
                    device,
                    &site.mount_point,
                    site.workers.clone(),
                )?),
            };
            if let Err(error) = site.link(front_end.path()) {
                tracing::warn!("cannot create {}: {error}", site.link.display());
            }
            Ok(front_end)
        })
        .await?
    }

    /// Stops a front end. A kernel device first writes back what the kernel has cached for it.
    pub(crate) async fn stop(self: &Arc<Self>, front_end: FrontEnd) -> io::Result<()> {
        let site = self.clone();
        spawn_blocking(move || {
            site.unlink(front_end.path());
            match front_end {
                FrontEnd::Ublk(device) => device.stop(),
                FrontEnd::Loop(device) => device.stop(),
                FrontEnd::Nbd(_, path) => std::fs::remove_file(path),
            }
        })
        .await?
    }

    fn link(&self, device: &Path) -> io::Result<()> {
        std::fs::create_dir_all(LINKS)?;
        std::fs::remove_file(&self.link).ok();
        std::os::unix::fs::symlink(device, &self.link)
    }

    /// Another node on this machine may have taken the link over.
    fn unlink(&self, device: &Path) {
        if self.link.read_link().is_ok_and(|target| target == device) {
            std::fs::remove_file(&self.link).ok();
        }
    }
}

impl FrontEnd {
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
