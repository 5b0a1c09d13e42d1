//! Fixed newstyle negotiation. There is one export, and every name selects it.

use std::io;

use bytes::{Buf, BufMut};
use rbc_types::{BLOCK, BlockDevice, MAX_REQUEST_BYTES};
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
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const REP_ERR_UNSUPPORTED: u32 = (1 << 31) + 1;
const REP_ERR_INVALID: u32 = (1 << 31) + 3;

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

/// Has flags; flush; FUA; trim; write-zeroes; a flush covers all connections; zeroing is fast.
const TRANSMISSION_FLAGS: u16 = 1 << 0 | 1 << 2 | 1 << 3 | 1 << 5 | 1 << 6 | 1 << 8 | 1 << 11;

/// The protocol's longest string has 4096 bytes, and an option holds few.
const MAX_OPTION_BYTES: u32 = 64 << 10;

/// The only kind of block status, and the number that stands for it.
const ALLOCATION: &[u8] = b"base:allocation";
pub(crate) const ALLOCATION_ID: u32 = 1;

/// What a client has asked for.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub structured_replies: bool,
    pub block_status: bool,
}

/// `None` if the client does not go on to send requests.
pub(crate) async fn negotiate(
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    device: &dyn BlockDevice,
) -> io::Result<Option<Terms>> {
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    writer.write_all(&[&SERVER_MAGIC[..], OPTION_MAGIC, &offered.to_be_bytes()].concat()).await?;
    let client_flags = reader.read_u32().await?;
    if client_flags & !u32::from(offered) != 0 {
        return Err(crate::server::violation("unknown handshake flags"));
    }
    let export = [&device.size().to_be_bytes()[..], &TRANSMISSION_FLAGS.to_be_bytes()].concat();
    let mut terms = Terms::default();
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
                // The least, the preferred and the most.
                let sizes = [device.sector_size().bytes(), BLOCK, MAX_REQUEST_BYTES];
                let sizes = sizes.map(|bytes| (bytes as u32).to_be_bytes());
                reply(REP_INFO, &[&INFO_EXPORT.to_be_bytes()[..], &export].concat());
                reply(
                    REP_INFO,
                    &[&INFO_BLOCK_SIZE.to_be_bytes()[..], sizes.as_flattened()].concat(),
                );
                reply(REP_ACK, &[]);
                outcome = (option == OPT_GO).then_some(true);
            }
            OPT_STRUCTURED_REPLY if data.is_empty() => {
                terms.structured_replies = true;
                reply(REP_ACK, &[]);
            }
            OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT => {
                let is_list = option == OPT_LIST_META_CONTEXT;
                let asked =
                    asks_for_allocation(&data, is_list).filter(|_| terms.structured_replies);
                if !is_list {
                    terms.block_status = asked == Some(true);
                }
                if asked == Some(true) {
                    let id = if is_list { 0 } else { ALLOCATION_ID };
                    reply(REP_META_CONTEXT, &[&id.to_be_bytes(), ALLOCATION].concat());
                }
                reply(if asked.is_some() { REP_ACK } else { REP_ERR_INVALID }, &[]);
            }
            OPT_LIST | OPT_INFO | OPT_GO | OPT_STRUCTURED_REPLY => reply(REP_ERR_INVALID, &[]),
            _ => reply(REP_ERR_UNSUPPORTED, &[]),
        }
        writer.write_all(&out).await?;
        if let Some(transmit) = outcome {
            return Ok(transmit.then_some(terms));
        }
    }
}

/// A name, then a counted list of 16-bit requests.
fn is_info_request(mut data: &[u8]) -> bool {
    take_string(&mut data).is_some()
        && data.try_get_u16().is_ok_and(|count| data.len() == 2 * usize::from(count))
}

/// A name, then a counted list of queries. `None` if it is malformed.
fn asks_for_allocation(mut data: &[u8], is_list: bool) -> Option<bool> {
    take_string(&mut data)?;
    let count = data.try_get_u32().ok()?;
    let mut asks = is_list && count == 0;
    for _ in 0..count {
        let query = take_string(&mut data)?;
        asks |= query == ALLOCATION || (is_list && query == b"base:");
    }
    data.is_empty().then_some(asks)
}

/// Its length comes first.
fn take_string<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = data.try_get_u32().ok()?;
    data.split_off(..length as usize)
}
