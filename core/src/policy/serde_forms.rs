//! The forms of policies in a configuration file. Start-up validates their values, as it does for code.

use std::time::Duration;

use serde::Deserialize;

use super::backoff::BackoffKind;

fn default_backoff_kind() -> BackoffKind {
    BackoffKind::Exponential
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a retry policy")]
pub(super) struct RetryConfig {
    pub(super) max_attempts: u32,
    #[serde(with = "humantime_serde")]
    pub(super) wait: Duration,
    #[serde(default = "default_backoff_kind")]
    pub(super) backoff: BackoffKind,
    #[serde(default, with = "humantime_serde")]
    pub(super) cap: Option<Duration>,
    #[serde(default)]
    pub(super) jitter: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a redelivery policy")]
pub(super) struct RedeliveryConfig {
    pub(super) max_attempts: u32,
    #[serde(with = "humantime_serde")]
    pub(super) delay: Duration,
    #[serde(default = "default_backoff_kind")]
    pub(super) backoff: BackoffKind,
    #[serde(default, with = "humantime_serde")]
    pub(super) cap: Option<Duration>,
}

/// One struct for both triggers, because an untagged enum would not name an unknown key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a kill switch")]
pub(super) struct KillSwitchConfig {
    pub(super) in_a_row: Option<u32>,
    pub(super) ratio: Option<f64>,
    #[serde(default, with = "humantime_serde")]
    pub(super) window: Option<Duration>,
    pub(super) at_least: Option<u32>,
    #[serde(with = "humantime_serde")]
    pub(super) cool_down: Duration,
}
