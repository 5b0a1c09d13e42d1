//! Everything that an NBD client sends.

use async_trait::async_trait;
use rbc_testkit::simulate;
use rbc_types::{BLOCK, BlockDevice, Buffer, DeviceError, MAX_REQUEST_BYTES, Plaintext};

use crate::edited;

const SIZE: u64 = 1 << 20;

struct Zeros;

fn check(offset: u64, length: u64) -> Result<(), DeviceError> {
    let is_inside = offset.checked_add(length).is_some_and(|end| end <= SIZE);
    if is_inside { Ok(()) } else { Err(DeviceError::OutOfRange) }
}

#[async_trait]
impl BlockDevice for Zeros {
    fn size(&self) -> u64 {
        SIZE
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError> {
        check(offset, length as u64).map(|()| Buffer::zeroed(length / BLOCK).into())
    }

    async fn write(&self, offset: u64, data: Plaintext, _: bool) -> Result<(), DeviceError> {
        assert!(data.expose().len() <= MAX_REQUEST_BYTES);
        check(offset, data.expose().len() as u64)
    }

    async fn zero(&self, offset: u64, length: u64, _: bool) -> Result<(), DeviceError> {
        check(offset, length)
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        Ok(())
    }
}

/// A handshake with a list, an info and a go, then one request of each kind.
fn session() -> Vec<u8> {
    let mut bytes = 3u32.to_be_bytes().to_vec();
    for (option, data) in [(3u32, &[][..]), (6, &[0, 0, 0, 1, b'x', 0, 1, 0, 3]), (7, &[0; 6])] {
        let length = data.len() as u32;
        bytes
            .extend([b"IHAVEOPT", &option.to_be_bytes()[..], &length.to_be_bytes(), data].concat());
    }
    bytes.extend([0, 3, 4, 6, 1].map(request).concat());
    bytes
}

fn request(command: u32) -> Vec<u8> {
    [0x2560_9513, command, 0, 0, 0, 0, BLOCK as u32].map(u32::to_be_bytes).concat()
}

pub fn nbd(input: &[u8]) -> bool {
    // The data of the last request, and a disconnect.
    let sent = [edited(&session(), input), vec![0; BLOCK], request(2)].concat();
    let mut received = Vec::new();
    let served = simulate(rbc_nbd::serve_connection(&sent[..], &mut received, &Zeros));
    assert!(received.starts_with(b"NBDMAGIC"));
    served.is_ok()
}
