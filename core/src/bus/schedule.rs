//! Delayed messages that can be cancelled.

use super::handle::Bus;
use crate::{
    capability::Capability,
    claim_check::Pin,
    error::Error,
    message::{Message, type_name_of},
    runtime::{call_broker, call_store},
    send::{Schedule, SendError, SendOptions, Target},
    transport::{Outgoing, SendOutcome},
};

impl Bus {
    /// Like [`send_with`](Self::send_with) with a [delay](SendOptions::delay), for a message that
    /// may be [cancelled](Self::cancel).
    ///
    /// It is refused if there is no delay, or the transport lacks [`Capability::CancelSchedule`] and
    /// the bus has no [outbox](crate::BusBuilder::outbox).
    pub async fn schedule_send<M: Message>(
        &self,
        endpoint: &str,
        message: &M,
        options: SendOptions,
    ) -> Result<Schedule, SendError> {
        self.schedule(Target::Endpoint(endpoint), message, options).await
    }

    /// Like [`schedule_send`](Self::schedule_send), for a publish.
    pub async fn schedule_publish<M: Message>(
        &self,
        message: &M,
        options: SendOptions,
    ) -> Result<Schedule, SendError> {
        self.schedule(Target::Subscribers, message, options).await
    }

    /// Cancels a delayed message that is not yet due.
    ///
    /// It is not an error if the message is already due or cancelled. Near its due time it may be
    /// handled anyway, so if that matters, its handler must check whether the work is still
    /// required.
    pub async fn cancel(&self, schedule: &Schedule) -> Result<(), Error> {
        if let Some(token) = schedule.ticket.filter(|_| schedule.outbox) {
            let cause = "this schedule is in an outbox; cancel it with a bus that has that outbox";
            let outbox = self.outbox().ok_or_else(|| Error::Config(cause.into()))?;
            return Ok(
                call_store(outbox.store.cancel_row(outbox.name(), token.cast_signed())).await?
            );
        }
        self.capabilities().require(Capability::CancelSchedule, "`Bus::cancel`")?;
        let route = schedule.parse_route()?;
        let Some(token) = schedule.ticket else { return Ok(()) };
        call_broker(self.producer().broker.transport.cancel_scheduled(&route, token)).await?;
        if let Some(pin) = schedule.pin.as_deref().and_then(Pin::parse) {
            self.producer().claim_check.release_cancelled_pin(pin).await;
        }
        Ok(())
    }

    async fn schedule<M: Message>(
        &self,
        target: Target<'_>,
        message: &M,
        options: SendOptions,
    ) -> Result<Schedule, SendError> {
        self.capabilities()
            .require(Capability::CancelSchedule, "a `Schedule`")
            .map_err(|error| SendError::refused(&type_name_of::<M>(), error))?;
        let message = Outgoing { cancellable: true, ..self.prepare(target, message, options)? };
        Schedule::require_delay(&message)?;
        let (producer, to_send_error) = (self.producer(), |error| SendError::new(&message, &error));
        let confirmation = producer.start(&message).await.map_err(to_send_error)?;
        let pin = producer.claim_check.find_pin(&message).map(Pin::key);
        let outcome = producer.confirm(&message, confirmation, producer.send_timeout).await;
        let token = match outcome.map_err(to_send_error)? {
            SendOutcome::Scheduled(token) => Some(token),
            SendOutcome::Stored | SendOutcome::NoSubscriber => None,
        };
        let mut schedule =
            Schedule::new(&message, token, producer.find_scheduler(&message).is_some());
        schedule.pin = pin;
        Ok(schedule)
    }
}
