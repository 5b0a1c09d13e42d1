//! A node's status in Prometheus's text format. `docs/reference/monitoring.md` lists the series.

use std::time::{SystemTime, UNIX_EPOCH};

use prometheus::{CounterVec, Gauge, GaugeVec, IntCounter, Opts, Registry, Result, TextEncoder};
use rbc_node::{FlushWaitSeconds, Role, State};

use crate::status::{DaemonStatus, Exposed, word};
use crate::timed::Timings;

/// One scrape.
struct Page(Registry);

pub(crate) fn render(
    daemon: &DaemonStatus,
    timings: &Timings,
    started: SystemTime,
) -> Result<String> {
    let status = &daemon.node;
    let id = daemon.id.unwrap_or_default().to_string();
    let labels = [("volume", &daemon.volume), ("volume_id", &id), ("node", &status.node)];
    let labels = labels.map(|(name, value)| (name.to_owned(), value.clone()));
    let page = Page(Registry::new_custom(Some("rbc".into()), Some(labels.into()))?);
    timings.register(&page.0)?;

    let started = started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    page.gauge("start_time_seconds", "When this process started.", started)?;
    let states = State::ALL.map(|state| (word(state), f64::from(state == status.state)));
    page.gauges("state", "1 for the state that this node is in.", "state", states)?;
    page.gauge("primary", "Whether this node is the primary.", status.role == Role::Primary)?;
    page.gauge("device_up", "Whether this node serves the device.", daemon.device.is_some())?;
    page.gauge(
        "safe_to_stop",
        "Whether the volume can do without this node.",
        status.safe_to_stop,
    )?;
    page.gauge("removed", "Whether the operator has removed this node.", status.removed)?;
    page.gauges(
        "build_info",
        "1 for the version that runs.",
        "version",
        [(daemon.version.clone(), 1.0)],
    )?;
    page.gauge(
        "restart_pending",
        "Whether a change awaits a restart.",
        !daemon.restart_for.is_empty(),
    )?;
    let exposed =
        Exposed::ALL.map(word).map(|what| (what.clone(), daemon.exposed.contains(&what).into()));
    page.gauges("exposed", "1 for what is in the host's reach.", "what", exposed)?;
    let age = status.disk_request_age_seconds;
    page.gauge("disk_request_age_seconds", "How long the disk's oldest request has waited.", age)?;
    page.gauge(
        "record_lost",
        "Whether the ledger has lost the volume's record.",
        status.record_lost,
    )?;
    if status.has_tried_ledger() {
        page.gauge(
            "ledger_up",
            "Whether the ledger answers and takes changes.",
            status.ledger_error.is_none(),
        )?;
    }
    let is_short = status.ledger_warning.is_some();
    page.gauge("ledger_degraded", "Whether an endorser is missing.", is_short)?;

    page.flush_waits(status.flush_wait_seconds)?;
    let failures = status.integrity_failures;
    page.counter("integrity_failures_total", "Failed verifications.", failures)?;
    page.counter("repaired_blocks_total", "Blocks mended from a peer.", status.repaired_blocks)?;
    page.counter("copied_blocks_total", "Blocks copied to catch up.", status.copied_blocks)?;
    page.gauge("damaged_blocks", "Blocks that no node has.", status.damaged_blocks as f64)?;
    let scrubbed = if status.is_copying() { 0.0 } else { status.progress };
    page.gauge("scrub_progress_ratio", "How far the last scrub has got.", scrubbed)?;
    if let Some(age) = status.scrub_age_seconds {
        page.gauge("scrub_age_seconds", "Time since the last full scrub ended.", age)?;
    }

    // Until the record is read these are unknown, and zeros would set off alerts.
    if status.primary.is_some() {
        page.volume(status)?;
    }
    TextEncoder.encode_to_string(&page.0.gather())
}

impl Page {
    fn volume(&self, status: &rbc_node::Status) -> Result<()> {
        let staying = status.nodes.iter().filter(|node| !node.leaving).count();
        self.gauge("nodes", "The volume's nodes, without those that are leaving.", staying as f64)?;
        self.gauge("live_copies", "Nodes with a complete copy.", status.live_copies() as f64)?;
        self.gauge(
            "anchored",
            "Whether there are too few backups, so that the ledger must vouch for flushes.",
            status.anchored,
        )?;
        self.gauge("ballot", "The active ballot.", status.ballot as f64)?;
        let rollbacks = status.rollbacks_accepted as f64;
        self.gauge("rollbacks_accepted", "Consents over the volume's life.", rollbacks)?;
        let old_disks = status.rollbacks_detected as f64;
        self.gauge(
            "rollbacks_detected",
            "Disks that have come back older, over the volume's life.",
            old_disks,
        )?;

        if let Some(time) = status.snapshot_time {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
            let age = now.saturating_sub(time) as f64;
            self.gauge("snapshot_age_seconds", "Time since the newest snapshot.", age)?;
        }

        let nodes = status.nodes.iter();
        let lags = nodes.filter_map(|node| Some((node.name.clone(), node.lag_bytes? as f64)));
        self.gauges("lag_bytes", "What a backup has yet to acknowledge.", "peer", lags)?;
        let done = status.catch_up.iter().map(|copy| (copy.node.clone(), copy.progress));
        self.gauges("catch_up_progress_ratio", "How far a node's copy has got.", "peer", done)?;
        let copies = status.catch_up.iter();
        let idle = copies.map(|copy| (copy.node.clone(), copy.seconds_since_progress));
        self.gauges("catch_up_idle_seconds", "Time since a node's copy moved.", "peer", idle)
    }

    fn flush_waits(
        &self,
        FlushWaitSeconds { disk, backup, ledger }: FlushWaitSeconds,
    ) -> Result<()> {
        let options = Opts::new("flush_wait_seconds_total", "What flushes have waited for.");
        let waits = CounterVec::new(options, &["on"])?;
        for (on, seconds) in [("disk", disk), ("backup", backup), ("ledger", ledger)] {
            waits.with_label_values(&[on]).inc_by(seconds);
        }
        self.0.register(Box::new(waits))
    }

    fn gauge(&self, name: &str, help: &str, value: impl Into<f64>) -> Result<()> {
        let gauge = Gauge::new(name, help)?;
        gauge.set(value.into());
        self.0.register(Box::new(gauge))
    }

    fn gauges(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (String, f64)>,
    ) -> Result<()> {
        let gauges = GaugeVec::new(Opts::new(name, help), &[label])?;
        values.into_iter().for_each(|(key, value)| gauges.with_label_values(&[key]).set(value));
        self.0.register(Box::new(gauges))
    }

    fn counter(&self, name: &str, help: &str, value: u64) -> Result<()> {
        let counter = IntCounter::new(name, help)?;
        counter.inc_by(value);
        self.0.register(Box::new(counter))
    }
}
