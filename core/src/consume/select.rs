//! Reads from an envelope whether it is due, and which handlers are pending for it.
//!
//! All of that is untrusted input. The body is decoded later, in each attempt, by the handler that knows
//! its type. An error here is the settlement to apply instead of running any handler.

use std::{borrow::Cow, sync::Arc, time::Duration};

use crate::{
    endpoint::EndpointConfig,
    message::{Envelope, Reason, header_names},
    policy::{MAX_DELAY, delay},
    settle::Settlement,
    transport::QueueKind,
};

/// How far the sender's clock may be ahead of this process's.
const MAX_CLOCK_SKEW: Duration = Duration::from_hours(24);

pub(super) struct HandlerSelection<'a> {
    /// Indices into the endpoint's handlers.
    pub(super) indices: Cow<'a, [usize]>,
    pub(super) redelivery_count: u32,
}

/// Returns the message as handlers receive it, and the handlers to run.
pub(super) fn select_handlers<'a, 'e>(
    config: &'a EndpointConfig,
    received: &'e Arc<Envelope>,
) -> Result<(Cow<'e, Arc<Envelope>>, HandlerSelection<'a>), Settlement> {
    check_due_and_expiry(received)?;
    let envelope = match config.translate(received) {
        Ok(None) => Cow::Borrowed(received),
        Ok(Some(translated)) => Cow::Owned(Arc::new(translated)),
        Err(cause) => return Err(Settlement::Reject(QueueKind::Error, Reason::Undecodable, cause)),
    };
    match find_pending_handlers(config, received, envelope.message_type.as_deref()) {
        Ok(selection) => Ok((envelope, selection)),
        Err(settlement) => Err(apply_grace_period(config, received, settlement)),
    }
}

/// Like [`select_handlers`], without running the translation hook or any other application code.
pub(super) fn select_handlers_untranslated<'a>(
    config: &'a EndpointConfig,
    received: &Envelope,
) -> Result<HandlerSelection<'a>, Settlement> {
    check_due_and_expiry(received)?;
    find_pending_handlers(config, received, received.message_type.as_deref())
}

pub(super) fn check_due_and_expiry(envelope: &Envelope) -> Result<(), Settlement> {
    match delay::time_until_due(envelope) {
        Some(remaining) if remaining > MAX_DELAY + MAX_CLOCK_SKEW => {
            let cause = format!("the header `{}` is over a year away", header_names::DUE);
            Err(Settlement::Reject(QueueKind::Error, Reason::Undecodable, cause))
        }
        Some(remaining) => Err(Settlement::NotYetDue(remaining)),
        None if envelope.has_expired() => {
            let cause = "the requester had stopped waiting before the request was handled".into();
            Err(Settlement::Reject(QueueKind::Skipped, Reason::Expired, cause))
        }
        None => Ok(()),
    }
}

fn find_pending_handlers<'a>(
    config: &'a EndpointConfig,
    received: &Envelope,
    message_type: Option<&str>,
) -> Result<HandlerSelection<'a>, Settlement> {
    let Some(mut pending) = received.pending_handlers(config.name()) else {
        let indices = find_handlers_of_type(config, message_type)?.into();
        return Ok(HandlerSelection { indices, redelivery_count: 0 });
    };
    // This comes first, because a type may have been removed together with its last handler.
    pending.retain(|name| !config.unknown_messages.retired.contains(name));
    if pending.is_empty() {
        return Err(Settlement::Complete);
    }
    let candidates = find_handlers_of_type(config, message_type)?.iter().copied();
    let has_name = |index: usize, name: &str| config.handlers[index].matches_name(name);
    if let Some(unknown) =
        pending.iter().find(|name| !candidates.clone().any(|index| has_name(index, name)))
    {
        let cause = format!(
            "the header `{}` names the handler {unknown:?}, but endpoint `{}` has no such handler for \
             this type; register it, or add it to `retired`",
            header_names::PENDING,
            config.name(),
        );
        return Err(Settlement::Reject(QueueKind::Skipped, Reason::UnknownHandler, cause));
    }
    Ok(HandlerSelection {
        indices: candidates
            .filter(|&index| pending.iter().any(|name| has_name(index, name)))
            .collect(),
        redelivery_count: received.counter_header(header_names::REDELIVERIES).unwrap_or(0),
    })
}

/// Defers a message that would be skipped as unknown, until its grace period is over.
fn apply_grace_period(
    config: &EndpointConfig,
    received: &Envelope,
    settlement: Settlement,
) -> Settlement {
    let deferral_count = received.counter_header(header_names::DEFERRALS).unwrap_or(0);
    match (
        settlement,
        config.unknown_messages.grace.and_then(|grace| grace.next_delay(deferral_count)),
    ) {
        (Settlement::Reject(_, Reason::UnknownType | Reason::UnknownHandler, _), Some(delay)) => {
            Settlement::Defer { delay, deferral_count: deferral_count + 1 }
        }
        (settlement, _) => settlement,
    }
}

fn find_handlers_of_type<'a>(
    config: &'a EndpointConfig,
    message_type: Option<&str>,
) -> Result<&'a [usize], Settlement> {
    let policy = &config.unknown_messages;
    let skip = |cause| Err(Settlement::Reject(QueueKind::Skipped, Reason::UnknownType, cause));
    let message_type = message_type.map(str::trim).filter(|name| !name.is_empty());
    let Some(name) = message_type.or(policy.assumed_type.as_deref()) else {
        return skip(
            "the message names no type; have its sender name one, or use `Endpoint::assume_type`"
                .into(),
        );
    };
    if let Some(indices) = config.handlers_by_type.get(name) {
        return Ok(indices);
    }
    if policy.ignored_types.iter().any(|ignored| ignored == name) {
        return Err(Settlement::Ignore);
    }
    let mut matches =
        config.handlers_by_type.iter().filter(|(known, _)| known.eq_ignore_ascii_case(name));
    match (matches.next(), matches.next()) {
        (Some((_, indices)), None) => Ok(indices),
        (Some((first, _)), Some((second, _))) => {
            skip(format!("the type {name:?} could be {first:?} or {second:?}"))
        }
        _ if policy.ignore_all
            || policy.ignored_types.iter().any(|ignored| ignored.eq_ignore_ascii_case(name)) =>
        {
            Err(Settlement::Ignore)
        }
        _ => skip(format!("no handler of this endpoint takes the type {name:?}")),
    }
}
