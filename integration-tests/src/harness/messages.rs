//! The messages that most cases use.

use serde::{Deserialize, Serialize};
use surebus::{Codec, Message, MessageId, transport::Envelope};

/// The message that a case sends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "job")]
pub(crate) struct Job {
    pub(crate) n: u32,
    pub(crate) text: String,
}

/// The message that a handler sends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "note")]
pub(crate) struct Note {
    pub(crate) n: u32,
}

pub(crate) fn job(n: u32) -> Job {
    Job { n, text: String::new() }
}

pub(crate) fn jobs(count: u32) -> Vec<Job> {
    (0..count).map(job).collect()
}

pub(crate) fn note(n: u32) -> Note {
    Note { n }
}

impl Job {
    /// A job whose body is exactly `bytes` long.
    pub(crate) fn of_size(bytes: usize) -> Self {
        Self { n: 0, text: "x".repeat(bytes - envelope(&job(0)).body.len()) }
    }
}

/// Encodes `message` as an external producer would.
pub(crate) fn envelope<M: Message>(message: &M) -> Envelope {
    Envelope {
        id: Some(MessageId::fresh()),
        message_type: Some(M::NAME.into()),
        content_type: Some(M::Codec::CONTENT_TYPE.into()),
        body: M::Codec::encode(message).unwrap().into(),
        ..Envelope::default()
    }
}
