//! Classifies the service's AMQP conditions, HTTP status codes and error descriptions. All matching
//! on error text is in this file.
//!
//! It follows the mappings of Microsoft's .NET SDK, in which an unknown error is transient.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    EntityNotFound,
    MessageNotFound,
    /// A topic with `FilteringMessagesBeforePublishing` has no subscription for the message.
    NoMatchingSubscription,
    LockLost,
    /// The credential is valid, and lacks the right for this entity.
    Unauthorized,
    /// The service rejects the credential itself: it has expired or was rotated, or a firewall rule
    /// excludes this host.
    Unauthenticated,
    /// The credential has not issued a token.
    TokenUnavailable,
    TooLarge,
    Throttled,
    /// The entity is full, or the namespace is at a limit such as that of its connections.
    QuotaExceeded,
    /// The `Status` of the entity forbids the operation.
    Disabled,
    /// A concurrent change to the entity has completed first, or is in progress.
    Conflict,
    /// The request is invalid.
    Invalid,
    /// The service closed an idle link or connection, or moved it to another machine.
    ForcedDetach,
    /// The operation timed out in the service, for example because no session has a message.
    ServerTimeout,
    /// The description of an entity lacks a valid message count.
    UnknownCount,
    /// Any other error. The operation may or may not have taken effect.
    Other,
}

/// Classifies by the AMQP `condition`, or by `status` if `condition` is empty.
pub(crate) fn classify_error(condition: &str, status: u16, description: &str) -> Cause {
    match condition.rsplit(':').next().unwrap_or_default() {
        "" => classify_status(status, description),
        "not-found" | "resource-deleted" => Cause::EntityNotFound,
        "message-not-found" => Cause::MessageNotFound,
        "no-matching-subscription" => Cause::NoMatchingSubscription,
        "message-lock-lost" | "session-lock-lost" => Cause::LockLost,
        "unauthorized-access" | "auth-failed" | "publisher-revoked" => Cause::Unauthorized,
        "message-size-exceeded" => Cause::TooLarge,
        "server-busy" => Cause::Throttled,
        // This is the description of the quota on the headers of one message.
        "resource-limit-exceeded" if description.contains("size quota for this stream") => {
            Cause::TooLarge
        }
        "resource-limit-exceeded" => Cause::QuotaExceeded,
        "entity-disabled" => Cause::Disabled,
        "session-cannot-be-locked"
        | "entity-already-exists"
        | "address-already-in-use"
        | "resource-locked" => Cause::Conflict,
        "argument-error"
        | "argument-out-of-range"
        | "precondition-failed"
        | "not-allowed"
        | "not-implemented"
        | "invalid-field"
        | "decode-error" => Cause::Invalid,
        "detach-forced" | "forced" => Cause::ForcedDetach,
        "timeout" => Cause::ServerTimeout,
        _ => Cause::Other,
    }
}

fn classify_status(status: u16, description: &str) -> Cause {
    match status {
        // The target of `ForwardTo` does not exist.
        400 if description.contains("SubCode=40400") => Cause::EntityNotFound,
        // "Invalid operation". Any other 403 is a quota.
        403 if description.contains("SubCode=40301") => Cause::Invalid,
        400 | 405 | 411 | 414 | 415 | 501 => Cause::Invalid,
        401 => Cause::Unauthorized,
        403 => Cause::QuotaExceeded,
        404 => Cause::EntityNotFound,
        408 => Cause::ServerTimeout,
        409 | 412 => Cause::Conflict,
        410 => Cause::LockLost,
        413 => Cause::TooLarge,
        429 | 503 => Cause::Throttled,
        _ => Cause::Other,
    }
}

/// Whether `description` reports that the scheduled message is already being cancelled.
pub(super) fn is_cancellation_in_progress(description: &str) -> bool {
    description.contains("already being cancelled")
}

#[cfg(test)]
mod tests {
    use surebus_core::transport::ErrorKind;

    use crate::error::ClientError;

    #[test]
    fn every_amqp_condition_has_its_error_kind_in_a_send() {
        let cases = [
            (ErrorKind::Missing, "amqp:not-found amqp:resource-deleted"),
            (
                ErrorKind::Refused,
                "amqp:unauthorized-access amqp:not-allowed amqp:not-implemented amqp:invalid-field \
                 amqp:decode-error amqp:precondition-failed amqp:link:message-size-exceeded \
                 com.microsoft:auth-failed com.microsoft:publisher-revoked \
                 com.microsoft:argument-error com.microsoft:argument-out-of-range",
            ),
            (
                ErrorKind::Unavailable,
                "amqp:resource-locked com.microsoft:server-busy com.microsoft:entity-disabled \
                 com.microsoft:session-cannot-be-locked com.microsoft:entity-already-exists \
                 com.microsoft:address-already-in-use com.microsoft:no-matching-subscription",
            ),
            (
                ErrorKind::Unknown,
                "amqp:internal-error amqp:illegal-state amqp:frame-size-too-small \
                 amqp:resource-limit-exceeded amqp:connection:forced amqp:connection:framing-error \
                 amqp:connection:redirect amqp:session:window-violation amqp:session:errant-link \
                 amqp:session:handle-in-use amqp:session:unattached-handle amqp:link:detach-forced \
                 amqp:link:transfer-limit-exceeded amqp:link:redirect amqp:link:stolen \
                 com.microsoft:timeout com.microsoft:operation-cancelled \
                 com.microsoft:store-lock-lost com.microsoft:partition-not-owned \
                 com.microsoft:relay-not-found com.microsoft:message-not-found \
                 com.microsoft:message-lock-lost com.microsoft:session-lock-lost vendor:unknown",
            ),
        ];
        for (expected, conditions) in cases {
            for condition in conditions.split_whitespace() {
                let error = ClientError::from_response(condition, 0, "").to_sent_error("send");
                assert_eq!(error.kind(), expected, "{condition}");
                assert_eq!(error.is_backpressure(), condition.ends_with("resource-limit-exceeded"));
            }
        }
    }

    #[test]
    fn the_header_quota_is_classified_as_too_large() {
        let description = "The size quota for this stream has been exceeded.";
        let error = ClientError::from_response("amqp:resource-limit-exceeded", 0, description);
        assert!(error.to_sent_error("send").is_too_large());
    }

    #[test]
    fn every_http_status_has_its_error_kind() {
        let cases: [(_, &[u16], _); 5] = [
            (ErrorKind::Missing, &[404], ""),
            (ErrorKind::Missing, &[400], "SubCode=40400. The destination does not exist."),
            (ErrorKind::Refused, &[400, 401, 405, 410, 411, 413, 414, 415, 501], ""),
            (ErrorKind::Refused, &[403], "SubCode=40301. The operation is not allowed."),
            (ErrorKind::Unavailable, &[302, 403, 408, 409, 412, 429, 500, 502, 503, 504], ""),
        ];
        for (expected, statuses, description) in cases {
            for &status in statuses {
                let error = ClientError::from_response("", status, description)
                    .to_transport_error("provision");
                assert_eq!(error.kind(), expected, "{status} {description}");
            }
        }
    }
}
