//! Fixed newstyle negotiation. There is one export, and every name selects it.

use std::io;

use bytes::{Buf, BufMut};
use rbc_types::{BLOCK, MAX_REQUEST_BYTES};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const SERVER_MAGIC: &[u8; 8] = b"NBDMAGIC";
pub(crate) const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;

pub(crate) const FIXED_NEWSTYLE: u16 = 1 << 0;
pub(crate) const NO_ZEROES: u16 = 1 << 1;

pub(crate) const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_ERR_UNSUPPORTED: u32 = (1 << 31) + 1;
const REP_ERR_INVALID: u32 = (1 << 31) + 3;

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

/// Has flags; flush; FUA; trim; write-zeroes; a flush covers all connections; zeroing is fast.
const TRANSMISSION_FLAGS: u16 = 1 << 0 | 1 << 2 | 1 << 3 | 1 << 5 | 1 << 6 | 1 << 8 | 1 << 11;

/// The protocol's longest string has 4096 bytes, and an option holds few.
const MAX_OPTION_BYTES: u32 = 64 << 10;

/// Returns whether the client goes on to send requests.
pub(crate) async fn negotiate(
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    size: u64,
) -> io::Result<bool> {
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    writer.write_all(&[&SERVER_MAGIC[..], OPTION_MAGIC, &offered.to_be_bytes()].concat()).await?;
    let client_flags = reader.read_u32().await?;
    if client_flags & !u32::from(offered) != 0 {
        return Err(crate::server::violation("unknown handshake flags"));
    }
    let export = [&size.to_be_bytes()[..], &TRANSMISSION_FLAGS.to_be_bytes()].concat();
    loop {
        let (magic, option, length) =
            (reader.read_u64().await?, reader.read_u32().await?, reader.read_u32().await?);
        if magic.to_be_bytes() != *OPTION_MAGIC || length > MAX_OPTION_BYTES {
            return Err(crate::server::violation("a malformed or oversized option"));
        }
        let mut data = vec![0; length as usize];
        reader.read_exact(&mut data).await?;

        let mut out = Vec::new();
        let mut reply = |kind: u32, payload: &[u8]| {
            out.put_u64(REPLY_MAGIC);
            [option, kind, payload.len() as u32].into_iter().for_each(|word| out.put_u32(word));
            out.put_slice(payload);
        };
        let mut outcome = None;
        match option {
            OPT_EXPORT_NAME => {
                let padding = if client_flags & u32::from(NO_ZEROES) == 0 { 124 } else { 0 };
                out = [export.clone(), vec![0; padding]].concat();
                outcome = Some(true);
            }
            OPT_ABORT => {
                reply(REP_ACK, &[]);
                outcome = Some(false);
            }
            OPT_LIST if data.is_empty() => {
                reply(REP_SERVER, &0u32.to_be_bytes());
                reply(REP_ACK, &[]);
            }
            OPT_INFO | OPT_GO if is_info_request(&data) => {
                let [minimum, maximum] =
                    [BLOCK, MAX_REQUEST_BYTES].map(|bytes| (bytes as u32).to_be_bytes());
                reply(REP_INFO, &[&INFO_EXPORT.to_be_bytes()[..], &export].concat());
                reply(
                    REP_INFO,
                    &[&INFO_BLOCK_SIZE.to_be_bytes()[..], &minimum, &minimum, &maximum].concat(),
                );
                reply(REP_ACK, &[]);
                outcome = (option == OPT_GO).then_some(true);
            }
            OPT_LIST | OPT_INFO | OPT_GO => reply(REP_ERR_INVALID, &[]),
            _ => reply(REP_ERR_UNSUPPORTED, &[]),
        }
        writer.write_all(&out).await?;
        if let Some(transmit) = outcome {
            return Ok(transmit);
        }
    }
}

/// A name with its length, then a counted list of 16-bit requests.
fn is_info_request(mut data: &[u8]) -> bool {
    let name = data.try_get_u32().ok().and_then(|length| data.split_off(..length as usize));
    name.is_some() && data.try_get_u16().is_ok_and(|count| data.len() == 2 * usize::from(count))
}
