//! Messages: their types, envelopes, headers and codecs. No I/O, and no tasks.

mod codec;
mod definition;
mod envelope;
mod failure;
mod fault;
pub mod header_names;
mod headers;
mod id;
mod name;
mod redaction;
mod size;
mod type_info;

pub(crate) use codec::Translator;
pub use codec::{Codec, CodecError, Json, Translation};
pub use definition::{Message, Request};
pub(crate) use definition::{
    encode_message, former_type_names_of, topic_of, topics_of, type_name_of,
};
pub use envelope::{Envelope, HeaderValue, Headers};
pub(crate) use failure::summarize_failures;
pub use failure::{Failure, Reason};
pub use fault::Fault;
pub use id::MessageId;
pub(crate) use id::generate_owner_id;
pub(crate) use name::FAULT_SUFFIX;
pub use name::{InvalidName, Name, is_portable};
pub use redaction::Secrets;
pub(crate) use size::{trim_headers, truncate_text};
pub(crate) use type_info::{MessageTypeInfo, RedactFn};
