//! The events of a bus under test, in order.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use humantime::format_duration;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{
    error::TransportError,
    message::{Envelope, MessageId, MessageTypeInfo, RedactFn, header_names, truncate_text},
    observe::{AttemptEvent, Observer},
    transport::{Outgoing, QueueKind, Route},
};

/// A failed assertion shows at most this many of the latest events.
const MAX_SHOWN_EVENTS: usize = 100;
const MAX_SHOWN_BODY_BYTES: usize = 160;

pub(crate) struct EventLog {
    pub(super) started_at: Instant,
    pub(super) events: Mutex<Vec<Event>>,
    /// The due time and the cancellation token of each delayed message on the broker.
    timers: Mutex<BTreeSet<(Instant, Option<u64>)>>,
    /// The indices of the `Staged` events whose rows are still in the outbox.
    scheduled_rows: Mutex<HashMap<RowKey, Vec<usize>>>,
    pub(super) event_added: Notify,
    /// The redaction function of each type that has `not_logged` fields.
    redactors: Mutex<HashMap<String, RedactFn>>,
}

/// A message's id and destination.
type RowKey = (MessageId, String);

#[derive(Clone)]
pub(super) struct Event {
    pub(super) occurred_at: Instant,
    pub(super) envelope: Arc<Envelope>,
    pub(super) kind: EventKind,
}

#[derive(Clone)]
pub(super) enum EventKind {
    /// One invocation of a handler, with its error if it failed.
    Attempt { endpoint: String, handler: String, message_type: String, error: Option<String> },
    /// The broker accepted the message.
    Accepted { route: Route, delay: Option<Duration>, is_copy: bool, token: Option<u64> },
    /// The message was written to the outbox with a delay. It is pending until it is sent or
    /// cancelled.
    Staged { route: Route, delay: Duration, is_pending: bool },
    /// The broker refused the message.
    Refused { route: Route, error: String },
    /// The message was scheduled, and then cancelled.
    Cancelled { route: Route },
}

impl EventLog {
    pub(super) fn new() -> Self {
        let (events, timers, scheduled_rows, event_added, redactors) = Default::default();
        Self { started_at: Instant::now(), events, timers, scheduled_rows, event_added, redactors }
    }

    fn format_body(&self, event: &Event) -> String {
        let body = match self.redactors.lock().get(event.message_type()) {
            Some(redact) => {
                redact(&event.envelope).map_or(b"(unreadable)".into(), |(body, _)| body)
            }
            None => event.envelope.body.to_vec(),
        };
        truncate_text(&String::from_utf8_lossy(&body), MAX_SHOWN_BODY_BYTES).into()
    }

    pub(super) fn len(&self) -> usize {
        self.events.lock().len()
    }

    /// Makes the pending `Staged` events match `messages`, which are all the store's scheduled rows.
    pub(super) fn set_scheduled_rows(&self, messages: &[Outgoing]) {
        let mut current = self.scheduled_rows.lock();
        let mut previous = std::mem::take(&mut *current);
        for message in messages {
            let key = row_key(message);
            let index = previous.get_mut(&key).and_then(Vec::pop);
            let index = index.unwrap_or_else(|| self.add_staged_event(message));
            current.entry(key).or_default().push(index);
        }
        previous.into_values().flatten().for_each(|index| self.clear_pending(index));
    }

    /// Returns the index of the event.
    fn add_staged_event(&self, message: &Outgoing) -> usize {
        let (route, delay) = (message.route.clone(), message.delay.unwrap_or_default());
        self.add_event(&message.envelope, EventKind::Staged { route, delay, is_pending: true })
    }

    fn remove_scheduled_row(&self, message: &Outgoing) {
        let mut scheduled_rows = self.scheduled_rows.lock();
        if !scheduled_rows.is_empty()
            && let Some(index) = scheduled_rows.get_mut(&row_key(message)).and_then(Vec::pop)
        {
            self.clear_pending(index);
        }
    }

    fn clear_pending(&self, index: usize) {
        if let EventKind::Staged { is_pending, .. } = &mut self.events.lock()[index].kind {
            *is_pending = false;
        }
    }

    pub(super) fn record_accepted(&self, message: &Outgoing, token: Option<u64>) {
        let Outgoing { ref route, delay, is_copy, .. } = *message;
        self.remove_scheduled_row(message);
        self.timers.lock().extend(delay.map(|delay| (Instant::now() + delay, token)));
        self.add_event(
            &message.envelope,
            EventKind::Accepted { route: route.clone(), delay, is_copy, token },
        );
    }

    pub(super) fn record_refused(&self, message: &Outgoing, error: &TransportError) {
        self.remove_scheduled_row(message);
        let kind = EventKind::Refused { route: message.route.clone(), error: error.to_string() };
        self.add_event(&message.envelope, kind);
    }

    pub(super) fn record_cancelled(&self, cancelled_token: u64) {
        self.timers.lock().retain(|(_, token)| *token != Some(cancelled_token));
        for event in self.events.lock().iter_mut().filter(|event| event.is_scheduled()) {
            if let EventKind::Accepted { route, token, .. } = &event.kind
                && *token == Some(cancelled_token)
            {
                event.kind = EventKind::Cancelled { route: route.clone() };
            }
        }
    }

    /// When the next delayed message or redelivery is due.
    pub(super) fn next_due(&self) -> Option<Instant> {
        let (mut timers, now) = (self.timers.lock(), Instant::now());
        while timers.first().is_some_and(|(due, _)| *due <= now) {
            timers.pop_first();
        }
        timers.first().map(|(due, _)| *due)
    }

    #[track_caller]
    pub(super) fn fail(&self, message: &str) -> ! {
        panic!("{message}\n\n{self}")
    }

    /// Returns the index of the event.
    fn add_event(&self, envelope: &Arc<Envelope>, kind: EventKind) -> usize {
        let mut events = self.events.lock();
        events.push(Event { occurred_at: Instant::now(), envelope: Arc::clone(envelope), kind });
        self.event_added.notify_waiters();
        events.len() - 1
    }
}

impl Observer for EventLog {
    fn on_sensitive_type(&self, type_info: &MessageTypeInfo) {
        let names = type_info.former_names.iter().chain([&type_info.name]);
        self.redactors
            .lock()
            .extend(names.filter_map(|name| Some((name.to_string(), type_info.redact?))));
    }

    fn on_attempt(&self, attempt: &AttemptEvent<'_>) {
        let event = EventKind::Attempt {
            endpoint: attempt.endpoint.to_string(),
            handler: attempt.handler.to_owned(),
            message_type: attempt.message_type.to_owned(),
            error: attempt.errors.map(|errors| errors.join(": ")),
        };
        self.add_event(attempt.envelope, event);
    }

    /// A message without a delay is logged when the relay sends it.
    fn on_outbox_commit(&self, messages: &[Outgoing]) {
        for message in messages.iter().filter(|message| message.delay.is_some()) {
            let index = self.add_staged_event(message);
            self.scheduled_rows.lock().entry(row_key(message)).or_default().push(index);
        }
    }
}

fn row_key(message: &Outgoing) -> RowKey {
    (message.id(), message.route.to_string())
}

impl Event {
    fn message_type(&self) -> &str {
        match &self.kind {
            EventKind::Attempt { message_type, .. } => message_type,
            _ => self.envelope.message_type.as_deref().unwrap_or("(no type)"),
        }
    }

    /// Whether the application delayed the message, and it is not yet due.
    pub(super) fn is_scheduled(&self) -> bool {
        match self.kind {
            EventKind::Accepted { delay: Some(delay), is_copy: false, .. } => {
                self.occurred_at.elapsed() < delay
            }
            EventKind::Staged { is_pending, .. } => is_pending,
            _ => false,
        }
    }
}

impl fmt::Display for EventLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let events = self.events.lock();
        if events.is_empty() {
            return f.write_str("Nothing has happened.");
        }
        let omitted_count = events.len().saturating_sub(MAX_SHOWN_EVENTS);
        f.write_str("What happened:")?;
        if omitted_count > 0 {
            write!(f, "\n  ({omitted_count} earlier events)")?;
        }
        events[omitted_count..].iter().try_for_each(|event| {
            let seconds = (event.occurred_at - self.started_at).as_secs_f64();
            write!(
                f,
                "\n{seconds:>11.3}s  {} {} {event}",
                event.message_type(),
                self.format_body(event)
            )
        })
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { envelope, kind, .. } = self;
        match kind {
            EventKind::Attempt { endpoint, handler, error, .. } => match error {
                None => write!(f, "was handled by `{handler}` on `{endpoint}`"),
                Some(error) => write!(f, "failed in `{handler}` on `{endpoint}`: {error}"),
            },
            EventKind::Accepted {
                route: route @ Route::Endpoint(_, QueueKind::Error | QueueKind::Skipped),
                ..
            } => {
                write!(
                    f,
                    "was parked in {route}: {}",
                    envelope.header(header_names::ERROR).unwrap_or_default()
                )
            }
            EventKind::Accepted { route, delay, is_copy: true, .. } => {
                write!(f, "goes back to {route} in {}", format_duration(delay.unwrap_or_default()))
            }
            EventKind::Accepted { route, delay: Some(delay), .. }
            | EventKind::Staged { route, delay, .. } => {
                write!(f, "was scheduled for {route} in {}", format_duration(*delay))
            }
            EventKind::Accepted { route, .. } => write!(f, "went to {route}"),
            EventKind::Refused { route, error } => write!(f, "was refused for {route}: {error}"),
            EventKind::Cancelled { route } => {
                write!(f, "was scheduled for {route}, and later cancelled")
            }
        }
    }
}
