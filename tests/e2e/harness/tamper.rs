//! Changes to a disk behind its node's back.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rbc_store::{Layout, Options, PageId};
use rbc_types::BLOCK_BYTES;

use super::Cluster;

pub(crate) const LAYOUT: Layout = Layout { journal_blocks: Options::DEFAULT.journal_blocks };

/// Where a block's data lies.
pub(crate) fn home(block: u64) -> u64 {
    LAYOUT.data(block) * BLOCK_BYTES
}

/// Where the journal lies.
pub(crate) fn journal() -> Range<u64> {
    BLOCK_BYTES..pages().start
}

/// Where the tree over the first 64 MiB lies.
pub(crate) fn pages() -> Range<u64> {
    (1 + LAYOUT.journal_blocks) * BLOCK_BYTES..home(0)
}

/// Where the leaf page over the first 128 blocks lies.
pub(crate) fn first_leaf() -> Range<u64> {
    let slots = LAYOUT.slots(PageId::new(0, 0).unwrap());
    slots * BLOCK_BYTES..(slots + 2) * BLOCK_BYTES
}

pub(crate) fn overwrite(cluster: &Cluster, node: &str, bytes: Range<u64>) {
    scribble(cluster, node, bytes.start, (bytes.end - bytes.start) as usize);
}

pub(crate) fn scribble(cluster: &Cluster, node: &str, offset: u64, length: usize) {
    let disk = File::options().write(true).open(cluster.disk(node)).unwrap();
    disk.write_all_at(&vec![0x66; length], offset).and_then(|()| disk.sync_all()).unwrap();
}
