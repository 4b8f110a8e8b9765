//! Sends parked messages back to their endpoint.

use std::{borrow::Cow, collections::VecDeque, fmt, num::NonZeroU32, time::Duration};

use bytes::Bytes;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    message::ParkedMessage,
    scan::{FilteredScan, lock_lost_error},
};
use crate::{
    claim_check::reference,
    error::TransportError,
    message::{header_names, trim_headers},
    send::Producer,
    transport::{Confirmation, Delivery, Outgoing, Route},
};

/// The maximum number of unconfirmed copies of a replay.
const MAX_IN_FLIGHT: usize = 256;

/// How far a rate-limited replay may fall behind and still catch up. At a high rate, the timer's
/// resolution is coarser than the interval between messages.
const MAX_CATCH_UP: Duration = Duration::from_millis(10);

/// Headers that describe the encoding of the original body, and do not apply to a replacement.
const BODY_FORMAT_HEADERS: [&str; 2] =
    [header_names::AMQP_BODY, header_names::AMQP_CONTENT_ENCODING];

/// Which handlers a replayed message goes to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Replay {
    /// The pending handlers, which have not yet succeeded on it.
    #[default]
    Pending,
    /// Every handler of its type, including those that had succeeded.
    AllHandlers,
}

/// The options of a replay.
#[derive(Clone, Default)]
#[must_use]
pub struct ReplayOptions {
    handlers: Replay,
    rate: Option<NonZeroU32>,
    body: Option<(Cow<'static, str>, Bytes)>,
}

impl ReplayOptions {
    /// No options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Selects the handlers that receive the messages.
    pub fn handlers(mut self, handlers: Replay) -> Self {
        self.handlers = handlers;
        self
    }

    /// Sends no more than this many messages a second.
    pub fn rate(mut self, per_second: NonZeroU32) -> Self {
        self.rate = Some(per_second);
        self
    }

    /// Replaces the body. Only the oldest message that matches is replayed.
    pub fn body(
        mut self,
        content_type: impl Into<Cow<'static, str>>,
        body: impl Into<Bytes>,
    ) -> Self {
        self.body = Some((content_type.into(), body.into()));
        self
    }

    pub(super) fn replacement_body_len(&self) -> Option<usize> {
        self.body.as_ref().map(|(_, body)| body.len())
    }
}

impl fmt::Debug for ReplayOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplayOptions")
            .field("handlers", &self.handlers)
            .field("rate", &self.rate)
            .field("body_bytes", &self.replacement_body_len())
            .finish()
    }
}

pub(super) struct Replayer<'a, 'p> {
    producer: &'a Producer,
    scan: &'a mut FilteredScan<'p>,
    options: &'a ReplayOptions,
    in_flight: VecDeque<(Confirmation, Outgoing, Delivery)>,
}

impl<'a, 'p> Replayer<'a, 'p> {
    pub(super) fn new(
        producer: &'a Producer,
        scan: &'a mut FilteredScan<'p>,
        options: &'a ReplayOptions,
    ) -> Self {
        Self { producer, scan, options, in_flight: VecDeque::new() }
    }

    pub(super) async fn run(mut self, route: &Route) -> Result<(), TransportError> {
        let interval = self.options.rate.map(|rate| Duration::from_secs(1) / rate.get());
        let mut due_at = Instant::now();
        while let Some((message, original)) = self.scan.next().await? {
            if let Some(interval) = interval {
                self.remove_confirmed_until(due_at).await?;
                due_at = (due_at + MAX_CATCH_UP).max(Instant::now()) + interval - MAX_CATCH_UP;
            }
            // If the original can no longer be removed, its copy would be a duplicate.
            if !original.is_held() {
                return Err(lock_lost_error());
            }
            let copy = self.build_copy(&message, route);
            if self.options.body.is_some() {
                // A new body may need the claim check.
                self.producer.send_copy(&copy).await.map_err(|error| replay_error(&copy, error))?;
                return self.scan.remove(original);
            }
            match self.producer.start(&copy).await {
                Ok(confirmation) => self.in_flight.push_back((confirmation, copy, original)),
                Err(error) => {
                    return self.remove_confirmed(0).await.and(Err(replay_error(&copy, error)));
                }
            }
            self.remove_confirmed(MAX_IN_FLIGHT).await?;
        }
        self.remove_confirmed(0).await
    }

    fn build_copy(&self, message: &ParkedMessage, route: &Route) -> Outgoing {
        let mut copy = message.envelope().clone();
        let pending =
            (self.options.handlers == Replay::AllHandlers).then_some(header_names::PENDING);
        let counters = [
            header_names::REDELIVERIES,
            header_names::DEFERRALS,
            header_names::DUE,
            header_names::EXPIRES,
            header_names::READY_AT,
        ];
        for header in header_names::PARKING.into_iter().chain(counters).chain(pending) {
            copy.headers.remove(header);
        }
        if let Some((content_type, body)) = self.options.body.clone() {
            if self.producer.claim_check.is_reference(&copy) {
                copy = reference::resolve(&copy, Bytes::new());
            }
            (copy.content_type, copy.body) = (Some(content_type), body);
            copy.headers.retain(|name, _| !BODY_FORMAT_HEADERS.contains(&name.as_str()));
        }
        // A broker that parks a message by itself adds headers, whatever its own limit.
        trim_headers(&mut copy, self.producer.capabilities().limits.header_bytes);
        Outgoing { is_copy: true, ..Outgoing::new(route.clone(), copy) }
    }

    /// Waits until `due_at`, and meanwhile removes the originals of confirmed copies, so that
    /// killing a slow replay leaves few duplicates.
    async fn remove_confirmed_until(&mut self, due_at: Instant) -> Result<(), TransportError> {
        if Instant::now() >= due_at {
            return Ok(());
        }
        while let Some((confirmation, ..)) = self.in_flight.front_mut()
            && let Ok(result) = timeout_at(due_at, confirmation).await
            && let Some((_, copy, original)) = self.in_flight.pop_front()
        {
            result.map_err(|error| replay_error(&copy, error))?;
            self.scan.remove(original)?;
        }
        self.scan.flush().await?;
        sleep_until(due_at).await;
        Ok(())
    }

    async fn remove_confirmed(&mut self, max_remaining: usize) -> Result<(), TransportError> {
        while self.in_flight.len() > max_remaining
            && let Some((confirmation, copy, original)) = self.in_flight.pop_front()
        {
            let confirmed =
                self.producer.confirm(&copy, confirmation, self.producer.send_timeout).await;
            confirmed.map_err(|error| replay_error(&copy, error))?;
            self.scan.remove(original)?;
        }
        Ok(())
    }
}

fn replay_error(copy: &Outgoing, error: TransportError) -> TransportError {
    let text = format!("cannot replay message {:?}, which stays parked: {error}", copy.id());
    TransportError::new(error.kind(), text)
}
