//! A device that does not keep its volume alive, and so not the key.
//!
//! The kernel holds on to a front end for as long as anyone has it open, even after a stop.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Once, Weak};

use async_trait::async_trait;
use futures::future::{BoxFuture, FutureExt, OptionFuture};
use rbc_node::Volume;
use rbc_types::{BlockDevice, DeviceError, Pause, Plaintext, Stretch, Worker};

pub(crate) struct Lent {
    volume: Weak<Volume>,
    is_recalled: AtomicBool,
    last_size: AtomicU64,
    logged: Once,
    /// Its workers are the requests.
    pause: Pause,
}

impl Lent {
    pub(crate) fn of(volume: &Arc<Volume>) -> Arc<Self> {
        let (last_size, is_recalled) = (volume.size().into(), false.into());
        Arc::new(Self {
            volume: Arc::downgrade(volume),
            is_recalled,
            last_size,
            logged: Once::new(),
            pause: Pause::default(),
        })
    }

    /// Fails all further requests, although the volume goes on.
    pub(crate) fn recall(&self) {
        self.is_recalled.store(true, Ordering::SeqCst);
    }

    pub(crate) fn pause(&self) -> &Pause {
        &self.pause
    }

    /// Call it with a [`Worker`]. Inline, the wait would make every request's future larger.
    fn rest(&self) -> Option<BoxFuture<'_, ()>> {
        self.pause.is_wanted().then(|| self.pause.rest().boxed())
    }

    fn volume(&self) -> Result<Arc<Volume>, DeviceError> {
        self.volume.upgrade().filter(|_| !self.is_recalled.load(Ordering::SeqCst)).ok_or_else(
            || {
                self.logged.call_once(|| {
                    tracing::warn!(
                        event = "io_error",
                        "a closed device is still in use, and gives EIO; unmount it"
                    );
                });
                DeviceError::Failed
            },
        )
    }
}

#[async_trait]
impl BlockDevice for Lent {
    fn size(&self) -> u64 {
        let size = self.volume.upgrade().map_or(0, |volume| volume.size());
        self.last_size.fetch_max(size, Ordering::Relaxed).max(size)
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError> {
        let _working = Worker::new(&self.pause);
        OptionFuture::from(self.rest()).await;
        self.volume()?.read(offset, length).await
    }

    async fn write(&self, offset: u64, data: Plaintext, fua: bool) -> Result<(), DeviceError> {
        let _working = Worker::new(&self.pause);
        OptionFuture::from(self.rest()).await;
        self.volume()?.write(offset, data, fua).await
    }

    async fn zero(&self, offset: u64, length: u64, fua: bool) -> Result<(), DeviceError> {
        let _working = Worker::new(&self.pause);
        OptionFuture::from(self.rest()).await;
        self.volume()?.zero(offset, length, fua).await
    }

    async fn map(&self, offset: u64, length: u64) -> Result<Vec<Stretch>, DeviceError> {
        let _working = Worker::new(&self.pause);
        OptionFuture::from(self.rest()).await;
        self.volume()?.map(offset, length).await
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        let _working = Worker::new(&self.pause);
        OptionFuture::from(self.rest()).await;
        self.volume()?.flush().await
    }
}
