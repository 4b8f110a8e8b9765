//! Decides a delivery's settlement from the results of its handlers. Nothing here waits or sends.

use std::time::Duration;

use crate::{
    execute::HandlerResult,
    flow::HealthSignal,
    handler::ErasedHandler,
    message::{Failure, Reason},
    policy::MAX_DELAY,
    transport::QueueKind,
};

/// The results of all the handlers of one delivery.
#[derive(Default)]
pub(crate) struct Outcome<'a> {
    is_any_done: bool,
    is_any_duplicate: bool,
    /// Whether a failure was exempted, in which case a copy lets another message be the next probe.
    has_exemption: bool,
    unfinished: Vec<(&'a ErasedHandler, HandlerResult)>,
}

/// What the broker is told about one delivery.
pub(crate) enum Settlement {
    Complete,
    /// Complete it, although no handler ran.
    Ignore,
    /// Return it to its queue unchanged.
    Release,
    /// Delay a copy for this remaining time.
    NotYetDue(Duration),
    /// Delay a copy, because this process lacks its type or handler. `deferral_count` includes this one.
    Defer {
        delay: Duration,
        deferral_count: u32,
    },
    /// Park it in this queue, for a cause that is no handler's.
    Reject(QueueKind, Reason, String),
    /// Redeliver a copy for some handlers, and park a copy for the others.
    Failed {
        redelivery: Option<RedeliveryPlan>,
        parked: Vec<Failure>,
    },
}

#[derive(Default)]
pub(crate) struct RedeliveryPlan {
    pub(super) handlers: Vec<String>,
    pub(super) delay: Duration,
    /// The count that the copy carries.
    pub(super) redelivery_count: u32,
    /// Whether the inbox had a handler as running elsewhere.
    pub(super) is_any_busy: bool,
    pub(super) failures: Vec<Failure>,
}

impl Settlement {
    /// What went wrong, if that is the message's fault.
    pub(crate) fn reason(&self) -> Option<Reason> {
        match self {
            Self::Reject(_, reason, _) => Some(*reason),
            Self::Failed { redelivery, parked } => {
                let redelivered = redelivery.iter().flat_map(|plan| &plan.failures);
                parked.iter().chain(redelivered).next().map(|failure| failure.reason)
            }
            _ => None,
        }
    }
}

impl<'a> Outcome<'a> {
    pub(crate) fn record(&mut self, handler: &'a ErasedHandler, result: HandlerResult) {
        match result {
            HandlerResult::Done => self.is_any_done = true,
            HandlerResult::Duplicate => self.is_any_duplicate = true,
            result => self.unfinished.push((handler, result)),
        }
    }

    /// Whether every handler had already finished this message.
    pub(crate) fn is_duplicate(&self) -> bool {
        self.is_any_duplicate && !self.is_any_done && self.unfinished.is_empty()
    }

    pub(crate) fn health_signal(&self) -> HealthSignal {
        let to_signal = |(_, result): &(_, HandlerResult)| match result {
            HandlerResult::Failed(Failure { reason: Reason::Exhausted, .. }) => {
                HealthSignal::TransientFailure
            }
            HandlerResult::Failed(Failure { reason: Reason::Permanent, .. }) => {
                HealthSignal::PermanentFailure
            }
            _ => HealthSignal::Inconclusive,
        };
        self.unfinished.iter().map(to_signal).max().unwrap_or(HealthSignal::Success)
    }

    /// Turns the transient failures that would be parked into interruptions, if there are any and
    /// `try_acquire_exemption` succeeds.
    pub(crate) fn exempt_failures(
        &mut self,
        redelivery_count: u32,
        try_acquire_exemption: impl Fn() -> bool,
    ) {
        for (handler, result) in &mut self.unfinished {
            if let HandlerResult::Failed(failure) = result
                && failure.reason == Reason::Exhausted
                && handler.policy.redelivery.next_delay(redelivery_count).is_none()
            {
                if !self.has_exemption && !try_acquire_exemption() {
                    return;
                }
                self.has_exemption = true;
                *result = HandlerResult::Interrupted {
                    attempts: failure.attempts,
                    cause: failure.to_string(),
                };
            }
        }
    }

    /// `redelivery_count` is how many redeliveries the message has had.
    pub(crate) fn decide_settlement(self, redelivery_count: u32, is_ordered: bool) -> Settlement {
        if self.unfinished.is_empty() {
            return Settlement::Complete;
        }
        let mut plan = RedeliveryPlan {
            redelivery_count: redelivery_count.saturating_add(1),
            ..RedeliveryPlan::default()
        };
        let mut parked = Vec::new();
        for (handler, result) in self.unfinished {
            match (result, handler.policy.redelivery.next_delay(redelivery_count)) {
                (HandlerResult::Failed(failure), Some(delay))
                    if failure.reason == Reason::Exhausted =>
                {
                    // The handlers share one copy, which must not be early for any of them.
                    plan.delay = plan.delay.max(delay);
                    plan.handlers.push(handler.name.clone());
                    plan.failures.push(failure);
                }
                (HandlerResult::Failed(failure), _) => parked.push(failure),
                // A copy would lose its position in its key's order, so finished siblings run again.
                _ if is_ordered => return Settlement::Release,
                (result, _) => {
                    if let HandlerResult::Busy(delay) = result {
                        plan.delay = plan.delay.max(delay.min(MAX_DELAY));
                        plan.is_any_busy = true;
                    }
                    plan.redelivery_count = redelivery_count;
                    plan.handlers.push(handler.name.clone());
                }
            }
        }
        let is_only_interrupted =
            parked.is_empty() && plan.failures.is_empty() && !plan.is_any_busy;
        if is_only_interrupted && !self.is_any_done && !self.has_exemption {
            return Settlement::Release;
        }
        Settlement::Failed {
            redelivery: Some(plan).filter(|plan| !plan.handlers.is_empty()),
            parked,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, sync::Arc};

    use super::*;
    use crate::{Context, Handler, Json, Message, Redelivery};

    const SECOND: Duration = Duration::from_secs(1);

    #[derive(serde::Serialize, serde::Deserialize)]
    struct Order;

    impl Message for Order {
        const NAME: &'static str = "order";
        type Codec = Json;
    }

    /// A handler with two redeliveries, each after `delay_seconds`.
    fn build_handler(name: &str, delay_seconds: u32) -> ErasedHandler {
        let handler = Handler::new(name, |_: Order, _: Context| async { Ok(()) });
        let redelivery = Redelivery::fixed(2, SECOND * delay_seconds);
        ErasedHandler::new(handler.redelivery(redelivery), Arc::new(()), &[])
    }

    fn fail(handler: &ErasedHandler, reason: Reason) -> (&ErasedHandler, HandlerResult) {
        let failure =
            Failure { handler: handler.name.clone(), reason, attempts: 1, errors: Vec::new() };
        (handler, HandlerResult::Failed(failure))
    }

    fn interrupt(handler: &ErasedHandler) -> (&ErasedHandler, HandlerResult) {
        (handler, HandlerResult::Interrupted { attempts: 0, cause: String::new() })
    }

    fn collect<const N: usize>(results: [(&ErasedHandler, HandlerResult); N]) -> Outcome<'_> {
        let mut outcome = Outcome::default();
        results.into_iter().for_each(|(handler, result)| outcome.record(handler, result));
        outcome
    }

    /// Summarizes the settlement, so that a test states all of it in one assertion.
    fn decide(outcome: Outcome<'_>, redelivery_count: u32, is_ordered: bool) -> String {
        match outcome.decide_settlement(redelivery_count, is_ordered) {
            Settlement::Complete => "complete".into(),
            Settlement::Release => "release".into(),
            Settlement::Failed { redelivery, parked } => {
                let redelivery = redelivery.map(|plan| {
                    let handlers = plan.handlers.join("+");
                    format!("redeliver {handlers} #{} in {:?}", plan.redelivery_count, plan.delay)
                });
                let parked = parked.iter().map(|failure| format!("park {}", failure.handler));
                redelivery.into_iter().chain(parked).collect::<Vec<_>>().join(", ")
            }
            _ => "a settlement that no handler causes".into(),
        }
    }

    #[test]
    fn a_delivery_is_completed_only_when_every_handler_is_done_or_a_duplicate() {
        let (a, b) = (build_handler("a", 1), build_handler("b", 1));
        let mixed = collect([(&a, HandlerResult::Done), (&b, HandlerResult::Duplicate)]);
        assert!(!mixed.is_duplicate());
        assert_eq!(decide(mixed, 0, false), "complete");
        assert!(collect([(&a, HandlerResult::Duplicate)]).is_duplicate());
        assert!(!collect([(&a, HandlerResult::Duplicate), interrupt(&b)]).is_duplicate());
    }

    #[test]
    fn transient_failures_share_one_copy_with_the_longest_delay_until_redeliveries_end() {
        let (a, b) = (build_handler("a", 5), build_handler("b", 1));
        let outcome = || collect([fail(&a, Reason::Exhausted), fail(&b, Reason::Exhausted)]);
        assert_eq!(decide(outcome(), 1, false), "redeliver a+b #2 in 5s");
        assert_eq!(decide(outcome(), 2, false), "park a, park b");
    }

    #[test]
    fn a_permanent_failure_is_parked_while_its_sibling_is_redelivered() {
        let (a, b) = (build_handler("a", 5), build_handler("b", 1));
        let outcome = collect([fail(&a, Reason::Permanent), fail(&b, Reason::Exhausted)]);
        assert_eq!(decide(outcome, 0, false), "redeliver b #1 in 1s, park a");
    }

    #[test]
    fn an_interruption_uses_no_redelivery_and_repeats_no_finished_sibling() {
        let (a, b) = (build_handler("a", 1), build_handler("b", 1));
        assert_eq!(decide(collect([interrupt(&a)]), 1, false), "release");
        let outcome = collect([(&a, HandlerResult::Done), interrupt(&b)]);
        assert_eq!(decide(outcome, 1, false), "redeliver b #1 in 0ns");
    }

    #[test]
    fn an_ordered_endpoint_releases_an_interrupted_delivery_instead_of_copying_it() {
        let (a, b) = (build_handler("a", 1), build_handler("b", 1));
        assert_eq!(decide(collect([(&a, HandlerResult::Done), interrupt(&b)]), 0, true), "release");
    }

    #[test]
    fn a_busy_handler_is_redelivered_after_the_lease_without_using_a_redelivery() {
        let a = build_handler("a", 1);
        let outcome = collect([(&a, HandlerResult::Busy(7 * SECOND))]);
        assert_eq!(decide(outcome, 2, false), "redeliver a #2 in 7s");
    }

    #[test]
    fn one_exemption_covers_every_transient_failure_that_would_be_parked() {
        let (a, b, request_count) = (build_handler("a", 1), build_handler("b", 1), Cell::new(0));
        let exempt = |redelivery_count, is_granted| {
            let mut outcome = collect([fail(&a, Reason::Exhausted), fail(&b, Reason::Exhausted)]);
            outcome.exempt_failures(redelivery_count, || {
                request_count.update(|count| count + 1);
                is_granted
            });
            (decide(outcome, redelivery_count, false), request_count.take())
        };
        assert_eq!(exempt(2, true), ("redeliver a+b #2 in 0ns".into(), 1));
        assert_eq!(exempt(2, false), ("park a, park b".into(), 1));
        assert_eq!(exempt(0, true), ("redeliver a+b #1 in 1s".into(), 0));
    }

    #[test]
    fn the_health_signal_is_that_of_the_most_severe_result() {
        let (a, b) = (build_handler("a", 1), build_handler("b", 1));
        assert!(collect([(&a, HandlerResult::Done)]).health_signal() == HealthSignal::Success);
        assert!(
            collect([fail(&a, Reason::Undecodable)]).health_signal() == HealthSignal::Inconclusive
        );
        let outcome = collect([fail(&a, Reason::Exhausted), fail(&b, Reason::Permanent)]);
        assert!(outcome.health_signal() == HealthSignal::TransientFailure);
    }
}
