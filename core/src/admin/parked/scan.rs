//! One filtered scan of parked messages.

use std::{ops::ControlFlow, sync::Arc};

use super::{filter::Filter, message::ParkedMessage};
use crate::{
    claim_check::{ClaimCheckStage, Pin, reference},
    error::TransportError,
    runtime::{BROKER_CALL_TIMEOUT, call_broker, call_broker_with_timeout},
    send::Producer,
    transport::{Delivery, Scan},
};

/// The progress of a browse, a replay or a purge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The number of messages that were read.
    pub seen: u64,
    /// The number of those that matched the filter.
    pub matched: u64,
    /// The number of matches that were replayed or purged.
    pub removed: u64,
}

pub(super) type Watcher<'a> = dyn Fn(Progress) -> ControlFlow<()> + Send + Sync + 'a;

pub(super) struct FilteredScan<'a> {
    scan: Box<dyn Scan>,
    filter: &'a Filter,
    watcher: Option<&'a Watcher<'a>>,
    progress: Progress,
    is_stopped: bool,
    /// The pins to release once the removals are confirmed.
    pins: Option<(&'a ClaimCheckStage, Vec<Pin>)>,
}

impl<'a> FilteredScan<'a> {
    pub(super) fn new(
        scan: Box<dyn Scan>,
        filter: &'a Filter,
        watcher: Option<&'a Watcher<'a>>,
    ) -> Self {
        Self { scan, filter, watcher, progress: Progress::default(), is_stopped: false, pins: None }
    }

    /// Makes [`finish`](Self::finish) release the pins of removed messages. Call this only if no
    /// copy of them needs their blobs.
    pub(super) fn enable_pin_release(&mut self, producer: &'a Producer) {
        self.pins = producer.claim_check.is_enabled().then(|| (&producer.claim_check, Vec::new()));
    }

    pub(super) async fn next(
        &mut self,
    ) -> Result<Option<(ParkedMessage, Delivery)>, TransportError> {
        while self.report_progress().is_continue() && self.progress.matched < self.filter.limit {
            let Some(delivery) = call_broker(self.scan.next()).await? else { break };
            let message = ParkedMessage(Arc::clone(delivery.envelope()));
            self.progress.seen += 1;
            if self.filter.accepts(&message) {
                self.progress.matched += 1;
                return Ok(Some((message, delivery)));
            }
        }
        Ok(None)
    }

    pub(super) fn remove(&mut self, delivery: Delivery) -> Result<(), TransportError> {
        let pin = reference::read_pin(delivery.envelope());
        if !delivery.complete() {
            return Err(lock_lost_error());
        }
        self.progress.removed += 1;
        if let Some((_, pins)) = &mut self.pins {
            pins.extend(pin);
        }
        Ok(())
    }

    pub(super) async fn flush(&mut self) -> Result<(), TransportError> {
        call_broker(self.scan.flush()).await
    }

    /// Returns the number of matches. The timeout is long, because a transport may have to read all
    /// the remaining messages to preserve their order.
    pub(super) async fn finish(mut self) -> Result<u64, TransportError> {
        let _ = self.report_progress();
        call_broker_with_timeout(20 * BROKER_CALL_TIMEOUT, self.scan.finish()).await?;
        if let Some((claim_check, pins)) = self.pins {
            claim_check.release_pins(pins).await;
        }
        Ok(self.progress.matched)
    }

    fn report_progress(&mut self) -> ControlFlow<()> {
        self.is_stopped |= self.watcher.is_some_and(|watcher| watcher(self.progress).is_break());
        if self.is_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

pub(super) fn lock_lost_error() -> TransportError {
    TransportError::unavailable(
        "the broker took the parked messages back before the operation finished; they are still \
         parked, so run it again",
    )
}
