use std::{borrow::Borrow, fmt, hash::Hash, sync::Arc};

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

/// A handle to something that can close by itself, such as a channel or a link.
pub trait Resource: Clone {
    /// Whether it can still be used.
    fn is_open(&self) -> bool;
}

/// The handle of a task that owns the real resource.
impl<T> Resource for UnboundedSender<T> {
    fn is_open(&self) -> bool {
        !self.is_closed()
    }
}

/// The lock is held while the resource is being opened.
type Entry<V> = Arc<tokio::sync::Mutex<Option<V>>>;

/// One [`Resource`] for each key, opened on first use and reopened after it has closed.
pub struct ResourceCache<K, V> {
    entries: Mutex<LruCache<K, Entry<V>>>,
}

impl<K: Hash + Eq + Clone, V: Resource> ResourceCache<K, V> {
    /// A cache with no bound on its open resources.
    pub fn new() -> Self {
        Self::with_capacity(usize::MAX)
    }

    /// A cache that drops its least recently used handle when it has more than `capacity`.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { entries: Mutex::new(LruCache::new(capacity)) }
    }

    /// Returns the resource of `key`, and calls `open` if it is missing or closed.
    ///
    /// Calls with the same key return in call order, and only one of them opens at a time.
    pub async fn get_or_open<Q, E, F>(&self, key: &Q, open: impl FnOnce() -> F) -> Result<V, E>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        F: Future<Output = Result<V, E>>,
    {
        if let Some(resource) = self.find_uncontended(key) {
            return Ok(resource);
        }
        let entry = self.get_or_insert_entry(key);
        let mut resource = entry.lock().await;
        match resource.as_ref().filter(|resource| resource.is_open()) {
            Some(resource) => Ok(resource.clone()),
            // Boxed, so that the future of every send does not have the size of opening.
            None => Ok(resource.insert(Box::pin(open()).await?).clone()),
        }
    }

    /// Drops the least recently used handle that satisfies `predicate` and that no call is waiting for.
    pub fn evict_oldest(&self, predicate: impl Fn(&V) -> bool) {
        let mut entries = self.entries.lock();
        let oldest = entries.iter().find(|(_, entry)| {
            Arc::strong_count(entry) == 1
                && entry.try_lock().is_ok_and(|resource| resource.as_ref().is_some_and(&predicate))
        });
        if let Some(key) = oldest.map(|(key, _)| key.clone()) {
            entries.remove(&key);
        }
    }

    /// Returns an open resource without waiting, unless an earlier call is still waiting for it.
    fn find_uncontended<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let mut entries = self.entries.lock();
        Arc::get_mut(entries.get_mut(key)?)?
            .get_mut()
            .as_ref()
            .filter(|resource| resource.is_open())
            .cloned()
    }

    fn get_or_insert_entry<Q>(&self, key: &Q) -> Entry<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.get(key) {
            return Arc::clone(entry);
        }
        entries.retain(|_, entry| {
            Arc::strong_count(entry) > 1
                || entry.try_lock().is_ok_and(|resource| resource.as_ref().is_some_and(V::is_open))
        });
        let entry = Entry::default();
        entries.insert(key.to_owned(), Arc::clone(&entry));
        entry
    }
}

impl<K: Hash + Eq + Clone, V: Resource> Default for ResourceCache<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K, V> fmt::Debug for ResourceCache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResourceCache").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::sync::mpsc::{self, UnboundedReceiver};

    use super::*;

    type Cache = ResourceCache<String, UnboundedSender<()>>;

    /// Returns a receiver that is closed unless the cache has kept its sender.
    fn open(cache: &Cache, key: &str) -> UnboundedReceiver<()> {
        let (sender, receiver) = mpsc::unbounded_channel();
        cache.get_or_open(key, || async { Ok::<_, ()>(sender) }).now_or_never().unwrap().unwrap();
        receiver
    }

    #[test]
    fn a_full_cache_drops_the_least_recently_used_resource() {
        let cache = Cache::with_capacity(2);
        let receivers = ["a", "b", "a", "c"].map(|key| open(&cache, key));
        assert_eq!(receivers.map(|receiver| !receiver.is_closed()), [true, false, false, true]);
    }

    #[test]
    fn a_closed_resource_is_reopened() {
        let cache = Cache::new();
        drop(open(&cache, "a"));
        assert!(!open(&cache, "a").is_closed());
    }

    #[test]
    fn eviction_drops_only_the_oldest_match() {
        let cache = Cache::new();
        let receivers = ["a", "b"].map(|key| open(&cache, key));
        cache.evict_oldest(|_| false);
        cache.evict_oldest(|_| true);
        assert_eq!(receivers.map(|receiver| !receiver.is_closed()), [false, true]);
    }
}
