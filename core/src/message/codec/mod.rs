//! Converts messages to bodies, and back.

mod charset;
mod definition;
mod field_names;
mod json;
mod json_error;
mod translation;

pub use definition::{Codec, CodecError};
pub use json::Json;
pub use translation::Translation;
pub(crate) use translation::Translator;
