//! The endpoint names, topics and message types of the workload.

use serde::{Deserialize, Serialize};
use surebus::Message;

pub(crate) const WORK: &str = "surebus-drill-work";
pub(crate) const AUDIT: &str = "surebus-drill-audit";
pub(crate) const ORDERED: &str = "surebus-drill-ordered";
pub(crate) const INBOXED: &str = "surebus-drill-inboxed";
pub(crate) const ENDPOINTS: [&str; 4] = [WORK, AUDIT, ORDERED, INBOXED];
/// The topic of [`Alert`], whose only subscriber is [`AUDIT`].
pub(crate) const ALERT_TOPIC: &str = Alert::TOPIC;
pub(crate) const TOPICS: [&str; 3] = [Job::TOPIC, Notice::TOPIC, ALERT_TOPIC];

/// The body of every message.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Payload {
    pub(crate) number: u64,
    pub(super) send_token: u64,
    pub(super) due_at_ms: u64,
    pub(super) padding: String,
}

macro_rules! messages {
    ($($type:ident $name:literal $topic:literal;)*) => {$(
        #[derive(Serialize, Deserialize, Message)]
        #[message(name = $name, topic = $topic)]
        pub(crate) struct $type(pub(crate) Payload);
    )*};
}

messages! {
    Job "job" "surebus-drill.direct";
    Step "step" "surebus-drill.direct";
    Booking "booking" "surebus-drill.direct";
    LeasedJob "leased-job" "surebus-drill.direct";
    FollowUp "follow-up" "surebus-drill.direct";
    UnknownType "unknown-type" "surebus-drill.direct";
    Notice "notice" "surebus-drill.notice";
    Alert "alert" "surebus-drill.alert";
}

/// Published so that a new process learns that [`ALERT_TOPIC`] has a subscriber. Not part of the
/// plan.
#[derive(Serialize, Deserialize, Message)]
#[message(name = "topic-probe", topic = "surebus-drill.alert")]
pub(crate) struct TopicProbe {}

/// Has the type name of a [`Job`], but does not decode as one.
#[derive(Serialize, Deserialize, Message)]
#[message(name = "job", topic = "surebus-drill.direct")]
pub(super) struct Undecodable(pub(super) u64);
