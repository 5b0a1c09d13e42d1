//! Adding and removing devices.
//!
//! The kernel picks the number, because adding a device with a taken one deletes the other. A
//! device is recovered only in a restart (R7). If its process dies, its [`Keeper`] stops it, and
//! the next process removes it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::UblkDev;
use libublk::{UblkError, UblkFlags, sys};
use rbc_types::{BLOCK, BlockDevice};

use crate::keeper::Keeper;
use crate::queue::{DEPTH, MAX_IO_BYTES, open_queue, serve_queue};
use crate::run_dir::{check_run_dir, secure_run_dir};

const CONTROL: &str = "/dev/ublk-control";
/// The largest discard or write-zeroes in one request: 1 GiB, in sectors.
const MAX_ZERO_SECTORS: u32 = 1 << 21;
/// Deleting a device returns only when its last user has gone. That is not waited for past this.
const DELETE_PATIENCE: Duration = Duration::from_secs(2);

/// The kernel reads a device while it adds it, and nothing can delete it meanwhile. So those reads
/// fail after this long.
const START_PATIENCE: Duration = Duration::from_secs(10);
/// How long the kernel then has to answer.
const START_GRACE: Duration = Duration::from_secs(5);
/// A kernel before Linux 6.16 clears this flag in the device that it adds.
const UPDATE_SIZE: u64 = sys::UBLK_F_UPDATE_SIZE as u64;

/// Requests outlast their server, and the next one is given those that were unanswered.
const RECOVERY: u64 = (sys::UBLK_F_USER_RECOVERY | sys::UBLK_F_USER_RECOVERY_REISSUE) as u64;

/// A working `/dev/ublkbN`. Every call blocks.
pub struct UblkDevice {
    id: u32,
    path: PathBuf,
    device: Arc<dyn BlockDevice>,
    fixed_size: Option<u64>,
    thread: JoinHandle<()>,
    keeper: Option<Keeper>,
}

/// How a process serves its devices.
#[derive(Clone, Copy)]
pub struct Server {
    /// Marks a device as this node's, for [`remove_leftovers`].
    pub owner: u64,
    /// Each queue's thread awaits it before it ends.
    pub farewell: fn() -> BoxFuture<'static, ()>,
    /// A command that calls [`crate::keep`] with this number. Without, no device survives a restart.
    pub keeper: Option<fn(u32) -> Command>,
}

/// A device that this process served before its program was replaced.
pub struct KeptUblk {
    pub id: u32,
    pub fixed_size: Option<u64>,
}

/// Whether the driver is loaded.
pub fn is_available() -> bool {
    Path::new(CONTROL).exists()
}

impl UblkDevice {
    /// Adds a device, or goes on with the `kept` one.
    pub fn start(
        device: Arc<dyn BlockDevice>,
        server: Server,
        kept: Option<KeptUblk>,
    ) -> io::Result<Self> {
        check_run_dir()?;
        let (size, served, kept_id) =
            (device.size(), device.clone(), kept.as_ref().map(|it| it.id));
        // Without room in the channel, the thread knows whether its device was taken.
        let (started, result) = mpsc::sync_channel(0);
        let deadline = kept.is_none().then(|| Instant::now() + START_PATIENCE);
        // libublk keeps its control ring in the thread that added the device.
        let thread = thread::Builder::new().name("rbc-ublk".into()).spawn(move || {
            let (control, keeper) = match take(server, kept_id) {
                Ok(taken) => taken,
                Err(error) => return drop(started.send(Err(error))),
            };
            let up = started.clone();
            let on_start = move |control: &UblkCtrl| {
                if up.send(Ok((control.dev_info(), control.get_bdev_path(), keeper))).is_err() {
                    control.kill_dev().ok();
                }
            };
            // The error goes out before the device is deleted, which waits for the queues.
            if let Err(error) = run(&control, (served, size), deadline, server.farewell, on_start) {
                started.send(Err(error)).ok();
            }
            // Dropping `control` does that only to a device that it has added.
            if kept_id.is_some() {
                control.del_dev().ok();
            }
        })?;
        let hung = || {
            let hung =
                format!("it hung for {START_PATIENCE:?}; see the kernel's log, and check the disk");
            io::Error::new(io::ErrorKind::TimedOut, hung)
        };
        let (info, path, keeper) = match result.recv_timeout(START_PATIENCE + START_GRACE) {
            Err(mpsc::RecvTimeoutError::Timeout) => return Err(hung()),
            answer => answer.map_err(io::Error::other)??,
        };
        // The store sorts requests itself, and holds writes back for the sake of reads. And one tag
        // stays unused: before Linux 6.15, only an idle one shows the kernel at once that the server has gone.
        let tags = (DEPTH - 1).to_string();
        let settings = [("scheduler", "none"), ("wbt_lat_usec", "0"), ("nr_requests", &tags)];
        for (setting, value) in settings.into_iter().filter(|_| kept.is_none()) {
            std::fs::write(format!("/sys/block/ublkb{}/queue/{setting}", info.dev_id), value).ok();
        }
        let fixed_size = (info.flags & UPDATE_SIZE == 0).then_some(size);
        let fixed_size = kept.map_or(fixed_size, |kept| kept.fixed_size);
        let (id, path) = (info.dev_id, path.into());
        let device = Self { id, path, device, fixed_size, thread, keeper };
        if deadline.is_none_or(|deadline| Instant::now() < deadline) {
            return Ok(device);
        }
        device.stop()?;
        Err(hung())
    }

    /// What the next program needs, if the device can survive this one.
    pub fn kept(&self) -> Option<(KeptUblk, &Keeper)> {
        Some((KeptUblk { id: self.id, fixed_size: self.fixed_size }, self.keeper.as_ref()?))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The bytes that it keeps, if this kernel cannot resize it.
    pub fn fixed_size(&self) -> Option<u64> {
        self.fixed_size
    }

    /// Makes the kernel see that the volume has grown, and returns whether it can.
    pub fn resize(&self) -> io::Result<bool> {
        if self.fixed_size.is_none() {
            control(self.id)?.update_size(self.device.size()).map_err(describe)?;
        }
        Ok(self.fixed_size.is_none())
    }

    pub fn stop(self) -> io::Result<()> {
        stop(self.id)?;
        finish_soon(move || drop(self.thread.join()));
        Ok(())
    }
}

/// Adds a device or recovers number `kept`, and gives it a keeper before it serves.
fn take(server: Server, kept: Option<u32>) -> io::Result<(UblkCtrl, Option<Keeper>)> {
    let control = match kept {
        None => add(server).map_err(|error| explain("add a ublk device", error))?,
        Some(id) => recover(id).map_err(|error| explain("recover the ublk device", error))?,
    };
    let keeper = server.keeper.map(|command| Keeper::start(command(control.dev_info().dev_id)));
    Ok((control, keeper.transpose()?))
}

fn add(Server { owner, keeper, .. }: Server) -> Result<UblkCtrl, UblkError> {
    let queues = thread::available_parallelism()?.get();
    UblkCtrlBuilder::default()
        .name("rbc")
        .nr_queues(u16::try_from(queues).unwrap_or(u16::MAX))
        .depth(DEPTH)
        .io_buf_bytes(MAX_IO_BYTES)
        .ctrl_flags(UPDATE_SIZE | keeper.map_or(0, |_| RECOVERY))
        .ctrl_target_flags(owner)
        .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
        .build()
}

fn recover(id: u32) -> Result<UblkCtrl, UblkError> {
    let control = UblkCtrl::new_simple(id.cast_signed())?;
    // It waits until the kernel has let go of the last server, and gives EBUSY if that takes too long.
    if let code @ ..0 = control.start_user_recover()? {
        return Err(UblkError::OtherError(code));
    }
    let info = control.dev_info();
    UblkCtrlBuilder::default()
        .name("rbc")
        .id(id.cast_signed())
        .nr_queues(info.nr_hw_queues)
        .depth(info.queue_depth)
        .io_buf_bytes(info.max_io_buf_bytes)
        .dev_flags(UblkFlags::UBLK_DEV_F_RECOVER_DEV)
        .build()
}

/// Fails the device's requests, and takes its block device away.
pub(crate) fn stop(id: u32) -> io::Result<()> {
    control(id)?.kill_dev().map(drop).map_err(describe)
}

fn run(
    control: &UblkCtrl,
    (device, size): (Arc<dyn BlockDevice>, u64),
    deadline: Option<Instant>,
    farewell: fn() -> BoxFuture<'static, ()>,
    on_start: impl FnOnce(&UblkCtrl) + Send + Sync + 'static,
) -> io::Result<()> {
    let sector = device.sector_size().bytes();
    let configure = move |target: &mut UblkDev| {
        target.set_default_params(size);
        let params = &mut target.tgt.params;
        params.types |= sys::UBLK_PARAM_TYPE_DISCARD;
        params.basic.attrs = sys::UBLK_ATTR_VOLATILE_CACHE | sys::UBLK_ATTR_FUA;
        params.basic.logical_bs_shift = sector.ilog2() as u8;
        params.basic.physical_bs_shift = BLOCK.ilog2() as u8;
        params.discard = sys::ublk_param_discard {
            discard_granularity: BLOCK as u32,
            max_discard_sectors: MAX_ZERO_SECTORS,
            max_write_zeroes_sectors: MAX_ZERO_SECTORS,
            max_discard_segments: 1,
            ..Default::default()
        };
        Ok(())
    };
    let is_up = Arc::new(AtomicBool::new(false));
    let has_started = is_up.clone();
    let refusal = Arc::new(OnceLock::new());
    let first_refusal = refusal.clone();
    let serve = move |queue, target: &UblkDev| {
        let opened = match open_queue(queue, target) {
            Ok(opened) => opened,
            Err(error) => {
                first_refusal.set(describe(error)).ok();
                // libublk waits to hear from every queue, and then does not start the device.
                return target.notify_buffer_registration_complete(true);
            }
        };
        let deadline = || deadline.filter(|_| !has_started.load(Ordering::Relaxed));
        if let Err(error) = serve_queue(opened, target, &*device, deadline, farewell) {
            // Only the death of the process makes the kernel fail a queue that nobody serves.
            tracing::error!(
                "ublk queue {queue} has failed, so this process ends: {}",
                describe(error)
            );
            std::process::abort();
        }
    };
    let ran = control.run_target(configure, serve, move |control| {
        is_up.store(true, Ordering::Relaxed);
        on_start(control);
    });
    ran.map(drop).map_err(|error| match refusal.get() {
        Some(why) => io::Error::other(format!(
            "cannot set up a ublk queue: {why}; raise the process's limits, or use --via loop"
        )),
        None => explain("start the ublk device", error),
    })
}

/// Stops the devices that dead processes of `owner` have left, and returns their numbers and paths.
pub fn stop_leftovers(owner: u64) -> Vec<(u32, String)> {
    let entries = std::fs::read_dir("/sys/class/ublk-char").into_iter().flatten().flatten();
    let ids =
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok());
    let own = ids.filter_map(|id| {
        let device = control(id).ok().filter(|device| device.dev_info().ublksrv_flags == owner)?;
        finish_soon(move || drop(stop(id)));
        Some((id, device.get_bdev_path()))
    });
    own.collect()
}

/// The same, and removes them. Each is given to `release` in between.
pub fn remove_leftovers(owner: u64, release: impl Fn(&Path)) -> Vec<PathBuf> {
    stop_leftovers(owner)
        .into_iter()
        .map(|(id, path)| {
            release(path.as_ref());
            finish_soon(move || {
                if let Err(error) =
                    control(id).and_then(|device| device.del_dev().map_err(describe))
                {
                    tracing::warn!("cannot remove the leftover /dev/ublkc{id}: {error}");
                }
            });
            path.into()
        })
        .collect()
}

fn control(id: u32) -> io::Result<UblkCtrl> {
    secure_run_dir()?;
    UblkCtrl::new_simple(id.cast_signed()).map_err(describe)
}

/// Lets `work` go on in the background if it takes longer than [`DELETE_PATIENCE`].
fn finish_soon(work: impl FnOnce() + Send + 'static) {
    let (done, finished) = mpsc::channel::<()>();
    thread::spawn(move || {
        work();
        drop(done);
    });
    finished.recv_timeout(DELETE_PATIENCE).ok();
}

fn explain(step: &str, error: UblkError) -> io::Error {
    /// The kernel gives its first pid namespace this fixed number.
    const MACHINES_PIDS: &str = "pid:[4026531836]";
    let error = describe(error);
    let is_nested =
        std::fs::read_link("/proc/self/ns/pid").is_ok_and(|it| it != Path::new(MACHINES_PIDS));
    let advice = match error.kind() {
        io::ErrorKind::InvalidInput if is_nested => {
            "some kernels refuse ublk in a pid namespace, so run rbc in the machine's"
        }
        _ => "see the kernel's log",
    };
    io::Error::new(error.kind(), format!("cannot {step}: {error}; {advice}, or use --via loop"))
}

fn describe(error: UblkError) -> io::Error {
    match error {
        UblkError::IOError(error) => error,
        UblkError::UringIOError(code) | UblkError::OtherError(code) => {
            io::Error::from_raw_os_error(code.abs())
        }
        other => io::Error::other(other),
    }
}
