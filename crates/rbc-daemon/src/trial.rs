//! Tries a device and a disk as a node would, and changes neither.

use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use rbc_crypto::{Keys, VolumeKey};
use rbc_store::{Contents, Layout};
use rbc_types::{BLOCK, BlockDevice, Buffer, DeviceError, Plaintext, VolumeId};

use crate::disk::{Engine, FileDisk};
use crate::error::StartError;
use crate::front_end::Site;
use crate::run_dir::RunDir;
use crate::runtime::Threads;
use crate::startup::{check_contents, check_size};
use crate::via::Via;

/// Reads as zeros, after its delay.
struct Zeros(Duration);

/// Makes a kernel device whose reads take `delay`, and removes it again. `folder` is empty, and
/// nothing else uses it.
pub async fn try_device(via: &Via, folder: &Path, delay: Duration) -> io::Result<()> {
    let run_dir = RunDir::new(folder, "trial", "device").create()?;
    let site = Arc::new(Site::new(None, &run_dir, Threads::default().start_workers()?));
    site.stop(site.start(via, Arc::new(Zeros(delay)), Weak::new()).await?).await
}

/// Fails if a node of a volume with these `blocks` would refuse the disk. Without `keys`, any
/// volume's disk passes.
pub async fn try_disk(
    path: &Path,
    engine: Engine,
    blocks: Option<u64>,
    keys: Option<&Keys>,
) -> Result<(), StartError> {
    let refuse = |reason| StartError::Disk(path.to_owned(), reason);
    let disk = FileDisk::open(path, engine).await?;
    let layout = Layout { journal_blocks: rbc_store::Options::DEFAULT.journal_blocks };
    check_size(&disk, layout, blocks).map_err(refuse)?;
    if let Some(keys) = keys {
        return check_contents(&disk, keys, false).await.map_err(refuse);
    }
    let nobodys = VolumeKey::blank().derive(VolumeId::default());
    match rbc_store::inspect(&disk, &nobodys).await {
        Ok(Contents::OtherVolume(_)) => Ok(()),
        _ => check_contents(&disk, &nobodys, false).await.map_err(refuse),
    }
}

#[async_trait]
impl BlockDevice for Zeros {
    fn size(&self) -> u64 {
        1 << 20
    }

    async fn read(&self, _: u64, length: usize) -> Result<Plaintext, DeviceError> {
        tokio::time::sleep(self.0).await;
        Ok(Buffer::zeroed(length / BLOCK).into())
    }

    async fn write(&self, _: u64, _: Plaintext, _: bool) -> Result<(), DeviceError> {
        Err(DeviceError::Failed)
    }

    async fn zero(&self, _: u64, _: u64, _: bool) -> Result<(), DeviceError> {
        Err(DeviceError::Failed)
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        Ok(())
    }
}
