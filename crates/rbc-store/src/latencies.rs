//! How long small requests have lately taken, by how many were under way.
//!
//! That curve is flat while a disk has slots to spare, and rises once requests queue. So it shows
//! how many the disk takes at once, and what one more would cost. Only speed depends on it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// A larger request (over 64 KiB) takes its time from its bytes, which says nothing of a queue.
pub(crate) const SMALL_BLOCKS: u64 = 16;
/// A shorter wait costs less than the wake-ups that avoiding it would take.
const NEGLIGIBLE: Duration = Duration::from_micros(200);
/// Where a whole request takes less than that, they go in bursts that share their wake-ups, and last this long.
const BURST: Duration = Duration::from_millis(1);
/// A request counts for no more, whatever the clock says.
const LONGEST: Duration = Duration::from_secs(3600);
/// Each step of the curve is for the depths up to one of these. The last is for all beyond too.
const DEPTHS: [usize; 14] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128];
/// A mean is over about this many requests.
const MEMORY: u64 = 8;

/// Nanoseconds, or zero for a step without a request yet.
#[derive(Default)]
pub(crate) struct Latencies([AtomicU64; DEPTHS.len()]);

/// Whether `slow` is more than noise above `fast`.
pub(crate) fn is_clearly_slower(slow: Duration, fast: Duration) -> bool {
    is_far_above(nanos(slow), nanos(fast))
}

fn is_far_above(slow: u64, fast: u64) -> bool {
    slow > fast + fast / 8 + NEGLIGIBLE.as_nanos() as u64
}

fn step(depth: usize) -> usize {
    DEPTHS.partition_point(|most| *most < depth).min(DEPTHS.len() - 1)
}

fn nanos(time: Duration) -> u64 {
    time.min(LONGEST).as_nanos() as u64
}

impl Latencies {
    /// Counts a request that began as one of `depth`. Threads that race may lose one.
    pub(crate) fn note(&self, depth: usize, took: Duration) {
        self.add(step(depth), nanos(took));
    }

    fn add(&self, step: usize, took: u64) {
        let mean = self.mean(step).unwrap_or(took);
        self.0[step].store((mean - mean / MEMORY + took / MEMORY).max(1), Ordering::Relaxed);
    }

    /// The same, and forgets the earlier ones.
    pub(crate) fn replace(&self, depth: usize, took: Duration) {
        self.0[step(depth)].store(nanos(took).max(1), Ordering::Relaxed);
    }

    /// Like `note`, but it counts for little more than twice the mean, so that a stall does not pass for a queue.
    pub(crate) fn note_gently(&self, depth: usize, took: Duration) {
        let step = step(depth);
        let most = self.mean(step).map_or(u64::MAX, |mean| 2 * mean + nanos(NEGLIGIBLE));
        self.add(step, nanos(took).min(most));
    }

    /// Has the first depth that queues tried anew. Otherwise noise could only ever take slots away.
    pub(crate) fn doubt(&self) {
        let next = self.last_flat().and_then(|last| self.0.get(last + 1));
        next.inspect(|mean| mean.store(0, Ordering::Relaxed));
    }

    /// What a request would take as one of `depth`. An unknown depth is taken for a lower one.
    pub(crate) fn expected(&self, depth: usize) -> Option<Duration> {
        (0..=step(depth)).rev().find_map(|step| self.mean(step)).map(Duration::from_nanos)
    }

    /// The same, if it would queue.
    pub(crate) fn queued(&self, depth: usize) -> Option<Duration> {
        let expected = self.expected(depth)?;
        is_far_above(nanos(expected), self.least()?).then_some(expected)
    }

    /// How many can be under way before they queue, or make a burst. It errs by one step to learn an unknown one.
    pub(crate) fn slots(&self) -> usize {
        let Some(last) = self.last_flat() else { return 1 };
        let next = (last + 1).min(DEPTHS.len() - 1);
        DEPTHS[if self.mean(next).is_none() { next } else { last }]
    }

    fn last_flat(&self) -> Option<usize> {
        let least = self.least()?;
        let burst = if least < nanos(NEGLIGIBLE) { nanos(BURST) } else { 0 };
        let is_flat = |step: &usize| {
            self.mean(*step).is_some_and(|mean| mean <= burst || !is_far_above(mean, least))
        };
        (0..DEPTHS.len()).rfind(is_flat)
    }

    /// What a request takes if it does not queue.
    fn least(&self) -> Option<u64> {
        (0..DEPTHS.len()).filter_map(|step| self.mean(step)).min()
    }

    fn mean(&self, step: usize) -> Option<u64> {
        Some(self.0[step].load(Ordering::Relaxed)).filter(|it| *it > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_curve_shows_a_disks_slots_whatever_its_speed() {
        for (slots, micros) in [(1, 5000), (4, 1000), (4, 5000), (32, 1000)] {
            let latencies = Latencies::default();
            for depth in (1..=200_u64).cycle().take(2000) {
                latencies
                    .note(depth as usize, Duration::from_micros(micros * depth.div_ceil(slots)));
            }
            assert_eq!(latencies.slots() as u64, slots, "{micros} µs");
        }
    }

    #[test]
    fn a_fast_disk_takes_bursts_unless_it_limits_requests() {
        for (micros_apart, slots) in [(15, 48), (330, 3)] {
            let latencies = Latencies::default();
            for depth in DEPTHS {
                latencies
                    .note(depth, Duration::from_micros(80 + micros_apart * (depth as u64 - 1)));
            }
            assert_eq!(latencies.slots(), slots);
        }
    }

    #[test]
    fn a_stall_takes_no_slot_for_good() {
        let (latencies, usual) = (Latencies::default(), Duration::from_micros(300));
        (1..=4).for_each(|depth| latencies.note_gently(depth, usual));
        latencies.note_gently(4, 100 * usual);
        assert_eq!((latencies.queued(4), latencies.slots()), (None, 6));
        latencies.note_gently(6, 100 * usual);
        assert_eq!(latencies.slots(), 4);
        latencies.doubt();
        assert_eq!(latencies.slots(), 6);
    }

    #[test]
    fn an_unknown_depth_is_tried_only_after_a_flat_one() {
        let latencies = Latencies::default();
        for (depth, millis, slots) in [(1, 1, 2), (2, 1, 3), (3, 2, 2)] {
            latencies.note(depth, Duration::from_millis(millis));
            assert_eq!(latencies.slots(), slots);
        }
    }
}
