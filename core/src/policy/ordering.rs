use serde::Deserialize;

/// How an ordered endpoint treats a message that keeps failing.
///
/// Such an endpoint handles the messages of one key one at a time and in order, and different keys
/// concurrently. While a message is retried, the later messages of its key wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ordered {
    /// When its retries are exhausted, the message is parked and the later messages of its key
    /// continue.
    ParkAndContinue,
    /// The message is retried indefinitely, at the maximum wait of its retry policy, and health lists
    /// its key. Only a permanent failure parks it.
    HoldKey,
    /// Both retry and redelivery apply. Once the message is redelivered, later messages of its key
    /// overtake it.
    AllowOvertaking,
}
