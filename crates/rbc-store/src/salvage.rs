//! Reads of a disk that may have bad sectors.

use rbc_types::{BLOCK, Blocks, Buffer, Disk};

use crate::Layout;
use crate::layout::{GROUP_DATA, split};

/// Reads what can be read of `addresses`, with zeros for the rest, and lists those by their number
/// in the buffer. Zeros never verify.
pub(crate) async fn salvage(disk: &dyn Disk, addresses: Blocks) -> (Buffer, Vec<u64>) {
    let count = (addresses.end - addresses.start) as usize;
    if let Ok(buffer) = disk.read(addresses.start, count).await {
        return (buffer, Vec::new());
    }
    let (mut buffer, mut gaps) = (Buffer::zeroed(count), Vec::new());
    for (nth, block) in (0..).zip(buffer.chunks_exact_mut(BLOCK)) {
        match disk.read(addresses.start + nth, 1).await {
            Ok(read) => block.copy_from_slice(&read),
            Err(_) => gaps.push(nth),
        }
    }
    (buffer, gaps)
}

/// Whatever is at the home of `blocks`, and those of them that could not be read.
pub(crate) async fn read_in_place(
    disk: &dyn Disk,
    layout: Layout,
    blocks: Blocks,
) -> (Buffer, Vec<u64>) {
    let read = async |piece: &Blocks| {
        let (buffer, gaps) = salvage(disk, layout.home(piece)).await;
        (buffer, Vec::from_iter(gaps.into_iter().map(|nth| piece.start + nth)))
    };
    if blocks.start / GROUP_DATA == (blocks.end - 1) / GROUP_DATA {
        return read(&blocks).await;
    }
    let (mut buffer, mut unread) =
        (Buffer::dirty((blocks.end - blocks.start) as usize), Vec::new());
    for piece in split(blocks.clone(), GROUP_DATA) {
        let (part, gaps) = read(&piece).await;
        buffer[(piece.start - blocks.start) as usize * BLOCK..][..part.len()]
            .copy_from_slice(&part);
        unread.extend(gaps);
    }
    (buffer, unread)
}
