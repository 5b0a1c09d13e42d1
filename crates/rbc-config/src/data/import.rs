//! Fills a new volume from a raw image or a device.

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, absolute};

use anyhow::{Context, bail};
use rbc_crypto::sha256;
use rbc_recovery::Filling;
use rbc_snapshot::Change;
use rbc_types::{BLOCK, BLOCK_BYTES, Digest, Plaintext, SectorSize};
use rustix::fs::{OFlags, SeekFrom, ioctl_blksszget, seek};
use rustix::io::Errno;

use super::fill::{Session, Watcher, check_size, unfinished};
use super::primary;
use super::sectors::{Need, need};
use crate::error::usage;
use crate::target::Target;

const CHUNK_BLOCKS: u64 = 1024;
/// The marks of images that are not raw, by their offsets: qcow2, VMDK, VHDX, VHD and VDI; gzip, xz,
/// Zstandard, bzip2, LZ4, zip and tar.
const PACKED: [(usize, &[u8]); 12] = [
    (0, b"QFI\xfb"),
    (0, b"KDMV"),
    (0, b"vhdxfile"),
    (0, b"conectix"),
    (64, b"\x7f\x10\xda\xbe"),
    (0, b"\x1f\x8b\x08"),
    (0, b"\xfd7zXZ\0"),
    (0, b"\x28\xb5\x2f\xfd"),
    (4, b"1AY&SY"),
    (0, b"\x04\x22\x4d\x18"),
    (0, b"PK\x03\x04"),
    (257, b"ustar"),
];

struct Image {
    file: File,
    bytes: u64,
    /// Of a device.
    sector_size: Option<SectorSize>,
}

/// With `force`, it does not mind what the image seems to be.
pub async fn import(
    target: &Target,
    path: &Path,
    force: bool,
    watcher: &dyn Watcher,
) -> anyhow::Result<()> {
    let path = absolute(path).map_err(usage)?;
    let image = Image::open(&path);
    let image =
        image.map_err(|error| usage(format!("cannot import {}: {error}", path.display())))?;
    let status = primary::status(target)?;
    if !force {
        check_contents(&image, &path, status.sector_size.unwrap_or_default(), watcher)?;
    }
    check_size(&status, image.bytes)?;
    let mut session = Session::begin(target, watcher).await?;
    if session.state.base.is_some() {
        bail!(
            "the volume holds a snapshot, so it is left as it is; fill a new one from `rbc init`"
        );
    }
    copy(&image, &mut session).await.map_err(unfinished)?;
    session.open_volume(target).await
}

fn check_contents(
    image: &Image,
    path: &Path,
    own: SectorSize,
    watcher: &dyn Watcher,
) -> anyhow::Result<()> {
    let refuse =
        |why: String| Err(usage(format!("nothing was imported, because {why}, or use --force")));
    let first = image.read(0, 1)?;
    if PACKED.iter().any(|(offset, mark)| first.expose()[*offset..].starts_with(mark)) {
        return refuse("the image is not raw; unpack it, as with `qemu-img convert -O raw`".into());
    }
    match need(path, image.sector_size) {
        Err(error) => return refuse(format!("blkid cannot tell what sectors the image needs ({error}); mend that")),
        Ok(Need::Size(size, what)) if size != own => {
            return refuse(format!(
                "the image's {what} needs {size}-byte sectors, and this volume has {own}; create one with `rbc init --sector-size {size}`"
            ));
        }
        Ok(Need::Size(size, what)) => {
            watcher.tell(&format!("The image's {what} needs {size}-byte sectors, which this volume has."));
        }
        Ok(Need::Unknown(what)) if own.is_block() => watcher.tell(&format!(
            "The image is {what}. If what is inside it does not mount, import it into a volume with `--sector-size 512`."
        )),
        Ok(_) => {}
    }
    Ok(())
}

async fn copy(image: &Image, session: &mut Session<'_>) -> anyhow::Result<()> {
    let (blocks, modified) = (image.bytes.div_ceil(BLOCK_BYTES), image.modified()?);
    let Filling { mut done, hash: earlier, .. } = session.state;
    // Only its contents say that it is still the same image.
    let (mut hash, mut next) = (Digest::default(), 0);
    while earlier.is_some()
        && let Some(start) = image.next_data(next)?.filter(|it| *it < done)
    {
        image.chunk(start, &mut hash)?;
        next = start + CHUNK_BLOCKS;
    }
    if !session.filler.has_noted(hash).await.map_err(anyhow::Error::msg)? {
        (done, hash) = (0, Digest::default());
    }
    session.start(Filling { done, hash: Some(hash), ..Filling::default() }).await?;
    while let Some(start) = image.next_data(done)? {
        for change in image.chunk(start, &mut hash)? {
            session.apply(change).await?;
        }
        (done, session.state.hash) = (start + CHUNK_BLOCKS, Some(hash));
        session.apply(Change::Reached(done, done as f64 / blocks as f64)).await?;
    }
    if image.sector_size.is_none() && image.modified()? != modified {
        bail!("the image has been written meanwhile; stop what writes it");
    }
    Ok(())
}

impl Image {
    fn open(path: &Path) -> io::Result<Self> {
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(io::Error::other("it is neither a regular file nor a block device"));
        }
        // For a device, this fails while it is mounted, and keeps it from being mounted.
        let flags = if kind.is_file() { 0 } else { OFlags::EXCL.bits().cast_signed() };
        let opened = File::options().read(true).custom_flags(flags).open(path);
        let mut file = opened.map_err(|error| match error.kind() {
            ErrorKind::ResourceBusy => io::Error::other("it is in use; unmount it first"),
            _ => error,
        })?;
        let sector_size = kind.is_block_device().then(|| ioctl_blksszget(&file)).transpose()?;
        let sector_size = sector_size.map(|bytes| bytes.try_into().unwrap_or_default());
        match file.seek(io::SeekFrom::End(0))? {
            0 => Err(io::Error::other("it is empty")),
            bytes => Ok(Self { file, bytes, sector_size }),
        }
    }

    fn modified(&self) -> io::Result<std::time::SystemTime> {
        self.file.metadata()?.modified()
    }

    /// The first chunk from block `start` on that is not all a hole.
    fn next_data(&self, start: u64) -> anyhow::Result<Option<u64>> {
        let offset = match self.sector_size {
            Some(_) => start * BLOCK_BYTES,
            None => match seek(&self.file, SeekFrom::Data(start * BLOCK_BYTES)) {
                Err(Errno::NXIO) => self.bytes,
                offset => offset.context("cannot read the image")?,
            },
        };
        Ok((offset < self.bytes).then_some(offset / BLOCK_BYTES / CHUNK_BLOCKS * CHUNK_BLOCKS))
    }

    /// Up to that many `blocks`. The last is padded with zeros.
    fn read(&self, start: u64, blocks: u64) -> anyhow::Result<Plaintext> {
        let offset = start * BLOCK_BYTES;
        let length = (self.bytes - offset).min(blocks * BLOCK_BYTES) as usize;
        let mut data = Plaintext::dirty(length.next_multiple_of(BLOCK));
        let (body, padding) = data.expose_mut().split_at_mut(length);
        padding.fill(0);
        let read = self.file.read_exact_at(body, offset);
        read.with_context(|| format!("cannot read the image from byte {offset}"))?;
        Ok(data)
    }

    /// It adds all but the zeros to `hash`.
    fn chunk(&self, start: u64, hash: &mut Digest) -> anyhow::Result<Vec<Change>> {
        let changes = Change::sift(start, self.read(start, CHUNK_BLOCKS)?);
        for change in &changes {
            if let Change::Data(start, data) = change {
                *hash =
                    sha256(&[&hash.0[..], &start.to_le_bytes(), &sha256(data.expose()).0].concat());
            }
        }
        Ok(changes)
    }
}
