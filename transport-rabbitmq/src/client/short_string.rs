use lapin::types::ShortString;
use surebus_core::transport::TransportError;

/// Fails if `text` exceeds the 255 bytes of an AMQP short string, where lapin's `From` would panic.
pub(crate) fn to_short_string(text: &str) -> Result<ShortString, TransportError> {
    ShortString::try_new(text).map_err(|_| {
        TransportError::refused(format!(
            "a name or property of {} bytes is over AMQP's limit of 255",
            text.len()
        ))
    })
}
