//! The filters that select parked messages.

use std::time::{Duration, SystemTime};

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use surebus::{Filter, Reason};

use super::{kind::ParkedKind, summary::ParkedSummary};

#[derive(clap::Args)]
pub(super) struct Selection {
    /// The endpoint
    pub(super) endpoint: String,
    /// Stop after this many messages, oldest first
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    #[command(flatten)]
    pub(super) conditions: Conditions,
}

// Empty values are rejected, because an unset shell variable would otherwise match every message.
#[derive(clap::Args, Clone, Default, PartialEq)]
pub(super) struct Conditions {
    /// Only this message id. Can be repeated
    #[arg(long, value_parser = NonEmpty::new(), help_heading = FILTERS)]
    pub(super) id: Vec<String>,
    /// Only this cause, as `list` prints it. Can be repeated
    #[arg(long, value_parser = NonEmpty::new(), help_heading = FILTERS)]
    cause: Vec<String>,
    /// Only this message type
    #[arg(long = "type", value_name = "TYPE", value_parser = NonEmpty::new(), help_heading = FILTERS)]
    message_type: Option<String>,
    /// Only messages that failed in this handler
    #[arg(long, value_parser = NonEmpty::new(), help_heading = FILTERS)]
    handler: Option<String>,
    /// Only this reason, such as exhausted, permanent or undecodable
    #[arg(long, value_parser = parse_reason, help_heading = FILTERS)]
    reason: Option<Reason>,
    /// Only messages whose error contains this text
    #[arg(long, value_name = "TEXT", value_parser = NonEmpty::new(), help_heading = FILTERS)]
    error: Option<String>,
    /// Only messages parked longer ago than this, such as 90s, 2h or 7d
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = FILTERS)]
    older_than: Option<Duration>,
    /// Only messages parked within this duration
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = FILTERS)]
    newer_than: Option<Duration>,
}

const FILTERS: &str = "Filters";

fn parse_reason(text: &str) -> Result<Reason, &'static str> {
    let reason = serde_json::from_value::<Reason>(text.into()).ok();
    reason.filter(|reason| reason.as_str() == text).ok_or("expected a reason as `list` prints it")
}

impl Selection {
    pub(super) fn is_filtered(&self) -> bool {
        self.conditions != Conditions::default()
    }

    pub(super) fn build_filter(&self, kind: ParkedKind) -> Filter {
        let filter = Filter::all().limit(self.limit.unwrap_or(u64::MAX));
        if !self.is_filtered() {
            return filter;
        }
        let (conditions, now) = (self.conditions.clone(), SystemTime::now());
        filter.matching(move |message| {
            conditions.matches(&ParkedSummary::from_message(message, kind), now)
        })
    }
}

impl Conditions {
    fn matches(&self, summary: &ParkedSummary, now: SystemTime) -> bool {
        let age = summary.parked_at.map(|parked| now.duration_since(parked).unwrap_or_default());
        let has_id =
            |id: &String| summary.id.as_ref().is_some_and(|actual_id| actual_id.as_str() == id);
        let has_error =
            |text: &String| summary.error.as_ref().is_some_and(|error| error.contains(text));
        (self.id.is_empty() || self.id.iter().any(has_id))
            && (self.message_type.is_none() || self.message_type == summary.message_type)
            && self.handler.as_ref().is_none_or(|handler| summary.handlers.contains(handler))
            && self.reason.is_none_or(|reason| reason == summary.reason)
            && self.error.as_ref().is_none_or(has_error)
            && self.older_than.is_none_or(|min_age| age.is_some_and(|age| age > min_age))
            && self.newer_than.is_none_or(|max_age| age.is_some_and(|age| age <= max_age))
            && (self.cause.is_empty() || self.cause.contains(&summary.cause().name()))
    }
}
