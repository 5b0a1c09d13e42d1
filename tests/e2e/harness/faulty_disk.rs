//! A disk that fails or crawls on demand: a FUSE file mounted over the real one.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, LockOwner, OpenFlags,
    ReplyAttr, ReplyData, ReplyEmpty, ReplyOpen, ReplyWrite, Request, WriteFlags,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    None,
    /// Every request gives EIO.
    Io,
    /// Writes give ENOSPC.
    NoSpace,
    /// Reads return half of what was asked for.
    ShortReads,
    /// Writes go at this many bytes per second.
    Slow(f64),
    /// Writes are not answered until the fault is lifted.
    Stuck,
}

pub(crate) struct FaultyDisk {
    fault: Arc<Mutex<Fault>>,
    path: PathBuf,
}

struct Passthrough {
    file: File,
    fault: Arc<Mutex<Fault>>,
}

impl FaultyDisk {
    pub(crate) fn over(path: &Path) -> Self {
        let fault = Arc::new(Mutex::new(Fault::None));
        let file = File::options().read(true).write(true).open(path).unwrap();
        let session = fuser::Session::new(
            Passthrough { file, fault: fault.clone() },
            path,
            &fuser::Config::default(),
        )
        .unwrap();
        std::thread::spawn(move || session.run());
        Self { fault, path: path.to_owned() }
    }

    pub(crate) fn set(&self, fault: Fault) {
        *self.fault.lock().unwrap() = fault;
    }
}

impl Drop for FaultyDisk {
    fn drop(&mut self) {
        self.set(Fault::None);
        rustix::mount::unmount(&self.path, rustix::mount::UnmountFlags::DETACH).ok();
    }
}

impl Passthrough {
    fn fault(&self) -> Fault {
        *self.fault.lock().unwrap()
    }
}

impl Filesystem for Passthrough {
    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let (size, time) = (self.file.metadata().unwrap().len(), UNIX_EPOCH);
        let (atime, mtime, ctime, crtime, kind) = (time, time, time, time, FileType::RegularFile);
        let attributes = FileAttr {
            ino,
            size,
            blocks: 0,
            atime,
            mtime,
            ctime,
            crtime,
            kind,
            perm: 0o600,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        reply.attr(&Duration::from_secs(1), &attributes);
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH);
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
        let mut data = vec![0; size as usize];
        self.file.read_exact_at(&mut data, offset).unwrap();
        match self.fault() {
            Fault::Io => reply.error(Errno::EIO),
            Fault::ShortReads => reply.data(&data[..data.len() / 2]),
            _ => reply.data(&data),
        }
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
        while self.fault() == Fault::Stuck {
            std::thread::sleep(Duration::from_millis(50));
        }
        match self.fault() {
            Fault::Io => return reply.error(Errno::EIO),
            Fault::NoSpace => return reply.error(Errno::ENOSPC),
            Fault::Slow(rate) => {
                std::thread::sleep(Duration::from_secs_f64(data.len() as f64 / rate))
            }
            _ => {}
        }
        self.file.write_all_at(data, offset).unwrap();
        reply.written(data.len() as u32);
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        if self.fault() == Fault::Io { reply.error(Errno::EIO) } else { reply.ok() }
    }
}
