//! Changes to a disk behind its node's back.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rbc_store::{Layout, Options};
use rbc_types::BLOCK_BYTES;

use super::Cluster;

pub(crate) const LAYOUT: Layout = Layout { journal_blocks: Options::DEFAULT.journal_blocks };

/// Where a block's data lies.
pub(crate) fn home(block: u64) -> u64 {
    LAYOUT.data(block) * BLOCK_BYTES
}

pub(crate) fn scribble(cluster: &Cluster, node: &str, offset: u64, length: usize) {
    let disk = File::options().write(true).open(cluster.disk(node)).unwrap();
    disk.write_all_at(&vec![0x66; length], offset).and_then(|()| disk.sync_all()).unwrap();
}
