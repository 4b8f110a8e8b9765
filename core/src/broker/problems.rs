//! The destinations to which sends currently fail, for health and the log.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{error::TransportError, transport::Route};

/// How long a problem is listed after its last failure, unless a send succeeds first.
const RETENTION: Duration = Duration::from_secs(60);
/// Replaces [`RETENTION`] once a send has succeeded. It exceeds the default `send_timeout`.
const INTERMITTENT_RETENTION: Duration = Duration::from_secs(20);
const MAX_PROBLEMS: usize = 100;

#[derive(Default)]
pub(crate) struct DestinationProblems {
    /// Lets a successful send skip the lock.
    has_problems: AtomicBool,
    problems: Mutex<HashMap<Route, Problem>>,
}

struct Problem {
    cause: String,
    failed_at: Instant,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Failing,
    /// A send has succeeded since the last failure. It is not listed.
    Recovered,
    /// Sends have failed again after a success, as when one partition of a topic is down.
    Intermittent,
}

impl Problem {
    fn is_current(&self) -> bool {
        let retention =
            if self.state == State::Failing { RETENTION } else { INTERMITTENT_RETENTION };
        self.failed_at.elapsed() < retention
    }
}

impl DestinationProblems {
    /// Records an outage or a denied access. Any other refusal concerns only one message, and a
    /// failed reply to a requester that has exited needs no operator.
    pub(crate) fn record_failure(&self, route: &Route, error: &TransportError) {
        if !(error.is_outage() || error.is_access_denied()) || matches!(route, Route::Reply(_)) {
            return;
        }
        let mut problems = self.problems.lock();
        problems.retain(|_, problem| problem.is_current());
        let last_state = problems.get(route).map(|problem| problem.state);
        let state = match last_state {
            None if problems.len() >= MAX_PROBLEMS => return,
            None | Some(State::Failing) => State::Failing,
            Some(State::Recovered | State::Intermittent) => State::Intermittent,
        };
        let cause = error.to_string();
        if last_state != Some(state) {
            tracing::warn!(destination = ?route.to_string(), ?cause, "sends to a destination fail");
        }
        problems.insert(route.clone(), Problem { cause, failed_at: Instant::now(), state });
        self.has_problems.store(true, Ordering::Relaxed);
    }

    pub(crate) fn record_success(&self, route: &Route) {
        if !self.has_problems.load(Ordering::Relaxed) {
            return;
        }
        let mut problems = self.problems.lock();
        if let Some(problem) =
            problems.get_mut(route).filter(|problem| problem.state == State::Failing)
        {
            problem.state = State::Recovered;
            tracing::info!(destination = ?route.to_string(), "sends to a destination succeed again");
        }
        problems.retain(|_, problem| problem.is_current());
        self.has_problems.store(!problems.is_empty(), Ordering::Relaxed);
    }

    pub(crate) fn list(&self) -> Vec<String> {
        let problems = self.problems.lock();
        let is_listed =
            |problem: &Problem| problem.is_current() && problem.state != State::Recovered;
        let listed = problems.iter().filter(|(_, problem)| is_listed(problem));
        let mut texts: Vec<_> =
            listed.map(|(route, problem)| format!("{route}: {}", problem.cause)).collect();
        texts.sort();
        texts
    }
}
