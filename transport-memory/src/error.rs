//! The errors of this transport. One with a client library also classifies that library's errors
//! here.

use surebus_core::transport::{Name, TransportError};

pub(crate) fn build_missing_error(entity: &str, name: &Name) -> TransportError {
    TransportError::missing(format!("{entity} `{name}` does not exist"))
}
