//! Reads of a disk that may have bad sectors.

use rbc_types::{BLOCK, Blocks, Buffer, Disk};

use crate::Layout;
use crate::layout::{GROUP_DATA, split};

/// Reads what can be read of `addresses`, with zeros for the rest. Zeros never verify.
pub(crate) async fn salvage(disk: &dyn Disk, addresses: Blocks) -> Buffer {
    let count = (addresses.end - addresses.start) as usize;
    if let Ok(buffer) = disk.read(addresses.start, count).await {
        return buffer;
    }
    let mut buffer = Buffer::zeroed(count);
    for (address, block) in addresses.zip(buffer.chunks_exact_mut(BLOCK)) {
        if let Ok(read) = disk.read(address, 1).await {
            block.copy_from_slice(&read);
        }
    }
    buffer
}

/// Whatever is at the home of `blocks`.
pub(crate) async fn read_in_place(disk: &dyn Disk, layout: Layout, blocks: Blocks) -> Buffer {
    let home = |piece: &Blocks| layout.data(piece.start)..layout.data(piece.end - 1) + 1;
    if blocks.start / GROUP_DATA == (blocks.end - 1) / GROUP_DATA {
        return salvage(disk, home(&blocks)).await;
    }
    let mut buffer = Buffer::dirty((blocks.end - blocks.start) as usize);
    for piece in split(blocks.clone(), GROUP_DATA) {
        let part = salvage(disk, home(&piece)).await;
        buffer[(piece.start - blocks.start) as usize * BLOCK..][..part.len()]
            .copy_from_slice(&part);
    }
    buffer
}
