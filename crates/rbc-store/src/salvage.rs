//! Reads of a disk that may have bad sectors.

use rbc_types::{BLOCK, Blocks, Buffer, Disk};

use crate::Layout;
use crate::layout::{GROUP_DATA, split};

/// Reads what can be read of `addresses`, with zeros for the rest, and lists those by their number
/// in the buffer. Zeros never verify.
pub(crate) async fn salvage(disk: &dyn Disk, addresses: Blocks) -> (Buffer, Vec<u64>) {
    let count = (addresses.end - addresses.start) as usize;
    match disk.read(addresses.start, count).await {
        Ok(buffer) => (buffer, Vec::new()),
        Err(_) => Box::pin(read_singly(disk, addresses.start, count)).await,
    }
}

pub(crate) async fn read_singly(disk: &dyn Disk, start: u64, count: usize) -> (Buffer, Vec<u64>) {
    let (mut buffer, mut gaps) = (Buffer::zeroed(count), Vec::new());
    for (nth, block) in (0..).zip(buffer.chunks_exact_mut(BLOCK)) {
        match disk.read(start + nth, 1).await {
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
    if blocks.start / GROUP_DATA != (blocks.end - 1) / GROUP_DATA {
        return Box::pin(read_across_groups(disk, layout, blocks)).await;
    }
    let (buffer, mut gaps) = salvage(disk, layout.home(&blocks)).await;
    gaps.iter_mut().for_each(|nth| *nth += blocks.start);
    (buffer, gaps)
}

async fn read_across_groups(disk: &dyn Disk, layout: Layout, blocks: Blocks) -> (Buffer, Vec<u64>) {
    let (mut buffer, mut unread) =
        (Buffer::dirty((blocks.end - blocks.start) as usize), Vec::new());
    for piece in split(blocks.clone(), GROUP_DATA) {
        let (part, gaps) = salvage(disk, layout.home(&piece)).await;
        buffer[(piece.start - blocks.start) as usize * BLOCK..][..part.len()]
            .copy_from_slice(&part);
        unread.extend(gaps.into_iter().map(|nth| piece.start + nth));
    }
    (buffer, unread)
}
