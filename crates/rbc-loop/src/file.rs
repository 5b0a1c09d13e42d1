//! A FUSE file system with one regular file: the volume.

use std::ffi::OsStr;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Config, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, LockOwner, MountOption, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, WriteFlags,
};
use futures::FutureExt;
use rbc_types::{BLOCK, BlockDevice, DeviceError, Pause, Worker};
use rustix::fs::FallocateFlags;
use tokio::runtime::Handle;

use crate::bytes::ByteDevice;

const MAX_WRITE_BYTES: u32 = 1 << 20;
/// Requests that the kernel may have in progress. The loop device's own queue holds 128.
const MAX_BACKGROUND: u16 = 128;

const FILE: INodeNo = INodeNo(2);
/// The name is never looked up again, or a dead process would make it vanish from the loop device.
const NAME_LIFETIME: Duration = Duration::from_secs(u32::MAX as u64);

pub(crate) struct VolumeFile {
    name: String,
    pub(crate) device: Arc<ByteDevice>,
    /// Until this is set, the file is empty.
    pub(crate) has_size: Arc<AtomicBool>,
    /// Its workers are the session's threads, and the requests that they have handed on.
    pub(crate) pause: Arc<Pause>,
    _threads: Vec<Worker<Arc<Pause>>>,
    workers: Vec<Handle>,
    next_worker: AtomicUsize,
}

impl VolumeFile {
    pub(crate) fn new(name: String, device: Arc<dyn BlockDevice>, workers: Vec<Handle>) -> Self {
        let (has_size, pause, next_worker): (_, Arc<Pause>, _) = Default::default();
        let _threads = workers.iter().map(|_| Worker::new(pause.clone())).collect();
        let device = Arc::new(ByteDevice::new(device));
        Self { name, device, has_size, pause, _threads, workers, next_worker }
    }

    /// With a thread for each worker, which the pause counts on.
    pub(crate) fn config(&self) -> Config {
        let mut config = Config::default();
        config.mount_options = vec![MountOption::FSName("rbc".into())];
        config.n_threads = Some(self.workers.len());
        config
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let size = if self.has_size.load(Ordering::Relaxed) { self.device.size() } else { 0 };
        FileAttr {
            ino,
            size,
            blocks: size / 512,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if ino == FILE { FileType::RegularFile } else { FileType::Directory },
            perm: 0o700,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: BLOCK as u32,
            flags: 0,
        }
    }

    fn worker(&self) -> &Handle {
        &self.workers[self.next_worker.fetch_add(1, Ordering::Relaxed) % self.workers.len()]
    }

    /// Begins work on this thread, where a write usually ends too. What has to wait goes on at the
    /// first worker, which also drives this thread's requests to the disk. It is handed over at once,
    /// because a flush that has begun and is not polled holds up all others.
    fn begin(&self, work: impl Future<Output = ()> + Send + 'static) {
        let (mut work, worker) = (Box::pin(work), &self.workers[0]);
        let entered = worker.enter();
        if (&mut work).now_or_never().is_none() {
            self.hand_on(worker, work);
        }
        drop(entered);
        self.rest();
    }

    fn hand_on(&self, worker: &Handle, work: impl Future<Output = ()> + Send + 'static) {
        let working = Worker::new(self.pause.clone());
        worker.spawn(work.map(|()| drop(working)));
    }

    /// During a pause, keeps this thread from taking another request, which the next program could not answer.
    fn rest(&self) {
        if self.pause.is_wanted() {
            self.workers[0].block_on(self.pause.rest());
        }
    }
}

fn errno(error: DeviceError) -> Errno {
    Errno::from_i32(error.errno())
}

fn finish(reply: ReplyEmpty, result: Result<(), DeviceError>) {
    match result {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(error)),
    }
}

impl Filesystem for VolumeFile {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // These only make it faster, so a kernel that refuses one still works.
        config.add_capabilities(InitFlags::FUSE_ASYNC_DIO).ok();
        config.set_max_write(MAX_WRITE_BYTES).ok();
        config.set_max_background(MAX_BACKGROUND).ok();
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if name == OsStr::new(&self.name) {
            let attributes = self.attributes(FILE);
            reply.entry_with_ttls(&Duration::ZERO, &NAME_LIFETIME, &attributes, Generation(0));
        } else {
            reply.error(Errno::ENOENT);
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        // Never cached, because the volume can grow.
        reply.attr(&Duration::ZERO, &self.attributes(ino));
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        // The loop driver cuts discards at multiples of this block size.
        reply.statfs(0, 0, 0, 0, 0, BLOCK as u32, 255, BLOCK as u32);
        self.rest();
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let flags = FopenFlags::FOPEN_DIRECT_IO
            | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES
            | FopenFlags::FOPEN_NOFLUSH;
        reply.opened(FileHandle(0), flags);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let device = self.device.clone();
        self.hand_on(self.worker(), async move {
            match device.read(offset, size as usize).await {
                Ok((blocks, wanted)) => reply.data(&blocks.expose()[wanted]),
                Err(error) => reply.error(errno(error)),
            }
        });
        self.rest();
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (length, written) = (data.len() as u32, self.device.write(offset, data));
        self.begin(async move {
            match written.await {
                Ok(()) => reply.written(length),
                Err(error) => reply.error(errno(error)),
            }
        });
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let device = self.device.clone();
        self.begin(async move { finish(reply, device.flush().await) });
    }

    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        if !FallocateFlags::from_bits_retain(mode.cast_unsigned())
            .intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE)
        {
            return reply.error(Errno::EOPNOTSUPP);
        }
        let device = self.device.clone();
        self.begin(async move { finish(reply, device.zero(offset, length).await) });
    }
}
