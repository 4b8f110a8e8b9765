//! The names of the library's headers. Stored messages carry them, so they are frozen.

/// The prefix that is reserved for the library, in any letter case.
pub const PREFIX: &str = "surebus-";

/// A transport adds this prefix, on receipt, to any header or property that its broker would act on
/// again if a copy carried it.
pub const ORIGINAL_PREFIX: &str = "surebus-original-";

/// The ordering key, on a broker that has no property for it.
pub const KEY: &str = "surebus-key";
/// The AMQP 1.0 section type of a body that is not one data section.
pub const AMQP_BODY: &str = "surebus-amqp-body";
/// The AMQP `content-encoding` property.
pub const AMQP_CONTENT_ENCODING: &str = "surebus-amqp-content-encoding";

/// When the sender of a request stops waiting for its reply.
pub const EXPIRES: &str = "surebus-expires";
/// The id of the message whose handler sent this one.
pub const CAUSATION_ID: &str = "surebus-causation-id";
/// When a delayed message is due.
pub const DUE: &str = "surebus-due";
/// The handlers that have not yet finished this message.
pub const PENDING: &str = "surebus-pending";
/// The number of redeliveries so far.
pub const REDELIVERIES: &str = "surebus-redeliveries";
/// How often the message was deferred because its type or a pending handler was unknown.
pub const DEFERRALS: &str = "surebus-deferrals";
/// When the message became available to its endpoint, for the queue time metric.
pub const READY_AT: &str = "surebus-ready-at";
/// The number of process crashes that are attributed to the message.
pub const CRASH_COUNT: &str = "surebus-strikes";
/// The headers that were dropped to fit a size limit.
pub const DROPPED_HEADERS: &str = "surebus-dropped-headers";

/// The key of the blob that holds the body.
pub const CLAIM_CHECK: &str = "x-claim-check";
/// The size of that blob in bytes.
pub const CLAIM_SIZE: &str = "surebus-claim-size";
/// The SHA-256 digest of that blob.
pub const CLAIM_SHA256: &str = "surebus-claim-sha256";
/// The endpoint that deletes that blob after handling the message.
pub const CLAIM_OWNER: &str = "surebus-claim-owner";
/// The pin that keeps that blob from being swept.
pub const CLAIM_PIN: &str = "surebus-claim-pin";

/// Why the message was parked.
pub const REASON: &str = "surebus-reason";
/// The handler that failed.
pub const HANDLER: &str = "surebus-handler";
/// The text of the failure.
pub const ERROR: &str = "surebus-error";
/// The number of attempts before parking.
pub const ATTEMPTS: &str = "surebus-attempts";
/// When the message was parked.
pub const PARKED_AT: &str = "surebus-parked-at";
/// The host that parked the message.
pub const HOST: &str = "surebus-host";

/// The headers that parking adds and a replay removes.
pub const PARKING: [&str; 6] = [REASON, HANDLER, ERROR, ATTEMPTS, PARKED_AT, HOST];

/// Whether `name` starts with [`PREFIX`], in any letter case.
pub fn is_reserved(name: &str) -> bool {
    name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}
