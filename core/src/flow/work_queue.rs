//! The deliveries that wait for a worker. The prefetch bounds their number.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::state::AdmissionMode;
use crate::{runtime::KeyedQueue, transport::Delivery};

pub(crate) struct Job {
    pub(crate) delivery: Delivery,
    pub(crate) received_at: Instant,
}

/// Represents a running job. Give it to [`WorkQueue::finish`].
#[must_use]
pub(crate) struct WorkPermit {
    pub(crate) is_probe: bool,
    key: Option<String>,
}

/// While this exists, one running job does not count against the concurrency.
pub(crate) struct ReleasedSlot<'a>(&'a WorkQueue);

/// Workers are woken one at a time, each by the previous one and only while jobs remain. A worker that
/// keeps up alone therefore processes a whole batch with no task switch.
pub(crate) struct WorkQueue {
    is_ordered: bool,
    state: Mutex<QueueState>,
    work_available: Notify,
    became_idle: Notify,
}

struct QueueState {
    concurrency: usize,
    ready: VecDeque<Job>,
    /// The jobs behind a ready or running job of their key.
    blocked: KeyedQueue<Job>,
    admission_mode: AdmissionMode,
    running_count: usize,
    /// How many of the running jobs only wait for the broker.
    released_slot_count: usize,
    started_count: u64,
    probe_count: usize,
    /// Whether a worker has been notified, and has not yet woken.
    is_wake_pending: bool,
    is_closed: bool,
}

impl QueueState {
    fn can_start_job(&self) -> bool {
        let is_admitted = match self.admission_mode {
            AdmissionMode::Open => self.running_count < self.concurrency + self.released_slot_count,
            AdmissionMode::ProbeOnly => self.running_count == 0,
            AdmissionMode::Closed => false,
        };
        is_admitted && !self.is_closed && !self.ready.is_empty()
    }
}

fn get_ordering_key(job: &Job) -> Option<&str> {
    job.delivery.envelope().key.as_deref().filter(|key| !key.is_empty())
}

impl WorkQueue {
    pub(crate) fn new(is_ordered: bool, concurrency: usize) -> Self {
        let state = Mutex::new(QueueState {
            concurrency,
            ready: VecDeque::new(),
            blocked: KeyedQueue::new(get_ordering_key),
            admission_mode: AdmissionMode::Open,
            running_count: 0,
            released_slot_count: 0,
            started_count: 0,
            probe_count: 0,
            is_wake_pending: false,
            is_closed: false,
        });
        Self { is_ordered, state, work_available: Notify::new(), became_idle: Notify::new() }
    }

    pub(crate) fn extend(&self, jobs: impl Iterator<Item = Job>) {
        let state = &mut *self.state.lock();
        if self.is_ordered {
            state.ready.extend(jobs.filter_map(|job| state.blocked.push(job)));
        } else {
            state.ready.extend(jobs);
        }
        self.wake_worker(state);
    }

    /// Starts the next job, if one is ready and admitted.
    pub(crate) fn pop(&self) -> Option<(Job, WorkPermit)> {
        let state = &mut *self.state.lock();
        if !state.can_start_job() {
            return None;
        }
        let is_probe = state.admission_mode == AdmissionMode::ProbeOnly;
        let job = if self.is_ordered && is_probe {
            // A failed probe is delivered first again, so probes rotate, or one key could stall the rest.
            state.probe_count = state.probe_count.wrapping_add(1);
            state.ready.remove(state.probe_count % state.ready.len())
        } else {
            state.ready.pop_front()
        }?;
        state.started_count += 1;
        state.running_count += 1;
        self.wake_worker(state);
        let key = if self.is_ordered { get_ordering_key(&job).map(str::to_owned) } else { None };
        Some((job, WorkPermit { is_probe, key }))
    }

    /// Ends a job. The next job of its key goes to the back, so that a busy key cannot starve others.
    /// The caller pops again, so no worker is woken.
    pub(crate) fn finish(&self, permit: WorkPermit) {
        let state = &mut *self.state.lock();
        if let Some(next_job) = permit.key.and_then(|key| state.blocked.advance(&key)) {
            state.ready.push_back(next_job);
        }
        state.running_count -= 1;
        if state.running_count == 0 && state.admission_mode == AdmissionMode::Closed {
            self.became_idle.notify_waiters();
        }
    }

    /// Lets another worker start the next job. The caller's job must run no handler after this.
    pub(crate) fn release_slot(&self) -> ReleasedSlot<'_> {
        let state = &mut *self.state.lock();
        state.released_slot_count += 1;
        self.wake_worker(state);
        ReleasedSlot(self)
    }

    /// Waits until a job may be available. Returns `false` once the queue is closed.
    pub(crate) async fn wait_for_work(&self) -> bool {
        self.work_available.notified().await;
        let mut state = self.state.lock();
        state.is_wake_pending = false;
        if state.is_closed {
            self.work_available.notify_one();
        }
        !state.is_closed
    }

    /// Waits until no job runs. The admission mode must stay `Closed` meanwhile.
    pub(crate) async fn wait_until_idle(&self) {
        let became_idle = self.became_idle.notified();
        if self.state.lock().running_count > 0 {
            became_idle.await;
        }
    }

    pub(super) fn set_admission_mode(&self, mode: AdmissionMode) {
        let state = &mut *self.state.lock();
        state.admission_mode = mode;
        self.wake_worker(state);
    }

    /// Removes the newest ready jobs, so that `max_ready_jobs` remain. Not for an ordered queue.
    pub(crate) fn trim(&self, max_ready_jobs: usize) -> Vec<Delivery> {
        let ready = &mut self.state.lock().ready;
        ready.drain(max_ready_jobs.min(ready.len())..).map(|job| job.delivery).collect()
    }

    /// Removes every job that has not started. The key of a running job stays blocked.
    pub(crate) fn drain_queued(&self) -> Vec<Delivery> {
        let QueueState { ready, blocked, .. } = &mut *self.state.lock();
        let blocked_jobs = blocked.drain_waiting();
        for key in ready.iter().filter_map(get_ordering_key) {
            blocked.advance(key);
        }
        ready.drain(..).chain(blocked_jobs).map(|job| job.delivery).collect()
    }

    /// The earliest receive time among the jobs that have not started.
    pub(crate) fn oldest_receive_time(&self) -> Option<Instant> {
        let state = self.state.lock();
        state.ready.iter().chain(state.blocked.iter_waiting()).map(|job| job.received_at).min()
    }

    #[cfg(feature = "testing")]
    pub(crate) fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.running_count == 0 && state.ready.is_empty()
    }

    /// How many jobs have ever started.
    pub(crate) fn started_count(&self) -> u64 {
        self.state.lock().started_count
    }

    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
        self.work_available.notify_one();
    }

    fn wake_worker(&self, state: &mut QueueState) {
        if !state.is_wake_pending && state.can_start_job() {
            state.is_wake_pending = true;
            self.work_available.notify_one();
        }
    }
}

impl Drop for ReleasedSlot<'_> {
    fn drop(&mut self) {
        self.0.state.lock().released_slot_count -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::FutureExt;

    use super::*;
    use crate::transport::{Envelope, Settler};

    struct NoopSettler;

    impl Settler for NoopSettler {
        fn complete(&self, _: u64) -> bool {
            true
        }

        fn release(&self, _: &Delivery) {}

        fn is_held(&self, _: u64) -> bool {
            true
        }
    }

    /// A queue with one job for each of `keys`, whose token is its index.
    fn build_queue(is_ordered: bool, concurrency: usize, keys: &[&str]) -> WorkQueue {
        let queue = WorkQueue::new(is_ordered, concurrency);
        push_jobs(&queue, keys);
        queue
    }

    fn push_jobs(queue: &WorkQueue, keys: &[&str]) {
        queue.extend(keys.iter().zip(0..).map(|(key, token)| {
            let envelope = Envelope { key: Some((*key).to_owned()), ..Envelope::default() };
            let delivery = Delivery::new(envelope.into(), 0, token, Arc::new(NoopSettler));
            Job { delivery, received_at: Instant::now() }
        }));
    }

    fn pop_all(queue: &WorkQueue) -> (Vec<u64>, Vec<WorkPermit>) {
        std::iter::from_fn(|| queue.pop())
            .map(|(job, permit)| (job.delivery.token(), permit))
            .unzip()
    }

    fn list_tokens(deliveries: Vec<Delivery>) -> Vec<u64> {
        deliveries.iter().map(Delivery::token).collect()
    }

    #[test]
    fn concurrency_bounds_the_running_jobs_except_those_that_released_their_slot() {
        let queue = build_queue(false, 2, &["a"; 5]);
        let (tokens, mut permits) = pop_all(&queue);
        assert_eq!(tokens, [0, 1]);
        let released_slot = queue.release_slot();
        assert_eq!(pop_all(&queue).0, [2]);
        drop(released_slot);
        queue.finish(permits.remove(0));
        assert!(queue.pop().is_none());
        queue.finish(permits.remove(0));
        assert_eq!(pop_all(&queue).0, [3]);
    }

    #[test]
    fn an_ordered_queue_runs_one_job_of_each_key_and_any_number_with_an_empty_key() {
        let queue = build_queue(true, 10, &["a", "a", "b", "", "", "a"]);
        let (tokens, mut permits) = pop_all(&queue);
        assert_eq!(tokens, [0, 2, 3, 4]);
        queue.finish(permits.remove(0));
        assert_eq!(pop_all(&queue).0, [1]);
    }

    #[test]
    fn probes_run_one_at_a_time_and_a_closed_queue_starts_nothing() {
        let queue = build_queue(false, 10, &["a"; 3]);
        queue.set_admission_mode(AdmissionMode::Closed);
        assert!(queue.pop().is_none());
        queue.set_admission_mode(AdmissionMode::ProbeOnly);
        let (tokens, permits) = pop_all(&queue);
        assert_eq!((tokens, permits[0].is_probe), (vec![0], true));
        queue.set_admission_mode(AdmissionMode::Open);
        let (tokens, permits) = pop_all(&queue);
        assert_eq!((tokens, permits[0].is_probe), (vec![1, 2], false));
    }

    #[test]
    fn ordered_probes_rotate_among_the_keys() {
        let queue = build_queue(true, 10, &[]);
        queue.set_admission_mode(AdmissionMode::ProbeOnly);
        let probe_once = |_| {
            push_jobs(&queue, &["a", "b"]);
            let (tokens, mut permits) = pop_all(&queue);
            queue.finish(permits.remove(0));
            queue.drain_queued();
            tokens[0]
        };
        assert_eq!([(); 4].map(probe_once), [1, 0, 1, 0]);
    }

    #[test]
    fn draining_keeps_the_key_of_a_running_job_blocked() {
        let queue = build_queue(true, 1, &["a", "a", "b", "b"]);
        let (_, mut permits) = pop_all(&queue);
        let mut drained = list_tokens(queue.drain_queued());
        drained.sort_unstable();
        assert_eq!(drained, [1, 2, 3]);
        let _released_slots = [queue.release_slot(), queue.release_slot()];
        push_jobs(&queue, &["a", "b"]);
        assert_eq!(pop_all(&queue).0, [1]);
        queue.finish(permits.remove(0));
        assert_eq!(pop_all(&queue).0, [0]);
    }

    #[test]
    fn trimming_removes_the_newest_jobs() {
        let queue = build_queue(false, 10, &["a"; 4]);
        assert_eq!(list_tokens(queue.trim(1)), [1, 2, 3]);
        assert_eq!(pop_all(&queue).0, [0]);
    }

    #[test]
    fn workers_wake_one_at_a_time_and_all_wake_on_close() {
        let queue = build_queue(false, 10, &["a"; 2]);
        assert_eq!(queue.wait_for_work().now_or_never(), Some(true));
        assert_eq!(queue.wait_for_work().now_or_never(), None);
        let _running = queue.pop();
        assert_eq!(queue.wait_for_work().now_or_never(), Some(true));
        queue.close();
        assert_eq!([(); 2].map(|()| queue.wait_for_work().now_or_never()), [Some(false); 2]);
        assert!(queue.pop().is_none());
    }
}
