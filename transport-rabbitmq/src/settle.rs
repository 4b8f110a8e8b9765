//! Settles the deliveries of one channel, and batches the acknowledgements into few frames.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use lapin::{
    Channel,
    options::{BasicAckOptions, BasicNackOptions, ChannelFlowOptions},
};
use parking_lot::Mutex;
use surebus_core::transport::{Confirmation, Delivery, SendOutcome, Settler, TransportError};
use tokio::{sync::Notify, time::timeout};

use crate::{
    client::ack_state::{AckFrame, AckKind, AckState},
    error::map_error,
    mapping,
};

/// The maximum time that a settlement is buffered, so that several share one frame. Each frame
/// costs a quorum queue one log write.
const LINGER: Duration = Duration::from_millis(2);

/// The [`Settler`] of one channel. Each delivery refers to the batcher of its own channel, so a
/// stale tag is never sent on another.
pub(crate) struct AckBatcher {
    pub(crate) channel: Channel,
    /// If set, a release does nothing. Only closing the channel requeues deliveries in order.
    pub(crate) is_ordered: bool,
    state: Mutex<AckState>,
    first_settlement: Notify,
    threshold_reached: Notify,
    /// Held while sending, because frames must be sent in the order in which they were computed.
    flush_lock: tokio::sync::Mutex<()>,
}

impl AckBatcher {
    pub(crate) fn new(channel: Channel, is_ordered: bool) -> Arc<Self> {
        let (state, first_settlement, threshold_reached, flush_lock) = Default::default();
        Arc::new(Self {
            channel,
            is_ordered,
            state,
            first_settlement,
            threshold_reached,
            flush_lock,
        })
    }

    pub(crate) fn register_delivery(
        self: &Arc<Self>,
        delivery: lapin::message::Delivery,
    ) -> Delivery {
        let (mut envelope, delivery_count) =
            mapping::to_envelope(&delivery.properties, delivery.data);
        mapping::add_routing_headers(
            &mut envelope,
            delivery.exchange.as_str(),
            delivery.routing_key.as_str(),
        );
        // On a first delivery, `x-delivery-count` comes from the publisher and not from the broker.
        let delivery_count = if delivery.redelivered { delivery_count } else { 0 };
        self.state.lock().register(delivery.delivery_tag);
        Delivery::new(
            Arc::new(envelope),
            delivery_count,
            delivery.delivery_tag,
            Arc::clone(self) as _,
        )
    }

    pub(crate) fn set_prefetch(&self, prefetch: usize) {
        self.state.lock().flush_threshold = prefetch / 4;
    }

    /// Sends settlements in batches, until the channel fails.
    pub(crate) async fn run_flush_loop(self: Arc<Self>) {
        loop {
            self.first_settlement.notified().await;
            let _ = timeout(LINGER, self.threshold_reached.notified()).await;
            if self.send_frames(AckState::take_ready_frames).await.is_err() {
                return;
            }
            if self.state.lock().has_deferred_acks() {
                self.first_settlement.notify_one();
            }
        }
    }

    /// Sends every buffered settlement.
    pub(crate) async fn flush(&self) -> Result<(), TransportError> {
        self.send_frames(AckState::take_all_frames).await
    }

    /// Sends the buffered acknowledgements, and defers the requeues.
    pub(crate) async fn flush_acks(&self) -> Result<(), TransportError> {
        self.send_frames(|state| {
            state.defer_requeues();
            state.take_all_frames()
        })
        .await
    }

    /// Sends the requeues up to and including `tag`, and returns their number.
    pub(crate) async fn requeue_through(&self, tag: u64) -> Result<usize, TransportError> {
        let mut count = 0;
        self.send_frames(|state| {
            count = state.defer_requeues_after(tag);
            state.take_all_frames()
        })
        .await?;
        Ok(count)
    }

    pub(crate) fn deferred_requeue_count(&self) -> usize {
        self.state.lock().deferred_requeue_count()
    }

    /// The tag of the latest delivery.
    pub(crate) fn last_tag(&self) -> u64 {
        self.state.lock().last_tag()
    }

    async fn send_frames(
        &self,
        select_frames: impl FnOnce(&mut AckState) -> Vec<AckFrame>,
    ) -> Result<(), TransportError> {
        let _flush_guard = self.flush_lock.lock().await;
        let (frames, watchers) = {
            let state = &mut self.state.lock();
            (select_frames(state), state.take_sent_watchers())
        };
        let send_frame = |AckFrame { kind, tag, multiple }| async move {
            match kind {
                AckKind::Ack => self.channel.basic_ack(tag, BasicAckOptions { multiple }).await,
                AckKind::Requeue => {
                    self.channel.basic_nack(tag, BasicNackOptions { multiple, requeue: true }).await
                }
            }
        };
        try_join_all(frames.into_iter().map(send_frame))
            .await
            .map_err(|error| map_error("settle", &error))?;
        if !watchers.is_empty() {
            // `basic.ack` has no response, but a channel processes frames in order, so any round
            // trip confirms it. `channel.flow` changes nothing and needs no permission.
            let round_trip = self.channel.channel_flow(ChannelFlowOptions { active: true }).await;
            round_trip.map_err(|error| map_error("settle", &error))?;
            watchers.into_iter().for_each(|watcher| watcher.resolve(Ok(SendOutcome::Stored)));
        }
        Ok(())
    }

    fn settle(&self, tag: u64, kind: AckKind) -> bool {
        let mut state = self.state.lock();
        let buffered_count = state.settle(tag, kind);
        if buffered_count == 1 {
            self.first_settlement.notify_one();
        }
        if buffered_count == state.flush_threshold.max(1) {
            self.threshold_reached.notify_one();
        }
        drop(state);
        self.is_held(tag)
    }
}

impl Settler for AckBatcher {
    fn complete(&self, tag: u64) -> bool {
        self.settle(tag, AckKind::Ack)
    }

    fn release(&self, delivery: &Delivery) {
        if !self.is_ordered {
            self.settle(delivery.token(), AckKind::Requeue);
        }
    }

    fn is_held(&self, _: u64) -> bool {
        self.channel.status().connected()
    }

    fn watch_completion(&self, tag: u64) -> Option<Confirmation> {
        let (confirmer, confirmation) = Confirmation::channel();
        self.state.lock().add_watcher(tag, confirmer);
        Some(confirmation)
    }
}
