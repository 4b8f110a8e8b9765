//! The service's errors, each with its AMQP condition and its status code.

use fe2o3_amqp_types::definitions::{Error as AmqpError, ErrorCondition};

pub type Result<T, E = ServiceError> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Condition {
    pub name: &'static str,
    pub status: u16,
}

const fn condition(name: &'static str, status: u16) -> Condition {
    Condition { name, status }
}

pub const ALREADY_EXISTS: Condition = condition("com.microsoft:entity-already-exists", 409);
pub const ARGUMENT: Condition = condition("com.microsoft:argument-error", 400);
pub const BUSY: Condition = condition("com.microsoft:server-busy", 503);
pub const CONNECTION_FORCED: Condition = condition("amqp:connection:forced", 500);
pub const DECODE: Condition = condition("amqp:decode-error", 400);
pub const DETACH_FORCED: Condition = condition("amqp:link:detach-forced", 500);
pub const DISABLED: Condition = condition("com.microsoft:entity-disabled", 403);
pub const FRAMING: Condition = condition("amqp:connection:framing-error", 400);
pub const INTERNAL: Condition = condition("amqp:internal-error", 500);
pub const LOCK_LOST: Condition = condition("com.microsoft:message-lock-lost", 410);
pub const MESSAGE_NOT_FOUND: Condition = condition("com.microsoft:message-not-found", 404);
pub const NO_CREDIT: Condition = condition("amqp:link:transfer-limit-exceeded", 400);
pub const NO_SUBSCRIPTION: Condition = condition("com.microsoft:no-matching-subscription", 500);
pub const NOT_ALLOWED: Condition = condition("amqp:not-allowed", 400);
pub const NOT_FOUND: Condition = condition("amqp:not-found", 404);
pub const NOT_IMPLEMENTED: Condition = condition("amqp:not-implemented", 501);
pub const OUT_OF_RANGE: Condition = condition("com.microsoft:argument-out-of-range", 400);
pub const QUOTA: Condition = condition("amqp:resource-limit-exceeded", 403);
pub const SESSION_LOCK_LOST: Condition = condition("com.microsoft:session-lock-lost", 410);
pub const SESSION_CANNOT_BE_LOCKED: Condition =
    condition("com.microsoft:session-cannot-be-locked", 410);
pub const TIMEOUT: Condition = condition("com.microsoft:timeout", 408);
pub const TOO_LARGE: Condition = condition("amqp:link:message-size-exceeded", 403);
pub const UNATTACHED_HANDLE: Condition = condition("amqp:session:unattached-handle", 400);
pub const UNAUTHORIZED: Condition = condition("amqp:unauthorized-access", 401);

impl Condition {
    pub fn error(self, text: impl Into<String>) -> ServiceError {
        ServiceError { condition: self, text: text.into() }
    }

    pub fn ensure(self, is_valid: bool, text: &str) -> Result<()> {
        if is_valid { Ok(()) } else { Err(self.error(text)) }
    }
}

#[derive(Clone, Debug)]
pub struct ServiceError {
    pub condition: Condition,
    pub text: String,
}

impl ServiceError {
    pub fn entity_not_found(path: &str) -> Self {
        NOT_FOUND.error(format!("The messaging entity '{path}' could not be found."))
    }
}

impl From<ServiceError> for AmqpError {
    fn from(error: ServiceError) -> Self {
        let condition = ErrorCondition::Custom(error.condition.name.into());
        // The Python SDK fails on an error that leaves out its last field.
        Self { condition, description: Some(error.text), info: Some(Box::default()) }
    }
}

impl From<serde_amqp::Error> for ServiceError {
    fn from(error: serde_amqp::Error) -> Self {
        DECODE.error(format!("The AMQP encoding is not valid: {error}"))
    }
}

/// Fails if `text` is longer than `limit` UTF-16 code units, which is how the service counts.
pub fn check_max_length(limit: usize, description: &str, text: &str) -> Result<()> {
    if text.len() > limit && text.encode_utf16().count() > limit {
        return Err(OUT_OF_RANGE.error(format!("{description} is longer than {limit} characters.")));
    }
    Ok(())
}
