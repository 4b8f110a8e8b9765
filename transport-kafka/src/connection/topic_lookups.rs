//! Coordinates the sends that have to look up their topic.
//!
//! The sends to one topic take its lock in call order, and sends to other topics do not wait for them.
//! A lookup that finds the topic missing is shared only with the sends that were already waiting when
//! it started. For a later send, the topic may have been created and subscribed to in between.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use surebus_core::transport::{ErrorKind, TransportError};
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};

/// Each running lookup blocks a thread, and after a reconnect every topic in use needs one.
const MAX_CONCURRENT_LOOKUPS: usize = 16;

pub(crate) struct TopicLookups {
    /// An entry is alive only while a send holds or awaits its lock.
    entries: Mutex<HashMap<String, Weak<TopicEntry>>>,
    thread_permits: Arc<Semaphore>,
}

impl Default for TopicLookups {
    fn default() -> Self {
        let thread_permits = Arc::new(Semaphore::new(MAX_CONCURRENT_LOOKUPS));
        Self { entries: Mutex::default(), thread_permits }
    }
}

#[derive(Default)]
struct TopicEntry {
    /// The index of the next shared lookup. It is incremented before that lookup makes a request.
    next_index: AtomicU64,
    last_absence: Arc<tokio::sync::Mutex<Option<Absence>>>,
}

/// The result of a lookup that found the topic missing.
struct Absence {
    lookup_index: u64,
    error: TransportError,
}

/// The exclusive right to look up one topic.
pub(crate) struct LookupGuard {
    last_absence: OwnedMutexGuard<Option<Absence>>,
    entry: Arc<TopicEntry>,
    /// The index of the first lookup that started after this send had requested the lock.
    min_index: u64,
}

impl TopicLookups {
    pub(crate) async fn lock(&self, topic: &str) -> LookupGuard {
        let entry = self.get_or_insert_entry(topic);
        let min_index = entry.next_index.load(Ordering::SeqCst);
        let last_absence = Arc::clone(&entry.last_absence).lock_owned().await;
        LookupGuard { last_absence, entry, min_index }
    }

    pub(crate) async fn acquire_thread_permit(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.thread_permits).acquire_owned().await.ok()
    }

    fn get_or_insert_entry(&self, topic: &str) -> Arc<TopicEntry> {
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.get(topic).and_then(Weak::upgrade) {
            return entry;
        }
        entries.retain(|_, entry| entry.strong_count() > 0);
        let entry = Arc::default();
        entries.insert(topic.to_owned(), Arc::downgrade(&entry));
        entry
    }
}

impl LookupGuard {
    /// Runs `lookup`, unless one that started after this send has already failed as `Missing`.
    pub(crate) async fn run_shared(
        &mut self,
        lookup: impl Future<Output = Result<(), TransportError>>,
    ) -> Result<(), TransportError> {
        if let Some(absence) = &*self.last_absence
            && absence.lookup_index >= self.min_index
        {
            return Err(absence.error.clone());
        }
        let lookup_index = self.entry.next_index.fetch_add(1, Ordering::SeqCst);
        let result = lookup.await;
        let error = result.clone().err().filter(|error| error.kind() == ErrorKind::Missing);
        *self.last_absence = error.map(|error| Absence { lookup_index, error });
        result
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::{Pin, pin},
        task::{Context, Poll, Waker},
    };

    use tokio::sync::oneshot;

    use super::*;

    type LookupResult = Result<(), TransportError>;

    /// Returns the kind of the error. `result` is the response if this call runs its own lookup.
    async fn look_up(
        lookups: &TopicLookups,
        topic: &str,
        result: impl Future<Output = LookupResult>,
    ) -> Option<ErrorKind> {
        lookups.lock(topic).await.run_shared(result).await.err().map(|error| error.kind())
    }

    fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
        future.poll(&mut Context::from_waker(Waker::noop()))
    }

    async fn report_missing() -> LookupResult {
        Err(TransportError::missing("no such topic"))
    }

    const MISSING: Poll<Option<ErrorKind>> = Poll::Ready(Some(ErrorKind::Missing));

    #[test]
    fn an_absence_is_shared_only_with_the_sends_that_began_before_its_lookup() {
        let lookups = TopicLookups::default();
        let (response_sender, response) = oneshot::channel();
        let mut first = pin!(look_up(&lookups, "a", async { response.await.unwrap() }));
        let mut second = pin!(look_up(&lookups, "a", report_missing()));
        let mut third = pin!(look_up(&lookups, "a", async { Ok(()) }));
        assert!(poll_once(first.as_mut()).is_pending());
        assert!(poll_once(second.as_mut()).is_pending());
        assert!(poll_once(third.as_mut()).is_pending());

        response_sender.send(Err(TransportError::missing("first"))).unwrap();
        assert_eq!(poll_once(first), MISSING);
        assert!(poll_once(third.as_mut()).is_pending(), "the third send overtook the second");
        assert_eq!(poll_once(second), MISSING);

        let mut fourth = pin!(look_up(&lookups, "a", async { Ok(()) }));
        assert!(poll_once(fourth.as_mut()).is_pending());
        assert_eq!(poll_once(third), MISSING);
        assert_eq!(poll_once(fourth), Poll::Ready(None));
    }

    #[test]
    fn a_send_that_began_during_a_lookup_runs_its_own() {
        let lookups = TopicLookups::default();
        let (response_sender, response) = oneshot::channel();
        let mut first = pin!(look_up(&lookups, "a", async { response.await.unwrap() }));
        let mut second = pin!(look_up(&lookups, "a", async { Ok(()) }));
        assert!(poll_once(first.as_mut()).is_pending());
        assert!(poll_once(second.as_mut()).is_pending());

        response_sender.send(Err(TransportError::missing("first"))).unwrap();
        assert_eq!(poll_once(first), MISSING);
        assert_eq!(poll_once(second), Poll::Ready(None));
    }

    #[test]
    fn a_lookup_does_not_block_other_topics_and_a_cancelled_one_leaves_no_entry() {
        let lookups = TopicLookups::default();
        let mut blocked = Box::pin(look_up(&lookups, "a", std::future::pending()));
        assert!(poll_once(blocked.as_mut()).is_pending());
        assert_eq!(poll_once(pin!(look_up(&lookups, "b", report_missing()))), MISSING);

        drop(blocked);
        assert_eq!(poll_once(pin!(look_up(&lookups, "c", report_missing()))), MISSING);
        assert!(lookups.entries.lock().keys().eq(["c"]));
    }
}
