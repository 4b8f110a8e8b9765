use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Bounds the sends in flight by count, and optionally by size. Waiting sends proceed in call order.
#[derive(Debug)]
pub struct SendLimiter {
    semaphore: Arc<Semaphore>,
    max_permits: u32,
    bytes_per_permit: usize,
}

/// One send's permits from a [`SendLimiter`]. Drop it when the broker has responded to the send.
#[derive(Debug)]
pub struct SendPermit {
    /// Always `Some`, since the semaphore is never closed.
    _permit: Option<OwnedSemaphorePermit>,
}

impl SendLimiter {
    /// Allows `max_in_flight` sends of any size at once.
    pub fn new(max_in_flight: u32) -> Self {
        let semaphore = Arc::new(Semaphore::new(max_in_flight as usize));
        Self { semaphore, max_permits: max_in_flight, bytes_per_permit: usize::MAX }
    }

    /// Counts a send once more for each `bytes_per_permit` of its body, which also bounds memory.
    #[must_use]
    pub fn with_bytes_per_permit(self, bytes_per_permit: usize) -> Self {
        Self { bytes_per_permit: bytes_per_permit.max(1), ..self }
    }

    /// Waits until a body of `body_bytes` may be sent. One that exceeds the whole limit is sent alone.
    pub async fn acquire(&self, body_bytes: usize) -> SendPermit {
        let permit_count = self.count_permits(body_bytes);
        let permit = Arc::clone(&self.semaphore).acquire_many_owned(permit_count).await;
        SendPermit { _permit: permit.ok() }
    }

    /// Like [`acquire`](Self::acquire), but returns `None` instead of waiting.
    pub fn try_acquire(&self, body_bytes: usize) -> Option<SendPermit> {
        let permit_count = self.count_permits(body_bytes);
        let permit = Arc::clone(&self.semaphore).try_acquire_many_owned(permit_count).ok()?;
        Some(SendPermit { _permit: Some(permit) })
    }

    /// Waits until no send is in flight. No further send starts until the result is dropped.
    pub async fn drain(&self) -> SendPermit {
        let permit = Arc::clone(&self.semaphore).acquire_many_owned(self.max_permits).await;
        SendPermit { _permit: permit.ok() }
    }

    fn count_permits(&self, body_bytes: usize) -> u32 {
        let extra_permits = u32::try_from(body_bytes / self.bytes_per_permit).unwrap_or(u32::MAX);
        extra_permits.saturating_add(1).min(self.max_permits)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn large_bodies_take_more_permits_but_never_more_than_the_limit() {
        let limiter = SendLimiter::new(4).with_bytes_per_permit(100);
        let three_permits = limiter.try_acquire(250).unwrap();
        assert!(limiter.try_acquire(100).is_none());
        assert!(limiter.try_acquire(99).is_some());
        drop(three_permits);
        assert!(limiter.acquire(usize::MAX).now_or_never().is_some());
    }

    #[test]
    fn draining_waits_for_every_send_and_blocks_new_ones() {
        let limiter = SendLimiter::new(2);
        let permit = limiter.try_acquire(1 << 30).unwrap();
        assert!(limiter.drain().now_or_never().is_none());
        drop(permit);
        let _drained = limiter.drain().now_or_never().unwrap();
        assert!(limiter.try_acquire(0).is_none());
    }
}
