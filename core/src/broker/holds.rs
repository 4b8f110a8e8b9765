//! Suspends the publishes to a topic while they would be lost, or duplicated without limit.

use std::{collections::HashMap, time::Duration};

use humantime::format_duration;
use parking_lot::RwLock;
use tokio::{sync::watch, time::Instant};

use crate::{
    error::{ErrorKind, TransportError},
    message::Name,
    transport::{Outgoing, Route, SendOutcome, TopicState, Topology},
};

/// The time within which every running subscriber restores a deleted subscription. A hold always
/// lasts this long, since a publisher cannot tell when the last subscriber has finished.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(10);

/// Each resend to a full subscriber duplicates the message for the other subscribers. This delay
/// allows 8 resends in 30 seconds.
const MIN_BACKPRESSURE_DELAY: Duration = Duration::from_secs(4);
const MAX_BACKPRESSURE_DELAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct PublishHolds {
    entries: RwLock<HashMap<Route, Entry>>,
    lost_topics: watch::Sender<()>,
}

#[derive(Default)]
struct Entry {
    state: TopicState,
    /// Whether the bus declares a subscriber, so that a publish which reaches nobody is always a loss.
    has_declared_subscriber: bool,
    hold: Option<Hold>,
}

struct Hold {
    ends_at: Instant,
    /// Set if a full subscriber caused it. The next such hold is twice as long.
    backpressure_delay: Option<Duration>,
    error: TransportError,
}

impl Hold {
    fn for_restore(error: TransportError) -> Self {
        Self { ends_at: Instant::now() + RESTORE_TIMEOUT, backpressure_delay: None, error }
    }
}

impl Entry {
    fn active_hold(&self) -> Option<&Hold> {
        self.hold.as_ref().filter(|hold| hold.ends_at > Instant::now())
    }
}

impl PublishHolds {
    /// Records the topics and subscriptions that the bus has provisioned.
    pub(crate) fn record_topology(&self, topology: &Topology) {
        let subscribed = topology.endpoints.iter().flat_map(|endpoint| &endpoint.topics);
        let subscribed = subscribed.map(|topic| (topic, TopicState::Subscribed));
        let existing = topology.topics.iter().map(|topic| (topic, TopicState::Exists));
        let mut entries = self.entries.write();
        for (topic, state) in existing.chain(subscribed) {
            let entry = entries.entry(Route::Topic(topic.clone())).or_default();
            if entry.active_hold().is_none() {
                entry.state = entry.state.max(state);
            }
        }
    }

    /// From now on, every publish to `topic` that reaches no subscriber fails and starts a hold.
    pub(crate) fn declare_subscriber(&self, topic: &Name) {
        let mut entries = self.entries.write();
        let entry = entries.entry(Route::Topic(topic.clone())).or_default();
        (entry.state, entry.has_declared_subscriber) = (TopicState::Subscribed, true);
    }

    /// Changes when a publish finds its topic or its last subscriber gone.
    pub(crate) fn watch_lost_topics(&self) -> watch::Receiver<()> {
        self.lost_topics.subscribe()
    }

    /// The remaining time and the cause of the hold on `route`, if it has one.
    pub(crate) fn find_hold(&self, route: &Route) -> Option<(Duration, TransportError)> {
        if !can_be_held(route) {
            return None;
        }
        let entries = self.entries.read();
        let hold = entries.get(route)?.active_hold()?;
        Some((hold.ends_at - Instant::now(), hold.error.clone()))
    }

    /// Whether `route` is held because its topic or its last subscription was deleted.
    pub(crate) fn is_held_for_restore(&self, route: &Route) -> bool {
        let entries = self.entries.read();
        let hold = entries.get(route).and_then(Entry::active_hold);
        hold.is_some_and(|hold| hold.backpressure_delay.is_none())
    }

    /// Fails while `route` is held. Otherwise it returns the state in which a publish starts, or
    /// `None` if `route` is not that of a publish.
    pub(crate) fn admit(&self, route: &Route) -> Result<Option<TopicState>, TransportError> {
        if !can_be_held(route) {
            return Ok(None);
        }
        let entries = self.entries.read();
        let Some(entry) = entries.get(route) else { return Ok(Some(TopicState::Unseen)) };
        entry.active_hold().map_or(Ok(Some(entry.state)), |hold| Err(hold.error.clone()))
    }

    /// Records the outcome of a publish that started in `initial_state`. If that finds its topic or its
    /// last subscriber gone, the outcome becomes `Unavailable`.
    pub(crate) fn record_outcome(
        &self,
        message: &Outgoing,
        initial_state: TopicState,
        outcome: Result<SendOutcome, TransportError>,
    ) -> Result<SendOutcome, TransportError> {
        let route = &message.route;
        let is_topic = matches!(route, Route::Topic(_));
        match &outcome {
            Err(error) if error.is_backpressure() => self.hold_for_backpressure(route, error),
            Err(error) if is_topic && error.kind() == ErrorKind::Missing => {
                return Err(self.hold_for_restore(route, TopicState::Exists));
            }
            Ok(SendOutcome::NoSubscriber) if initial_state == TopicState::Subscribed => {
                return Err(self.hold_for_restore(route, TopicState::Subscribed));
            }
            // A broker finds the subscribers of a delayed publish only when that is due.
            Ok(SendOutcome::Stored)
                if is_topic
                    && message.delay.is_none()
                    && initial_state != TopicState::Subscribed =>
            {
                self.entries.write().entry(route.clone()).or_default().state =
                    TopicState::Subscribed;
            }
            _ => {}
        }
        outcome
    }

    /// Holds `route` for another [`RESTORE_TIMEOUT`], because a subscription is not restored yet.
    pub(crate) fn extend_hold(&self, route: &Route, error: TransportError) {
        let hold = Hold::for_restore(error);
        self.entries.write().entry(route.clone()).or_default().hold = Some(hold);
    }

    /// Starts a hold, unless an earlier publish has already found that the topic is no longer in
    /// `lost_state`.
    fn hold_for_restore(&self, route: &Route, lost_state: TopicState) -> TransportError {
        let error = TransportError::unavailable(format!(
            "{route} or its last subscription was deleted; publishes wait {} for running subscribers \
             to restore it",
            format_duration(RESTORE_TIMEOUT)
        ));
        let mut entries = self.entries.write();
        let entry = entries.entry(route.clone()).or_default();
        if entry.state >= lost_state {
            if !entry.has_declared_subscriber {
                entry.state = TopicState::Unseen;
            }
            entry.hold = Some(Hold::for_restore(error.clone()));
            self.lost_topics.send_replace(());
        }
        error
    }

    fn hold_for_backpressure(&self, route: &Route, cause: &TransportError) {
        let (mut entries, now) = (self.entries.write(), Instant::now());
        let is_recent = |hold: &Hold| now < hold.ends_at + MIN_BACKPRESSURE_DELAY;
        if entries.get(route).is_some_and(|entry| entry.active_hold().is_some()) {
            return;
        }
        // An exchange has an entry for each routing key, so old ones must not accumulate.
        entries.retain(|route, entry| {
            matches!(route, Route::Topic(_)) || entry.hold.as_ref().is_some_and(is_recent)
        });
        let entry = entries.entry(route.clone()).or_default();
        let last_delay =
            entry.hold.take().filter(is_recent).and_then(|hold| hold.backpressure_delay);
        let delay = last_delay
            .map_or(MIN_BACKPRESSURE_DELAY, |delay| (2 * delay).min(MAX_BACKPRESSURE_DELAY));
        let error = TransportError::unavailable(format!(
            "{cause}; publishes to {route} wait {} before the next try",
            format_duration(delay)
        ));
        entry.hold = Some(Hold { ends_at: now + delay, backpressure_delay: Some(delay), error });
    }
}

fn can_be_held(route: &Route) -> bool {
    matches!(route, Route::Topic(_) | Route::Exchange(_))
}
