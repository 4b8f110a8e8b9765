//! Converts AMQP reply codes and lapin's errors to [`TransportError`].
//!
//! RabbitMQ uses several reply codes for both permanent and transient conditions, which only the
//! reply text distinguishes. No other module matches on that text.

use std::{fmt::Display, io};

use lapin::protocol::{
    AMQPErrorKind::{self, Hard, Soft},
    AMQPHardError, AMQPSoftError,
};
use surebus_core::transport::{ErrorKind, TransportError};

const LIMIT_HINT: &str = "; raise that limit on the broker, or reduce the usage that it applies to";

/// Converts the error of an idempotent call. The message starts with "cannot `operation`".
pub(crate) fn map_error(operation: impl Display, error: &lapin::Error) -> TransportError {
    let (kind, hint) = classify(error);
    let text = format!("cannot {operation}: {}{hint}", describe_error(error));
    if kind == ErrorKind::Refused && has_code(error, AMQPSoftError::ACCESSREFUSED) {
        return TransportError::access_denied(text);
    }
    TransportError::new(kind, text)
}

/// Converts the error of a connection attempt. Undecodable data is a configuration error here,
/// whereas it is a transient fault on an established connection.
pub(crate) fn map_connect_error(operation: &str, error: &lapin::Error) -> TransportError {
    let cause = match error.kind() {
        lapin::ErrorKind::ParsingError(_) => {
            "the response is not AMQP; check the port, and use amqps:// if it uses TLS".to_owned()
        }
        lapin::ErrorKind::IOError(cause) if cause.kind() == io::ErrorKind::InvalidData => format!(
            "{error}; check `cacertfile`, `certfile` and `keyfile`, and that the port uses TLS"
        ),
        _ => return map_error(operation, error),
    };
    TransportError::refused(format!("cannot {operation}: {cause}"))
}

/// The facts that determine whether a publish caused a channel error.
pub(crate) struct FailedPublish<'a> {
    pub(crate) body_size: usize,
    pub(crate) routing_key: &'a str,
    pub(crate) is_to_topic: bool,
    /// Whether no other publish can have caused the error.
    pub(crate) is_only_candidate: bool,
}

/// Converts the error of one publish. lapin reports the error that closed a channel to every
/// publish in flight on it, so a publish that did not cause the error has an unknown outcome.
pub(crate) fn map_publish_error(
    publish: &FailedPublish<'_>,
    error: &lapin::Error,
) -> TransportError {
    let unknown = || {
        TransportError::unknown(format!(
            "the channel closed before the confirm: {}",
            describe_error(error)
        ))
    };
    let refused = || TransportError::refused(format!("cannot publish: {}", describe_error(error)));
    let Some((code, text)) = broker_reply(error) else {
        let is_unencodable = matches!(error.kind(), lapin::ErrorKind::SerialisationError(_));
        return if is_unencodable && publish.is_only_candidate { refused() } else { unknown() };
    };
    let too_large = || {
        TransportError::too_large(format!(
            "the body of {} bytes is over the broker's size limit ({text}); make it smaller, and \
             set the limit as `max_message_size` in the URL",
            publish.body_size
        ))
    };
    let detail = strip_code(text);
    match code {
        Soft(AMQPSoftError::PRECONDITIONFAILED) => match parse_size_limit(detail) {
            Some(limit) if publish.body_size > limit => too_large(),
            None if publish.is_only_candidate => map_error("publish", error),
            _ => unknown(),
        },
        Soft(AMQPSoftError::CONTENTTOOLARGE) if publish.is_only_candidate => too_large(),
        Soft(AMQPSoftError::NOTFOUND)
            if publish.is_to_topic && detail.starts_with("no exchange") =>
        {
            map_error("publish", error)
        }
        // A topic permission applies to one routing key, and any other to the whole channel.
        Soft(AMQPSoftError::ACCESSREFUSED) => match detail.split_once("access to topic '") {
            Some((_, key)) if !key.starts_with(&format!("{}' in ", publish.routing_key)) => {
                unknown()
            }
            _ => map_error("publish", error),
        },
        _ => unknown(),
    }
}

/// Extracts the type of `exchange` from the error of declaring it as a direct exchange with an
/// invalid argument. Returns `None` if the user may not declare it, or if the reply text is
/// truncated.
pub(crate) fn parse_exchange_type(
    exchange: &str,
    error: &lapin::Error,
) -> Result<Option<String>, TransportError> {
    let text = broker_reply(error).map_or("", |(_, text)| text);
    if text.contains("inequivalent arg 'type'") {
        // A long name truncates the text.
        let current_type =
            text.rsplit_once("current is '").and_then(|(_, kind)| kind.strip_suffix('\''));
        Ok(current_type.map(str::to_owned))
    } else if text.contains("inequivalent arg") {
        Ok(Some("direct".to_owned()))
    } else if has_code(error, AMQPSoftError::ACCESSREFUSED) {
        Ok(None)
    } else {
        Err(map_error(format!("read the type of exchange {exchange:?}"), error))
    }
}

/// Extracts the limit from "message size 9 is larger than configured max size 8".
fn parse_size_limit(detail: &str) -> Option<usize> {
    detail.strip_prefix("message size ")?.rsplit(' ').next()?.parse().ok()
}

/// The reply text without its leading `CODE - `.
fn strip_code(text: &str) -> &str {
    text.split_once(" - ").map_or(text, |(_, detail)| detail)
}

fn classify(error: &lapin::Error) -> (ErrorKind, &'static str) {
    use lapin::ErrorKind as Lapin;
    match error.kind() {
        Lapin::ProtocolError(reply) => {
            classify_reply(reply.kind(), strip_code(reply.get_message().as_str()))
        }
        Lapin::InvalidProtocolVersion(_) => {
            (ErrorKind::Refused, "; check that the port is RabbitMQ's AMQP 0-9-1 listener")
        }
        Lapin::AuthProviderError(_) => (ErrorKind::Refused, "; check `auth_mechanism`"),
        Lapin::ChannelsLimitReached => {
            (ErrorKind::Unavailable, "; raise the broker's `channel_max`")
        }
        // The others report a closed channel, a lost connection or a missed heartbeat.
        _ => (ErrorKind::Unavailable, ""),
    }
}

fn classify_reply(code: &AMQPErrorKind, detail: &str) -> (ErrorKind, &'static str) {
    use AMQPHardError as Connection;
    use AMQPSoftError as Channel;
    use ErrorKind::{Missing, Refused, Unavailable};
    let starts_with = |prefixes: &[&str]| prefixes.iter().any(|prefix| detail.starts_with(prefix));
    // Names are quoted, and may contain any of the phrases.
    let mentions = |phrase: &str| detail.split('\'').step_by(2).any(|part| part.contains(phrase));
    match code {
        Soft(Channel::CONTENTTOOLARGE) => (Refused, ""),
        Soft(Channel::NOROUTE) => (Missing, ""),
        Soft(Channel::NOCONSUMERS) => (Unavailable, ""),
        Soft(Channel::ACCESSREFUSED) if mentions("in exclusive use") => {
            (Unavailable, "; stop its exclusive consumer")
        }
        Soft(Channel::ACCESSREFUSED) => {
            (Refused, "; check the user, its password and its permissions")
        }
        Soft(Channel::NOTFOUND) if starts_with(&["no queue", "no exchange"]) => (Missing, ""),
        // The queue exists, but its node is down or its process has stopped.
        Soft(Channel::NOTFOUND) => (Unavailable, ""),
        Soft(Channel::RESOURCELOCKED) if mentions("protected") => (Refused, ""),
        Soft(Channel::RESOURCELOCKED) => (Unavailable, ""),
        Soft(Channel::PRECONDITIONFAILED) if starts_with(&["inequivalent"]) => (
            Refused,
            "; the existing entity has other arguments and was not modified, so match its \
             `queue_type` in the URL, drain and delete it, or use another name",
        ),
        Soft(Channel::PRECONDITIONFAILED) if starts_with(&["delivery acknowledgement"]) => {
            (Unavailable, "; set the broker's value as `consumer_timeout` in the URL")
        }
        Soft(Channel::PRECONDITIONFAILED) if starts_with(&["unknown delivery tag"]) => {
            (Unavailable, "")
        }
        Soft(Channel::PRECONDITIONFAILED) if mentions(" limit ") => (Unavailable, LIMIT_HINT),
        Soft(Channel::PRECONDITIONFAILED) => (Refused, ""),
        Hard(Connection::NOTALLOWED)
            if mentions(" limit ") || starts_with(&["number of channels", "reached maximum"]) =>
        {
            (Unavailable, LIMIT_HINT)
        }
        Hard(Connection::NOTALLOWED | Connection::INVALIDPATH) => {
            (Refused, "; check the vhost, and that the user may use it")
        }
        Hard(Connection::COMMANDINVALID) if mentions("authentication mechanism") => {
            (Refused, "; check `auth_mechanism`")
        }
        Hard(Connection::NOTIMPLEMENTED) => (Refused, ""),
        Hard(
            Connection::CONNECTIONFORCED
            | Connection::FRAMEERROR
            | Connection::SYNTAXERROR
            | Connection::COMMANDINVALID
            | Connection::CHANNELERROR
            | Connection::UNEXPECTEDFRAME
            | Connection::RESOURCEERROR
            | Connection::INTERNALERROR,
        ) => (Unavailable, ""),
    }
}

/// Returns the reply code and text, if the error came from the broker.
fn broker_reply(error: &lapin::Error) -> Option<(&AMQPErrorKind, &str)> {
    match error.kind() {
        lapin::ErrorKind::ProtocolError(error) => {
            Some((error.kind(), error.get_message().as_str()))
        }
        _ => None,
    }
}

/// Whether the broker closed the channel with `code`.
pub(crate) fn has_code(error: &lapin::Error, code: AMQPSoftError) -> bool {
    broker_reply(error).is_some_and(|(actual, _)| *actual == Soft(code))
}

pub(crate) fn describe_error(error: &lapin::Error) -> String {
    broker_reply(error).map_or_else(|| error.to_string(), |(_, text)| text.to_owned())
}

#[cfg(test)]
mod tests {
    use ErrorKind::{Missing, Refused, Unavailable, Unknown};
    use lapin::protocol::AMQPError;

    use super::*;

    fn reply_error(code: u16, detail: &str) -> lapin::Error {
        let reply = AMQPError::from_id(code, format!("CODE - {detail}").into()).unwrap();
        lapin::ErrorKind::ProtocolError(reply).into()
    }

    #[test]
    fn only_a_permanent_condition_is_a_refusal() {
        let cases = [
            (320, "broker forced connection closure with reason 'shutdown'", Unavailable),
            (403, "read access to queue 'in exclusive use' in vhost '/' refused", Refused),
            (403, "queue 'a' in vhost '/' in exclusive use", Unavailable),
            (404, "no queue 'a' in vhost '/'", Missing),
            (404, "home node 'n' of durable queue 'no queue' in vhost '/' is down", Unavailable),
            (405, "cannot obtain exclusive access to locked queue 'a' in vhost '/'", Unavailable),
            (405, "Cannot delete protected queue 'a' in vhost '/'.", Refused),
            (406, "inequivalent arg 'x-delivery-limit' for queue 'a' in vhost '/'", Refused),
            (406, "delivery acknowledgement on channel 1 timed out.", Unavailable),
            (406, "unknown delivery tag 7", Unavailable),
            (406, "cannot declare queue 'a': queue limit in vhost '/' (9) is reached", Unavailable),
            (501, "type 2, first 16 octets = <<>>: {frame_too_large,9,8}", Unavailable),
            (503, "unknown authentication mechanism 'EXTERNAL'", Refused),
            (506, "failed to deliver message: timeout", Unavailable),
            (530, "vhost a not found", Refused),
            (530, "access to vhost '/' refused for user 'a'", Refused),
            (530, "connection refused: node connection limit (9) is reached", Unavailable),
            (530, "number of channels opened (9) has reached the negotiated", Unavailable),
            (540, "queue 'a' in vhost '/' does not support global qos", Refused),
            (541, "access to vhost '/' refused for user 'a': vhost '/' is down", Unavailable),
        ];
        for (code, detail, expected) in cases {
            assert_eq!(map_error("test", &reply_error(code, detail)).kind(), expected, "{detail}");
        }
    }

    #[test]
    fn the_exchange_type_is_parsed_from_an_inequivalent_declaration() {
        let cases = [
            (
                406,
                "inequivalent arg 'type' for exchange 'a': but current is 'topic'",
                Some("topic"),
            ),
            (406, "inequivalent arg 'type' for exchange 'a...", None),
            (406, "inequivalent arg 'durable' for exchange 'a' in vhost '/'", Some("direct")),
            (403, "configure access to exchange 'a' in vhost '/' refused", None),
        ];
        for (code, detail, expected) in cases {
            let exchange_type = parse_exchange_type("a", &reply_error(code, detail)).unwrap();
            assert_eq!(exchange_type.as_deref(), expected, "{detail}");
        }
    }

    #[test]
    fn undecodable_data_is_a_refusal_only_while_connecting() {
        let error = lapin::Error::from(io::Error::from(io::ErrorKind::InvalidData));
        assert_eq!(map_connect_error("connect", &error).kind(), Refused);
        assert_eq!(map_error("consume", &error).kind(), Unavailable);
    }

    #[test]
    fn a_channel_error_refuses_only_the_publish_that_caused_it() {
        let cases = [
            (406, "message size 12 is larger than configured max size 9", false, Refused),
            (406, "message size 12 is larger than configured max size 10", true, Unknown),
            (406, "invalid message: {unsupported_header}", false, Unknown),
            (406, "invalid message: {unsupported_header}", true, Refused),
            (403, "write access to exchange 'a' in vhost '/' refused", false, Refused),
            (
                403,
                "write access to topic 'eu' in exchange 'a' in vhost '/' refused",
                false,
                Refused,
            ),
            (403, "write access to topic 'eu.1' in exchange 'a' in vhost '/'", false, Unknown),
            (404, "no exchange 'a' in vhost '/'", false, Missing),
            (530, "vhost a not found", true, Unknown),
        ];
        for (code, detail, is_only_candidate, expected) in cases {
            let publish = FailedPublish {
                body_size: 10,
                routing_key: "eu",
                is_to_topic: true,
                is_only_candidate,
            };
            let error = map_publish_error(&publish, &reply_error(code, detail));
            assert_eq!(error.kind(), expected, "{detail}");
        }
    }
}
