//! Receives this bus's replies. The receiver is opened for the first request, and then kept open.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::waiters::Waiters;
use crate::{
    broker::Broker,
    error::TransportError,
    observe::{BusCounters, Telemetry},
    runtime::{RetryBackoff, call_broker},
    transport::ReplyReceiver,
};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct ReplyListener {
    pub(super) waiters: Waiters,
    open_requested: Notify,
    /// The reply address, or why there is none.
    address: watch::Sender<Result<String, TransportError>>,
}

impl Default for ReplyListener {
    fn default() -> Self {
        let error = TransportError::unavailable("the reply path did not open in time");
        let address = watch::Sender::new(Err(error));
        Self { waiters: Waiters::default(), open_requested: Notify::new(), address }
    }
}

impl ReplyListener {
    /// Returns the reply address. An outage is waited for until `deadline`, and a refusal is
    /// returned immediately.
    pub(super) async fn wait_for_address(
        &self,
        deadline: Instant,
    ) -> Result<String, TransportError> {
        if let Ok(address) = &*self.address.borrow() {
            return Ok(address.clone());
        }
        self.open_requested.notify_one();
        let is_final = |address: &Result<_, TransportError>| {
            !address.as_ref().is_err_and(TransportError::is_outage)
        };
        drop(timeout_at(deadline, self.address.subscribe().wait_for(is_final)).await);
        self.address.borrow().clone()
    }

    /// Passes replies to their requests until `stop` is cancelled, and then fails every request.
    pub(crate) async fn run(
        self: Arc<Self>,
        broker: Arc<Broker>,
        telemetry: Arc<Telemetry>,
        stop: CancellationToken,
    ) {
        let mut receiver = None;
        stop.run_until_cancelled(self.listen(&broker, &telemetry.counters, &mut receiver)).await;
        self.set_address(Err(TransportError::refused("the bus is shut down")));
        self.waiters.cancel_all();
        if let Some(receiver) = receiver {
            let _ = timeout(CLOSE_TIMEOUT, receiver.close()).await;
        }
    }

    /// Never returns. The open receiver is kept in `open_receiver`, so that the caller can close it.
    async fn listen(
        &self,
        broker: &Broker,
        counters: &BusCounters,
        open_receiver: &mut Option<Box<dyn ReplyReceiver>>,
    ) {
        self.open_requested.notified().await;
        let mut backoff = RetryBackoff::default();
        loop {
            let error = match call_broker(broker.transport.open_reply_receiver(broker.provisioning))
                .await
            {
                Ok(receiver) => {
                    self.set_address(Ok(receiver.address().to_owned()));
                    let receiver = open_receiver.insert(receiver);
                    let error = loop {
                        match receiver.next().await {
                            Ok(reply) if self.waiters.deliver(Arc::clone(&reply)) => {
                                backoff = RetryBackoff::default();
                            }
                            Ok(_) => counters.late_replies.increment(),
                            Err(error) => break error,
                        }
                    };
                    tracing::warn!(error = ?error.to_string(), "the reply path has closed");
                    TransportError::unavailable(error.to_string())
                }
                Err(error) => error,
            };
            self.set_address(Err(error));
            *open_receiver = None;
            backoff.wait().await;
        }
    }

    fn set_address(&self, address: Result<String, TransportError>) {
        self.address.send_modify(|current| *current = address);
    }
}
