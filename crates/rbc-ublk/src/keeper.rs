//! A process that ends a device when its server dies (R7).
//!
//! A device that can outlive a restart also outlives kill -9, and its requests would wait for ever.
//! So the keeper waits on a pipe that only the server can write to, and then stops the device.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::device::stop;

/// A child of this process. Dropping it dismisses that, and leaves the device alone.
pub struct Keeper {
    pub pid: Pid,
    pub pipe: OwnedFd,
}

impl Keeper {
    /// `command` calls [`keep`].
    pub(crate) fn start(mut command: Command) -> io::Result<Self> {
        let (watched, pipe) = io::pipe()?;
        // What is sent to the server's process group must not end it too.
        let child = command.stdin(watched).stdout(Stdio::null()).process_group(0).spawn()?;
        Ok(Self { pid: Pid::from_child(&child), pipe: pipe.into() })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // Its id is not given out again until it has been reaped.
        kill_process(self.pid, Signal::KILL).ok();
        waitpid(Some(self.pid), WaitOptions::empty()).ok();
    }
}

/// Stops device number `id` once the standard input has ended.
pub fn keep(id: u32) -> io::Result<()> {
    let mut same_device = File::open(format!("/sys/class/ublk-char/ublkc{id}/dev"))?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    // This fails once the device has been deleted, even if another has its number.
    same_device.read(&mut [0; 32]).map_or(Ok(()), |_| stop(id))
}
