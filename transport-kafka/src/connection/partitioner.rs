//! Chooses the partition of each record.
//!
//! A record with a key goes to the partition that the Java client would choose. Records with no key
//! are distributed round-robin, so that a burst reaches every instance. Under load, consecutive
//! records go to one partition in runs, each of which is sent in one request.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use murmur2::{KAFKA_SEED, murmur2};
use parking_lot::Mutex;
use rdkafka::producer::Partitioner;

/// `recent_count` is halved at this interval.
const HALF_LIFE: Duration = Duration::from_millis(100);
/// A run is at most a partition's share of `recent_count`, divided by this.
const RUNS_PER_SHARE: u32 = 16;
/// librdkafka's thread busy-waits while every queued record is behind an in-flight request to its
/// own partition. With short runs, some partition has a request that waits for the connection
/// instead.
const MAX_RUN_LENGTH: u32 = 8;

#[derive(Default)]
pub(crate) struct BusPartitioner(Mutex<HashMap<String, RoundRobinState>>);

impl Partitioner for BusPartitioner {
    fn partition(
        &self,
        topic: &str,
        key: Option<&[u8]>,
        partition_count: i32,
        has_leader: impl Fn(i32) -> bool,
    ) -> i32 {
        let partition_count = partition_count.max(1);
        if let Some(key) = key {
            return (murmur2(key, KAFKA_SEED).cast_signed() & i32::MAX) % partition_count;
        }
        let (mut topics, now) = (self.0.lock(), Instant::now());
        if let Some(state) = topics.get_mut(topic) {
            return state.select_partition(now, partition_count, has_leader);
        }
        // A random start keeps low-volume senders that start together from all choosing one
        // partition.
        let state = RoundRobinState {
            partition: fastrand::i32(0..partition_count),
            run_length: 0,
            recent_count: 0,
            decayed_at: now,
        };
        topics.entry(topic.into()).or_insert(state).select_partition(
            now,
            partition_count,
            has_leader,
        )
    }
}

struct RoundRobinState {
    partition: i32,
    /// The number of consecutive records that were sent to `partition`.
    run_length: u32,
    recent_count: u32,
    /// When `recent_count` was last halved.
    decayed_at: Instant,
}

impl RoundRobinState {
    fn select_partition(
        &mut self,
        now: Instant,
        partition_count: i32,
        has_leader: impl Fn(i32) -> bool,
    ) -> i32 {
        let halvings = (now - self.decayed_at).div_duration_f32(HALF_LIFE) as u32;
        if halvings > 0 {
            (self.recent_count, self.decayed_at) =
                (self.recent_count.checked_shr(halvings).unwrap_or(0), now);
        }
        let max_run_length = (self.recent_count / RUNS_PER_SHARE / partition_count.unsigned_abs())
            .min(MAX_RUN_LENGTH);
        if self.run_length >= max_run_length
            || self.partition >= partition_count
            || !has_leader(self.partition)
        {
            let partition_after = |step| (self.partition + step) % partition_count;
            let available =
                (1..=partition_count).map(partition_after).find(|partition| has_leader(*partition));
            (self.partition, self.run_length) = (available.unwrap_or(partition_after(1)), 0);
        }
        self.run_length += 1;
        self.recent_count = self.recent_count.saturating_add(1);
        self.partition
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The partition, out of six, of each record in bursts of `sizes`. The bursts are a minute
    /// apart.
    fn send_bursts(sizes: &[usize], has_leader: fn(i32) -> bool) -> Vec<Vec<i32>> {
        let mut now = Instant::now();
        let mut state =
            RoundRobinState { partition: 5, run_length: 0, recent_count: 0, decayed_at: now };
        let burst = |size: &usize| {
            now += Duration::from_secs(60);
            (0..*size).map(|_| state.select_partition(now, 6, has_leader)).collect()
        };
        sizes.iter().map(burst).collect()
    }

    fn count_by_partition(burst: &[i32]) -> [usize; 6] {
        std::array::from_fn(|index| {
            burst.iter().filter(|partition| **partition == index as i32).count()
        })
    }

    #[test]
    fn a_small_burst_reaches_every_partition_even_after_a_large_one() {
        let bursts = send_bursts(&[6, 100_000, 12], |_| true);
        assert_eq!(
            (count_by_partition(&bursts[0]), count_by_partition(&bursts[2])),
            ([1; 6], [2; 6])
        );
    }

    #[test]
    fn a_large_burst_is_sent_in_runs_and_evenly_distributed() {
        let burst = send_bursts(&[60_000], |_| true).remove(0);
        assert!((7500..8000).contains(&burst.chunk_by(i32::eq).count()));
        assert!(
            count_by_partition(&burst).iter().all(|count| (9300..10_700).contains(count)),
            "{:?}",
            count_by_partition(&burst)
        );
    }

    #[test]
    fn a_leaderless_partition_is_skipped_unless_all_are_leaderless() {
        assert_eq!(
            count_by_partition(&send_bursts(&[10], |partition| partition != 2)[0]),
            [2, 2, 0, 2, 2, 2]
        );
        assert_eq!(count_by_partition(&send_bursts(&[6], |_| false)[0]), [1; 6]);
    }
}
