//! One bus's connection to the broker, on which any call may fail, hang or be duplicated.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use surebus::transport::{
    Confirmation, Confirmer, Delivery, Outgoing, SendOutcome, Settler, Status, Transport,
    TransportError, async_trait,
};
use tokio::{sync::watch, time::sleep};

use super::fault_schedule::{FaultSchedule, InjectedFault};
use crate::interceptor::TransportInterceptor;

const DISCONNECT_REASON: &str = "injected fault: disconnected";

pub(super) struct FaultyConnection {
    weak_self: Weak<Self>,
    fault_schedule: Arc<FaultSchedule>,
    status: watch::Sender<Status>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The inner transport's deliveries, by token. Dropping one requeues its message.
    unsettled: BTreeMap<u64, Delivery>,
    completion_watchers: BTreeMap<u64, Confirmer>,
    last_token: u64,
    is_killed: bool,
}

impl FaultyConnection {
    pub(super) fn new(fault_schedule: Arc<FaultSchedule>) -> Arc<Self> {
        let (status, state) = (watch::Sender::new(Status::Up), Mutex::default());
        Arc::new_cyclic(|weak_self| Self {
            weak_self: weak_self.clone(),
            fault_schedule,
            status,
            state,
        })
    }

    /// Disconnects permanently, which the broker cannot distinguish from a killed process.
    pub(super) fn kill(&self) {
        self.state.lock().is_killed = true;
        self.disconnect();
    }

    fn disconnect(&self) -> TransportError {
        self.status.send_replace(Status::Down(DISCONNECT_REASON.into()));
        drop(std::mem::take(&mut self.state.lock().unsettled));
        TransportError::unavailable(DISCONNECT_REASON)
    }
}

#[async_trait]
impl TransportInterceptor for FaultyConnection {
    async fn before_call(&self) -> Result<(), TransportError> {
        match self.fault_schedule.next_fault() {
            Some(InjectedFault::Fail) => {
                return Err(TransportError::unavailable("injected fault: the call failed"));
            }
            Some(InjectedFault::Disconnect) => return Err(self.disconnect()),
            Some(InjectedFault::Hang(duration)) => sleep(duration).await,
            Some(InjectedFault::Duplicate) | None => {}
        }
        let is_killed = self.state.lock().is_killed;
        if is_killed { Err(self.disconnect()) } else { Ok(()) }
    }

    async fn send(
        &self,
        inner: &dyn Transport,
        message: &Outgoing,
    ) -> Result<Confirmation, TransportError> {
        self.before_call().await?;
        let Some(fault) = self.fault_schedule.next_fault() else {
            return inner.send(message).await;
        };
        let stored = fault == InjectedFault::Duplicate || self.fault_schedule.random_bool();
        let send_result = match stored {
            true => inner.send(message).await?.await,
            false => Err(TransportError::unknown("injected fault: the message was dropped")),
        };
        let (confirmer, confirmation) = Confirmation::channel();
        match fault {
            InjectedFault::Duplicate => return inner.send(message).await,
            InjectedFault::Fail => drop(confirmer),
            InjectedFault::Disconnect => drop(self.disconnect()),
            InjectedFault::Hang(duration) => drop(tokio::spawn(async move {
                sleep(duration).await;
                confirmer.resolve(send_result);
            })),
        }
        Ok(confirmation)
    }

    fn wrap_delivery(&self, inner: Delivery) -> Delivery {
        let (envelope, prior_deliveries) = (Arc::clone(inner.envelope()), inner.prior_deliveries());
        let mut state = self.state.lock();
        state.last_token += 1;
        let token = state.last_token;
        state.unsettled.insert(token, inner);
        Delivery::new(
            envelope,
            prior_deliveries,
            token,
            self.weak_self.upgrade().expect("the caller holds an Arc of self"),
        )
    }

    async fn wait_for_disconnect(&self) -> TransportError {
        let _ = self.status.subscribe().wait_for(|status| *status != Status::Up).await;
        TransportError::unavailable(DISCONNECT_REASON)
    }

    fn status(&self, _: &dyn Transport) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    fn on_connected(&self) {
        self.status.send_replace(Status::Up);
    }
}

impl Settler for FaultyConnection {
    /// Returns `true` even if a fault drops the completion, as a real client would.
    fn complete(&self, token: u64) -> bool {
        let Some(inner) = self.state.lock().unsettled.remove(&token) else { return false };
        let watcher = self.state.lock().completion_watchers.remove(&token);
        let complete = move || {
            inner.complete();
            watcher.into_iter().for_each(|watcher| watcher.resolve(Ok(SendOutcome::Stored)));
        };
        match self.fault_schedule.next_fault() {
            None => complete(),
            Some(InjectedFault::Disconnect) => drop(self.disconnect()),
            Some(InjectedFault::Hang(duration)) => drop(tokio::spawn(async move {
                sleep(duration.min(Duration::from_secs(5))).await;
                complete();
            })),
            Some(InjectedFault::Fail | InjectedFault::Duplicate) => {}
        }
        true
    }

    fn watch_completion(&self, token: u64) -> Option<Confirmation> {
        let (confirmer, confirmation) = Confirmation::channel();
        self.state.lock().completion_watchers.insert(token, confirmer);
        Some(confirmation)
    }

    fn release(&self, delivery: &Delivery) {
        let inner = self.state.lock().unsettled.remove(&delivery.token());
        drop(inner);
    }

    fn is_held(&self, token: u64) -> bool {
        self.state.lock().unsettled.contains_key(&token)
    }
}
