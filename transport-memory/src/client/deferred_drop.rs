//! A throughput optimization: the sender's thread frees delivered envelopes, instead of the
//! consumer's.
//!
//! In glibc's allocator, freeing memory that another thread allocated takes that thread's arena
//! lock, which costs a busy sender and its consumer a quarter of their throughput. So the queue
//! retains a reference to each small envelope that it delivers, and a later send drops that last
//! reference.

use std::{collections::VecDeque, sync::Arc};

use surebus_core::transport::Envelope;

/// A larger envelope is not retained, because freeing its memory promptly matters more.
const MAX_RETAINED_BODY_BYTES: usize = 4 << 10;

#[derive(Default)]
pub(crate) struct DeferredDrop {
    envelopes: VecDeque<Arc<Envelope>>,
    prefetch_count: usize,
}

impl DeferredDrop {
    /// Drops every retained envelope, and sets the `prefetch_count` that bounds their number.
    pub(crate) fn reset(&mut self, prefetch_count: usize) {
        *self = Self { envelopes: VecDeque::new(), prefetch_count };
    }

    /// Keeps a reference to a delivered `envelope`, up to twice `prefetch_count` in total.
    pub(crate) fn retain(&mut self, envelope: &Arc<Envelope>) {
        if envelope.body.len() <= MAX_RETAINED_BODY_BYTES {
            self.envelopes.push_back(Arc::clone(envelope));
        }
        if self.envelopes.len() > 2 * self.prefetch_count {
            self.envelopes.pop_front();
        }
    }

    /// Drops up to two envelopes, so that sends drop them faster than they add them. An envelope
    /// that stays shared, as a published one does, is dropped once `prefetch_count` others follow
    /// it.
    pub(crate) fn drop_finished(&mut self) {
        for _ in 0..2 {
            let is_finished =
                self.envelopes.front().is_some_and(|envelope| Arc::strong_count(envelope) == 1);
            if is_finished || self.envelopes.len() > self.prefetch_count {
                self.envelopes.pop_front();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retains_a_bounded_number_of_small_envelopes_until_a_send_or_a_reset() {
        let mut deferred_drop = DeferredDrop::default();
        deferred_drop.reset(10);
        let deliver = |deferred_drop: &mut DeferredDrop, bytes| {
            let envelope =
                Arc::new(Envelope { body: vec![0; bytes].into(), ..Envelope::default() });
            deferred_drop.retain(&envelope);
            Arc::downgrade(&envelope)
        };
        assert_eq!(deliver(&mut deferred_drop, MAX_RETAINED_BODY_BYTES + 1).strong_count(), 0);
        let envelopes: Vec<_> = (0..100).map(|_| deliver(&mut deferred_drop, 1)).collect();
        let retained_count =
            || envelopes.iter().filter(|envelope| envelope.strong_count() > 0).count();
        assert_eq!(retained_count(), 20);
        (0..7).for_each(|_| deferred_drop.drop_finished());
        assert_eq!(retained_count(), 6);
        deferred_drop.reset(1);
        assert_eq!(retained_count(), 0);
    }
}
