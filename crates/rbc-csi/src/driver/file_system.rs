//! Making, mounting, growing and measuring file systems.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, bail, ensure};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statfs, statvfs, statx};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::proto::statistics::{Unit, Usage};

const EXT4_MAGIC: u32 = 0xEF53;
const XFS_MAGIC: u32 = 0x5846_5342;

/// `device` has only zeros, so there is nothing to discard.
pub(super) fn make(device: &Path, kind: Option<&str>) -> anyhow::Result<()> {
    let (program, options): (_, &[_]) = match kind {
        None | Some("ext4") => ("mkfs.ext4", &["-q", "-m0", "-Enodiscard"]),
        Some("xfs") => ("mkfs.xfs", &["-q", "-K", "-ssize=4096"]),
        Some(other) => bail!("rbc makes only ext4 and xfs; make {other:?} on the primary yourself"),
    };
    run(Command::new(program).args(options).arg(device))?;
    Ok(File::open(device)?.sync_all()?)
}

pub(super) fn mount(
    device: &Path,
    path: &Path,
    kind: Option<&str>,
    options: &[String],
) -> anyhow::Result<()> {
    let probed = Command::new("blkid").args(["-p", "-sTYPE", "-ovalue"]).arg(device).output()?;
    let found = String::from_utf8_lossy(&probed.stdout).trim().to_owned();
    ensure!(
        !found.is_empty(),
        "the volume holds data but no file system, so it is not formatted; see rbc's manual"
    );
    fs::create_dir_all(path)?;
    let mut mount = Command::new("mount");
    mount.args(["--no-mtab", "-t", kind.unwrap_or(&found)]);
    // A pod that is going may still have this one on a dead device.
    mount.args((found == "xfs").then_some("-onouuid"));
    run(mount.args(options.iter().flat_map(|it| ["-o", it])).arg(device).arg(path))
        .with_context(|| format!("the volume has {found}; check fsType and mountOptions"))
}

/// Shows a folder or a device at `path` too.
pub(super) fn bind(source: &Path, path: &Path, is_read_only: bool) -> anyhow::Result<()> {
    match source.is_dir() {
        true => fs::create_dir_all(path)?,
        false => drop(File::create(path)?),
    }
    rustix::mount::mount_bind(source, path)
        .with_context(|| format!("cannot mount {}", path.display()))?;
    if is_read_only { make_read_only(path) } else { Ok(()) }
}

pub(super) fn make_read_only(path: &Path) -> anyhow::Result<()> {
    // A remount drops what it does not repeat. These have the same bits in both.
    let kept = MountFlags::from_bits_retain(statvfs(path)?.f_flag.bits() as _)
        & (MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC);
    rustix::mount::mount_remount(path, kept | MountFlags::BIND | MountFlags::RDONLY, "")?;
    Ok(())
}

/// Only a dead file system gives an error.
pub(super) fn is_mounted(path: &Path) -> bool {
    match statx(
        CWD,
        path,
        AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC,
        StatxFlags::empty(),
    ) {
        Ok(found) => found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
        Err(error) => error != Errno::NOENT,
    }
}

/// It does not look at `path` first, since a dead file system may not answer.
pub(super) fn unmount(path: &Path) -> anyhow::Result<()> {
    match rustix::mount::unmount(path, UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot unmount {}", path.display())),
    }
}

/// Removes what [`bind`] has created, but no folder that has files.
pub(super) fn remove(path: &Path) -> anyhow::Result<()> {
    match if path.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Has the file system at `path` fill its device.
pub(super) fn grow(device: &Path, path: &Path) -> anyhow::Result<()> {
    match statfs(path)?.f_type as u32 {
        EXT4_MAGIC => run(Command::new("resize2fs").arg(device)),
        XFS_MAGIC => run(Command::new("xfs_growfs").arg("-d").arg(path)),
        _ => bail!("the device has grown, but rbc grows only ext4 and xfs; grow this one yourself"),
    }
}

pub(super) fn size_of(device: &Path) -> io::Result<u64> {
    File::open(device)?.seek(SeekFrom::End(0))
}

/// Of a file system or a device.
pub(super) fn usage(path: &Path) -> io::Result<Vec<Usage>> {
    let usage = |unit: Unit, counts: [u64; 3], each: u64| {
        let [total, free, available] = counts.map(|it| it.saturating_mul(each) as i64);
        Usage { available, total, used: total.saturating_sub(free), unit: unit.into() }
    };
    if !path.metadata()?.is_dir() {
        let total = size_of(path)? as i64;
        return Ok(vec![Usage { total, unit: Unit::Bytes.into(), ..Usage::default() }]);
    }
    let it = statvfs(path)?;
    Ok(vec![
        usage(Unit::Bytes, [it.f_blocks, it.f_bfree, it.f_bavail], it.f_frsize),
        usage(Unit::Inodes, [it.f_files, it.f_ffree, it.f_favail], 1),
    ])
}

fn run(command: &mut Command) -> anyhow::Result<()> {
    let name = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} has failed ({}): {}", output.status, said.trim());
    Ok(())
}
