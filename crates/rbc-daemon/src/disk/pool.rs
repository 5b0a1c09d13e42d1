//! Blocking system calls on tokio's thread pool, for kernels that forbid io_uring.

use std::fs::File;
use std::io::{self, IoSlice};
use std::sync::Arc;

use rbc_types::Durability;
use rustix::io::{ReadWriteFlags, pread, pwritev2, retry_on_intr};

use super::operation::Operation;

pub(super) async fn run(
    file: Arc<File>,
    mut operation: Operation,
) -> io::Result<(usize, Operation)> {
    let blocking = move || {
        let moved = retry_on_intr(|| match &mut operation {
            Operation::Read { offset, into } => pread(&file, &mut into[..], *offset),
            Operation::Write { offset, data, durability } => {
                let flags = if *durability == Durability::Synchronous {
                    ReadWriteFlags::DSYNC
                } else {
                    ReadWriteFlags::empty()
                };
                pwritev2(&file, &[IoSlice::new(data)], *offset, flags)
            }
            Operation::Sync => rustix::fs::fdatasync(&file).map(|()| 0),
        })?;
        Ok((moved, operation))
    };
    tokio::task::spawn_blocking(blocking).await?
}
