//! Distinguishes an oversized record from a record in an oversized batch.
//!
//! A broker applies `max.message.bytes` to a whole batch, and librdkafka then fails every record in it.
//! So a refusal is final only for a record that was refused alone. The others fail as an outage, and
//! the bytes in flight to their topic are limited, so that their retries form smaller batches.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};
use surebus_core::transport::TransportError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::pending_send::PendingSend;

/// A topic's limit becomes the size of the refused records, divided by this.
const LIMIT_DIVISOR: usize = 4;

/// A limit expires, because an operator may raise `max.message.bytes`.
const LIMIT_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct BatchLimits {
    limits: RwLock<HashMap<String, BatchLimit>>,
    /// The records that the current poll has reported as too large, by topic and partition.
    refusals: Mutex<HashMap<(String, i32), Vec<SizeRefusal>>>,
}

struct SizeRefusal {
    pending: PendingSend,
    error: TransportError,
}

/// The maximum number of bytes in flight to one topic.
#[derive(Clone)]
pub(crate) struct BatchLimit {
    max_bytes: u32,
    permits: Arc<Semaphore>,
    expires_at: Instant,
}

impl BatchLimit {
    /// A record of `max_bytes` or more takes every permit, and so is sent alone.
    pub(crate) async fn acquire(self, record_bytes: usize) -> Option<OwnedSemaphorePermit> {
        let permit_count = u32::try_from(record_bytes).unwrap_or(u32::MAX).clamp(1, self.max_bytes);
        self.permits.acquire_many_owned(permit_count).await.ok()
    }
}

impl BatchLimits {
    pub(crate) fn get(&self, topic: &str) -> Option<BatchLimit> {
        self.limits.read().get(topic).filter(|limit| Instant::now() < limit.expires_at).cloned()
    }

    pub(crate) fn defer_refusal(
        &self,
        topic: &str,
        partition: i32,
        pending: PendingSend,
        error: TransportError,
    ) {
        let mut refusals = self.refusals.lock();
        refusals.entry((topic.into(), partition)).or_default().push(SizeRefusal { pending, error });
    }

    /// Runs after each poll. One poll reports all the records of a batch.
    pub(super) fn resolve_refusals(&self) {
        let refusals = std::mem::take(&mut *self.refusals.lock());
        for ((topic, _), batch) in refusals {
            let outage = (batch.len() > 1).then(|| {
                self.lower_limit(&topic, batch.iter().map(|refusal| refusal.pending.bytes).sum());
                TransportError::unavailable(format!(
                    "a batch of records exceeded `max.message.bytes` of topic `{topic}`; send the \
                     message again, and set `batch.size` below that limit"
                ))
            });
            for SizeRefusal { pending, error } in batch {
                let error = match &outage {
                    _ if pending.fits_any_endpoint => TransportError::unavailable(format!(
                        "topic `{topic}` is fenced by a removal, or its `max.message.bytes` is too \
                         low; run `surebus doctor`"
                    )),
                    Some(outage) => outage.clone(),
                    None => error,
                };
                pending.confirmer.resolve(Err(error));
            }
        }
    }

    fn lower_limit(&self, topic: &str, refused_bytes: usize) {
        let permit_count = (refused_bytes / LIMIT_DIVISOR).clamp(1, Semaphore::MAX_PERMITS);
        let max_bytes = u32::try_from(permit_count).unwrap_or(u32::MAX);
        if self.get(topic).is_none_or(|limit| max_bytes < limit.max_bytes) {
            let permits = Arc::new(Semaphore::new(permit_count));
            let expires_at = Instant::now() + LIMIT_LIFETIME;
            self.limits.write().insert(topic.into(), BatchLimit { max_bytes, permits, expires_at });
        }
    }
}
