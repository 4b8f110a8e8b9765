//! Queries of the event log, and assertions on their results.

use std::{fmt, sync::Arc};

use super::{
    event_log::{Event, EventKind, EventLog},
    harness::Harness,
};
use crate::{
    admin::ParkedMessage,
    message::{Message, type_name_of},
    transport::{QueueKind, Route},
};

/// The messages that match a query, in the order of their events. A failed assertion prints the
/// event log.
#[must_use = "this asserts nothing until `one`, `none` or `exactly` is called"]
pub struct Seen<'a, T> {
    event_log: &'a EventLog,
    /// The query, as a failed assertion describes it.
    description: String,
    found: Vec<(Event, T)>,
}

impl Harness {
    /// Each `M` that a handler has succeeded on, once for each handler.
    #[track_caller]
    pub fn handled<M: Message>(&self) -> Seen<'_, M> {
        self.find_messages("handled", |event| {
            matches!(event.kind, EventKind::Attempt { error: None, .. })
        })
    }

    /// Each `M` that a handler has failed on, once for each attempt.
    #[track_caller]
    pub fn failed<M: Message>(&self) -> Seen<'_, M> {
        self.find_messages("failed", |event| {
            matches!(event.kind, EventKind::Attempt { error: Some(_), .. })
        })
    }

    /// Each `M` that was published, by a handler or by the test, and is past any delay.
    #[track_caller]
    pub fn published<M: Message>(&self) -> Seen<'_, M> {
        self.find_messages("published", |event| {
            matches!(delivered_route(event), Some(Route::Topic(_) | Route::Exchange(_)))
        })
    }

    /// Each `M` that was sent to an endpoint, by a handler or by the test, and is past any delay.
    #[track_caller]
    pub fn sent<M: Message>(&self) -> Seen<'_, M> {
        self.find_messages("sent", |event| {
            matches!(delivered_route(event), Some(Route::Endpoint(_, QueueKind::Input)))
        })
    }

    /// Each `M` that was sent or published with a delay, and is not yet due.
    #[track_caller]
    pub fn scheduled<M: Message>(&self) -> Seen<'_, M> {
        self.find_messages("scheduled", Event::is_scheduled)
    }

    /// Each message that was put in an `_error` or a `_skipped`, even if it was replayed since.
    pub fn parked(&self) -> Seen<'_, ParkedMessage> {
        let parked = self.find_events(|event| {
            matches!(
                event_route(event),
                Some(Route::Endpoint(_, QueueKind::Error | QueueKind::Skipped))
            )
        });
        let to_entry = |event: Event| (event.clone(), ParkedMessage(Arc::clone(&event.envelope)));
        Seen {
            event_log: &self.event_log,
            description: "parked".into(),
            found: parked.map(to_entry).collect(),
        }
    }

    fn find_events(&self, predicate: impl Fn(&Event) -> bool) -> std::vec::IntoIter<Event> {
        let events = self.event_log.events.lock();
        Vec::from_iter(events.iter().filter(|event| predicate(event)).cloned()).into_iter()
    }

    #[track_caller]
    fn find_messages<M: Message>(
        &self,
        verb: &str,
        predicate: impl Fn(&Event) -> bool,
    ) -> Seen<'_, M> {
        let (name, mut found) = (type_name_of::<M>(), Vec::new());
        let has_type = |event: &Event| match &event.kind {
            EventKind::Attempt { message_type, .. } => *message_type == name,
            _ => event.envelope.message_type.as_ref() == Some(&name),
        };
        for event in self.find_events(|event| has_type(event) && predicate(event)) {
            match event.envelope.decode::<M::Codec, M>() {
                Ok(message) => found.push((event, message)),
                // The attempt failed because the body does not decode. `parked` lists the message.
                Err(_) if matches!(event.kind, EventKind::Attempt { error: Some(_), .. }) => {}
                Err(error) => self.event_log.fail(&format!("a `{name}` does not decode: {error}")),
            }
        }
        Seen { event_log: &self.event_log, description: format!("`{name}` {verb}"), found }
    }
}

fn event_route(event: &Event) -> Option<&Route> {
    match &event.kind {
        EventKind::Accepted { route, .. } | EventKind::Staged { route, .. } => Some(route),
        EventKind::Attempt { .. } | EventKind::Refused { .. } | EventKind::Cancelled { .. } => None,
    }
}

/// The route of a message that the application sent, once any delay has elapsed. `None` for a copy.
fn delivered_route(event: &Event) -> Option<&Route> {
    let is_original = matches!(event.kind, EventKind::Accepted { is_copy: false, .. });
    event_route(event).filter(|_| is_original && !event.is_scheduled())
}

impl<T> Seen<'_, T> {
    /// Only those for which `condition` returns `true`.
    pub fn matching(self, condition: impl Fn(&T) -> bool) -> Self {
        self.filter_by("that match".into(), |_, message| condition(message))
    }

    /// Only those of the handler called `name`.
    pub fn by(self, name: &str) -> Self {
        self.filter_by(
            format!("by `{name}`"),
            |event, _| matches!(&event.kind, EventKind::Attempt { handler, .. } if handler == name),
        )
    }

    /// Only those that were handled on, sent to or parked by the endpoint called `name`.
    pub fn on(self, name: &str) -> Self {
        self.filter_by(format!("on `{name}`"), |event, _| match (&event.kind, event_route(event)) {
            (EventKind::Attempt { endpoint, .. }, _) => endpoint == name,
            (_, route) => {
                matches!(route, Some(Route::Endpoint(endpoint, _)) if endpoint.as_str() == name)
            }
        })
    }

    /// Only those that were published to `exchange` with the routing key `key`.
    pub fn routed(self, exchange: &str, key: &str) -> Self {
        self.filter_by(format!("to {exchange:?} with the key {key:?}"), |event, _| {
            matches!(event_route(event), Some(Route::Exchange(route)) if route.exchange == exchange && route.key == key)
        })
    }

    /// Returns the messages, without asserting their number.
    pub fn all(self) -> Vec<T> {
        self.found.into_iter().map(|(_, message)| message).collect()
    }

    /// Asserts that there are `count` messages, and returns them.
    #[track_caller]
    pub fn exactly(self, count: usize) -> Vec<T> {
        let (description, found) = (&self.description, self.found.len());
        if found != count {
            self.event_log.fail(&format!("expected {count} {description}, but found {found}"));
        }
        self.all()
    }

    /// Asserts that there is exactly one message, and returns it.
    #[track_caller]
    pub fn one(self) -> T {
        self.exactly(1).remove(0)
    }

    /// Asserts that there is none.
    #[track_caller]
    pub fn none(self) {
        self.exactly(0);
    }

    fn filter_by(mut self, qualifier: String, predicate: impl Fn(&Event, &T) -> bool) -> Self {
        self.found.retain(|(event, message)| predicate(event, message));
        Self { description: format!("{} {qualifier}", self.description), ..self }
    }
}

impl<T> fmt::Debug for Seen<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.found.len(), self.description)
    }
}
