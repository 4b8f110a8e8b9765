//! How many deliveries an unordered endpoint may have unsettled.
//!
//! No fixed number works: fast handlers need thousands to hide the broker's round trip, and a slow
//! instance that holds thousands starves the others. So the window is the concurrency, plus the number
//! of jobs that have recently started in [`TARGET_BUFFER_DURATION`].

use std::time::Duration;

use tokio::time::Instant;

const TARGET_BUFFER_DURATION: Duration = Duration::from_millis(100);
/// The limits of the deliveries that are buffered beyond the concurrency.
const MAX_BUFFERED_MESSAGES: usize = 2048;
pub(super) const MAX_PREFETCH_BYTES: usize = 32 << 20;

/// The maximum time between two adjustments. It is long enough that a brief stall shrinks nothing.
const ADJUSTMENT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct PrefetchWindow {
    concurrency: usize,
    size: usize,
    sample: Sample,
}

/// What has been measured since the last adjustment.
struct Sample {
    started_at: Instant,
    initial_job_count: u64,
    delivery_count: usize,
    body_bytes: usize,
}

impl PrefetchWindow {
    /// `job_count` is the number of jobs that have ever started.
    pub(super) fn new(concurrency: usize, now: Instant, job_count: u64) -> Self {
        Self { concurrency, size: concurrency, sample: Sample::new(now, job_count) }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// When to adjust even if nothing arrives. A window that cannot shrink needs no timer.
    pub(super) fn next_adjustment_time(&self) -> Option<Instant> {
        (self.size > self.concurrency).then(|| self.sample.started_at + ADJUSTMENT_INTERVAL)
    }

    pub(super) fn record_delivery(&mut self, body_bytes: usize) {
        self.sample.delivery_count += 1;
        self.sample.body_bytes += body_bytes;
    }

    /// A change costs round trips to the broker, so small changes are not made.
    pub(super) fn adjust(&mut self, now: Instant, job_count: u64) {
        let Sample { started_at, initial_job_count, delivery_count, body_bytes } = self.sample;
        let (elapsed, new_job_count) = (now - started_at, job_count - initial_job_count);
        let is_overdue = elapsed >= ADJUSTMENT_INTERVAL;
        if !is_overdue && body_bytes < MAX_PREFETCH_BYTES && new_job_count < 4 * self.size as u64 {
            return;
        }
        self.sample = Sample::new(now, job_count);

        let rate_limit = u128::from(new_job_count) * TARGET_BUFFER_DURATION.as_micros()
            / elapsed.as_micros().max(1);
        let mean_bytes = (body_bytes / delivery_count.max(1)).max(1);
        let size_limit = (MAX_PREFETCH_BYTES / mean_bytes).min(MAX_BUFFERED_MESSAGES);
        let target_buffer = usize::try_from(rate_limit).unwrap_or(usize::MAX).min(size_limit);
        let (target_size, current_buffer) =
            (self.concurrency + target_buffer, self.size - self.concurrency);
        let should_grow = target_size >= 2 * self.size
            || (target_buffer == MAX_BUFFERED_MESSAGES && target_size > self.size);
        let should_shrink = (is_overdue && target_buffer < current_buffer.div_ceil(4))
            || size_limit < current_buffer.div_ceil(2);
        if should_grow || should_shrink {
            self.size = target_size;
        }
    }
}

impl Sample {
    fn new(started_at: Instant, initial_job_count: u64) -> Self {
        Self { started_at, initial_job_count, delivery_count: 0, body_bytes: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the window size after each phase of five seconds at `(messages a second, bytes each)`.
    fn simulate_sizes(concurrency: usize, phases: &[(u64, usize)]) -> Vec<usize> {
        let (mut now, mut job_count) = (Instant::now(), 0);
        let mut window = PrefetchWindow::new(concurrency, now, job_count);
        let mut run_phase = |&(rate, bytes): &(u64, usize)| {
            for _ in 0..50 {
                now += Duration::from_millis(100);
                job_count += rate / 10;
                (0..rate / 10).for_each(|_| window.record_delivery(bytes));
                window.adjust(now, job_count);
            }
            window.size()
        };
        phases.iter().map(&mut run_phase).collect()
    }

    #[test]
    fn slow_handlers_prefetch_only_their_concurrency() {
        assert_eq!(simulate_sizes(32, &[(100, 1024)]), [32]);
    }

    #[test]
    fn the_window_grows_for_fast_handlers_and_shrinks_when_they_slow_down() {
        assert_eq!(simulate_sizes(32, &[(50_000, 1024), (1000, 1024), (0, 0)]), [2080, 132, 32]);
    }

    #[test]
    fn large_messages_shrink_the_window_at_any_rate() {
        let sizes = simulate_sizes(4, &[(50_000, 1024), (50_000, 1 << 20)]);
        assert_eq!(sizes[0], 2052);
        assert!((sizes[1] - 4) << 20 <= 2 * MAX_PREFETCH_BYTES, "{sizes:?}");
    }
}
