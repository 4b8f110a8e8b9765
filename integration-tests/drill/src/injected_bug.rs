//! Bugs that other buses have had, injected around a transport to show that the checker detects
//! them.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{
    MessageId,
    transport::{
        Confirmation, Delivery, Outgoing, SendOutcome, Settler, Transport, TransportError,
        async_trait,
    },
};

use crate::interceptor::{TransportInterceptor, intercept};

/// A value of `--sabotage`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum InjectedBug {
    /// Complete each delivery as it arrives, before its handler has run.
    SettleFirst,
    /// Report each send as successful without waiting for the broker.
    DropConfirm,
    /// Defeat the inbox's deduplication by giving each delivery a new id.
    SkipInbox,
}

pub(crate) fn inject_bug(
    inner: Arc<dyn Transport>,
    bug: Option<InjectedBug>,
) -> Arc<dyn Transport> {
    match bug {
        Some(bug) => intercept(inner, Arc::new(bug)),
        None => inner,
    }
}

#[async_trait]
impl TransportInterceptor for InjectedBug {
    async fn send(
        &self,
        inner: &dyn Transport,
        message: &Outgoing,
    ) -> Result<Confirmation, TransportError> {
        let confirmation = inner.send(message).await?;
        let skips_confirmation = *self == Self::DropConfirm;
        Ok(if skips_confirmation { Confirmation::ready(SendOutcome::Stored) } else { confirmation })
    }

    fn wrap_delivery(&self, inner: Delivery) -> Delivery {
        let (mut envelope, prior_deliveries) =
            (Arc::clone(inner.envelope()), inner.prior_deliveries());
        let unsettled = match self {
            Self::SettleFirst => {
                inner.complete();
                None
            }
            Self::SkipInbox if envelope.message_type.as_deref() == Some("booking") => {
                Arc::make_mut(&mut envelope).id = Some(MessageId::fresh());
                Some(inner)
            }
            Self::SkipInbox | Self::DropConfirm => return inner,
        };
        Delivery::new(
            envelope,
            prior_deliveries,
            0,
            Arc::new(PendingDelivery(Mutex::new(unsettled))),
        )
    }
}

/// The inner transport's delivery, or `None` once it is settled.
struct PendingDelivery(Mutex<Option<Delivery>>);

impl Settler for PendingDelivery {
    fn complete(&self, _: u64) -> bool {
        self.0.lock().take().is_none_or(Delivery::complete)
    }

    fn release(&self, _: &Delivery) {
        drop(self.0.lock().take());
    }

    fn is_held(&self, _: u64) -> bool {
        self.0.lock().as_ref().is_none_or(Delivery::is_held)
    }
}
