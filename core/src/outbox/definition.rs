//! An outbox and its options, as an application declares them.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::broker_state::BrokerState;
use crate::{
    error::Error,
    message::is_portable,
    policy::validate_periods,
    store::{OutboxStore, OutboxWriter},
};

const MAX_BATCH_SIZE: u32 = 10_000;
const MAX_NAME_BYTES: usize = 200;

/// Messages that are stored [within](crate::Bus::within) the application's transactions, and sent by
/// a relay once those commit.
///
/// Pass it to a [bus](crate::BusBuilder::outbox). Its own methods are for operators, and need no
/// bus.
#[derive(Clone)]
#[must_use]
pub struct Outbox {
    pub(super) name: String,
    pub(crate) store: Arc<dyn OutboxStore>,
    pub(super) options: OutboxOptions,
    pub(super) broker: Arc<BrokerState>,
}

impl Outbox {
    /// The outbox of the bus called `name`, in `store`, with the default options.
    ///
    /// The instances of a service share a name, and any of them may send any of its rows. A bus on
    /// another broker is refused, unless it has another name. `name` follows the rules for an
    /// endpoint name.
    pub fn new(name: impl Into<String>, store: impl OutboxStore) -> Self {
        let (options, broker) = Default::default();
        Self { name: name.into(), store: Arc::new(store), options, broker }
    }

    /// Replaces its options.
    pub fn options(self, options: OutboxOptions) -> Self {
        Self { options, ..self }
    }

    /// The name that its rows carry.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Detaches the per-bus state from that of its clones, which other buses may use.
    pub(crate) fn with_new_state(self) -> Self {
        Self { broker: Arc::default(), ..self }
    }

    pub(crate) fn is_in_store<T: OutboxWriter>(&self, store: &T) -> bool {
        self.store.id() == store.id()
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let OutboxOptions {
            relay: _,
            poll_interval,
            batch_size,
            max_attempts,
            backoff,
            lease,
            retention,
            purge_interval,
        } = self.options;
        let config_error =
            |cause: &str| Err(Error::Config(format!("the outbox {:?} {cause}", self.name)));
        if !is_portable(&self.name) || self.name.len() > MAX_NAME_BYTES {
            return config_error(&format!(
                "needs a name of up to {MAX_NAME_BYTES} lower-case letters, digits, `.` and `-`"
            ));
        }
        if !(1..=MAX_BATCH_SIZE).contains(&batch_size) {
            return config_error(&format!(
                "needs a `batch_size` from 1 to {MAX_BATCH_SIZE}, got {batch_size}"
            ));
        }
        if max_attempts == 0 {
            return config_error("needs a `max_attempts` of at least 1, got 0");
        }
        let periods = [
            ("poll_interval", poll_interval),
            ("backoff", backoff),
            ("lease", lease),
            ("retention", retention),
            ("purge_interval", purge_interval),
        ];
        validate_periods("the outbox", periods)
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox")
            .field("name", &self.name)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

/// How an [`Outbox`] is relayed. Fill in the rest with `..Default::default()`, as more may be added.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OutboxOptions {
    /// Whether this process sends and purges rows, which it does by default. If not, another must.
    pub relay: bool,
    /// How often the relay polls for rows that no commit notification announced. The default is 2
    /// seconds.
    #[serde(with = "humantime_serde")]
    pub poll_interval: Duration,
    /// The maximum number of rows in one read, from 1 to 10,000. Two batches can be in flight. The
    /// default is 1,000.
    pub batch_size: u32,
    /// The number of refused sends after which a row is dead. The default is 5.
    pub max_attempts: u32,
    /// The delay after a row's first refusal. It doubles after each refusal, up to a day. The
    /// default is 5 seconds.
    #[serde(with = "humantime_serde")]
    pub backoff: Duration,
    /// The duration of the relay's lease, which is how long rows wait after a relay crashes while
    /// sending. The default is 10 seconds.
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
    /// How long a sent row is kept. The default is 3 days.
    #[serde(with = "humantime_serde")]
    pub retention: Duration,
    /// How often sent rows are removed. The default is 1 hour.
    #[serde(with = "humantime_serde")]
    pub purge_interval: Duration,
}

impl Default for OutboxOptions {
    fn default() -> Self {
        Self {
            relay: true,
            poll_interval: Duration::from_secs(2),
            batch_size: 1000,
            max_attempts: 5,
            backoff: Duration::from_secs(5),
            lease: Duration::from_secs(10),
            retention: Duration::from_hours(3 * 24),
            purge_interval: Duration::from_hours(1),
        }
    }
}
