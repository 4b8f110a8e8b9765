//! Emulates scheduled publishes and cancellation for a transport that lacks them: the message waits
//! in an outbox row until it is due.

use super::{
    definition::Outbox,
    row::{build_row, generate_cancellation_token},
};
use crate::{
    capability::{Capabilities, Capability, Support},
    error::{StoreError, TransportError},
    message::header_names,
    policy::delay,
    runtime::{Supervisor, call_store},
    send::{DelayScheduler, validate_row_keys},
    store::NewRow,
    transport::{Confirmation, Outgoing, Route, SendOutcome},
};

pub(crate) struct OutboxScheduler {
    outbox: Outbox,
    /// What the transport can do without the outbox.
    transport_capabilities: Capabilities,
    supervisor: Supervisor,
}

impl OutboxScheduler {
    /// Adds the capabilities that it emulates to `capabilities`, which are the transport's.
    pub(crate) fn new(
        outbox: Outbox,
        capabilities: &mut Capabilities,
        supervisor: Supervisor,
    ) -> Self {
        let transport_capabilities = capabilities.clone();
        for support in [&mut capabilities.scheduled_publish, &mut capabilities.cancel_schedule] {
            if *support == Support::Unsupported {
                *support = Support::Emulated;
            }
        }
        Self { outbox, transport_capabilities, supervisor }
    }
}

impl DelayScheduler for OutboxScheduler {
    fn accepts(&self, message: &Outgoing) -> bool {
        let lacks = |capability| !self.transport_capabilities.has(capability);
        let is_publish = matches!(message.route, Route::Topic(_) | Route::Exchange(_));
        message.delay.is_some()
            && ((is_publish && lacks(Capability::ScheduledPublish))
                || (message.cancellable && lacks(Capability::CancelSchedule)))
    }

    fn schedule(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        if let Some(refusal) = self.outbox.broker_refusal() {
            return Err(TransportError::access_denied(refusal));
        }
        validate_row_keys(&message.envelope).map_err(TransportError::refused)?;
        // With delay tiers, `message.delay` is only the first tier, and the header has the due
        // time.
        let delay = match message.envelope.header(header_names::DUE) {
            Some(_) => delay::time_until_due(&message.envelope),
            None => message.delay,
        };
        let token = message.cancellable.then(generate_cancellation_token);
        let row = NewRow { delay: delay.unwrap_or_default(), ..build_row(message, token) };
        // The result of the insert is the confirmation. It runs whether or not that is awaited.
        let (outbox, (confirmer, confirmation)) = (self.outbox.clone(), Confirmation::channel());
        let blocks_settlement = message.blocks_settlement;
        self.supervisor.spawn(async move {
            let inserted = call_store(outbox.store.insert_row(&outbox.name, row)).await;
            confirmer.resolve(match inserted {
                Ok(()) => Ok(token.map_or(SendOutcome::Stored, SendOutcome::Scheduled)),
                Err(error) => Err(classify_insert_error(&error, blocks_settlement)),
            });
        });
        Ok(confirmation)
    }
}

/// With `blocks_settlement`, a handler sends the message. A refusal would then fail the message that
/// it handles, so a fault of the environment is reported as an outage, which is retried.
fn classify_insert_error(error: &StoreError, blocks_settlement: bool) -> TransportError {
    let text = error.to_string();
    if error.is_outage() {
        TransportError::unknown(text)
    } else if !error.is_environment_fault() {
        TransportError::refused(text)
    } else if blocks_settlement {
        TransportError::unavailable(text)
    } else {
        TransportError::access_denied(text)
    }
}
