//! The node's spans of time that follow the `timeout` setting. A failover's are in `rbc-recovery`.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// The first pause between probes, and after a ballot that failed. Both double from there.
    pub(crate) first_probe: Duration,
    pub(crate) first_retry: Duration,
    /// How often supervising tasks look around, and idle streams ask for a sign of life.
    pub(crate) tick: Duration,
    /// The same for a look that costs a probe of every node.
    pub(crate) slow_tick: Duration,
    /// A live primary's ballot waits this long for a backup that no flush needs. Writes are paused.
    pub(crate) spare_join: Duration,
    /// For a connection, and for a probe that will be repeated.
    pub probe: Duration,
    /// For the probes before a consent, and for a greeting to a node that may need the key.
    pub survey: Duration,
    /// A node that has just started waits this long for the others, so that they open together.
    pub(crate) gather: Duration,
    /// A stop waits this long for the backups, which leaves time for the final mark.
    pub(crate) wind_down: Duration,
    /// A restart waits this long for its flush. No backup is dropped meanwhile, and none must yet fail over.
    pub(crate) last_flush: Duration,
    /// The process after a restart waits this long for a node that is no member, while requests wait.
    pub(crate) heirs_probe: Duration,
    /// The lease is renewed once less than this is left.
    pub(crate) renewal: Duration,
    /// How long a backup may be silent. The rest of `timeout` is for the ballot that drops it.
    pub(crate) patience: Duration,
    /// For a call that needs no disk. Also the longest pause after a ballot that failed.
    pub(crate) call: Duration,
    /// How long a primary serves reads unheard (R17), and how long a silent rival's ballot is left alone.
    pub(crate) lease: Duration,
    /// For a page or blocks from another node's disk. A checkpoint that waits longer for a page has stalled.
    pub(crate) fetch: Duration,
    /// A ballot that opens the volume waits this long for a backup that a flush needs, and for each audit.
    pub(crate) join: Duration,
    /// For a node to find the last block written in its tree.
    pub(crate) search: Duration,
    /// For the source to put the designated state on its disk.
    pub(crate) settle: Duration,
    /// For a node to read blocks, for which it may ask all others in turn, several times.
    pub(crate) verify: Duration,
    /// How long the disk or the ledger may keep a request before that counts as a fault.
    pub(crate) stall: Duration,
    /// A primary whose disk has kept a request for this long leaves the volume to a standby.
    pub(crate) hang: Duration,
}

impl Timeouts {
    pub fn new(timeout: Duration) -> Self {
        let tick = (timeout / 20).min(Duration::from_millis(250));
        let patience = timeout * 3 / 4;
        let stall = timeout.clamp(Duration::from_secs(2), Duration::from_secs(10));
        Self {
            first_probe: tick / 4,
            first_retry: tick / 2,
            tick,
            slow_tick: tick * 2,
            spare_join: (timeout / 12).max(Duration::from_millis(400)).min(patience),
            probe: timeout / 4,
            survey: timeout / 2,
            gather: timeout / 2,
            wind_down: (timeout / 2).min(Duration::from_secs(5)),
            last_flush: timeout / 2,
            heirs_probe: tick,
            renewal: timeout * 2 / 3,
            patience,
            call: timeout,
            lease: timeout,
            fetch: timeout * 2,
            join: patience * 6,
            search: timeout * 6,
            settle: timeout * 12,
            verify: timeout * 16,
            stall,
            hang: stall.max(timeout) * 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_wait_outlasts_those_that_it_contains() {
        for timeout in [500, 1000, 5000, 60_000, 3_600_000].map(Duration::from_millis) {
            let it = Timeouts::new(timeout);
            let chains: [&[Duration]; 6] = [
                // Nodes that start together get several probes in before either opens alone.
                &[it.first_probe, it.first_retry, it.tick, it.slow_tick, it.probe, it.gather],
                &[it.probe, it.survey, it.patience, it.call, it.fetch, it.join, it.settle],
                // A silent backup is noticed, and its ballot begun, within the timeout.
                &[it.patience + it.tick, timeout],
                // A stop leaves before the backups count as silent.
                &[it.tick, it.wind_down, it.patience],
                // A renewal has time for a new connection before reads are held.
                &[it.tick + it.probe, it.renewal, it.lease],
                &[it.fetch, it.search, it.settle, it.verify],
            ];
            for chain in chains {
                assert!(chain.is_sorted_by(|a, b| a < b), "with {timeout:?}: {chain:?}");
            }
            assert!(it.stall > it.slow_tick && it.spare_join <= it.patience);
        }
    }
}
