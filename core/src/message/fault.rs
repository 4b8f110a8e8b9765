//! The report that is published when a message is parked for a failure.

use std::{fmt, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{definition::Message, failure::Failure, id::MessageId};

/// The report that a message of type `T` was parked.
///
/// It is kept in the endpoint's `_fault` destination, and published for any handler that takes a
/// `Fault<T>`. On the wire, its type and its topic are those of `T` with `_fault` added.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fault<T> {
    /// The id of the parked message.
    pub message_id: MessageId,
    /// The name of its type.
    pub message_type: String,
    /// Its content, unless that does not decode, crashed the process or is over 64 KiB. A field that
    /// is marked `not_logged` has its default.
    pub message: Option<T>,
    /// The endpoint that parked it.
    pub endpoint: String,
    /// The failure of each handler that failed.
    pub failures: Vec<Failure>,
    /// When it was parked.
    #[serde(with = "humantime_serde")]
    pub time: SystemTime,
}

impl<T: Message> Message for Fault<T> {
    const NAME: &'static str = T::NAME;
    const TOPIC: &'static str = T::TOPIC;
    const FORMER_NAMES: &'static [&'static str] = T::FORMER_NAMES;
    const FORMER_TOPICS: &'static [&'static str] = T::FORMER_TOPICS;
    const IS_FAULT: bool = true;
    type Codec = T::Codec;
}

impl Fault<()> {
    pub(crate) fn with_content<T>(&self, message: Option<T>) -> Fault<T> {
        let Self { message_id, message_type, endpoint, failures, time, .. } = self.clone();
        Fault { message_id, message_type, message, endpoint, failures, time }
    }
}

impl<T> fmt::Debug for Fault<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fault")
            .field("message_id", &self.message_id)
            .field("message_type", &self.message_type)
            .field("endpoint", &self.endpoint)
            .field("failures", &self.failures)
            .finish_non_exhaustive()
    }
}
