//! The options of a claim check, as read from a configuration file.

use std::time::Duration;

use serde::Deserialize;

use super::config::ClaimCheck;

/// The options of a [`ClaimCheck`]. Each field corresponds to the method of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClaimCheckOptions {
    /// The maximum size of a body that is sent through the broker, in bytes.
    pub threshold: Option<usize>,
    /// The maximum size of any body, in bytes.
    pub max_payload: Option<usize>,
    /// Whether to delete a body once its only endpoint has consumed it.
    pub delete_after_consume: Option<bool>,
    /// The age at which a body is deleted.
    #[serde(with = "humantime_serde")]
    pub retention: Option<Duration>,
    /// The timeout of each call to the store.
    #[serde(with = "humantime_serde")]
    pub timeout: Option<Duration>,
}

impl ClaimCheck {
    /// Applies every field of `options` that is set.
    pub fn options(self, options: ClaimCheckOptions) -> Self {
        Self {
            threshold: options.threshold.unwrap_or(self.threshold),
            max_payload: options.max_payload.unwrap_or(self.max_payload),
            delete_after_consume: options.delete_after_consume.unwrap_or(self.delete_after_consume),
            retention: options.retention.or(self.retention),
            timeout: options.timeout.unwrap_or(self.timeout),
            store: self.store,
        }
    }
}
