//! A blocking client with one request at a time, for the demo and for tests.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use bytes::{Buf, BufMut};

use crate::command::{FLUSH, FUA, READ, TRIM, WRITE};
use crate::handshake::{FIXED_NEWSTYLE, NO_ZEROES, OPT_EXPORT_NAME, OPTION_MAGIC};
use crate::transmission::REQUEST_MAGIC;

pub struct NbdClient {
    socket: UnixStream,
    size: u64,
}

impl NbdClient {
    /// A request that takes longer than `timeout` fails, and leaves the connection unusable.
    pub fn connect(path: &Path, timeout: Duration) -> io::Result<Self> {
        Self::over(UnixStream::connect(path)?, timeout)
    }

    /// The same, on a socket that is connected already.
    pub fn over(mut socket: UnixStream, timeout: Duration) -> io::Result<Self> {
        socket.set_read_timeout(Some(timeout))?;
        socket.read_exact(&mut [0; 18])?;
        let flags = u32::from(FIXED_NEWSTYLE | NO_ZEROES).to_be_bytes();
        socket.write_all(
            &[&flags[..], OPTION_MAGIC, &OPT_EXPORT_NAME.to_be_bytes(), &[0; 4]].concat(),
        )?;
        let mut export = [0; 10];
        socket.read_exact(&mut export)?;
        Ok(Self { socket, size: (&export[..]).get_u64() })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn read(&mut self, offset: u64, length: u32) -> io::Result<Vec<u8>> {
        self.request(READ, 0, offset, length, &[])?;
        let mut data = vec![0; length as usize];
        self.socket.read_exact(&mut data)?;
        Ok(data)
    }

    pub fn write(&mut self, offset: u64, data: &[u8], fua: bool) -> io::Result<()> {
        let length = data.len().try_into().map_err(io::Error::other)?;
        self.request(WRITE, if fua { FUA } else { 0 }, offset, length, data)
    }

    pub fn trim(&mut self, offset: u64, length: u32) -> io::Result<()> {
        self.request(TRIM, 0, offset, length, &[])
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.request(FLUSH, 0, 0, 0, &[])
    }

    /// An error from the server comes back as that OS error.
    fn request(
        &mut self,
        command: u16,
        flags: u16,
        offset: u64,
        length: u32,
        payload: &[u8],
    ) -> io::Result<()> {
        let mut request = Vec::with_capacity(28 + payload.len());
        request.put_u32(REQUEST_MAGIC);
        request.put_u16(flags);
        request.put_u16(command);
        request.put_u64(0);
        request.put_u64(offset);
        request.put_u32(length);
        request.put_slice(payload);
        self.socket.write_all(&request)?;
        let mut reply = [0; 16];
        self.socket.read_exact(&mut reply)?;
        match (&reply[4..]).get_i32() {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}
