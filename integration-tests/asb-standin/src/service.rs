//! The state that the AMQP and HTTP servers share.

use std::collections::BTreeMap;

use crate::auth::Authority;
use crate::clock::{MINUTE, Millis};
use crate::config::Config;
use crate::error::{BUSY, Result, ServiceError};
use crate::namespace::Namespace;

pub struct Service {
    pub config: Config,
    pub namespace: Namespace,
    pub authority: Authority,
    pub activity: Activity,
    /// How many more requests to refuse as busy.
    pub throttled_requests: usize,
    /// How many more completions to refuse as busy.
    pub throttled_completions: usize,
    /// How many more requests for the next session to attach with no session id.
    pub omitted_session_ids: usize,
    /// How many more requests for the next session to fail with an internal error.
    pub failed_session_accepts: usize,
    pub failing_deletions: bool,
    pub omitting_counts: bool,
    pub withholding_credit: bool,
    pub link_idle_timeout: Millis,
    pub connection_idle_timeout: Millis,
}

/// The counts of client activity since the stand-in started.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// AMQP connections accepted.
    pub connections: u64,
    /// Links attached to entities, not counting `$cbs` and `$management`.
    pub links: u64,
    /// Tokens accepted on `$cbs`.
    pub tokens: u64,
    /// Transfers to entities. A batch is one.
    pub transfers: u64,
    /// Messages delivered on links.
    pub deliveries: u64,
    /// Requests to the HTTP management API, refused ones included.
    pub management_calls: u64,
    /// Requests to `$management`, by operation, such as `com.microsoft:renew-lock`.
    pub operations: BTreeMap<String, u64>,
    /// Errors sent to clients, by AMQP condition, such as `com.microsoft:server-busy`.
    pub refusals: BTreeMap<String, u64>,
}

impl Service {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            namespace: Namespace::default(),
            authority: Authority::default(),
            activity: Activity::default(),
            throttled_requests: 0,
            throttled_completions: 0,
            omitted_session_ids: 0,
            failed_session_accepts: 0,
            failing_deletions: false,
            omitting_counts: false,
            withholding_credit: false,
            link_idle_timeout: 10 * MINUTE,
            connection_idle_timeout: 5 * MINUTE,
        }
    }

    pub fn check_throttle(&mut self) -> Result<()> {
        apply_throttle(&mut self.throttled_requests)
    }

    pub fn check_completion_throttle(&mut self) -> Result<()> {
        apply_throttle(&mut self.throttled_completions)
    }

    /// Counts `error` in [`Activity::refusals`], and returns it to be sent to the client.
    pub fn record_error(&mut self, error: ServiceError) -> ServiceError {
        *self.activity.refusals.entry(error.condition.name.to_owned()).or_default() += 1;
        error
    }
}

/// Decrements the `remaining` count of an injected fault. Returns whether the fault applies.
pub fn consume_fault(remaining: &mut usize) -> bool {
    std::mem::replace(remaining, remaining.saturating_sub(1)) > 0
}

fn apply_throttle(remaining: &mut usize) -> Result<()> {
    BUSY.ensure(
        !consume_fault(remaining),
        "The request was terminated because the entity is being throttled. \
         Error code: 50009. Please wait 2 seconds and try again.",
    )
}
