//! Converts librdkafka's errors to `TransportError`. [`classify_code`] is the only table of error
//! codes.

use std::fmt::Display;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use surebus_core::transport::{ErrorKind, TransportError};

pub(crate) fn extract_error_code(error: &KafkaError) -> Code {
    match error {
        KafkaError::AdminOp(code) => *code,
        other => other.rdkafka_error_code().unwrap_or(Code::Fail),
    }
}

/// Converts the error of an idempotent call. `operation` completes the message "cannot …".
pub(crate) fn convert_error(operation: impl Display, error: &KafkaError) -> TransportError {
    match error.rdkafka_error_code() {
        Some(code) => convert_error_code(operation, code),
        None => build_error(operation, extract_error_code(error), error),
    }
}

pub(crate) fn convert_error_code(operation: impl Display, code: Code) -> TransportError {
    build_error(operation, code, code)
}

/// The category of cause that an error code indicates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ErrorCause {
    /// The size of the record, or of its batch.
    Size,
    /// The content of the record, or the name of its topic.
    Record,
    /// The account's permissions on one topic.
    TopicAccess,
    /// At least one broker does not know the topic or partition.
    Missing,
    /// Authentication or TLS, which only a new connection performs.
    Handshake,
    /// A setting of the client, its host or the cluster, which an operator has to change.
    Configuration,
    /// The connection, or the state of the cluster, the group or the producer.
    Transient,
}

/// Returns the cause of `code`, and the advice to append to its message.
fn classify_code(code: Code) -> (ErrorCause, &'static str) {
    use ErrorCause::{Configuration, Handshake, Missing, Record, Size, TopicAccess, Transient};
    const CHECK_ACLS: &str = "; check the user's ACLs";
    match code {
        Code::MessageSizeTooLarge => (
            Size,
            "; reduce the message size, or raise the topic's `max.message.bytes`; a limit of 1 or 2 \
             is the fence of `surebus remove`, which provisioning lifts",
        ),
        Code::MessageBatchTooLarge => {
            (Size, "; reduce the message size, or raise the topic's `segment.bytes`")
        }
        Code::InvalidRecord => (Record, ""),
        Code::InvalidTopic => {
            (Record, "; rename the topic, because Kafka treats `.` and `_` as equal")
        }
        Code::TopicAuthorizationFailed => (TopicAccess, CHECK_ACLS),
        Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition => {
            (Missing, "")
        }

        Code::Authentication
        | Code::SaslAuthenticationFailed
        | Code::UnsupportedSASLMechanism
        | Code::IllegalSASLState => {
            (Handshake, "; check the user, its password or token, and `auth_mechanism`")
        }
        Code::SSL => (Handshake, "; check `cacertfile`, `certfile` and `keyfile`"),

        Code::GroupAuthorizationFailed | Code::ClusterAuthorizationFailed => {
            (Configuration, CHECK_ACLS)
        }
        // The producer sets each record's timestamp from the host's clock.
        Code::InvalidTimestamp => (Configuration, "; check this host's clock against the broker's"),
        Code::UnsupportedCompressionType => (Configuration, "; set another `compression.type`"),
        Code::InvalidReplicationFactor => (Configuration, "; lower `replication_factor`"),
        Code::InvalidSessionTimeout => {
            (Configuration, "; set a `session.timeout.ms` that the broker allows")
        }
        Code::InconsistentGroupProtocol => (
            Configuration,
            "; another application has a group of that name, so rename the endpoint",
        ),
        Code::GroupMaxSizeReached => {
            (Configuration, "; run fewer instances, or raise the broker's `group.max.size`")
        }
        Code::FencedInstanceId | Code::UnreleasedInstanceId => {
            (Configuration, "; give each instance its own `group.instance.id`")
        }
        Code::OffsetMetadataTooLarge | Code::InvalidCommitOffsetSize => {
            (Configuration, "; raise the broker's `offset.metadata.max.bytes`")
        }
        Code::InvalidConfig
        | Code::InvalidGroupId
        | Code::InvalidPartitions
        | Code::InvalidReplicaAssignment
        | Code::InvalidRequest
        | Code::InvalidRequiredAcks
        | Code::PolicyViolation
        | Code::TopicDeletionDisabled
        | Code::UnsupportedAssignor
        | Code::UnsupportedForMessageFormat
        | Code::UnsupportedVersion => (Configuration, ""),

        Code::MessageTimedOut | Code::NotEnoughReplicas | Code::NotEnoughReplicasAfterAppend => (
            Transient,
            "; check that each partition has a reachable leader, and `min.insync.replicas` \
             replicas in sync",
        ),
        // The rest are transient, or belong to requests that the bus never makes. They include:
        // - leaders, coordinators, epochs, rebalances, timeouts, quotas and the broker's disks;
        // - `InvalidMessage`, a checksum that failed in transit;
        // - `InvalidDifferentRecord`, where another record of the batch was at fault;
        // - the idempotent producer's sequence errors and `Fatal`, which a new producer ends.
        // A code that a later librdkafka adds must not park a message either.
        _ => (Transient, ""),
    }
}

/// The error of any request other than a write.
pub(crate) fn build_error(
    operation: impl Display,
    code: Code,
    cause: impl Display,
) -> TransportError {
    let (error_cause, advice) = classify_code(code);
    let text = format!("cannot {operation}: {cause}{advice}");
    match error_cause {
        ErrorCause::Size => TransportError::too_large(text),
        ErrorCause::Missing => TransportError::missing(text),
        ErrorCause::TopicAccess => TransportError::access_denied(text),
        ErrorCause::Record | ErrorCause::Configuration => TransportError::refused(text),
        ErrorCause::Handshake | ErrorCause::Transient => TransportError::unavailable(text),
    }
}

/// The error of a write to `topic`. Its kind is `outage_kind`, unless the record or its topic is
/// the cause.
///
/// An unknown topic is an outage too, because the producer's metadata may be stale. The next send
/// looks the topic up.
pub(crate) fn build_write_error(topic: &str, code: Code, outage_kind: ErrorKind) -> TransportError {
    let error = convert_error_code(format_args!("write to topic `{topic}`"), code);
    match classify_code(code).0 {
        ErrorCause::Size | ErrorCause::Record | ErrorCause::TopicAccess => error,
        ErrorCause::Missing
        | ErrorCause::Handshake
        | ErrorCause::Configuration
        | ErrorCause::Transient => TransportError::new(outage_kind, error.to_string()),
    }
}

/// The error of an attempt to connect. Rejected credentials or certificates are a refusal, so that they
/// fail a start-up. A running bus keeps reconnecting after any error.
pub(crate) fn build_connection_error(code: Code, reason: &str) -> TransportError {
    /// librdkafka reports these transient failures with the code of a failed handshake.
    const TRANSIENT_REASONS: &[&str] = &[
        "Broker transport failure",
        "Connection reset",
        "Disconnected",
        "Failed to acquire SASL OAUTHBEARER token",
        "Timed out",
        "unexpected eof",
    ];
    let error = build_error("reach Kafka", code, reason);
    let is_rejected = classify_code(code).0 == ErrorCause::Handshake
        && !TRANSIENT_REASONS.iter().any(|transient| reason.contains(transient));
    let kind = if is_rejected { ErrorKind::Refused } else { ErrorKind::Unavailable };
    TransportError::new(kind, error.to_string())
}

/// The error of creating a client, which librdkafka reports without a code.
pub(crate) fn build_creation_error(cause: &str) -> TransportError {
    let text = format!("cannot create a Kafka client: {cause}");
    if cause.starts_with("Failed to create thread") {
        return TransportError::unavailable(text);
    }
    TransportError::refused(format!("{text}; check the URL"))
}

/// Whether a consumer recovers from `error` automatically. A broker that dies during a TLS read or
/// write is reported as `SSL`.
pub(crate) fn is_transient(error: &KafkaError) -> bool {
    let (code, is_fatal) =
        (extract_error_code(error), matches!(error, KafkaError::MessageConsumptionFatal(_)));
    !is_fatal && (code == Code::SSL || classify_code(code).0 == ErrorCause::Transient)
}

pub(crate) fn build_missing_topic_error(topic: &str) -> TransportError {
    TransportError::missing(format!("topic `{topic}` does not exist"))
}

#[cfg(test)]
mod tests {
    use rdkafka::types::RDKafkaRespErr;

    use super::*;

    #[test]
    fn of_all_codes_only_those_of_the_record_or_its_topic_refuse_a_write() {
        let codes = (-200..1000).filter_map(|number| RDKafkaRespErr::try_from(number).ok());
        let codes: Vec<Code> = codes.map(Into::into).collect();
        assert!(codes.len() > 180, "librdkafka has {} codes", codes.len());
        let refusals = codes.into_iter().filter_map(|code| {
            let error = build_write_error("orders", code, ErrorKind::Unknown);
            (!error.is_outage()).then_some((code, error.is_too_large()))
        });
        let expected = [
            (Code::MessageSizeTooLarge, true),
            (Code::InvalidTopic, false),
            (Code::MessageBatchTooLarge, true),
            (Code::TopicAuthorizationFailed, false),
            (Code::InvalidRecord, false),
        ];
        assert_eq!(refusals.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_handshake_is_refused_only_if_the_credentials_or_certificates_were_rejected() {
        for (code, reason, is_outage) in [
            (Code::Authentication, "SASL authentication error: Invalid username", false),
            (Code::SSL, "SSL routines::certificate verify failed", false),
            (Code::Authentication, "Failed to acquire SASL OAUTHBEARER token: timeout", true),
            (Code::Authentication, "handshake failed: Local: Broker transport failure", true),
            (Code::SSL, "SSL routines::unexpected eof while reading", true),
            (Code::Resolve, "Failed to resolve 'kafka:9092'", true),
        ] {
            assert_eq!(build_connection_error(code, reason).is_outage(), is_outage, "{reason}");
        }
    }

    #[test]
    fn a_consumer_reports_a_group_that_it_cannot_join() {
        let is_ignored = |code| is_transient(&KafkaError::MessageConsumption(code));
        assert!(is_ignored(Code::CoordinatorNotAvailable) && is_ignored(Code::SSL));
        assert!(!is_ignored(Code::GroupMaxSizeReached) && !is_ignored(Code::Authentication));
    }
}
