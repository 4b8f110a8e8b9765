//! An application that uses the public API, and records its activity in the event log.

mod app;
mod handlers;
mod messages;
mod producer;
mod store;

pub(crate) use app::{App, build_claim_check};
pub(crate) use handlers::{ConsumerLimits, build_endpoints};
pub(crate) use messages::{ALERT_TOPIC, AUDIT, ENDPOINTS, FollowUp, TOPICS, TopicProbe, WORK};
pub(crate) use producer::{Producer, SendLimit};
pub(crate) use store::{WorkloadStore, create_tables, fetch_effects};
