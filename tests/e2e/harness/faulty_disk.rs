//! A disk that fails or crawls on demand: a FUSE file mounted over the real one.

use std::fs::{self, File};
use std::ops::Range;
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
    /// Reads and writes take turns to give EAGAIN, give EINTR, stop after a block, and work.
    Fickle,
    /// Writes go at this many bytes per second.
    Slow(f64),
    /// Reads do.
    SlowReads(f64),
    /// Writes are not answered until the fault is lifted.
    Stuck,
    /// Reads give EIO.
    Unreadable,
    /// Reads succeed, with the wrong bytes.
    Garbage,
    /// Every request is late, and one in `one_in` holds up the disk for up to `stall`.
    Busy {
        one_in: u32,
        stall: Duration,
    },
}

/// What the host of a confidential VM would have seen of a secret.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sightings {
    /// The reads whose buffers were examined before they were filled.
    pub(crate) reads: usize,
    /// The reads and writes whose buffers held the secret.
    pub(crate) leaks: usize,
}

struct State {
    fault: Fault,
    /// The bytes whose reads [`Fault::Unreadable`] and [`Fault::Garbage`] spoil.
    place: Range<u64>,
    /// How many reads were spoiled, or requests stalled.
    strikes: usize,
    secrets: Vec<Vec<u8>>,
    sightings: Sightings,
}

pub(crate) struct FaultyDisk {
    state: Arc<Mutex<State>>,
    path: PathBuf,
}

struct Passthrough {
    file: File,
    state: Arc<Mutex<State>>,
}

impl FaultyDisk {
    pub(crate) fn over(path: &Path) -> Self {
        let state = Arc::new(Mutex::new(State {
            fault: Fault::None,
            place: 0..0,
            strikes: 0,
            secrets: Vec::new(),
            sightings: Sightings::default(),
        }));
        let file = File::options().read(true).write(true).open(path).unwrap();
        let session = fuser::Session::new(
            Passthrough { file, state: state.clone() },
            path,
            &fuser::Config::default(),
        )
        .unwrap();
        std::thread::spawn(move || session.run());
        Self { state, path: path.to_owned() }
    }

    pub(crate) fn set(&self, fault: Fault) {
        self.set_at(fault, 0..u64::MAX);
    }

    pub(crate) fn set_at(&self, fault: Fault, place: Range<u64>) {
        let mut state = self.state.lock().unwrap();
        (state.fault, state.place) = (fault, place);
    }

    pub(crate) fn strikes(&self) -> usize {
        self.state.lock().unwrap().strikes
    }

    /// Looks for `secret` in each request's buffer. For reads, the node needs `io = "threads"`.
    pub(crate) fn watch_for(&self, secret: &[u8]) {
        self.state.lock().unwrap().secrets.push(secret.to_vec());
    }

    pub(crate) fn sightings(&self) -> Sightings {
        self.state.lock().unwrap().sightings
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
        self.state.lock().unwrap().fault
    }

    fn fault_of_read(&self, bytes: Range<u64>) -> Fault {
        let mut state = self.state.lock().unwrap();
        if matches!(state.fault, Fault::Unreadable | Fault::Garbage) {
            if bytes.end <= state.place.start || state.place.end <= bytes.start {
                return Fault::None;
            }
            state.strikes += 1;
        }
        state.fault
    }

    /// How many bytes of a request to carry out.
    fn whim(&self, bytes: usize) -> Result<usize, Errno> {
        let mut state = self.state.lock().unwrap();
        if state.fault != Fault::Fickle {
            return Ok(bytes);
        }
        state.strikes += 1;
        [Ok(bytes), Err(Errno::EAGAIN), Err(Errno::EINTR), Ok(bytes.min(4096))][state.strikes % 4]
    }

    fn dawdle(&self) {
        let Fault::Busy { one_in, stall } = self.fault() else { return };
        std::thread::sleep(Duration::from_micros(fastrand::u64(..100)));
        if fastrand::u32(..one_in) == 0 {
            self.state.lock().unwrap().strikes += 1;
            std::thread::sleep(stall.mul_f64(fastrand::f64()));
        }
    }

    fn examine(&self, is_read: bool, buffer: impl FnOnce() -> Option<Vec<u8>>) {
        let mut state = self.state.lock().unwrap();
        if !state.secrets.is_empty()
            && let Some(buffer) = buffer()
        {
            let is_there = |secret: &Vec<u8>| memchr::memmem::find(&buffer, secret).is_some();
            state.sightings.leaks += usize::from(state.secrets.iter().any(is_there));
            state.sightings.reads += usize::from(is_read);
        }
    }
}

/// What is in the buffer of the `pread` at `offset` that `thread` waits in.
fn buffer_of_read(thread: u32, offset: u64) -> Option<Vec<u8>> {
    // The request can arrive before its thread has gone to sleep.
    let call = (0..1000).find_map(|_| {
        std::thread::sleep(Duration::from_micros(100));
        let call = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
        (!call.starts_with("running")).then_some(call)
    })?;
    let argument = |nth: usize| {
        u64::from_str_radix(call.split_whitespace().nth(nth)?.strip_prefix("0x")?, 16).ok()
    };
    let (address, length) = (argument(2)?, argument(3)?);
    let mut buffer = (argument(4)? == offset).then(|| vec![0; length as usize])?;
    File::open(format!("/proc/{thread}/mem")).ok()?.read_exact_at(&mut buffer, address).ok()?;
    Some(buffer)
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
        request: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.dawdle();
        self.examine(true, || buffer_of_read(request.pid(), offset));
        let mut data = match self.whim(size as usize) {
            Ok(size) => vec![0; size],
            Err(error) => return reply.error(error),
        };
        self.file.read_exact_at(&mut data, offset).unwrap();
        match self.fault_of_read(offset..offset + u64::from(size)) {
            Fault::Io | Fault::Unreadable => reply.error(Errno::EIO),
            Fault::Garbage => reply.data(&vec![0x66; data.len()]),
            Fault::ShortReads => reply.data(&data[..data.len() / 2]),
            Fault::SlowReads(rate) => {
                std::thread::sleep(Duration::from_secs_f64(data.len() as f64 / rate));
                reply.data(&data);
            }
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
        self.dawdle();
        self.examine(false, || Some(data.to_vec()));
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
        let data = match self.whim(data.len()) {
            Ok(size) => &data[..size],
            Err(error) => return reply.error(error),
        };
        self.file.write_all_at(data, offset).unwrap();
        reply.written(data.len() as u32);
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.dawdle();
        if self.fault() == Fault::Io { reply.error(Errno::EIO) } else { reply.ok() }
    }
}
