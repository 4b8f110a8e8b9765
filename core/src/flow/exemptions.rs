use hashlink::LruCache;
use parking_lot::Mutex;

use crate::message::MessageId;

const MAX_EXEMPTIONS: u32 = 5;
const MAX_MESSAGE_IDS: usize = 1024;

/// Counts, for each message id, the failures that are attributed to an outage. Up to
/// [`MAX_EXEMPTIONS`] of them do not use an attempt.
pub(crate) struct FailureExemptions(Mutex<LruCache<MessageId, u32>>);

impl Default for FailureExemptions {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_MESSAGE_IDS)))
    }
}

impl FailureExemptions {
    /// Uses one exemption of `id`, or returns `false` and restarts its count if none is left.
    pub(crate) fn try_acquire(&self, id: &MessageId) -> bool {
        let mut counts = self.0.lock();
        let count = counts.remove(id).unwrap_or(0) + 1;
        if count <= MAX_EXEMPTIONS {
            counts.insert(id.clone(), count);
        }
        count <= MAX_EXEMPTIONS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_gets_five_exemptions_and_starts_again_after_a_refusal() {
        let (exemptions, id) = (FailureExemptions::default(), MessageId::from("id"));
        let results = [(); 7].map(|()| exemptions.try_acquire(&id));
        assert_eq!(results, [true, true, true, true, true, false, true]);
    }
}
