//! Which front end a device comes through.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use rbc_loop::run_program;

use crate::disk::check_io_uring;
use crate::socket::check_socket_path;

const LOAD_PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Via {
    /// ublk if it can make a device, and otherwise loop.
    #[default]
    Auto,
    Ublk,
    Loop,
    Nbd(PathBuf),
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
    /// Fails if no device could be made, as far as shows without making one.
    pub(crate) fn check(&self) -> Result<(), String> {
        match self {
            Self::Nbd(_) => Ok(()),
            Self::Auto if !rbc_ublk::is_available() => Self::Loop.resolve().map(drop),
            _ => self.resolve().map(drop),
        }
    }

    /// Settles `Auto`, and checks what can be checked without making a device.
    pub fn resolve(&self) -> Result<Self, String> {
        let has_ublk = || {
            let load = || run_program("modprobe", &[], "ublk_drv".as_ref(), LOAD_PATIENCE).is_ok();
            let has_driver = rbc_ublk::is_available() || (load() && rbc_ublk::is_available());
            has_driver && check_io_uring().is_ok()
        };
        match self {
            Self::Nbd(path) => match check_socket_path(path) {
                Ok(()) => Ok(self.clone()),
                Err(error) => Err(format!("cannot listen at {}: {error}; choose another path", path.display())),
            },
            _ if !rustix::process::geteuid().is_root() => Err("a kernel device needs root; run as root, or use --via nbd:SOCKET_PATH".into()),
            Self::Auto | Self::Ublk if has_ublk() => Ok(Self::Ublk),
            Self::Ublk => Err("this kernel has no ublk driver, or forbids io_uring; use --via loop, as auto does".into()),
            _ if !Path::new("/dev/fuse").exists() || !Path::new("/dev/loop-control").exists() => {
                Err("this system lacks /dev/fuse or /dev/loop-control; load the fuse and loop modules, or use --via nbd:SOCKET_PATH".into())
            }
            Self::Auto | Self::Loop => Ok(Self::Loop),
        }
    }
}
