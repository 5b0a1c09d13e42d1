//! Adding and removing devices.
//!
//! The kernel picks the number, because adding a device with a taken one deletes the other. A
//! device is never recovered after its process has died (R7): the next process removes it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::UblkDev;
use libublk::{UblkError, UblkFlags, sys};
use rbc_types::{BLOCK, BlockDevice};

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

/// A working `/dev/ublkbN`. Every call blocks.
pub struct UblkDevice {
    id: u32,
    path: PathBuf,
    device: Arc<dyn BlockDevice>,
    fixed_size: Option<u64>,
    thread: JoinHandle<()>,
}

/// Whether the driver is loaded.
pub fn is_available() -> bool {
    Path::new(CONTROL).exists()
}

impl UblkDevice {
    /// `owner` marks the device as this node's, for [`remove_leftovers`]. Each queue's thread
    /// awaits `farewell` before it ends.
    pub fn start(
        device: Arc<dyn BlockDevice>,
        owner: u64,
        farewell: fn() -> BoxFuture<'static, ()>,
    ) -> io::Result<Self> {
        check_run_dir()?;
        let (size, served) = (device.size(), device.clone());
        // Without room in the channel, the thread knows whether its device was taken.
        let (started, result) = mpsc::sync_channel(0);
        let deadline = Instant::now() + START_PATIENCE;
        // libublk keeps its control ring in the thread that added the device.
        let thread = thread::Builder::new().name("rbc-ublk".into()).spawn(move || {
            let control = match add(owner) {
                Ok(control) => control,
                Err(error) => return drop(started.send(Err(explain("add a ublk device", error)))),
            };
            let up = started.clone();
            let on_start = move |control: &UblkCtrl| {
                if up.send(Ok((control.dev_info(), control.get_bdev_path()))).is_err() {
                    control.kill_dev().ok();
                }
            };
            // The error goes out before `control` deletes the device, which waits for the queues.
            if let Err(error) = run(&control, (served, size), deadline, farewell, on_start) {
                started.send(Err(error)).ok();
            }
        })?;
        let hung = || {
            let hung =
                format!("it hung for {START_PATIENCE:?}; see the kernel's log, and check the disk");
            io::Error::new(io::ErrorKind::TimedOut, hung)
        };
        let (info, path) = match result.recv_timeout(START_PATIENCE + START_GRACE) {
            Err(mpsc::RecvTimeoutError::Timeout) => return Err(hung()),
            answer => answer.map_err(io::Error::other)??,
        };
        // The store sorts requests itself, and holds writes back for the sake of reads.
        for (setting, off) in [("scheduler", "none"), ("wbt_lat_usec", "0")] {
            std::fs::write(format!("/sys/block/ublkb{}/queue/{setting}", info.dev_id), off).ok();
        }
        let fixed_size = (info.flags & UPDATE_SIZE == 0).then_some(size);
        let device = Self { id: info.dev_id, path: path.into(), device, fixed_size, thread };
        if Instant::now() < deadline {
            return Ok(device);
        }
        device.stop()?;
        Err(hung())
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
        control(self.id)?.kill_dev().map_err(describe)?;
        finish_soon(move || drop(self.thread.join()));
        Ok(())
    }
}

fn add(owner: u64) -> Result<UblkCtrl, UblkError> {
    let queues = thread::available_parallelism()?.get();
    UblkCtrlBuilder::default()
        .name("rbc")
        .nr_queues(u16::try_from(queues).unwrap_or(u16::MAX))
        .depth(DEPTH)
        .io_buf_bytes(MAX_IO_BYTES)
        .ctrl_flags(UPDATE_SIZE)
        .ctrl_target_flags(owner)
        .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
        .build()
}

fn run(
    control: &UblkCtrl,
    (device, size): (Arc<dyn BlockDevice>, u64),
    deadline: Instant,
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
        let deadline = || (!has_started.load(Ordering::Relaxed)).then_some(deadline);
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

/// Removes the devices that dead processes of `owner` have left, and returns their paths. Each is
/// first given to `release`.
pub fn remove_leftovers(owner: u64, release: impl Fn(&Path)) -> Vec<PathBuf> {
    let entries = std::fs::read_dir("/sys/class/ublk-char").into_iter().flatten().flatten();
    let ids =
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok());
    let own = ids.filter_map(|id| {
        Some((
            id,
            control(id)
                .ok()
                .filter(|device| device.dev_info().ublksrv_flags == owner)?
                .get_bdev_path(),
        ))
    });
    own.map(|(id, path)| {
        release(path.as_ref());
        finish_soon(move || {
            if let Err(error) = control(id).and_then(|device| device.del_dev().map_err(describe)) {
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
