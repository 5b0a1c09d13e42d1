//! The host's disk, opened exclusively and with `O_DIRECT`.

mod operation;
mod pool;
mod requests;
mod uring;

use std::fs::{File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::try_join_all;
use rbc_types::{BLOCK_BYTES, Buffer, Disk, Durability};
use rustix::fs::{OFlags, fcntl_setfl};
use serde::Deserialize;

use self::operation::Operation;
use crate::error::StartError;
use crate::holders::{claim_when_free, loop_devices_over};
pub use uring::check_io_uring;
pub(crate) use uring::{leave_thread, never_block_this_thread};

/// How requests reach the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Engine {
    /// io_uring, or threads where the kernel forbids it.
    #[default]
    Auto,
    IoUring,
    Threads,
}

pub(crate) struct FileDisk {
    file: Arc<File>,
    path: PathBuf,
    use_uring: bool,
}

impl FileDisk {
    pub(crate) async fn open(path: &Path, engine: Engine) -> Result<Self, StartError> {
        let refuse = |reason: String| StartError::Disk(path.to_owned(), reason);
        let explain = |error: io::Error| {
            refuse(match error.kind() {
                io::ErrorKind::NotFound => {
                    "it does not exist; name a block device or an existing file".into()
                }
                io::ErrorKind::InvalidInput => {
                    "its file system does not support O_DIRECT; put it on another".into()
                }
                _ => error.to_string(),
            })
        };
        let kind = path.metadata().map_err(explain)?.file_type();
        if !kind.is_block_device() && !kind.is_file() {
            return Err(refuse("it is neither a block device nor a regular file".into()));
        }
        // For a block device, O_EXCL fails while the kernel has any claim on it, such as another node's.
        let flags = libc::O_DIRECT | if kind.is_block_device() { libc::O_EXCL } else { 0 };
        let claim = || {
            let file = OpenOptions::new().read(true).write(true).custom_flags(flags).open(path)?;
            // udev leaves a device alone for as long as it is locked.
            if kind.is_file() {
                file.try_lock()?;
            }
            Ok(file)
        };
        let busy = || refuse("it is busy: mounted, or in use by another process".into());
        let file = claim_when_free(claim).await.map_err(explain)?.ok_or_else(busy)?;
        if let Some(holder) = loop_devices_over(path).first().filter(|_| kind.is_file()) {
            return Err(refuse(format!(
                "it is busy: in use by /dev/{}",
                holder.file_name().display()
            )));
        }
        // It spares each read a look at the clock. Only the file's owner may ask for it.
        fcntl_setfl(&file, OFlags::DIRECT | OFlags::NOATIME).ok();
        let use_uring = match (engine, check_io_uring()) {
            (Engine::Threads, _) | (Engine::Auto, Err(_)) => false,
            (_, Ok(())) => true,
            (Engine::IoUring, Err(error)) => {
                return Err(refuse(format!(
                    "io_uring is not available ({error}); set io = \"auto\""
                )));
            }
        };
        pool::prepare().await?;
        Ok(Self { file: Arc::new(file), path: path.to_owned(), use_uring })
    }

    async fn run(&self, verb: &str, operation: Operation) -> io::Result<()> {
        let done = if self.use_uring {
            uring::run(&self.file, operation).await
        } else {
            Box::pin(pool::run(self.file.clone(), operation, None)).await
        };
        done.map(drop).map_err(|error| self.cannot(verb, &error))
    }

    fn cannot(&self, verb: &str, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", self.path.display()))
    }
}

#[async_trait]
impl Disk for FileDisk {
    fn blocks(&self) -> io::Result<u64> {
        Ok((&*self.file).seek(SeekFrom::End(0))? / BLOCK_BYTES)
    }

    async fn read(&self, start: u64, count: usize) -> io::Result<Buffer> {
        let offset = start * BLOCK_BYTES;
        let done = if self.use_uring {
            uring::read(&self.file, offset, count).await
        } else {
            let read = Operation::Read { offset, into: Buffer::dirty(count) };
            Box::pin(pool::run(self.file.clone(), read, None)).await.map(Operation::into_buffer)
        };
        done.map_err(|error| self.cannot("read", &error))
    }

    async fn write(&self, start: u64, data: Bytes, durability: Durability) -> io::Result<()> {
        self.run("write", Operation::Write { offset: start * BLOCK_BYTES, data, durability }).await
    }

    async fn write_all(&self, writes: Vec<(u64, Bytes)>) -> io::Result<()> {
        let durability = Durability::Cached;
        let write =
            |(start, data)| Operation::Write { offset: start * BLOCK_BYTES, data, durability };
        let writes = writes.into_iter().map(write);
        if !self.use_uring {
            return try_join_all(writes.map(|write| self.run("write", write))).await.map(drop);
        }
        uring::run_all(&self.file, writes).await.map_err(|error| self.cannot("write", &error))
    }

    async fn discard(&self, start: u64, count: u64) -> io::Result<()> {
        if count == 0 {
            return Ok(());
        }
        let discarded = pool::discard(self.file.clone(), start * BLOCK_BYTES, count * BLOCK_BYTES);
        discarded.await.map_err(|error| self.cannot("discard blocks of", &error))
    }

    async fn sync(&self) -> io::Result<()> {
        self.run("sync", Operation::Sync).await
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use rbc_types::BLOCK;

    use super::*;

    #[test]
    fn a_write_outlives_the_thread_that_began_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let disk = runtime().block_on(FileDisk::open(file.path(), Engine::Auto)).unwrap();
        let mut write = disk.write(0, Buffer::zeroed(1).freeze(), Durability::Synchronous);
        let (hand_over, handed) = tokio::sync::oneshot::channel();
        let begin = async move {
            assert!(futures::poll!(&mut write).is_pending());
            hand_over.send(write).ok();
            leave_thread().await;
        };
        std::thread::scope(|scope| {
            scope.spawn(|| runtime().block_on(begin));
            scope.spawn(|| runtime().block_on(async { handed.await.unwrap().await.unwrap() }));
        });
    }

    #[tokio::test]
    async fn a_discard_frees_its_blocks_of_a_sparse_file_and_no_others() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let disk = FileDisk::open(file.path(), Engine::Auto).await.unwrap();
        let ones = Buffer::copy_of(&vec![1; 1024 * BLOCK]).freeze();
        disk.write(0, ones, Durability::Synchronous).await.unwrap();
        disk.discard(1, 1022).await.unwrap();
        assert_eq!(*disk.read(1, 1).await.unwrap(), [1; BLOCK], "the file is not sparse");
        file.as_file().set_len(2048 * BLOCK_BYTES).unwrap();
        disk.discard(1, 1022).await.unwrap();
        assert!(file.as_file().metadata().unwrap().blocks() * 512 < 64 * BLOCK_BYTES);
        for block in [0, 1023] {
            assert_eq!(*disk.read(block, 1).await.unwrap(), [1; BLOCK]);
        }
    }

    #[tokio::test]
    async fn both_engines_move_many_requests_and_refuse_short_reads() {
        for engine in [Engine::Auto, Engine::Threads] {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().set_len(1000 * BLOCK_BYTES).unwrap();
            let disk = &FileDisk::open(file.path(), engine).await.unwrap();
            let round_trip = |block: u64| async move {
                let durability = if block.is_multiple_of(100) {
                    Durability::Synchronous
                } else {
                    Durability::Cached
                };
                disk.write(block, Buffer::copy_of(&[block as u8; BLOCK]).freeze(), durability)
                    .await
                    .unwrap();
                assert_eq!(*disk.read(block, 1).await.unwrap(), [block as u8; BLOCK]);
            };
            futures::future::join_all((0..1000).map(round_trip)).await;
            // More than a ring takes at once.
            let turned = |block: u64| (block, Buffer::copy_of(&[!block as u8; BLOCK]).freeze());
            disk.write_all((0..1000).map(turned).collect()).await.unwrap();
            let all = disk.read(0, 1000).await.unwrap();
            assert!(all.chunks(BLOCK).zip(0..).all(|(block, nth)| block == turned(nth).1));
            disk.sync().await.unwrap();
            assert_eq!(disk.blocks().unwrap(), 1000);
            let error = disk.read(999, 2).await.err().unwrap();
            assert!(error.to_string().contains("only 4096 of 8192"), "{error}");
        }
    }
}
