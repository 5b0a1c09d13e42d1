//! A device that measures its requests.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
    exponential_buckets,
};
use rbc_types::{BlockDevice, DeviceError, Plaintext, SectorSize, Stretch};

/// The figures of every device that a process serves.
#[derive(Clone)]
pub(crate) struct Timings {
    seconds: HistogramVec,
    errors: IntCounterVec,
    pending_flushes: IntGauge,
    kinds: [(Histogram, IntCounter); 4],
}

#[derive(Clone, Copy)]
enum Kind {
    Read,
    Write,
    Discard,
    /// A flush, or anything with FUA.
    Flush,
}

struct Timed {
    device: Arc<dyn BlockDevice>,
    timings: Timings,
}

impl Timings {
    pub(crate) fn new() -> prometheus::Result<Self> {
        // From 25 µs to 13 s.
        let buckets = exponential_buckets(0.000_025, 2.0, 20)?;
        let seconds = HistogramOpts::new("request_duration_seconds", "How long requests took.");
        let seconds = HistogramVec::new(seconds.buckets(buckets), &["operation"])?;
        let errors = Opts::new("request_errors_total", "Requests that failed.");
        let errors = IntCounterVec::new(errors, &["operation"])?;
        let kinds = ["read", "write", "discard", "flush"]
            .map(|kind| (seconds.with_label_values(&[kind]), errors.with_label_values(&[kind])));
        let pending_flushes = IntGauge::new("pending_flushes", "Flushes that have not ended.")?;
        Ok(Self { seconds, errors, pending_flushes, kinds })
    }

    pub(crate) fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        registry.register(Box::new(self.seconds.clone()))?;
        registry.register(Box::new(self.pending_flushes.clone()))?;
        registry.register(Box::new(self.errors.clone()))
    }

    pub(crate) fn measure(&self, device: Arc<dyn BlockDevice>) -> Arc<dyn BlockDevice> {
        Arc::new(Timed { device, timings: self.clone() })
    }
}

/// Counts in a gauge until it is dropped, which a client that leaves can cause too.
struct Pending<'a>(&'a IntGauge);

impl<'a> Pending<'a> {
    fn new(gauge: &'a IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Timed {
    async fn time<T>(
        &self,
        kind: Kind,
        request: impl Future<Output = Result<T, DeviceError>>,
    ) -> Result<T, DeviceError> {
        let (began, (seconds, errors)) = (Instant::now(), &self.timings.kinds[kind as usize]);
        let _pending =
            matches!(kind, Kind::Flush).then(|| Pending::new(&self.timings.pending_flushes));
        let result = request.await;
        seconds.observe(began.elapsed().as_secs_f64());
        result.inspect_err(|_| errors.inc())
    }
}

#[async_trait]
impl BlockDevice for Timed {
    fn size(&self) -> u64 {
        self.device.size()
    }

    fn sector_size(&self) -> SectorSize {
        self.device.sector_size()
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError> {
        self.time(Kind::Read, self.device.read(offset, length)).await
    }

    async fn write(&self, offset: u64, data: Plaintext, fua: bool) -> Result<(), DeviceError> {
        let kind = if fua { Kind::Flush } else { Kind::Write };
        self.time(kind, self.device.write(offset, data, fua)).await
    }

    async fn zero(&self, offset: u64, length: u64, fua: bool) -> Result<(), DeviceError> {
        let kind = if fua { Kind::Flush } else { Kind::Discard };
        self.time(kind, self.device.zero(offset, length, fua)).await
    }

    async fn map(&self, offset: u64, length: u64) -> Result<Vec<Stretch>, DeviceError> {
        self.device.map(offset, length).await
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        self.time(Kind::Flush, self.device.flush()).await
    }
}
