//! How each front end outlasts a restart, and how one that nobody goes on with is ended.

use std::io;
use std::iter::once;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rbc_loop::LoopDevice;
use rbc_nbd::{KeptConnection, Terms};
use rbc_node::Volume;
use rbc_types::BlockDevice;
use rbc_ublk::{Keeper, KeptUblk, UblkDevice};
use rustix::process::Pid;
use tokio::net::UnixListener;
use tokio::task::spawn_blocking;

use super::{FrontEnd, Site, owner};
use crate::bequest::{KeptDevice, KeptFrontEnd};
use crate::run_dir::RunDir;

/// A device that the last process has left, with its descriptors.
pub(crate) type Kept = (KeptDevice, Vec<OwnedFd>);

/// Lets go of a kept device, which [`Site::remove_leftovers`] must then remove.
pub(crate) fn give_up((device, mut descriptors): Kept) {
    if let KeptFrontEnd::Ublk { keeper, .. } = device.front_end {
        drop(Pid::from_raw(keeper).zip(descriptors.pop()).map(|(pid, pipe)| Keeper { pid, pipe }));
    }
}

/// The work of `rbc keep-device`.
pub fn keep_device(id: u32) -> io::Result<()> {
    rbc_ublk::keep(id)
}

/// Stops the ublk devices of a node that has died together with their keepers.
pub fn end_devices(run_dir: &RunDir) -> io::Result<()> {
    if !run_dir.is_locked() {
        rbc_ublk::stop_leftovers(owner(&run_dir.create()?));
    }
    Ok(())
}

impl Site {
    /// Like [`Site::start`], with the device that the last process has left.
    pub(crate) async fn go_on(
        self: &Arc<Self>,
        (KeptDevice { path, front_end, .. }, descriptors): Kept,
        device: Arc<dyn BlockDevice>,
        volume: Weak<Volume>,
    ) -> io::Result<FrontEnd> {
        let mut descriptors = descriptors.into_iter();
        let mut next = || descriptors.next().ok_or(io::Error::other("a descriptor is missing"));
        let (site, first) = (self.clone(), next()?);
        let front_end = match front_end {
            KeptFrontEnd::Nbd { connections } => {
                let connection = |(structured_replies, block_status)| {
                    let terms = Terms { structured_replies, block_status };
                    io::Result::Ok(KeptConnection { socket: next()?, unread: next()?, terms })
                };
                let kept = connections.into_iter().map(connection).collect::<Result<_, _>>()?;
                let listener = UnixListener::from_std(first.into())?;
                return self.serve_nbd((listener, path), kept, device, volume);
            }
            KeptFrontEnd::Loop => {
                let workers = site.workers.clone();
                let kept = (path, first);
                FrontEnd::Loop(LoopDevice::go_on(
                    kept,
                    device,
                    &site.mount_point,
                    site.owner,
                    workers,
                )?)
            }
            KeptFrontEnd::Ublk { id, fixed_size, keeper } => {
                // It is dismissed once the device has a new one, or else the caller removes the device.
                let _last = Pid::from_raw(keeper).map(|pid| Keeper { pid, pipe: first });
                let kept = Some(KeptUblk { id, fixed_size });
                let start = move || UblkDevice::start(device, site.ublk_server(), kept);
                FrontEnd::Ublk(spawn_blocking(start).await??)
            }
        };
        self.link.iter().for_each(|link| link.point_at(front_end.path()));
        Ok(front_end)
    }
}

impl FrontEnd {
    /// Answers the requests that the kernel or a client would not send again, and takes no more of those.
    pub(crate) async fn pause(&self) {
        match self {
            Self::Ublk(_) => {}
            Self::Loop(device) => device.pause().await,
            Self::Nbd(server, ..) => server.pause().begin().await,
        }
    }

    pub(crate) fn resume(&self) {
        match self {
            Self::Ublk(_) => {}
            Self::Loop(device) => device.resume(),
            Self::Nbd(server, ..) => server.pause().end(),
        }
    }

    /// What [`Site::go_on`] needs, during a pause.
    pub(crate) fn bequeath(&self) -> io::Result<(KeptFrontEnd, Vec<OwnedFd>)> {
        Ok(match self {
            Self::Ublk(device) => {
                let (KeptUblk { id, fixed_size }, Keeper { pid, pipe }) =
                    device.kept().ok_or(io::ErrorKind::Unsupported)?;
                let keeper = pid.as_raw_pid();
                (KeptFrontEnd::Ublk { id, fixed_size, keeper }, vec![pipe.try_clone()?])
            }
            Self::Loop(device) => {
                (KeptFrontEnd::Loop, vec![device.connection().try_clone_to_owned()?])
            }
            Self::Nbd(server, _, clients) => {
                clients.note_ballot()?;
                let (listener, kept) = server.keep()?;
                let terms =
                    kept.iter().map(|it| (it.terms.structured_replies, it.terms.block_status));
                let connections = terms.collect();
                let sockets = kept.into_iter().flat_map(|it| [it.socket, it.unread]);
                (KeptFrontEnd::Nbd { connections }, once(listener).chain(sockets).collect())
            }
        })
    }
}
