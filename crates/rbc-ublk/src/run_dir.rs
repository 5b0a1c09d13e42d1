//! libublk's folder of notes on devices.
//!
//! Left to itself, libublk makes that folder writable by all, and then writes and changes the mode
//! of whatever a link there leads to.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};

use libublk::ctrl::UblkCtrl;

const MODE: u32 = 0o755;

/// libublk writes its note only when the queues are running, and cannot always undo that.
pub(crate) fn check_run_dir() -> io::Result<()> {
    secure_run_dir()?;
    let folder = UblkCtrl::run_dir();
    let probe = format!("{folder}/rbc-{}", std::process::id());
    let written = fs::write(&probe, "\n");
    fs::remove_file(probe).ok();
    written.map_err(|error| refusal(&format!("cannot write in {folder}"), &error))
}

fn refusal(what: &str, error: &io::Error) -> io::Error {
    let advice = "ublk needs that folder, so make it writable, as with a tmpfs, or use --via loop";
    io::Error::new(error.kind(), format!("{what}: {error}; {advice}"))
}

/// Makes it root's alone, and removes whatever another user may have put there.
pub(crate) fn secure_run_dir() -> io::Result<()> {
    let folder = UblkCtrl::run_dir();
    let secure = || {
        DirBuilder::new().recursive(true).mode(MODE).create(&folder)?;
        let found = fs::metadata(&folder)?;
        if found.uid() != 0 || found.mode() & 0o022 != 0 {
            chown(&folder, Some(0), Some(0))?;
            fs::set_permissions(&folder, Permissions::from_mode(MODE))?;
        }
        // Every time, because someone else may have mended the mode and no more.
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            let is_planted = |it: fs::Metadata| {
                !it.is_dir() && (!it.is_file() || it.uid() != 0 || it.nlink() > 1)
            };
            if entry.metadata().is_ok_and(is_planted) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    };
    secure().map_err(|error| refusal(&format!("cannot make {folder} private to root"), &error))
}
