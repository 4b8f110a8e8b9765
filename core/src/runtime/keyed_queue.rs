use std::collections::{HashMap, VecDeque};

/// Allows one active item for each key, and queues the later items of that key in order.
pub(crate) struct KeyedQueue<T> {
    /// Has an entry for each key that has an active item.
    waiting: HashMap<String, VecDeque<T>>,
    key_of: fn(&T) -> Option<&str>,
}

impl<T> KeyedQueue<T> {
    /// An item for which `key_of` returns `None` never waits.
    pub(crate) fn new(key_of: fn(&T) -> Option<&str>) -> Self {
        Self { waiting: HashMap::new(), key_of }
    }

    pub(crate) fn key_of<'a>(&self, item: &'a T) -> Option<&'a str> {
        (self.key_of)(item)
    }

    /// Returns `item` if it becomes active now, and otherwise queues it.
    pub(crate) fn push(&mut self, item: T) -> Option<T> {
        if let Some(key) = self.key_of(&item) {
            if let Some(queue) = self.waiting.get_mut(key) {
                queue.push_back(item);
                return None;
            }
            self.waiting.insert(key.to_owned(), VecDeque::new());
        }
        Some(item)
    }

    /// Ends the active item of `key`, and returns the next one, which becomes active.
    pub(crate) fn advance(&mut self, key: &str) -> Option<T> {
        let next_item = self.waiting.get_mut(key)?.pop_front();
        if next_item.is_none() {
            self.waiting.remove(key);
        }
        next_item
    }

    pub(crate) fn iter_waiting(&self) -> impl Iterator<Item = &T> {
        self.waiting.values().flatten()
    }

    /// Removes every waiting item. The active items stay active.
    pub(crate) fn drain_waiting(&mut self) -> Vec<T> {
        self.waiting.values_mut().flat_map(|queue| queue.drain(..)).collect()
    }
}
