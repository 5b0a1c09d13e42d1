//! What each request does to the device, and the bytes of its reply.

use bytes::BufMut;
use rbc_types::{BlockDevice, DeviceError, Plaintext};

use crate::handshake::{ALLOCATION_ID, Terms};

pub(crate) const READ: u16 = 0;
pub(crate) const WRITE: u16 = 1;
pub(crate) const DISCONNECT: u16 = 2;
pub(crate) const FLUSH: u16 = 3;
pub(crate) const TRIM: u16 = 4;
pub(crate) const WRITE_ZEROES: u16 = 6;
const BLOCK_STATUS: u16 = 7;

pub(crate) const FUA: u16 = 1 << 0;
pub(crate) const NO_HOLE: u16 = 1 << 1;
const ONE_STRETCH: u16 = 1 << 3;
const FAST_ZERO: u16 = 1 << 4;

const SIMPLE_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_MAGIC: u32 = 0x668e_33ef;
const LAST_CHUNK: u16 = 1 << 0;
const CHUNK_DATA: u16 = 1;
const CHUNK_STATUS: u16 = 5;
const CHUNK_ERROR: u16 = (1 << 15) + 1;
/// It is not allocated, and it reads as zeros.
const HOLE: u32 = 1 << 0 | 1 << 1;

const ENOSPC: u32 = 28;
const ENOTSUP: u32 = 95;

/// Zeros that must take up space are written this many at a time.
pub(crate) const ZEROS_BYTES: usize = 1 << 20;
/// In one block status, which so has 64 KiB. The client asks again for the rest.
const MAX_STRETCHES: usize = 8192;

pub(crate) struct Request {
    pub(crate) flags: u16,
    pub(crate) command: u16,
    pub(crate) cookie: u64,
    pub(crate) offset: u64,
    pub(crate) length: usize,
    /// `None` for a write that is too large.
    pub(crate) payload: Option<Plaintext>,
}

enum Outcome {
    Done,
    Data(Plaintext),
    /// As it is sent.
    Status(Vec<u8>),
    Error(u32),
}

/// Returns the reply: its head, and the data that was read.
pub(crate) async fn execute(
    request: Request,
    device: &dyn BlockDevice,
    terms: Terms,
) -> (Vec<u8>, Option<Plaintext>) {
    let Request { command, cookie, offset, .. } = request;
    let outcome = carry_out(request, device, terms).await.unwrap_or_else(|error| match error {
        DeviceError::OutOfRange if matches!(command, WRITE | WRITE_ZEROES) => {
            Outcome::Error(ENOSPC)
        }
        error => Outcome::Error(error.errno().cast_unsigned()),
    });
    let simple = |error: u32| {
        [&SIMPLE_MAGIC.to_be_bytes()[..], &error.to_be_bytes(), &cookie.to_be_bytes()].concat()
    };
    let chunk = |kind: u16, start: &[u8], more: usize| {
        let mut head = Vec::with_capacity(20 + start.len());
        head.put_u32(STRUCTURED_MAGIC);
        head.put_u16(LAST_CHUNK);
        head.put_u16(kind);
        head.put_u64(cookie);
        head.put_u32((start.len() + more) as u32);
        head.put_slice(start);
        head
    };
    match outcome {
        Outcome::Done => (simple(0), None),
        Outcome::Data(data) if terms.structured_replies => {
            (chunk(CHUNK_DATA, &offset.to_be_bytes(), data.expose().len()), Some(data))
        }
        Outcome::Data(data) => (simple(0), Some(data)),
        Outcome::Status(status) => (chunk(CHUNK_STATUS, &status, 0), None),
        // Its message is empty.
        Outcome::Error(error) if terms.structured_replies => {
            (chunk(CHUNK_ERROR, &[&error.to_be_bytes()[..], &[0; 2]].concat(), 0), None)
        }
        Outcome::Error(error) => (simple(error), None),
    }
}

async fn carry_out(
    Request { flags, command, offset, length, payload, .. }: Request,
    device: &dyn BlockDevice,
    terms: Terms,
) -> Result<Outcome, DeviceError> {
    let allowed = match command {
        WRITE_ZEROES => FUA | NO_HOLE | FAST_ZERO,
        BLOCK_STATUS => FUA | ONE_STRETCH,
        _ => FUA,
    };
    let has = |flag: u16| flags & flag == flag;
    match (command, payload) {
        _ if flags & !allowed != 0 => return Err(DeviceError::Malformed),
        (READ, _) => return device.read(offset, length).await.map(Outcome::Data),
        (BLOCK_STATUS, _) if terms.block_status => {
            let most = if has(ONE_STRETCH) { 1 } else { MAX_STRETCHES };
            return status(device, offset, length, most).await.map(Outcome::Status);
        }
        (WRITE, Some(data)) => device.write(offset, data, has(FUA)).await?,
        (FLUSH, _) => device.flush().await?,
        // It would be no faster than a write.
        (WRITE_ZEROES, _) if has(NO_HOLE | FAST_ZERO) => return Ok(Outcome::Error(ENOTSUP)),
        (WRITE_ZEROES, _) if has(NO_HOLE) => write_zeros(device, offset, length, has(FUA)).await?,
        (TRIM | WRITE_ZEROES, _) => device.zero(offset, length as u64, has(FUA)).await?,
        _ => return Err(DeviceError::Malformed),
    }
    Ok(Outcome::Done)
}

/// As writes, because [`BlockDevice::zero`] frees the space.
async fn write_zeros(
    device: &dyn BlockDevice,
    offset: u64,
    length: usize,
    fua: bool,
) -> Result<(), DeviceError> {
    check_range(device, offset, length)?;
    for done in (0..length).step_by(ZEROS_BYTES) {
        let zeros = Plaintext::zeroed((length - done).min(ZEROS_BYTES));
        device.write(offset + done as u64, zeros, false).await?;
        // This thread has other clients.
        tokio::task::yield_now().await;
    }
    if fua { device.flush().await } else { Ok(()) }
}

async fn status(
    device: &dyn BlockDevice,
    offset: u64,
    length: usize,
    most: usize,
) -> Result<Vec<u8>, DeviceError> {
    check_range(device, offset, length)?;
    let (mut status, mut left) = (ALLOCATION_ID.to_be_bytes().to_vec(), length as u64);
    for stretch in device.map(offset, left).await?.into_iter().take(most) {
        let length = stretch.length.min(left);
        if length > 0 {
            status.put_u32(length as u32);
            status.put_u32(if stretch.is_hole { HOLE } else { 0 });
        }
        left -= length;
    }
    Ok(status)
}

fn check_range(device: &dyn BlockDevice, offset: u64, length: usize) -> Result<(), DeviceError> {
    let sector = device.sector_size().bytes();
    if length == 0 || !offset.is_multiple_of(sector as u64) || !length.is_multiple_of(sector) {
        return Err(DeviceError::Malformed);
    }
    let end = offset.checked_add(length as u64);
    end.filter(|end| *end <= device.size()).map(drop).ok_or(DeviceError::OutOfRange)
}
