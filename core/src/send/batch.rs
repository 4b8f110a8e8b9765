//! Sends many messages concurrently and in order, each with its own outcome.

use std::collections::VecDeque;

use tokio::time::Instant;
use tracing::Span;

use super::{
    error::{BatchError, SendError},
    producer::Producer,
};
use crate::{
    error::TransportError,
    message::MessageId,
    observe::{link_to_origin, spans},
    transport::{Confirmation, Outgoing},
};

/// The maximum number of unconfirmed messages, whatever the length of the batch.
const MAX_IN_FLIGHT: usize = 1024;

/// The default limit of OpenTelemetry's SDK, which drops further links.
const MAX_SPAN_LINKS: usize = 128;

pub(crate) struct SendBatch<'a> {
    producer: &'a Producer,
    in_flight: VecDeque<Result<(Outgoing, Confirmation), SendError>>,
    outcomes: Vec<Result<MessageId, SendError>>,
    /// Created at the first send.
    span: Option<Span>,
    /// The first outage and its time. Later messages do not each wait for another timeout.
    outage: Option<(TransportError, Instant)>,
}

impl<'a> SendBatch<'a> {
    pub(crate) fn new(producer: &'a Producer) -> Self {
        Self {
            producer,
            in_flight: VecDeque::new(),
            outcomes: Vec::new(),
            span: None,
            outage: None,
        }
    }

    /// Starts the send of `message`, or records its refusal as its outcome.
    pub(crate) async fn push(&mut self, message: Result<Outgoing, SendError>) {
        if self.in_flight.len() >= MAX_IN_FLIGHT {
            self.confirm_oldest().await;
        }
        let started = match message {
            Ok(message) => self.start_send(message).await,
            Err(refusal) => Err(refusal),
        };
        self.in_flight.push_back(started);
    }

    pub(crate) async fn finish(mut self) -> Result<Vec<MessageId>, BatchError> {
        while !self.in_flight.is_empty() {
            self.confirm_oldest().await;
        }
        if let Some(span) = &self.span {
            span.record("messaging.batch.message_count", self.outcomes.len());
        }
        if self.outcomes.iter().any(Result::is_err) {
            return Err(BatchError { outcomes: self.outcomes });
        }
        Ok(self.outcomes.into_iter().flatten().collect())
    }

    async fn start_send(
        &mut self,
        message: Outgoing,
    ) -> Result<(Outgoing, Confirmation), SendError> {
        let create_span = || spans::start_batch_send(self.producer.capabilities(), &message.route);
        let span = self.span.get_or_insert_with(create_span);
        if self.outcomes.len() + self.in_flight.len() < MAX_SPAN_LINKS {
            link_to_origin(span, &message.envelope);
        }
        if let Some((outage, _)) = &self.outage {
            let cause = format!("an earlier message of its batch failed: {outage}");
            return Err(SendError::new(&message, &TransportError::unavailable(cause)));
        }
        match self.producer.start(&message).await {
            Ok(confirmation) => Ok((message, confirmation)),
            Err(error) => Err(self.record_failure(&message, error)),
        }
    }

    async fn confirm_oldest(&mut self) {
        let outcome = match self.in_flight.pop_front() {
            None => return,
            Some(Err(error)) => Err(error),
            Some(Ok((message, confirmation))) => {
                let outage_duration = self.outage.as_ref().map(|(_, since)| since.elapsed());
                let timeout =
                    self.producer.send_timeout.saturating_sub(outage_duration.unwrap_or_default());
                match self.producer.confirm(&message, confirmation, timeout).await {
                    Ok(_) => Ok(message.id()),
                    Err(error) => Err(self.record_failure(&message, error)),
                }
            }
        };
        self.outcomes.push(outcome);
    }

    fn record_failure(&mut self, message: &Outgoing, error: TransportError) -> SendError {
        self.span.iter().for_each(|span| spans::record_send_error(span, &error));
        let send_error = SendError::new(message, &error);
        if error.is_outage() {
            self.outage.get_or_insert_with(|| (error, Instant::now()));
        }
        send_error
    }
}
