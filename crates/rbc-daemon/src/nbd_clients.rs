//! Keeps a client that reconnects by itself from going on without writes that it was told are done (R7).
//!
//! Each client process has a file in the run directory that says how far its writes have got. The
//! file is written before each reply, and outlives this process for as long as the client can.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use nix::sys::socket::{getsockopt, sockopt};
use rbc_node::Volume;
use rbc_recovery::Written;
use rbc_types::{
    Ballot, BlockDevice, DeviceError, Mutex, Plaintext, SectorSize, Stretch, VolumeId, WriteIndex,
};

/// Processes that are remembered for one volume. Past it, those that have written least lately go.
const MAX_CLIENTS: usize = 1024;
const BALLOT_POLL: Duration = Duration::from_millis(20);
const FORMAT: u64 = 1;

/// The processes that have used one volume.
pub(crate) struct Clients {
    folder: PathBuf,
    /// It begins each name, since a run directory may survive a reboot.
    boot: String,
    volume: Weak<Volume>,
    device: Arc<dyn BlockDevice>,
    /// All connections of a process share its entry.
    connected: Mutex<Vec<(String, Weak<Tracked>)>>,
}

/// The device as one process sees it.
struct Tracked {
    device: Arc<dyn BlockDevice>,
    volume: Weak<Volume>,
    file: File,
    written: Mutex<Written>,
}

/// The device of a process whose writes are gone, which is as dead as the one that it had.
struct Dead(u64, SectorSize);

impl Clients {
    /// Whichever node of the volume serves on this machine next finds the same files in `run_root`.
    pub(crate) fn new(
        (run_root, id): (&Path, VolumeId),
        volume: Weak<Volume>,
        device: Arc<dyn BlockDevice>,
    ) -> io::Result<Self> {
        let folder = run_root.join(format!(".nbd-{id}"));
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned();
        Ok(Self { folder, boot, volume, device, connected: Mutex::default() })
    }

    pub(crate) fn admit(&self, socket: BorrowedFd) -> io::Result<Arc<dyn BlockDevice>> {
        let process = identify(socket)?;
        let mut connected = self.connected.lock();
        connected.retain(|(_, tracked)| tracked.strong_count() > 0);
        let same = connected.iter().filter(|(other, _)| *other == process);
        if let Some(tracked) = same.filter_map(|(_, tracked)| tracked.upgrade()).next() {
            return Ok(tracked);
        }
        self.forget_the_ended()?;
        let path = self.file_of(&process);
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        let volume = self.volume.upgrade().ok_or(ErrorKind::BrokenPipe)?;
        let Some(written) = load(&file)?.filter(|written| volume.has_kept(*written)) else {
            tracing::error!(
                event = "io_error",
                "an NBD client ({process}) has come back after a crash that may have dropped its last writes, so all its requests fail with EIO; restart that client"
            );
            return Ok(Arc::new(Dead(self.device.size(), self.device.sector_size())));
        };
        let (device, volume) = (self.device.clone(), self.volume.clone());
        let tracked = Arc::new(Tracked { device, volume, file, written: Mutex::new(written) });
        connected.push((process, Arc::downgrade(&tracked)));
        Ok(tracked)
    }

    /// Each ballot makes all earlier writes durable, but a later device cannot tell that by itself.
    pub(crate) async fn follow_ballots(this: Weak<Self>) {
        let mut noted = Ballot(0);
        while let Some(clients) = this.upgrade()
            && let Some(volume) = clients.volume.upgrade()
        {
            let ballot = volume.ballot();
            if ballot > noted && clients.note_flushed_before(&volume, ballot).is_ok() {
                noted = ballot;
            }
            drop((clients, volume));
            tokio::time::sleep(BALLOT_POLL).await;
        }
    }

    /// Does at once what [`Clients::follow_ballots`] would.
    pub(crate) fn note_ballot(&self) -> io::Result<()> {
        self.volume.upgrade().map_or(Ok(()), |it| self.note_flushed_before(&it, it.ballot()))
    }

    fn note_flushed_before(&self, volume: &Volume, ballot: Ballot) -> io::Result<()> {
        let connected = self.connected.lock();
        let flushed = |it: Written| {
            (it.ballot < ballot && volume.has_kept(it))
                .then_some(Written { is_flushed: true, ..it })
        };
        for entry in fs::read_dir(&self.folder)?.flatten() {
            let same =
                connected.iter().filter(|(process, _)| self.file_of(process) == entry.path());
            match same.filter_map(|(_, tracked)| tracked.upgrade()).next() {
                Some(tracked) => {
                    let written = *tracked.written.lock();
                    flushed(written).map(|written| tracked.note(written));
                }
                None => {
                    let file = File::options().read(true).write(true).open(entry.path())?;
                    load(&file)?
                        .and_then(flushed)
                        .map(|written| save(&file, written))
                        .transpose()?;
                }
            }
        }
        Ok(())
    }

    fn file_of(&self, process: &str) -> PathBuf {
        self.folder.join(format!("{}.{process}", self.boot))
    }

    fn forget_the_ended(&self) -> io::Result<()> {
        let mut kept = Vec::new();
        for entry in fs::read_dir(&self.folder)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let process = name.strip_prefix(&self.boot).and_then(|rest| rest.strip_prefix('.'));
            let pid = |process: &str| process.strip_prefix("pid-")?.split('-').next()?.parse().ok();
            match process
                .is_some_and(|process| pid(process).is_none_or(|pid| by_pid(pid) == process))
            {
                true => {
                    kept.push((entry.metadata().and_then(|it| it.modified()).ok(), entry.path()))
                }
                false => drop(fs::remove_file(entry.path())),
            }
        }
        kept.sort();
        kept.iter().rev().skip(MAX_CLIENTS).for_each(|(_, path)| drop(fs::remove_file(path)));
        Ok(())
    }
}

/// A name for the process that has connected, which no later one gets.
fn identify(socket: BorrowedFd) -> io::Result<String> {
    let peer = getsockopt(&socket, sockopt::PeerCredentials)?;
    if peer.pid() != 0 {
        return Ok(by_pid(peer.pid()));
    }
    // It is in another pid namespace. Before Linux 6.9, all of a user's processes there look alike.
    let handle = getsockopt(&socket, sockopt::PeerPidfd).ok();
    let inode = handle.and_then(|handle| rustix::fs::fstat(handle).ok()).map_or(0, |it| it.st_ino);
    Ok(format!("user-{}-{inode}", peer.uid()))
}

/// With the time at which it started, because numbers are used again.
fn by_pid(pid: i32) -> String {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    let started = stat.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(19));
    format!("pid-{pid}-{}", started.unwrap_or("0"))
}

/// `None` if the file is of another format.
fn load(file: &File) -> io::Result<Option<Written>> {
    let mut words = [[0; 8]; 4];
    if file.read_at(words.as_flattened_mut(), 0)? == 0 {
        return Ok(Some(Written::default()));
    }
    let [format, ballot, index, flushed] = words.map(u64::from_le_bytes);
    let written =
        Written { ballot: Ballot(ballot), index: WriteIndex(index), is_flushed: flushed == 1 };
    Ok((format == FORMAT).then_some(written))
}

fn save(file: &File, written: Written) -> io::Result<()> {
    let words = [FORMAT, written.ballot.0, written.index.0, written.is_flushed.into()];
    file.write_all_at(words.map(u64::to_le_bytes).as_flattened(), 0)
}

impl Tracked {
    fn note(&self, now: Written) -> Result<(), DeviceError> {
        let mut written = self.written.lock();
        if now > *written {
            save(&self.file, now).map_err(|error| {
                tracing::error!(
                    event = "io_error",
                    "a write has failed with EIO: cannot note it in the run directory: {error}"
                );
                DeviceError::Failed
            })?;
            *written = now;
        }
        Ok(())
    }

    fn position(&self) -> Result<Written, DeviceError> {
        Ok(self.volume.upgrade().ok_or(DeviceError::Failed)?.written())
    }

    async fn change(
        &self,
        fua: bool,
        request: impl Future<Output = Result<(), DeviceError>>,
    ) -> Result<(), DeviceError> {
        // Writes that overtake one with FUA are not flushed by it, and must not count as its own.
        let before = fua.then(|| self.position().ok()).flatten();
        request.await?;
        self.note(match before {
            Some(before) => {
                Written { index: WriteIndex(before.index.0 + 1), is_flushed: true, ..before }
            }
            None => self.position()?,
        })
    }
}

#[async_trait]
impl BlockDevice for Tracked {
    fn size(&self) -> u64 {
        self.device.size()
    }

    fn sector_size(&self) -> SectorSize {
        self.device.sector_size()
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError> {
        self.device.read(offset, length).await
    }

    async fn write(&self, offset: u64, data: Plaintext, fua: bool) -> Result<(), DeviceError> {
        self.change(fua, self.device.write(offset, data, fua)).await
    }

    async fn zero(&self, offset: u64, length: u64, fua: bool) -> Result<(), DeviceError> {
        self.change(fua, self.device.zero(offset, length, fua)).await
    }

    async fn map(&self, offset: u64, length: u64) -> Result<Vec<Stretch>, DeviceError> {
        self.device.map(offset, length).await
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        let before = *self.written.lock();
        self.device.flush().await?;
        self.note(Written { is_flushed: true, ..before })
    }
}

#[async_trait]
impl BlockDevice for Dead {
    fn size(&self) -> u64 {
        self.0
    }

    fn sector_size(&self) -> SectorSize {
        self.1
    }

    async fn read(&self, _: u64, _: usize) -> Result<Plaintext, DeviceError> {
        Err(DeviceError::Failed)
    }

    async fn write(&self, _: u64, _: Plaintext, _: bool) -> Result<(), DeviceError> {
        Err(DeviceError::Failed)
    }

    async fn zero(&self, _: u64, _: u64, _: bool) -> Result<(), DeviceError> {
        Err(DeviceError::Failed)
    }

    async fn map(&self, _: u64, _: u64) -> Result<Vec<Stretch>, DeviceError> {
        Err(DeviceError::Failed)
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        Err(DeviceError::Failed)
    }
}
